//! Keeps the controller's resident memory small.

use std::{env, os::unix::process::CommandExt, process::Command};

const DEFAULTS: [(&str, &str); 2] = [
    // glibc gives threads heaps of their own, and each keeps the room of the largest catalog or plan
    // that was ever made on it.
    ("MALLOC_ARENA_MAX", "1"),
    // Under RUST_BACKTRACE, Azure's SDK takes a backtrace for each absent header, which pages in the
    // unwinding tables. Panics keep theirs.
    ("RUST_LIB_BACKTRACE", "0"),
];

/// Without unsafe code these variables can be set only before the program starts, so this starts it
/// again, under the same process ID. It returns if there is no need, or no way.
pub fn restart_with_defaults() {
    let unset: Vec<_> = DEFAULTS.into_iter().filter(|(name, _)| env::var_os(name).is_none()).collect();
    if !cfg!(all(target_os = "linux", target_env = "gnu")) || unset.is_empty() {
        return;
    }
    let mut arguments = env::args_os();
    if let (Ok(program), Some(name)) = (env::current_exe(), arguments.next()) {
        let _ = Command::new(program).arg0(name).args(arguments).envs(unset).exec();
    }
}
