selectableLabels: {kubernetes.azure.com/mode: [user, system]}
instanceTypes:
  - name: Standard_D2s_v5
    labels: {karpenter.azure.com/sku-family: D, karpenter.azure.com/sku-cpu: "2"}
    capacity: {cpu: 2, memory: 8Gi, pods: 110}
    allocatable: {cpu: 1900m, memory: 7Gi, pods: 110}
    volumeSlots: {disk.csi.azure.com: 4}
    offerings:
      - {zone: eastus-1, capacityType: on-demand, price: 0.1}
      - {zone: eastus-2, capacityType: spot, price: 0.04, available: true, labels: {a: b}}
  - name: Standard_D8s_v5
    labels: {karpenter.azure.com/sku-family: D, karpenter.azure.com/sku-cpu: "8"}
    capacity: {cpu: 8, memory: 32Gi, pods: 110, nvidia.com/gpu: 1}
    allocatable: {cpu: 7800m, memory: 30Gi, pods: 110, nvidia.com/gpu: 1}
    offerings:
      - {zone: eastus-1, capacityType: on-demand, price: 0.4}
      - {zone: eastus-2, capacityType: on-demand, price: 0.4}
