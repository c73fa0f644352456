# Tenon under Flux, from your copy of this repository. Set url and image.repository, and commit the
# files of config/gitops/cluster, as docs/install.md describes.
#
# Deleting a CRD or a pool deletes nodes. So the Kustomizations that hold them prune nothing, even when
# they are deleted themselves.
apiVersion: source.toolkit.fluxcd.io/v1
kind: GitRepository
metadata:
  name: tenon
  namespace: flux-system
spec:
  interval: 5m
  url: https://git.example.com/tenon.git
  ref: {branch: main}
  # If Karpenter is installed, keep its CRDs:
  # ignore: |
  #   /crds/*
  #   !/crds/tenon.dev_*.yaml
---
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata:
  name: tenon-crds
  namespace: flux-system
spec:
  interval: 10m
  sourceRef: {kind: GitRepository, name: tenon}
  path: crds
  prune: false
  wait: true
---
apiVersion: helm.toolkit.fluxcd.io/v2
kind: HelmRelease
metadata:
  name: tenon
  namespace: flux-system
spec:
  interval: 10m
  releaseName: tenon
  # The identity trusts the ServiceAccount in this namespace only.
  targetNamespace: tenon-system
  install:
    createNamespace: true
    # A HelmRelease cannot depend on a Kustomization, and the controller is not ready without its CRDs.
    remediation: {retries: 3}
  chart:
    spec:
      sourceRef: {kind: GitRepository, name: tenon}
      chart: config/chart
      # Otherwise only a new chart version would bring in changed values.
      reconcileStrategy: Revision
      # The list replaces the chart's defaults, so they come first.
      valuesFiles:
        - config/chart/values.yaml
        - config/gitops/cluster/values.yaml
        - config/gitops/cluster/identity-values.yaml
  values:
    image:
      repository: registry.example.com/tenon
---
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata:
  name: tenon-pools
  namespace: flux-system
spec:
  interval: 10m
  dependsOn:
    - name: tenon-crds
  sourceRef: {kind: GitRepository, name: tenon}
  path: config/gitops/cluster
  prune: false
