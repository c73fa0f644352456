# A careful first pool. Raise its limits and its budget once you have seen it work.
apiVersion: karpenter.sh/v1
kind: NodePool
metadata:
  name: general
spec:
  # The most that all of its nodes may have together.
  limits:
    cpu: 32
    memory: 256Gi
  disruption:
    consolidateAfter: 10m
    # One node at a time is replaced or removed.
    budgets:
      - nodes: "1"
  template:
    spec:
      nodeClassRef: {group: tenon.dev, kind: AzureNodeClass, name: aks}
      # No budget holds back expiry. Nodes are still replaced when a new image or Kubernetes version drifts them.
      expireAfter: Never
      requirements:
        - {key: karpenter.sh/capacity-type, operator: In, values: [on-demand]}
        - {key: kubernetes.io/arch, operator: In, values: [amd64]}
        # General purpose, memory and compute sizes: not burstable (B), and without GPUs (N).
        - {key: karpenter.azure.com/sku-family, operator: In, values: [D, E, F]}
        # A pod with a Premium disk cannot start on any other size.
        - {key: karpenter.azure.com/sku-storage-premium-capable, operator: In, values: ["true"]}
        # Older series are slower, and nearer to retirement.
        - {key: karpenter.azure.com/sku-version, operator: Gt, values: ["3"]}
        # So that one node never takes more than half of the limit.
        - {key: karpenter.azure.com/sku-cpu, operator: Lt, values: ["17"]}
