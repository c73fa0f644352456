//! A client of QEMU's guest agent, which speaks lines of JSON over a serial port.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::sync::Mutex;

/// As Azure's extension does, this saves the script and runs the file, so that its first line counts.
const RUN_INPUT: &str = r#"file=$(mktemp) && cat >"$file" && chmod u+x "$file" && exec "$file" </dev/null"#;
const POLL: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ScriptOutput {
    /// As in a shell, 128 plus the number of a signal that ended it.
    pub exit_code: u8,
    pub stdout: String,
    pub stderr: String,
}

pub(super) struct Agent(Mutex<BufReader<TcpStream>>);

impl Agent {
    pub fn new(stream: TcpStream) -> Self {
        Self(Mutex::new(BufReader::new(stream)))
    }

    /// QEMU holds a request until the agent has started.
    pub async fn ping(&self) -> Result<()> {
        self.call("guest-ping", json!({})).await.map(drop)
    }

    pub async fn run(&self, script: &str) -> Result<ScriptOutput> {
        let command = json!({
            "path": "/bin/sh",
            "arg": ["-c", RUN_INPUT],
            "input-data": BASE64_STANDARD.encode(script),
            "capture-output": true,
        });
        let process = self.call("guest-exec", command).await?;
        loop {
            let status = self.call("guest-exec-status", process.clone()).await?;
            if status["exited"] == true {
                let text = |field: &str| -> Result<String> {
                    let bytes = BASE64_STANDARD.decode(status[field].as_str().unwrap_or_default())?;
                    Ok(String::from_utf8_lossy(&bytes).into_owned())
                };
                let code = status["exitcode"].as_u64().or(status["signal"].as_u64().map(|it| it + 128));
                let exit_code = code.context("the agent gave no exit status")?.try_into()?;
                return Ok(ScriptOutput { exit_code, stdout: text("out-data")?, stderr: text("err-data")? });
            }
            tokio::time::sleep(POLL).await;
        }
    }

    async fn call(&self, command: &str, arguments: Value) -> Result<Value> {
        let (mut stream, id) = (self.0.lock().await, fastrand::u32(..));
        let request = json!({"execute": command, "arguments": arguments, "id": id});
        stream.write_all(format!("{request}\n").as_bytes()).await?;
        loop {
            let mut line = String::new();
            ensure!(stream.read_line(&mut line).await? > 0, "QEMU has stopped");
            let mut reply: Value = serde_json::from_str(&line)?;
            // Any other reply is to a caller that gave up.
            if reply["id"] == id {
                ensure!(reply["error"].is_null(), "{command} failed: {}", reply["error"]);
                return Ok(reply["return"].take());
            }
        }
    }
}
