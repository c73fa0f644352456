# One run's figures, from the audit log (the inputs), Azure's request log and the samples of /proc.

def seconds: (.[:19] + "Z" | fromdate) + ("0" + .[19:-1] | tonumber);
def mark($name): last($samples[] | select(.mark == $name));
def during($from; $to): mark($from).time as $a | mark($to).time as $b | map(select(.time >= $a and .time < $b));
def cpu($from; $to): mark($to).cpu - mark($from).cpu;
def span($from; $to): mark($to).time - mark($from).time;
def count(condition): map(select(condition)) | length;
def first_by(name): group_by(name) | map({key: (.[0] | name // ""), value: (map(.time) | min)}) | from_entries;
def placements: split("\n")[] | [splits(" +")] | select(length > 1) | {pod: .[0], node: .[1]};
def summary: sort | {median: .[length / 2 | floor], p99: .[length * 0.99 | floor], worst: .[-1]};

[inputs | select(.user.username | IN($controller, "system:kube-scheduler", "admin"))
  | {user: .user.username, verb, object: .objectRef, time: (.requestReceivedTimestamp | seconds)}] as $audit
| [$audit[] | select(.user == $controller)
  | {time, lease: (.object.resource == "leases"), write: (.verb | IN("get", "list", "watch") | not)}] as $api
| [$arm[0][] | {time: (.time | seconds), write: (.method != "GET"), vm: (.size != null), name: (.path | split("/")[-1])}] as $azure
# The scheduler writes a pod's status only to say that it is unschedulable.
| ($audit | map(select(.user == "system:kube-scheduler" and .object.subresource == "status")) | first_by(.object.name)) as $unschedulable
| ($audit | map(select(.verb == "create" and .object.resource == "pods" and .object.subresource == null)) | first_by(.object.name)) as $created
| ($azure | map(select(.vm)) | first_by(.name)) as $requested
| ($azure | map(select(.write)) | first_by(.name)) as $written
| ($azure | during("start"; "settled") | map(select(.vm).name) | unique | length) as $launched
| ($samples | map(select(.mark != "restarted")) | sort_by(.time)) as $life
| {
  nodes: $nodeCount, pods: $podCount, launched: $launched,
  peak: (mark("end").peak / 1024), restartPeak: (mark("restarted").peak / 1024),
  anon: ($life | map(.anon) | max / 1024), mapped: ($life | map(.rss - .anon) | max / 1024),
  runningAfter: span("start"; "running"), settledAfter: span("start"; "settled"), cpu: cpu("start"; "settled"),
  busiest: ([range(10; $life | length) as $i | $life[$i - 10] as $a | $life[$i] | (.cpu - $a.cpu) / (.time - $a.time)] | max),
  # A pod that found room on a VM which had been requested already did not wait for a request.
  wait: ([$pods | placements | select($unschedulable[.pod] and $requested[.node])
    | $requested[.node] - $unschedulable[.pod] | select(. > 0)] | summary),
  lone: ([$lone | placements | $written[.node] - $created[.pod]] | summary),
  perNode: ({
    api: ($api | during("start"; "settled") | map(select(.lease | not))),
    arm: ($azure | during("start"; "settled"))
  } | map_values({writes: (count(.write) / $launched), reads: (count(.write | not) / $launched)})),
  idle: {
    seconds: span("settled"; "rested"), cpu: (cpu("settled"; "rested") / span("settled"; "rested")),
    api: ($api | during("settled"; "rested")
      | {lease: count(.lease and .write), writes: count(.write and (.lease | not)), reads: count(.write | not)}),
    arm: ($azure | during("settled"; "rested") | {writes: count(.write), reads: count(.write | not)})
  },
  series: (mark("start").time as $start | $life | map([.time - $start, .rss / 1024, .anon / 1024]))
}
