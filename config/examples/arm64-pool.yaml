# Arm nodes. The taint keeps off pods whose images are built for amd64 alone. The class needs an Arm image.
apiVersion: karpenter.sh/v1
kind: NodePool
metadata:
  name: arm64
spec:
  template:
    spec:
      nodeClassRef: {group: tenon.dev, kind: AzureNodeClass, name: default}
      requirements:
        - {key: karpenter.sh/capacity-type, operator: In, values: [on-demand]}
        - {key: kubernetes.io/arch, operator: In, values: [arm64]}
        - {key: karpenter.azure.com/sku-family, operator: In, values: [D, E]}
        - {key: karpenter.azure.com/sku-storage-premium-capable, operator: In, values: ["true"]}
      taints:
        - {key: kubernetes.io/arch, value: arm64, effect: NoSchedule}
  limits:
    cpu: 100
