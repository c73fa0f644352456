# Tenon under Argo CD, from your copy of this repository. Set each repoURL and image.repository, and
# commit the files of config/gitops/cluster, as docs/install.md describes.
#
# Deleting a CRD or a pool deletes nodes. So the Applications that hold them prune nothing, and have no
# finalizer. Delete them only with `kubectl delete`, or `argocd app delete --cascade=false`.
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: tenon-crds
  namespace: argocd
spec:
  project: default
  source:
    repoURL: https://git.example.com/tenon.git
    targetRevision: main
    path: crds
    # If Karpenter is installed, keep its CRDs:
    # directory: {include: "tenon.dev_*.yaml"}
  destination:
    server: https://kubernetes.default.svc
  syncPolicy:
    automated: {prune: false}
    syncOptions: [ServerSideApply=true, Prune=false]
---
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: tenon
  namespace: argocd
spec:
  project: default
  source:
    repoURL: https://git.example.com/tenon.git
    targetRevision: main
    path: config/chart
    helm:
      valueFiles:
        - ../gitops/cluster/values.yaml
        - ../gitops/cluster/identity-values.yaml
      valuesObject:
        image:
          repository: registry.example.com/tenon
  destination:
    server: https://kubernetes.default.svc
    # The identity trusts the ServiceAccount in this namespace only.
    namespace: tenon-system
  syncPolicy:
    automated: {prune: true}
    syncOptions: [CreateNamespace=true]
---
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: tenon-pools
  namespace: argocd
spec:
  project: default
  source:
    repoURL: https://git.example.com/tenon.git
    targetRevision: main
    path: config/gitops/cluster
  destination:
    server: https://kubernetes.default.svc
  syncPolicy:
    automated: {prune: false}
    syncOptions: [ServerSideApply=true, Prune=false]
    # The first sync fails if it comes before the CRDs.
    retry:
      limit: 10
      backoff: {duration: 10s, factor: 2, maxDuration: 2m}
