# `tenon setup aks --out config/gitops/cluster` writes these two. The values beside them are for Helm.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - class.yaml
  - pool.yaml
