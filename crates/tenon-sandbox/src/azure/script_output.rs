//! What the custom script extension reports of a script that failed.

use serde_json::json;

use crate::script::ScriptFailure;

/// The extension keeps this many bytes of the end of each stream.
const STREAM_BYTES: usize = 4096;
/// AKS's report holds this many bytes of the end of the provisioning log.
const AKS_LOG_BYTES: usize = 3000;

/// `script` is the extension's script or command.
pub(super) fn failure_message(script: &str, failure: &ScriptFailure) -> String {
    let (status, stdout, stderr) = if script.contains("provision-wait") {
        // aks-node-controller prints the report, logs it too, and exits with 1 whatever the code in it.
        let report = aks_report(failure);
        let logged = json!({"level": "INFO", "msg": "provision-wait finished", "provisionOutput": report});
        (1, report, logged.to_string())
    } else {
        (failure.exit_code, failure.stdout.clone(), failure.message.clone())
    };
    format!(
        "Enable failed: failed to execute command: command terminated with exit status={status}\n\
         [stdout]\n{}\n\n[stderr]\n{}\n",
        tail(&stdout, STREAM_BYTES),
        tail(&stderr, STREAM_BYTES)
    )
}

/// The log is a shell trace. Escaping it makes the report longer than the extension keeps, which cuts off `ExitCode`.
fn aks_report(ScriptFailure { exit_code, message, .. }: &ScriptFailure) -> String {
    let log =
        format!("{}{message}\n+ exit {exit_code}", "+ echo '{\"TaskName\": \"AKS.CSE\"}'\n".repeat(100));
    let time = "Mon 2026-08-03 10:00:00 UTC";
    let times = |names: &[&str]| {
        names.iter().map(|name| format!(r#""{name}StartTime": "{time}""#)).collect::<Vec<_>>().join(", ")
    };
    format!(
        r#"{{ "ExitCode": "{exit_code}", "Output": {}, "Error": "", "ExecDuration": "42", {}, "SystemdSummary": "", "BootDatapoints": {{ {} }} }}"#,
        json!(tail(&log, AKS_LOG_BYTES)),
        times(&["Kernel", "CloudInitLocal", "CloudInit", "CloudFinal", "Networkd", "CSE", "GuestAgent"]),
        times(&["Kernel", "CSE", "GuestAgent", "Kubelet"]),
    )
}

fn tail(text: &str, bytes: usize) -> &str {
    &text[text.ceil_char_boundary(text.len().saturating_sub(bytes))..]
}
