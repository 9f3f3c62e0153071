//! Ends the process on a failed check or a hang, and says where.

use std::fmt::Display;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;
use std::{fs, panic, process, thread};

use crate::tally::PANICS;

/// The timeout of every wait. It outlasts the watchdog, so that no timer can hide a lost wake-up.
pub const PATIENCE: Duration = Duration::from_secs(24 * 60 * 60);

/// How many seconds without progress make a hang.
const HANG: u32 = 60;

/// The payload of the only panics that are allowed.
pub struct Deliberate;

static STEP: Mutex<String> = Mutex::new(String::new());
static QUIET_SECONDS: AtomicU32 = AtomicU32::new(0);
static RUN: OnceLock<Run> = OnceLock::new();

#[derive(Debug)]
struct Run {
    seed: u64,
    dir: PathBuf,
}

/// A failure will name the `seed`, and remove `dir`.
pub fn install(seed: u64, dir: PathBuf) {
    RUN.set(Run { seed, dir }).expect("it is installed once");
    begin("the start".into());
    // The bus catches a handler's panic, so a failed `assert!` has to end the run from the hook.
    panic::set_hook(Box::new(|panic| match panic.payload().is::<Deliberate>() {
        true => PANICS.add(),
        false => fail(panic),
    }));
    // It counts its own sleeps, so time in which the process could not run is not held against it.
    thread::spawn(|| {
        while QUIET_SECONDS.fetch_add(1, Relaxed) < HANG {
            thread::sleep(Duration::from_secs(1));
        }
        fail(format_args!("it hangs: no progress for {HANG} s"));
    });
}

/// Names the next step.
pub fn begin(step: String) {
    *STEP.lock().unwrap() = step;
    progress();
}

/// Restarts the watchdog.
pub fn progress() {
    QUIET_SECONDS.store(0, Relaxed);
}

pub fn fail(why: impl Display) -> ! {
    // Never unlocked, so only the first failure is told, and not those that follow from it.
    let step = STEP.lock().unwrap();
    let Run { seed, dir } = RUN.get().expect("it is installed");
    eprintln!("FAILED with seed {seed} in {step}: {why}");
    // A store that is still running may add a file meanwhile.
    _ = (0..10).find(|_| fs::remove_dir_all(dir).is_ok());
    process::exit(1)
}
