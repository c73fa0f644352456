//! Keeps the controller's heap in one piece.

use std::{env, os::unix::process::CommandExt, process::Command};

const ARENAS: &str = "MALLOC_ARENA_MAX";

/// glibc gives threads heaps of their own, and each keeps the room of the largest catalog or plan that
/// was ever made on it. Without unsafe code that can be changed only before the program starts, so this
/// starts it again, under the same process ID. It returns if there is no need, or no way.
pub fn restart_with_one_heap() {
    if !cfg!(all(target_os = "linux", target_env = "gnu")) || env::var_os(ARENAS).is_some() {
        return;
    }
    let mut arguments = env::args_os();
    if let (Ok(program), Some(name)) = (env::current_exe(), arguments.next()) {
        let _ = Command::new(program).arg0(name).args(arguments).env(ARENAS, "1").exec();
    }
}
