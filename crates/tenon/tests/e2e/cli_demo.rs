//! `tenon demo`, away from the checkout.

use std::{
    fs,
    io::{BufRead, BufReader, Lines},
    os::unix::process::CommandExt,
    process::{Child, ChildStdout, Command, Stdio},
};

use tempfile::TempDir;

use crate::{cli::assert_has, harness::TENON};

struct Demo {
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
    /// Its working directory, and its place for temporary files.
    dir: TempDir,
    children: Vec<String>,
}

/// The ID, parent and name of each process.
fn processes() -> Vec<[String; 3]> {
    let listing =
        Command::new("ps").args(["-A", "-o", "pid=", "-o", "ppid=", "-o", "comm="]).output().unwrap();
    let fields = |line: &str| {
        let mut words = line.split_whitespace();
        [(); 3].map(|()| words.next().unwrap_or_default().to_owned())
    };
    String::from_utf8_lossy(&listing.stdout).lines().map(fields).collect()
}

impl Demo {
    /// Returns once the sandbox is up.
    fn start(flags: &[&str]) -> Self {
        let dir = TempDir::new().unwrap();
        let mut command = Command::new(TENON);
        command.arg("demo").args(flags).current_dir(&dir).env("TMPDIR", dir.path()).process_group(0);
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let mut demo = Self { child, lines, dir, children: Vec::new() };
        demo.read_until("1/5");
        let own: Vec<_> =
            processes().into_iter().filter(|[_, parent, _]| *parent == demo.child.id().to_string()).collect();
        assert_has(format!("{own:?}"), "etcd");
        demo.children = own.into_iter().map(|[id, ..]| id).collect();
        demo
    }

    #[track_caller]
    fn read_until(&mut self, part: &str) {
        let found = self
            .lines
            .by_ref()
            .map(Result::unwrap)
            .inspect(|line| println!("{line}"))
            .any(|line| line.contains(part));
        assert!(found, "the demo ended before {part:?}");
    }

    #[track_caller]
    fn ends_cleanly(mut self, code: i32) {
        assert_eq!(self.child.wait().unwrap().code(), Some(code));
        let left: Vec<_> = processes().into_iter().filter(|[id, ..]| self.children.contains(id)).collect();
        assert!(left.is_empty(), "{left:?}");
        assert_eq!(fs::read_dir(&self.dir).unwrap().count(), 0);
    }
}

impl Drop for Demo {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[test]
fn the_tour_shows_the_whole_life_of_nodes_and_cleans_up() {
    let mut demo = Demo::start(&[]);
    for part in [
        "$ kubectl apply -f nodepool.yaml",
        "new nodes for 11 pods",
        "is ready for pods",
        "retire-size Standard_",
        "is no longer in the catalog",
        "Evicted",
        "--replicas=0",
        "Finalized",
        "0 managed nodes",
        "That is the tour",
    ] {
        demo.read_until(part);
    }
    demo.ends_cleanly(0);
}

#[test]
fn ctrl_c_leaves_nothing_behind() {
    let mut demo = Demo::start(&["--keep"]);
    demo.read_until("$ kubectl");
    // A terminal sends it to the whole group.
    let interrupt = format!("kill -INT -{}", demo.child.id());
    assert!(Command::new("sh").args(["-c", &interrupt]).status().unwrap().success());
    demo.ends_cleanly(130);
}
