# Nodes for a cluster made with kubeadm. Replace the IDs.
#
# The kubelet: preJoin installs it, with kubeadm and containerd, on a plain Ubuntu 24.04 image. An image
# that holds them already joins minutes sooner and needs no preJoin.
#
# The providerID: Tenon passes it to the kubelet, with the zone and size labels. A cluster needs no
# cloud provider for Tenon's sake.
#
# cloud-node-manager: if the cluster runs cloud-provider-azure, keep externalCloudProvider. Each node
# then starts tainted until that DaemonSet has initialized it, so the DaemonSet must tolerate every
# taint (`operator: Exists`). Without cloud-provider-azure, remove the field, or no node becomes usable.
apiVersion: tenon.dev/v1alpha1
kind: AzureNodeClass
metadata:
  name: kubeadm
spec:
  images:
    - id: /subscriptions/SUBSCRIPTION/resourceGroups/GROUP/providers/Microsoft.Compute/galleries/GALLERY/images/IMAGE
  vnetSubnetID: /subscriptions/SUBSCRIPTION/resourceGroups/GROUP/providers/Microsoft.Network/virtualNetworks/VNET/subnets/SUBNET
  # Outbound traffic needs a NAT gateway on the subnet, or a load balancer with an outbound rule.
  loadBalancers: [kubernetes]
  osDiskSizeGB: 64
  tags:
    team: platform
  bootstrap:
    mode: Kubeadm
    kubeadm:
      externalCloudProvider: true
      preJoin: |
        export DEBIAN_FRONTEND=noninteractive
        repository="https://pkgs.k8s.io/core:/stable:/v${KUBERNETES_VERSION%.*}/deb/"
        curl -fsSL --retry 5 "${repository}Release.key" -o /etc/apt/keyrings/kubernetes.asc
        echo "deb [signed-by=/etc/apt/keyrings/kubernetes.asc] $repository /" > /etc/apt/sources.list.d/kubernetes.list
        apt-get update
        apt-get -o DPkg::Lock::Timeout=300 install -y containerd "kubelet=$KUBERNETES_VERSION-*" "kubeadm=$KUBERNETES_VERSION-*"
        apt-mark hold kubelet kubeadm

        mkdir -p /etc/containerd
        containerd config default | sed 's/SystemdCgroup = false/SystemdCgroup = true/' > /etc/containerd/config.toml
        systemctl restart containerd

        echo br_netfilter > /etc/modules-load.d/kubernetes.conf
        modprobe br_netfilter
        echo 'net.ipv4.ip_forward = 1' > /etc/sysctl.d/90-kubernetes.conf
        sysctl --system
  # This preJoin installs no GPU driver. NVIDIA's GPU Operator can.
  gpu:
    mode: None
