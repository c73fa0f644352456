# What hack/bench applies. Nine Deployment pods and one DaemonSet pod fill a node of four vCPUs.

def pool: {
  apiVersion: "karpenter.sh/v1", kind: "NodePool", metadata: {name: "bench"},
  spec: {template: {spec: {
    nodeClassRef: {group: "tenon.dev", kind: "AzureNodeClass", name: "default"},
    requirements: [
      {key: "karpenter.sh/capacity-type", operator: "In", values: ["on-demand"]},
      {key: "karpenter.azure.com/sku-family", operator: "In", values: ["D", "E", "F"]},
      {key: "karpenter.azure.com/sku-cpu", operator: "In", values: ["4"]}
    ]
  }}}
};

def template($name; $millicores; $mebibytes): {
  metadata: {labels: {app: $name}},
  spec: {containers: [{
    name: "main", image: "registry.example/\($name):1",
    resources: {requests: {cpu: "\($millicores)m", memory: "\($mebibytes)Mi"}, limits: {memory: "\($mebibytes)Mi"}}
  }]}
};

def owner($kind; $name; template): {
  apiVersion: "apps/v1", kind: $kind, metadata: {name: $name},
  spec: {selector: {matchLabels: {app: $name}}, template: template}
};

def spread: .spec.template.spec.topologySpreadConstraints = [{
  maxSkew: 1, topologyKey: "topology.kubernetes.io/zone", whenUnsatisfiable: "DoNotSchedule",
  labelSelector: .spec.selector
}];

def service($i): "service-\($i)" as $name
  | owner("Deployment"; $name; template($name; [250, 300, 400, 450, 500, 600][$i % 6]; [256, 512, 1024][$i / 6 | floor]))
  | if $i % 7 == 0 then spread else . end;

def agent: owner("DaemonSet"; "agent"; template("agent"; 100; 128))
  | .spec.template.spec += {priorityClassName: "system-node-critical", tolerations: [{operator: "Exists"}]};

def budget: {
  apiVersion: "policy/v1", kind: "PodDisruptionBudget", metadata,
  spec: {selector: .spec.selector, maxUnavailable: "10%"}
};

def cluster($nodes): {
  apiVersion: "v1", kind: "List",
  items: [
    agent,
    (range(18) as $i | service($i) | .spec.replicas = $nodes / 2 | ., (select($i % 7 == 0) | budget))
  ]
};

# Too large for any node that has a pod already.
def lone($i): template("lone"; 3700; 1024) + {apiVersion: "v1", kind: "Pod"} | .metadata.name = "lone-\($i)";
