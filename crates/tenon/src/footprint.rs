//! Keeps the controller's resident memory small.

use std::{env, os::unix::process::CommandExt, process::Command};

const DEFAULTS: [(&str, &str); 2] = [
    // glibc gives each thread its own malloc arena, and an arena stays as large as the largest catalog or plan
    // that was ever built in it.
    ("MALLOC_ARENA_MAX", "1"),
    // Under RUST_BACKTRACE, Azure's SDK takes a backtrace for each absent header, which pages in the
    // unwinding tables. Panics keep theirs.
    ("RUST_LIB_BACKTRACE", "0"),
];

/// Without unsafe code these variables can be set only before the program starts, so this re-executes it under
/// the same process ID. It returns if they are set already, if libc is not glibc, or if `exec` fails.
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
