# Overflow into Azure for a cluster whose other nodes are elsewhere. Those nodes count as capacity and
# are never changed, and pods move back to them when they have room.
apiVersion: karpenter.sh/v1
kind: NodePool
metadata:
  name: hybrid
spec:
  template:
    metadata:
      labels:
        example.com/site: azure
    spec:
      nodeClassRef: {group: tenon.dev, kind: AzureNodeClass, name: default}
      requirements:
        - {key: karpenter.sh/capacity-type, operator: In, values: [on-demand]}
        - {key: kubernetes.io/arch, operator: In, values: [amd64]}
        - {key: karpenter.azure.com/sku-family, operator: In, values: [D, E, F]}
        - {key: karpenter.azure.com/sku-storage-premium-capable, operator: In, values: ["true"]}
      # Only pods that can run away from the home site tolerate this.
      taints:
        - {key: example.com/site, value: azure, effect: NoSchedule}
  limits:
    cpu: 64
  disruption:
    consolidateAfter: 5m
