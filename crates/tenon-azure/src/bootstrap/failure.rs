//! Reads the script extension's error message.

use super::aks_report::AksReport;

#[derive(Debug, PartialEq)]
pub(crate) struct ScriptFailure {
    pub exit_code: Option<i32>,
    /// The end of the script's output, on one line, without bootstrap tokens.
    pub output: String,
}

const MOST_OUTPUT: usize = 500;

impl ScriptFailure {
    pub fn parse(message: &str) -> Self {
        let (head, streams) = message.split_once("[stdout]").unwrap_or((message, ""));
        let (stdout, stderr) = streams.split_once("[stderr]").unwrap_or((streams, ""));
        let stderr = stderr.split("More information on troubleshooting").next().unwrap_or_default();
        let stderr = stderr.trim_end_matches(|c: char| c.is_whitespace() || "'\".".contains(c));
        // On AKS images the outer status is always 1, and stderr ends in timestamps.
        if let Some(report) = AksReport::parse(stdout) {
            let cause = report.cause().map(|cause| format!("{cause}: ")).unwrap_or_default();
            let output = format!("{cause}{}", last_words(&report.log(), MOST_OUTPUT - cause.len()));
            return Self {
                exit_code: report.exit_code(),
                output: output.trim_end_matches([':', ' ']).into(),
            };
        }
        let output =
            [stderr, stdout, head].into_iter().find(|text| !text.trim().is_empty()).unwrap_or_default();
        Self { exit_code: number_after(head, "exit status"), output: last_words(output, MOST_OUTPUT) }
    }
}

fn last_words(text: &str, most_chars: usize) -> String {
    // Dropped first, or a token that one of them splits would be whole again afterwards.
    let text = text.replace(|c: char| c.is_control() && !c.is_whitespace(), "");
    let words = without_tokens(&text).split_whitespace().collect::<Vec<_>>().join(" ");
    words.chars().skip(words.chars().count().saturating_sub(most_chars)).collect()
}

fn number_after(text: &str, marker: &str) -> Option<i32> {
    let rest = text.split_once(marker)?.1.trim_start_matches([' ', '=']);
    rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

/// Hides the secret half of anything shaped like a bootstrap token.
fn without_tokens(text: &str) -> String {
    let in_alphabet = |part: &[u8]| part.iter().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit());
    let mut bytes = text.as_bytes().to_vec();
    for (start, window) in text.as_bytes().windows(23).enumerate() {
        if window[6] == b'.' && in_alphabet(&window[..6]) && in_alphabet(&window[7..]) {
            bytes[start + 7..start + 23].fill(b'*');
        }
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn message(stdout: &str, stderr: &str) -> String {
        format!(
            "VM has reported a failure when processing extension 'tenon-bootstrap'. Error message: 'Enable failed: \
             command terminated with exit status=1\n[stdout]\n{stdout}\n[stderr]\n{stderr}\n'. \
             More information on troubleshooting is available elsewhere."
        )
    }

    #[test]
    fn the_exit_code_and_error_output_are_kept_but_no_token() {
        let failure =
            ScriptFailure::parse(&message("joining", "+ join --token abcdef.0123456789abcdef\nrefusé"));
        let output = "+ join --token abcdef.**************** refusé".into();
        assert_eq!(failure, ScriptFailure { exit_code: Some(1), output });
    }

    fn aks_report(code: i32) -> String {
        let log = json!(format!("+ echo \"é\"\n+ join abcdef.0123456789abcdef\nno route\n+ exit {code}"));
        format!(
            r#"{{ "ExitCode": "{code}", "Output": {log}, "Error": "", "BootDatapoints": {{ "a": "b" }} }}"#
        )
    }

    #[test]
    fn an_aks_report_gives_its_own_code_its_cause_and_the_end_of_its_log() {
        let parse = |report: &str| {
            ScriptFailure::parse(&message(report, &json!({"provisionOutput": report}).to_string()))
        };
        let log = |code| format!("+ echo \"é\" + join abcdef.**************** no route + exit {code}");
        let output = format!("the node cannot reach the API server: {}", log(51));
        assert_eq!(parse(&aks_report(51)), ScriptFailure { exit_code: Some(51), output });
        assert_eq!(parse(&aks_report(77)), ScriptFailure { exit_code: Some(77), output: log(77) });
        // aks-node-controller writes the report itself if the script never ran.
        let own = parse(r#"{"ExitCode":"1","Error":"invalid config","Output":""}"#);
        assert_eq!(own, ScriptFailure { exit_code: Some(1), output: "invalid config".into() });
    }

    #[test]
    fn an_aks_report_is_read_wherever_its_start_was_cut_off() {
        let report = aks_report(205);
        for (start, _) in report.char_indices().take_while(|(start, _)| *start < report.find("join").unwrap())
        {
            let failure = ScriptFailure::parse(&message(&report[start..], "timestamps"));
            assert_eq!(failure.exit_code, Some(205), "{start}");
            assert!(failure.output.ends_with("**** no route + exit 205"), "{start}: {failure:?}");
        }
    }

    #[test]
    fn long_output_keeps_its_end() {
        let failure = ScriptFailure::parse(&message("", &format!("{} the cause", "é".repeat(9000))));
        assert!(failure.output.ends_with("the cause") && failure.output.chars().count() == MOST_OUTPUT);
    }

    #[test]
    fn a_message_of_another_shape_is_passed_on() {
        assert_eq!(
            ScriptFailure::parse("timed out"),
            ScriptFailure { exit_code: None, output: "timed out".into() }
        );
    }

    const NOISE: &str =
        r#"(\[stdout\]|\[stderr\]|"ExitCode": |exit status=|[0-9]{1,12}|é{200}|\s|(?s:.)){0,8}"#;

    proptest! {
        #[test]
        fn fuzz_any_message_gives_one_short_line_without_the_token(
            before in NOISE,
            token in r"abcdef\x07?\.01234567\x1b?89abcdef",
            after in NOISE,
        ) {
            let ScriptFailure { output, .. } = ScriptFailure::parse(&format!("{before}{token}{after}"));
            prop_assert!(output.chars().count() <= MOST_OUTPUT && !output.contains(char::is_control));
            prop_assert!(!output.contains("0123456789abcdef"), "{output}");
        }
    }
}
