# A base for an overlay that sets the image and the ConfigMap tenon-azure: see docs/install.md.
# The CRDs are left out, so that a prune deletes no pool, claim or node.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - tenon.yaml
