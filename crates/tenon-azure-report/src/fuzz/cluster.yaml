# A valid input with most kinds that commands read, for the fuzz tests to damage.
apiVersion: karpenter.sh/v1
kind: NodePool
metadata: {name: main, labels: {tier: a}}
spec:
  weight: 10
  limits: {cpu: 100, memory: 400Gi, nodes: 20}
  template:
    metadata: {labels: {team: a}}
    spec:
      nodeClassRef: {group: karpenter.azure.com, kind: AKSNodeClass, name: aks}
      expireAfter: 720h
      terminationGracePeriod: 1h
      startupTaints: [{key: boot, effect: NoSchedule}]
      requirements:
        - {key: karpenter.azure.com/sku-family, operator: In, values: [D, E], minValues: 1}
        - {key: karpenter.azure.com/sku-cpu, operator: Lt, values: ["9"]}
  disruption:
    consolidateAfter: 1m
    budgets: [{nodes: 50%}, {nodes: "0", reasons: [Drifted], schedule: 0 8 * * mon-fri, duration: 10h}]
---
apiVersion: karpenter.azure.com/v1beta1
kind: AKSNodeClass
metadata: {name: aks}
spec: {maxPods: 50, osDiskSizeGB: 64, fipsMode: FIPS, tags: {a: b}, kubelet: {podPidsLimit: 100, kubeReserved: {cpu: 100m}}}
---
apiVersion: tenon.dev/v1alpha1
kind: AzureNodeClass
metadata: {name: own}
spec: {bootstrap: {mode: Kubeadm}, images: [{id: /CommunityGalleries/g/images/i}], kubelet: {systemReserved: {memory: 1Gi}}}
---
apiVersion: tenon.dev/v1alpha1
kind: DisruptionPolicy
metadata: {name: all}
spec:
  maxNodesPerHour: 5
  canary: {nodes: 1, soak: 5m}
  minSavings: {percent: 5, perHour: 0.01}
  windows: [{schedule: 0 0 * * *, duration: 24h, timeZone: UTC}]
---
apiVersion: karpenter.sh/v1alpha1
kind: NodeOverlay
metadata: {name: discount}
spec: {weight: 1, priceAdjustment: -10%, capacity: {example.com/slot: 2}, requirements: []}
---
apiVersion: karpenter.sh/v1
kind: NodeClaim
metadata:
  name: a
  creationTimestamp: "2026-01-01T00:00:00Z"
  labels:
    karpenter.sh/nodepool: main
    karpenter.sh/capacity-type: on-demand
    karpenter.sh/initialized: "true"
    kubernetes.io/hostname: a
    node.kubernetes.io/instance-type: Standard_D8s_v5
    topology.kubernetes.io/zone: eastus-1
spec:
  nodeClassRef: {group: karpenter.azure.com, kind: AKSNodeClass, name: aks}
  requirements: []
  expireAfter: 720h
  terminationGracePeriod: 1h
status:
  providerID: azure:///a
  nodeName: a
  lastPodEventTime: "2026-01-01T00:00:00Z"
  conditions: [{type: Initialized, status: "True", lastTransitionTime: "2026-01-01T00:00:00Z"}]
---
apiVersion: v1
kind: Node
metadata:
  name: a
  labels:
    karpenter.sh/nodepool: main
    karpenter.sh/capacity-type: on-demand
    karpenter.sh/initialized: "true"
    kubernetes.io/hostname: a
    node.kubernetes.io/instance-type: Standard_D8s_v5
    topology.kubernetes.io/zone: eastus-1
spec: {providerID: "azure:///a"}
status: {allocatable: {cpu: 8, memory: 32Gi, pods: 110}}
---
apiVersion: storage.k8s.io/v1
kind: CSINode
metadata: {name: a}
spec: {drivers: [{name: disk.csi.azure.com, nodeID: a, allocatable: {count: 2}}]}
---
apiVersion: v1
kind: Pod
metadata:
  name: running
  labels: {app: web}
  annotations: {karpenter.sh/do-not-disrupt: 5m, controller.kubernetes.io/pod-deletion-cost: "5"}
  ownerReferences: [{apiVersion: apps/v1, kind: ReplicaSet, name: web-1, uid: u, controller: true}]
spec:
  nodeName: a
  priority: 10
  terminationGracePeriodSeconds: 30
  containers: [{name: c, resources: {requests: {cpu: 1, memory: 1Gi}}}]
  volumes: [{name: v, persistentVolumeClaim: {claimName: data}}]
status: {phase: Running, startTime: "2026-01-01T00:00:00Z"}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: data}
spec: {volumeName: disk, storageClassName: fast}
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: disk}
spec:
  csi: {driver: disk.csi.azure.com, volumeHandle: h}
  nodeAffinity:
    required:
      nodeSelectorTerms: [{matchExpressions: [{key: topology.kubernetes.io/zone, operator: In, values: [eastus-1]}]}]
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: fast}
provisioner: disk.csi.azure.com
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: web}
spec: {maxUnavailable: 1, selector: {matchLabels: {app: web}}}
status: {disruptionsAllowed: 1}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  replicas: 4
  template:
    metadata: {labels: {app: web}}
    spec:
      nodeSelector: {karpenter.sh/nodepool: main}
      overhead: {cpu: 10m}
      initContainers: [{name: i, restartPolicy: Always, resources: {limits: {cpu: 100m}}}]
      containers: [{name: c, ports: [{containerPort: 80, hostPort: 80}], resources: {requests: {cpu: 600m, memory: 1Gi}}}]
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          minDomains: 2
          whenUnsatisfiable: DoNotSchedule
          labelSelector: {matchLabels: {app: web}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: db}
spec:
  replicas: 2
  ordinals: {start: 1}
  volumeClaimTemplates: [{metadata: {name: data}, spec: {storageClassName: fast}}]
  template:
    metadata: {labels: {app: db}}
    spec:
      containers: [{name: c, resources: {requests: {cpu: 1, example.com/slot: 1}}}]
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {app: db}}}
        nodeAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - {weight: 1, preference: {matchExpressions: [{key: karpenter.azure.com/sku-cpu, operator: Gt, values: ["2"]}]}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: batch}
spec: {parallelism: 2, completions: 3, template: {spec: {containers: [{name: c, resources: {requests: {memory: 3Gi}}}]}}}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: agent}
spec: {template: {spec: {tolerations: [{operator: Exists}], containers: [{name: c, resources: {requests: {cpu: 50m}}}]}}}
