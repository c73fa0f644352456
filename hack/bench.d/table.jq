# The figures of every run, as a Markdown table.

def fixed($places): pow(10; $places) as $scale | (. * $scale | round) as $n
  | "\($n / $scale | floor).\($n % $scale + $scale | tostring | .[1:])";
def row($title; cell): "| \($title) | \(map(cell | tostring) | join(" | ")) |";

sort_by(.nodes)
| row("Measure"; "\(.nodes) nodes, \(.pods) pods"), "|---\(map("|---") | add)|",
  row("Peak resident memory"; "\(.peak | fixed(1)) MiB"),
  row("Most anonymous, most mapped from files"; "\(.anon | fixed(1)) MiB, \(.mapped | fixed(1)) MiB"),
  row("Peak of a restarted controller, until ready"; "\(.restartPeak | fixed(1)) MiB"),
  row("Scale-up: VMs launched"; .launched),
  row("Scale-up: until every pod runs"; "\(.runningAfter | round) s"),
  row("Scale-up: CPU time"; "\(.cpu | fixed(1)) s"),
  row("Scale-up: CPU in the busiest 10 s"; "\(.busiest * 100 | round)% of a core"),
  row("Unschedulable to VM request: median, 99th percentile"; "\(.wait.median | fixed(1)) s, \(.wait.p99 | fixed(1)) s"),
  row("API server calls for each VM: writes, reads"; .perNode.api | "\(.writes | fixed(1)), \(.reads | fixed(1))"),
  row("ARM calls for each VM: writes, reads"; .perNode.arm | "\(.writes | fixed(1)), \(.reads | fixed(1))"),
  row("Idle: length"; "\(.idle.seconds | round) s"),
  row("Idle: CPU"; "\(.idle.cpu * 100 | fixed(2))% of a core"),
  row("Idle: API server Lease writes, other writes, reads"; .idle.api | "\(.lease), \(.writes), \(.reads)"),
  row("Idle: ARM writes, reads"; .idle.arm | "\(.writes), \(.reads)"),
  row("Lone pod to first ARM write: median, worst of five"; "\(.lone.median | fixed(2)) s, \(.lone.worst | fixed(2)) s")
