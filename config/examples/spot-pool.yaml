# Spot nodes, which are cheaper and so come first, with on-demand ones when Azure has no spot capacity or quota.
apiVersion: karpenter.sh/v1
kind: NodePool
metadata:
  name: spot
spec:
  template:
    spec:
      nodeClassRef: {group: tenon.dev, kind: AzureNodeClass, name: default}
      requirements:
        - {key: karpenter.sh/capacity-type, operator: In, values: [spot, on-demand]}
        - {key: kubernetes.io/arch, operator: In, values: [amd64]}
        - {key: karpenter.azure.com/sku-family, operator: In, values: [D, E, F]}
        - {key: karpenter.azure.com/sku-storage-premium-capable, operator: In, values: ["true"]}
  # Preferred to pools of lower weight, such as general.
  weight: 10
  limits:
    cpu: 200
  disruption:
    consolidateAfter: 1m
