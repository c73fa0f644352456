# k3s agents, through a custom template, on any Linux image with the Azure agent. Replace the IDs and
# the endpoint. Start the servers with --disable-cloud-controller, or k3s gives nodes its own providerID.
apiVersion: tenon.dev/v1alpha1
kind: AzureNodeClass
metadata:
  name: k3s
spec:
  images:
    - id: /subscriptions/SUBSCRIPTION/resourceGroups/GROUP/providers/Microsoft.Compute/galleries/GALLERY/images/IMAGE
  vnetSubnetID: /subscriptions/SUBSCRIPTION/resourceGroups/GROUP/providers/Microsoft.Network/virtualNetworks/VNET/subnets/SUBNET
  # The script downloads k3s. Outbound traffic needs a NAT gateway on the subnet, or a load balancer with
  # an outbound rule, named in loadBalancers.
  bootstrap:
    mode: Custom
    apiServerEndpoint: api.example.com:6443
    custom:
      tokenGroups: [system:bootstrappers:k3s:default-node-token]
      template: |
        #!/bin/sh
        set -eu
        {% set config = {
          "server": "https://" ~ apiServerEndpoint,
          "token": "K10" ~ k3sCAHash ~ "::" ~ token,
          "node-name": nodeName,
          "node-label": labels,
          "node-taint": taints,
          "kubelet-arg": kubeletArgs,
        } %}
        install -D -m 600 /dev/null /etc/rancher/k3s/config.yaml
        echo '{{ config | tojson | base64 }}' | base64 -d > /etc/rancher/k3s/config.yaml
        curl -fsSL --retry 5 https://get.k3s.io -o /etc/rancher/k3s/install.sh
        INSTALL_K3S_VERSION={{ ("v" ~ kubernetesVersion ~ "+k3s1") | quote }} sh /etc/rancher/k3s/install.sh agent
