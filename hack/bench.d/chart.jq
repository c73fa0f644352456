# The controller's memory over each run, as an SVG with one panel for each.

def width: 300;
def height: 180;
def text($x; $y; $anchor; $words): "<text x=\"\($x)\" y=\"\($y)\" text-anchor=\"\($anchor)\">\($words)</text>";

def panel($top):
  .series[-1][0] as $length
  | def x: . / $length * width | round;
    def y: height * (1 - . / $top) | round;
    def area($column; $colour): [.series[] | [(.[0] | x), (.[$column] | y)]] as $points
      # Only the corners, which keeps the file small.
      | [range($points | length) as $i | $points[$i] | select($i == 0 or .[1] != $points[$i - 1][1] or .[1] != $points[$i + 1][1])]
      | "<polygon fill=\"\($colour)\" points=\"0,\(height) \(map("\(.[0]),\(.[1])") | join(" ")) \(width),\(height)\"/>";
    def moment($name): x | "<path d=\"M\(.) 0V\(height)\" stroke=\"#555\" stroke-dasharray=\"3\"/>", text(. + 4; 12; "start"; $name);
  text(width / 2; -14; "middle"; "\(.nodes) nodes, \(.pods) pods"),
  (range(0; $top + 1; 20) | "<path d=\"M0 \(y)H\(width)\" stroke=\"#ddd\"/>", text(-6; y + 4; "end"; "\(.) MiB")),
  area(1; "#9ecae1"), area(2; "#2171b5"),
  (.settledAfter | moment("idle")),
  (range(0; $length; 60 * ($length / 360 | ceil)) | text(x; height + 16; "middle"; "\(. / 60) min"));

sort_by(.nodes)
| (map(.peak) | max / 20 + 0.3 | ceil * 20) as $top
| "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"\(length * (width + 80))\" height=\"\(height + 86)\" font-family=\"sans-serif\" font-size=\"12\">",
  "<rect width=\"100%\" height=\"100%\" fill=\"#fff\"/>",
  (to_entries[] | "<g transform=\"translate(\(60 + .key * (width + 80)) 34)\">", (.value | panel($top)), "</g>"),
  ([60, "#2171b5", "anonymous"], [170, "#9ecae1", "mapped from files"]
    | "<rect x=\"\(.[0])\" y=\"\(height + 64)\" width=\"12\" height=\"12\" fill=\"\(.[1])\"/>", text(.[0] + 17; height + 74; "start"; .[2])),
  "</svg>"
