# Nodes for an AKS cluster. Run the controller with the cluster's node resource group, and replace each
# value below with the named field of `az aks show`.
apiVersion: tenon.dev/v1alpha1
kind: AzureNodeClass
metadata:
  name: aks
spec:
  imageFamily: Ubuntu
  # agentPoolProfiles[0].vnetSubnetId, or if that is null, aks-subnet of the VNet in the node resource group
  vnetSubnetID: /subscriptions/SUBSCRIPTION/resourceGroups/GROUP/providers/Microsoft.Network/virtualNetworks/VNET/subnets/SUBNET
  bootstrap:
    mode: AKS
    # fqdn
    apiServerEndpoint: api.example.com:443
    aks:
      # identityProfile.kubeletidentity
      kubeletIdentity:
        resourceID: /subscriptions/SUBSCRIPTION/resourceGroups/GROUP/providers/Microsoft.ManagedIdentity/userAssignedIdentities/agentpool
        clientID: 00000000-0000-0000-0000-000000000000
      # networkProfile.networkPlugin and networkPluginMode
      networkPlugin: Overlay
      # networkProfile.networkDataplane. With Cilium, give each pool the startup taint
      # {key: node.cilium.io/agent-not-ready, value: "true", effect: NoExecute}.
      networkDataplane: Cilium
      # networkProfile.dnsServiceIp
      clusterDNS: 10.0.0.10
