//! Runs part of a test in a child process: this same binary, running only the calling test.

use std::env;
use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{self, ChildStdout, Command, Stdio};

const DIR: &str = "TYPEBUS_TEST_CHILD_DIR";
/// Parts the child's reports from the test harness's own output.
const MARK: &str = "child says: ";

/// In a child, does `work` on the directory that the parent named, and exits. Otherwise nothing.
pub fn in_child(work: impl FnOnce(&Path)) {
    if let Some(dir) = env::var_os(DIR) {
        work(&PathBuf::from(dir));
        say("done");
        process::exit(0);
    }
}

/// Tells the parent, in one write. A child whose parent is gone ends here.
pub fn say(what: &str) {
    let line = format!("\n{MARK}{what}\n");
    if io::stdout().lock().write_all(line.as_bytes()).is_err() {
        process::exit(1);
    }
}

/// Waits to be killed, or for the parent to go.
pub fn hang() -> ! {
    let _ = io::stdin().read_line(&mut String::new());
    process::exit(1)
}

pub fn this_binary() -> Command {
    Command::new(env::current_exe().unwrap())
}

/// This binary, started by a shell after the commands in `setup`.
#[cfg(unix)]
pub fn this_binary_after(setup: &str) -> Command {
    let mut shell = Command::new("sh");
    shell.arg("-c").arg(format!("{setup}; exec \"$0\" \"$@\""));
    shell.arg(env::current_exe().unwrap());
    shell
}

/// A child process, which is killed when this is dropped.
pub struct Child {
    process: process::Child,
    output: BufReader<ChildStdout>,
}

impl Child {
    pub fn start(mut binary: Command, dir: impl AsRef<OsStr>) -> Self {
        let test = std::thread::current().name().unwrap().to_owned();
        binary.args([&test, "--exact", "--nocapture"]).env(DIR, dir);
        binary.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = binary.spawn().unwrap();
        let output = BufReader::new(process.stdout.take().unwrap());
        Self { process, output }
    }

    /// The next thing that it said, or `None` once it has ended.
    pub fn hear(&mut self) -> Option<String> {
        let mut lines = (&mut self.output).lines().map(Result::unwrap);
        lines.find_map(|line| Some(line.strip_prefix(MARK)?.to_owned()))
    }

    /// Everything that it said, which must end in its finishing.
    #[track_caller]
    pub fn finish(mut self) -> Vec<String> {
        let mut said: Vec<_> = std::iter::from_fn(|| self.hear()).collect();
        assert_eq!(said.pop().as_deref(), Some("done"), "the child failed");
        said
    }

    /// `kill -9`. What it had said can still be heard.
    #[track_caller]
    pub fn kill(&mut self) {
        assert_eq!(self.process.try_wait().unwrap(), None, "it had ended");
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
