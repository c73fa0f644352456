# Nodes for a cluster made with kubeadm. Replace the subnet's ID.
#
# The kubelet: preJoin installs it, with kubeadm and containerd, on the marketplace's Ubuntu 24.04. A gallery
# image that holds them already joins minutes sooner and needs no preJoin.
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
  # Nodes are replaced as Canonical publishes new versions, unless imageVersion pins one.
  images:
    - id: Canonical:ubuntu-24_04-lts:server
    - id: Canonical:ubuntu-24_04-lts:server-arm64
  vnetSubnetID: /subscriptions/SUBSCRIPTION/resourceGroups/GROUP/providers/Microsoft.Network/virtualNetworks/VNET/subnets/SUBNET
  # Outbound traffic needs a NAT gateway on the subnet, or a load balancer with an outbound rule.
  loadBalancers: [kubernetes]
  # For a CNI that routes pod addresses. One that encapsulates them, as with VXLAN, does not need it.
  enableIPForwarding: false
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
        retry() { for _ in 1 2 3 4; do "$@" && return; sleep 10; done; "$@"; }
        retry apt-get update --error-on=any
        retry apt-get -o DPkg::Lock::Timeout=60 install -y containerd "kubelet=$KUBERNETES_VERSION-*" "kubeadm=$KUBERNETES_VERSION-*"
        apt-mark hold kubelet kubeadm

        mkdir -p /etc/containerd
        # containerd 1 and 2 both read this form.
        cat > /etc/containerd/config.toml <<'EOF'
        version = 2
        [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
          runtime_type = "io.containerd.runc.v2"
        [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc.options]
          SystemdCgroup = true
        EOF
        systemctl restart containerd

        echo br_netfilter > /etc/modules-load.d/kubernetes.conf
        modprobe br_netfilter
        echo 'net.ipv4.ip_forward = 1' > /etc/sysctl.d/90-kubernetes.conf
        sysctl --system
  # This preJoin installs no GPU driver. NVIDIA's GPU Operator can.
  gpu:
    mode: None
