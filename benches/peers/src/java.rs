//! The Java libraries, for reference. One JVM stays up, warm, and runs a lap when it is asked to.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

use anyhow::Context;

use crate::race::Lap;

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/java");

/// The JVM ends when this process does, as its input closes.
struct Jvm(Child, BufReader<ChildStdout>);

impl Jvm {
    fn start() -> anyhow::Result<Self> {
        let mut maven = Command::new("mvn");
        maven
            .args(["--quiet", "--batch-mode", "dependency:copy-dependencies"])
            .current_dir(FOLDER);
        anyhow::ensure!(
            maven.status().context("no `mvn`")?.success(),
            "Maven failed"
        );
        let mut java = Command::new("java");
        java.args(["-cp", "target/dependency/*", "Peers.java"])
            .current_dir(FOLDER);
        let mut child = java
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .context("no `java`")?;
        let answers = BufReader::new(child.stdout.take().context("no pipe")?);
        Ok(Self(child, answers))
    }

    fn ask(&mut self, request: &str) -> u64 {
        writeln!(self.0.stdin.as_mut().unwrap(), "{request}").unwrap();
        let mut answer = String::new();
        self.1.read_line(&mut answer).unwrap();
        answer.trim().parse().expect("the JVM failed")
    }
}

pub fn run(lap: &mut Lap, library: &str, consumers: usize, publishers: u64) {
    static JVM: LazyLock<Option<Mutex<Jvm>>> = LazyLock::new(|| {
        Jvm::start()
            .inspect_err(|error| eprintln!("leaving Java out: {error:#}"))
            .ok()
            .map(Mutex::new)
    });
    let Some(mut jvm) = JVM.as_ref().map(|jvm| jvm.lock().unwrap()) else {
        return;
    };
    let events = lap.events(200_000);
    let nanos = jvm.ask(&format!("{library} {consumers} {publishers} {events}"));
    lap.record("", nanos as f64 / events as f64);
    lap.idle_with(|| Duration::from_nanos(jvm.ask("cpu")));
    jvm.ask("stop");
}
