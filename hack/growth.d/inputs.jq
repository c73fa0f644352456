# What hack/growth plans. Along each axis the workloads grow too, as they would in a cluster.

def axes: {
  pools: {title: "Pools, each with ten workloads", size: 50},
  antiAffinity: {title: "Nodes, whose workloads each keep their pods apart", size: 400},
  spreads: {title: "Nodes, whose workloads each spread over zones and hosts", size: 400},
  namespaces: {title: "Namespaces, each with a LimitRange and a workload that keeps apart", size: 1000},
  daemonSets: {title: "DaemonSets, each for one of ten teams' nodes, and workloads", size: 100},
  volumes: {title: "Pods, each with a disk in a zone", size: 3000},
  budgets: {title: "PodDisruptionBudgets, two for each node, under `--consolidate`", size: 800, flags: ["--consolidate"]}
};

def HOST: "kubernetes.io/hostname";
def ZONE: "topology.kubernetes.io/zone";
def zone($i): "eastus-\($i % 3 + 1)";

def pool($name): {
  apiVersion: "karpenter.sh/v1", kind: "NodePool", metadata: {name: $name},
  spec: {template: {spec: {
    nodeClassRef: {group: "tenon.dev", kind: "AzureNodeClass", name: "default"},
    requirements: [
      {key: "karpenter.sh/capacity-type", operator: "In", values: ["on-demand"]},
      {key: "karpenter.azure.com/sku-family", operator: "In", values: ["D", "E", "F"]}
    ]
  }}}
};

# Sizes that vary with $i, and seldom repeat.
def template($name; $i; $most): {
  metadata: {labels: {app: $name}},
  spec: {containers: [{name: "main", resources: {requests: {
    cpu: "\(50 + $i * 7919 % $most)m", memory: "\(64 + $i * 104729 % 2000)Mi"
  }}}]}
};

def own_pods($key): {topologyKey: $key, labelSelector: {matchLabels: .metadata.labels}};
def apart: .spec.affinity.podAntiAffinity.requiredDuringSchedulingIgnoredDuringExecution = [own_pods(HOST)];
def spread: .spec.topologySpreadConstraints = [own_pods(ZONE, HOST) + {maxSkew: 1, whenUnsatisfiable: "DoNotSchedule"}];

def workload($kind; $template): {
  apiVersion: "apps/v1", kind: $kind, metadata: {name: $template.metadata.labels.app},
  spec: {selector: {matchLabels: $template.metadata.labels}, template: $template}
};
def service($i; constrain): workload("Deployment"; template("new-\($i)"; $i; 2000) | constrain) | .spec.replicas = 3;

def node($i): {cpu: "7820m", memory: "28Gi", pods: "110"} as $room | {
  apiVersion: "v1", kind: "Node",
  metadata: {name: "node-\($i)", labels: {
    (HOST): "node-\($i)", (ZONE): zone($i), "karpenter.sh/nodepool": "main", "karpenter.sh/capacity-type": "on-demand",
    "node.kubernetes.io/instance-type": "Standard_D8as_v5"
  }},
  status: {allocatable: $room, capacity: $room, conditions: [{type: "Ready", status: "True"}]}
};

# Ten pods on each node, and five in each workload.
def running($nodes; constrain): range($nodes) as $i | node($i), (
  range(10) as $j | (($i * 10 + $j) % ($nodes * 2)) as $app | template("old-\($app)"; $app; 700) | constrain
  | . * {
    apiVersion: "v1", kind: "Pod", spec: {nodeName: "node-\($i)"},
    metadata: {name: "pod-\($i)-\($j)", ownerReferences: [{kind: "ReplicaSet", name: "old-\($app)", controller: true}]},
    status: {phase: "Running", conditions: [{type: "Ready", status: "True"}]}
  }
);

def namespace($i): "team-\($i)" as $name
  | {apiVersion: "v1", kind: "Namespace", metadata: {name: $name, labels: {team: $name}}},
    ({apiVersion: "v1", kind: "LimitRange", metadata: {name: "all"}, spec: {limits: [{type: "Container", default: {cpu: "4"}}]}},
      service($i; .metadata.labels.app = "web" | apart)
    | .metadata.namespace = $name);

def volume($i): "disk-\($i)" as $name
  | {apiVersion: "v1", kind: "PersistentVolume", metadata: {name: $name}, spec: {
      csi: {driver: "disk.csi.azure.com", volumeHandle: $name, volumeAttributes: {skuName: "Premium_LRS"}},
      nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: ZONE, operator: "In", values: [zone($i)]}]}]}}
    }},
    {apiVersion: "v1", kind: "PersistentVolumeClaim", metadata: {name: $name}, spec: {volumeName: $name}},
    (service($i; .spec.volumes = [{name: "data", persistentVolumeClaim: {claimName: $name}}]) | .spec.replicas = 1);

def budget($i): {
  apiVersion: "policy/v1", kind: "PodDisruptionBudget", metadata: {name: "old-\($i)"},
  spec: {selector: {matchLabels: {app: "old-\($i)"}}, maxUnavailable: 0}, status: {disruptionsAllowed: 0}
};

def for_team($i): .spec.nodeSelector.team = "team-\($i % 10)";

def objects($axis; $n):
  if $axis == "pools" then
    range($n) as $i | pool("pool-\($i)"), service($i * 10 + range(10); .spec.nodeSelector["karpenter.sh/nodepool"] = "pool-\($i)")
  elif $axis == "antiAffinity" then pool("main"), running($n; apart), service(range($n); apart)
  elif $axis == "spreads" then pool("main"), running($n; spread), service(range($n); spread)
  elif $axis == "namespaces" then pool("main"), namespace(range($n))
  elif $axis == "daemonSets" then
    (pool("main") | .spec.template.spec.requirements += [{key: "team", operator: "In", values: ["team-\(range(10))"]}]),
    (range($n) as $i | workload("DaemonSet"; template("agent-\($i)"; 0; 1) | for_team($i))),
    (range($n * 5) as $i | service($i; for_team($i)))
  elif $axis == "volumes" then pool("main"), volume(range($n))
  elif $axis == "budgets" then pool("main"), running($n / 2; .), budget(range($n))
  else error("no axis is called \($axis)") end;

def row($axis; $small; $large):
  def rounded($places): pow(10; $places) as $unit | . * $unit | round / $unit;
  def ratio(field): "×\(($large | field) / ($small | field) | rounded(1))";
  "| \($axis.title) | \($axis.size), \($axis.size * 10)"
  + " | \($small.cpu | rounded(2)) s, \($large.cpu | rounded(2)) s: \(ratio(.cpu))"
  + " | \($small.memory / 1024 | round) MiB, \($large.memory / 1024 | round) MiB: \(ratio(.memory)) |";
