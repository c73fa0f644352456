# NVIDIA nodes for pods that request nvidia.com/gpu and tolerate the taint. A node is not initialized
# until a device plugin advertises its GPUs, so that DaemonSet must tolerate the taint too.
apiVersion: karpenter.sh/v1
kind: NodePool
metadata:
  name: gpu
spec:
  template:
    spec:
      nodeClassRef: {group: tenon.dev, kind: AzureNodeClass, name: default}
      requirements:
        - {key: karpenter.sh/capacity-type, operator: In, values: [on-demand]}
        - {key: karpenter.azure.com/sku-gpu-manufacturer, operator: In, values: [nvidia]}
        - {key: karpenter.azure.com/sku-storage-premium-capable, operator: In, values: ["true"]}
        # These have a fraction of a GPU, which pods see as a whole one.
        - key: karpenter.azure.com/sku-name
          operator: NotIn
          values:
            - Standard_NV6ads_A10_v5
            - Standard_NV12ads_A10_v5
            - Standard_NV18ads_A10_v5
        # So do the smaller sizes with this GPU.
        - {key: karpenter.azure.com/sku-gpu-name, operator: NotIn, values: [RTXPRO6000BSE]}
      taints:
        - {key: nvidia.com/gpu, value: "true", effect: NoSchedule}
  limits:
    nvidia.com/gpu: 8
  disruption:
    # Training jobs are costly to move.
    consolidationPolicy: WhenEmpty
    consolidateAfter: 5m
