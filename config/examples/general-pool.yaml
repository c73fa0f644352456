# On-demand nodes for most workloads. The more sizes a pool allows, the cheaper its plans.
# In each example, nodeClassRef.name must name one of your AzureNodeClasses.
apiVersion: karpenter.sh/v1
kind: NodePool
metadata:
  name: general
spec:
  template:
    spec:
      nodeClassRef: {group: tenon.dev, kind: AzureNodeClass, name: default}
      requirements:
        - {key: karpenter.sh/capacity-type, operator: In, values: [on-demand]}
        - {key: kubernetes.io/arch, operator: In, values: [amd64]}
        # Not B, whose burstable sizes slow down once their CPU credits are spent.
        - {key: karpenter.azure.com/sku-family, operator: In, values: [D, E, F]}
        # A pod with a Premium disk cannot start on any other size, and kube-scheduler does not know that.
        - {key: karpenter.azure.com/sku-storage-premium-capable, operator: In, values: ["true"]}
        - {key: karpenter.azure.com/sku-version, operator: Gt, values: ["2"]}
  limits:
    cpu: 200
  disruption:
    consolidateAfter: 1m
    budgets:
      - nodes: 10%
      # No consolidation of busy nodes during office hours, which are in UTC.
      - {nodes: "0", reasons: [Underutilized], schedule: 0 8 * * mon-fri, duration: 10h}
