//! The crate's real code under shuttle, which chooses the thread to run at every lock and atomic.
//! `.ci/models` runs these. A hang shows as shuttle's report of a deadlock.
//!
//! Shuttle samples schedules, and treats every atomic as `SeqCst`. So a model checks a protocol's
//! steps, and not their memory orderings or fences. `Arc`, `ArcSwap` and `DashMap` are never
//! interrupted.
//!
//! A model sets no timer and uses no `Pool`, since those need real threads. It asserts outside its
//! handlers, whose panics the bus would contain. Its comment names a line that it guards: break that
//! line, and the model fails.

mod bus;
mod group;
mod memory;
mod topic;

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::{Config, MaxSteps, Runner};

use crate::Event;

/// A timeout that sets no timer.
const FOREVER: Duration = Duration::MAX;

/// Runs `model` on this many `schedules`. Half are random at every step. The others let a thread
/// run on but for a few preemptions, which finds the races that need one thread to stand still.
pub(crate) fn check(schedules: usize, model: impl Fn() + Send + Sync + 'static) {
    // The wait graph and the spare chunks belong to the process.
    static ALONE: Mutex<()> = Mutex::new(());
    let _alone = ALONE.lock().unwrap_or_else(PoisonError::into_inner);

    let seed = setting("MODEL_SEED");
    let half = schedules * setting("MODEL_SCALE") as usize / 2;
    let mut config = Config::new();
    config.max_steps = MaxSteps::FailAfter(100_000);
    config.silence_warnings = true;

    let model = Arc::new(model);
    let again = model.clone();
    let random = Runner::new(RandomScheduler::new_from_seed(seed, half), config.clone());
    let preempting = Runner::new(PctScheduler::new_from_seed(seed, 4, half), config);
    let ran = random.run(move || model()) + preempting.run(move || again());
    println!("checked {ran} schedules");
}

fn setting(name: &str) -> u64 {
    std::env::var(name).map_or(1, |text| {
        text.parse()
            .unwrap_or_else(|_| panic!("{name} must be a whole number, not {text:?}"))
    })
}

#[derive(Debug)]
struct Number(u32);
impl Event for Number {}

/// What happened, in order. Writing to it is no step of a schedule.
#[derive(Clone, Default)]
struct Notes(Arc<Mutex<Vec<u32>>>);

impl Notes {
    /// Returns how many there are now.
    fn push(&self, note: u32) -> usize {
        let mut notes = self.0.lock().unwrap();
        notes.push(note);
        notes.len()
    }

    fn read(&self) -> Vec<u32> {
        self.0.lock().unwrap().clone()
    }

    fn sorted(&self) -> Vec<u32> {
        let mut notes = self.read();
        notes.sort_unstable();
        notes
    }

    fn handler(&self) -> impl Fn(&Number) + Send + Sync + use<> {
        let notes = self.clone();
        move |number| _ = notes.push(number.0)
    }
}
