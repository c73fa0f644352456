image:
  # Required. No image is published: build the Dockerfile and push it to your own registry.
  repository: ""
  # Empty is the chart's appVersion.
  tag: ""
  # sha256:..., which takes the place of the tag.
  digest: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

azure:
  # These three are required, unless envFrom supplies their variables.
  subscriptionID: ""
  # Where VMs go. On AKS, the node resource group.
  resourceGroup: ""
  location: ""
  # The subnet for node classes that name none.
  subnetID: ""
  # public, us-government or china.
  cloud: public
  # workload-identity, managed-identity or client-secret.
  credential: workload-identity
  # Both are required, except for managed-identity.
  tenantID: ""
  clientID: ""
  # For workload-identity: the audience of the identity's federated credential.
  tokenAudience: api://AzureADTokenExchange
  # For client-secret: the name of a Secret with the key client-secret.
  clientSecretName: ""

# Only report what Tenon would do, with one replica under read-only roles.
observe: false
# Keep each new node for the pods planned for it. Off, Tenon has no permission to patch pods.
reserveNodes: true
# Secrets in Tenon's namespace that it may read, for a node class's bootstrap.custom.secretName.
bootstrapSecrets: []
# NodeRepair, SpotToSpotConsolidation, NodeOverlay, StaticCapacity, CapacityBuffer, ProvisioningRequest: true or false.
featureGates: {}
# debug, info, warn or error.
logLevel: info
# More flags for `tenon run`, such as --max-hourly-spend=40.
extraArgs: []
# More variables, and sources of variables, as in a container.
extraEnv: []
envFrom: []
extraVolumes: []
extraVolumeMounts: []

# One leads, and the others stand by.
replicas: 2
resources:
  requests: {cpu: 100m, memory: 128Mi}
  limits: {memory: 512Mi}
priorityClassName: system-cluster-critical
podLabels: {}
podAnnotations: {}
# Whatever these two say, Tenon never runs on a node of a NodePool.
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - {key: CriticalAddonsOnly, operator: Exists}
  - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
# The node's resolver, since cluster DNS may itself be waiting for a node.
dnsPolicy: Default

# A DaemonSet that reports spot evictions and maintenance before they come. See docs/spot.md.
agent:
  enabled: false
  # Each VM's own metadata service. $(NODE_NAME) stands for the node's name.
  metadataEndpoint: http://169.254.169.254
  # For a cluster that keeps pods from the metadata service. Tenon's namespace must then admit such pods.
  hostNetwork: false

monitoring:
  # These two need the Prometheus operator's CRDs.
  serviceMonitor: false
  alerts: false
  # A ConfigMap with the label grafana_dashboard, for Grafana's sidecar.
  dashboard: false
  # Labels by which your Prometheus selects monitors and rules.
  labels: {}
