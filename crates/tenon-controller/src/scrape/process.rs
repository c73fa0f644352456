//! What every replica says about itself.

use std::{env::consts::ARCH, fmt, fs};

use jiff::Timestamp;
use tenon_runtime::WriteGate;

use crate::metrics::{Page, seconds_since};

/// The unit of times in /proc, on every architecture that Kubernetes runs on.
const TICKS_PER_SECOND: f64 = 100.0;

pub fn write(page: &mut Page, gate: &WriteGate, is_synced: bool, started_at: Timestamp) -> fmt::Result {
    let arch = [("x86_64", "amd64"), ("aarch64", "arm64")].into_iter().find(|(rust, _)| *rust == ARCH);
    let build = [
        ("version", env!("CARGO_PKG_VERSION")),
        ("goversion", ""),
        ("goarch", arch.map_or(ARCH, |(_, go)| go)),
        ("commit", option_env!("TENON_COMMIT").unwrap_or_default()),
    ];
    page.gauge("karpenter_build_info", "Always 1, with the build in its labels")?;
    page.sample(&build, 1.0)?;
    page.single("tenon_leader", "Whether this replica is the one that acts", gate.is_leading().into())?;

    page.gauge(
        "tenon_watch_healthy",
        "Whether the watch of a kind works. While one fails, nothing is removed",
    )?;
    for (kind, is_healthy) in gate.watch_health() {
        page.sample(&[("kind", &kind)], is_healthy.into())?;
    }

    page.single(
        "karpenter_cluster_state_synced",
        "Whether the cluster has been read in full",
        is_synced.into(),
    )?;
    page.single(
        "karpenter_cluster_state_unsynced_time_seconds",
        "How long the first reading of the cluster has been going on",
        if is_synced { 0.0 } else { seconds_since(started_at) },
    )?;
    page.single(
        "process_start_time_seconds",
        "When the process started, in Unix time",
        started_at.as_millisecond() as f64 / 1000.0,
    )?;
    if let Some(seconds) = cpu_seconds() {
        page.family("counter", "process_cpu_seconds_total", "User and system CPU time")?;
        page.sample(&[], seconds)?;
    }
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    for (field, name, help) in [
        ("VmRSS:", "process_resident_memory_bytes", "Resident memory"),
        ("VmSize:", "process_virtual_memory_bytes", "Virtual memory"),
    ] {
        let text = status.lines().find_map(|line| line.strip_prefix(field)?.strip_suffix("kB"));
        if let Some(kibibytes) = text.and_then(|text| text.trim().parse::<f64>().ok()) {
            page.single(name, help, kibibytes * 1024.0)?;
        }
    }
    Ok(())
}

fn cpu_seconds() -> Option<f64> {
    let stat = fs::read_to_string("/proc/self/stat").ok()?;
    // The program's name may hold spaces. utime and stime are the 12th and 13th fields after it.
    let times = stat.rsplit_once(')')?.1.split_whitespace().skip(11).take(2);
    times.map(|ticks| Some(ticks.parse::<f64>().ok()? / TICKS_PER_SECOND)).sum()
}
