//! Child processes that cannot outlive the sandbox.

use std::fs::{self, OpenOptions};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, bail};
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

/// A child that is killed when this value is dropped, or when this process dies in any way.
///
/// The child shares a process group of its own with a watchdog, which blocks on a pipe from this
/// process and kills the group when the pipe closes.
pub(crate) struct Process {
    name: &'static str,
    child: Child,
    log: PathBuf,
    _watchdog: Watchdog,
}

struct Watchdog(Child);

impl Process {
    /// Starts `command`, and appends its output to `log`.
    pub fn spawn(name: &'static str, mut command: Command, log: &Path) -> Result<Self> {
        let output = OpenOptions::new()
            .create(true)
            .append(true)
            .open(log)
            .with_context(|| format!("cannot open {}", log.display()))?;
        let watchdog = Command::new("/bin/sh")
            .args(["-c", "read -r line; kill -s KILL 0"])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .map(Watchdog)
            .context("cannot start /bin/sh")?;
        let child = command
            .stdin(Stdio::null())
            .stdout(output.try_clone()?)
            .stderr(output)
            .process_group(pid(&watchdog.0).as_raw())
            .spawn()
            .with_context(|| format!("cannot start {}", command.get_program().display()))?;
        Ok(Self { name, child, log: log.to_owned(), _watchdog: watchdog })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    /// Fails, with the end of its log, if the process has exited.
    pub fn check(&mut self) -> Result<()> {
        let Some(status) = self.child.try_wait()? else { return Ok(()) };
        bail!("{} stopped ({status}); {}", self.name, log_tail(&self.log))
    }

    /// Asks the process to exit.
    pub fn terminate(&mut self) {
        if self.is_running() {
            let _ = kill(pid(&self.child), Signal::SIGTERM);
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        // The group's id cannot have been reused: its leader is not reaped yet.
        let _ = killpg(pid(&self.0), Signal::SIGKILL);
        let _ = self.0.wait();
    }
}

fn pid(child: &Child) -> Pid {
    Pid::from_raw(child.id().cast_signed())
}

pub(crate) fn log_tail(log: &Path) -> String {
    let bytes = fs::read(log).unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    let lines: Vec<&str> = text.lines().collect();
    format!("{} ends with:\n{}", log.display(), lines[lines.len().saturating_sub(12)..].join("\n"))
}

/// Distinct free ports below the range of outgoing connections, so that they stay free while their
/// owner restarts.
pub(crate) fn free_ports<const N: usize>() -> Result<[u16; N]> {
    let listeners: Vec<TcpListener> = (0..1000)
        .filter_map(|_| TcpListener::bind((Ipv4Addr::LOCALHOST, fastrand::u16(11_000..32_000))).ok())
        .take(N)
        .collect();
    let ports: Vec<u16> = listeners.iter().flat_map(TcpListener::local_addr).map(|at| at.port()).collect();
    ports.try_into().ok().context("found no free port on 127.0.0.1")
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::*;

    #[test]
    fn a_child_is_killed_when_the_pipe_closes_as_it_does_at_our_death() {
        let dir = tempfile::tempdir().unwrap();
        let mut sleep = Command::new("sleep");
        sleep.arg("60");
        let mut process = Process::spawn("sleep", sleep, &dir.path().join("log")).unwrap();
        assert!(process.is_running());
        drop(process._watchdog.0.stdin.take());
        assert_eq!(process.child.wait().unwrap().signal(), Some(Signal::SIGKILL as i32));
    }
}
