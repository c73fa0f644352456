//! How a long-running command learns that it should stop.

use tokio::signal::unix::{SignalKind, signal};

/// Resolves on SIGINT or SIGTERM. From this call on, neither ends the process by itself.
pub fn interruption() -> std::io::Result<impl Future<Output = ()>> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}
