# Forty services of mixed shapes. Their replicas, 500 in all, are those of the busiest hour.
def services: range(40) | {
  name: "service-\(.)",
  replicas: [3, 25, 7, 15][. % 4],
  cpu: [100, 500, 250, 1000, 100, 250, 500][. % 7],
  mibPerMillicore: [1, 4, 2, 8, 2][. % 5],
  # How far its busiest hour is from noon, in radians.
  shift: ((. * 7 % 11 - 5) / 10)
};

def workload($kind; $name; $cpu; $mib): {
  apiVersion: "apps/v1", kind: $kind, metadata: {name: $name},
  spec: {
    selector: {matchLabels: {app: $name}},
    template: {
      metadata: {labels: {app: $name}},
      spec: {containers: [{name: "main", image: "app", resources: {requests: {cpu: "\($cpu)m", memory: "\($mib)Mi"}}}]}
    }
  }
};

def manifests: [
  workload("DaemonSet"; "agent"; 200; 400),
  (services | workload("Deployment"; .name; .cpu; .cpu * .mibPerMillicore))
];

# Each service swings between 30% and 100% of its replicas every day, in steps of a quarter of an hour.
def load($days):
  "time,workload,replicas",
  (range(0; $days * 1440 + 1; 15) as $minute | services
    | ($minute / 1440 * 2 * (-1 | acos) + .shift | cos) as $wave
    | "\($minute)m,\(.name),\(.replicas * (0.65 - 0.35 * $wave) | round)");

def row($seconds; $kib): [
  .hours / 24, (.cost / .freshPlanCost * 1000 | round / 1000),
  (.evictions / .peakPods / .hours * 2400 | round / 100), "\($seconds | round) s", "\($kib / 1024 | round) MiB"
] | "| \(join(" | ")) |";
