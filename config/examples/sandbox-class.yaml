# The class that the sandbox installs. Its IDs exist only in the emulator.
apiVersion: tenon.dev/v1alpha1
kind: AzureNodeClass
metadata:
  name: default
spec:
  bootstrap:
    mode: Kubeadm
  images:
    - id: /subscriptions/00000000-0000-0000-0000-000000000000/resourceGroups/tenon-sandbox/providers/Microsoft.Compute/galleries/images/images/kubeadm
    - id: /subscriptions/00000000-0000-0000-0000-000000000000/resourceGroups/tenon-sandbox/providers/Microsoft.Compute/galleries/images/images/kubeadm-arm64
    - id: /subscriptions/00000000-0000-0000-0000-000000000000/resourceGroups/tenon-sandbox/providers/Microsoft.Compute/galleries/images/images/kubeadm-gen1
  vnetSubnetID: /subscriptions/00000000-0000-0000-0000-000000000000/resourceGroups/tenon-sandbox/providers/Microsoft.Network/virtualNetworks/nodes/subnets/default
