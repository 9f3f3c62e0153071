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

mod ending;
mod flush;
mod group;
mod memory;
mod room;
mod services;
mod topic;
mod waking;

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use shuttle::rand::{Rng, thread_rng};
use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::{Config, MaxSteps, Runner};

use crate::dispatch::{Dispatcher, PerHandler, Ring, Sharded};
use crate::queue::CHUNKS_IN_USE;
use crate::runtime::sync::thread;
use crate::runtime::wait::{Latch, block_on};
use crate::{Event, EventBus, Subscription};

/// A timeout that sets no timer.
const FOREVER: Duration = Duration::MAX;
/// How many schedules a model of the bus gets on each dispatcher.
const SCHEDULES: usize = 200;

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
    config.stack_size = 1 << 20;

    // Only between two schedules has every thread ended.
    let assert_no_chunk_is_left = || assert_eq!(CHUNKS_IN_USE.load(Relaxed), 0, "leaked chunks");
    let model = Arc::new(move || {
        assert_no_chunk_is_left();
        model();
    });
    let again = model.clone();
    let random = Runner::new(RandomScheduler::new_from_seed(seed, half), config.clone());
    let preempting = Runner::new(PctScheduler::new_from_seed(seed, 4, half), config);
    let ran = random.run(move || model()) + preempting.run(move || again());
    assert_no_chunk_is_left();
    println!("checked {ran} schedules");
}

/// Runs `model` on a new bus each time. Afterwards every delivery must have ended, once.
fn check_on(dispatcher: impl Dispatcher + Clone, capacity: usize, model: fn(&EventBus)) {
    check(SCHEDULES, move || {
        let bus = EventBus::builder().dispatcher(dispatcher.clone());
        let bus = bus.capacity(capacity).attempts(1u32).on_error(|_| {});
        let bus = bus.build().unwrap();
        model(&bus);
        bus.shutdown(FOREVER).unwrap();
        let stats = bus.stats();
        let ended = stats.delivered + stats.dropped + stats.skipped;
        assert_eq!((ended, stats.failed), (stats.accepted, 0));
    });
}

/// On each kind of log: a shared one, a ring and a shard.
fn check_queued(capacity: usize, model: fn(&EventBus)) {
    check_on(PerHandler, capacity, model);
    check_on(Ring::default(), capacity, model);
    check_on(Sharded::new(1), capacity, model);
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

/// Something that one thread waits for another to do.
#[derive(Clone, Default)]
struct Gate(Arc<Latch>);

impl Gate {
    fn open(&self) {
        self.0.open();
    }

    fn wait(&self) {
        block_on(self.0.opened());
    }
}

/// Takes some steps. Without that, threads that are scheduled at random keep much the same pace.
fn dawdle(most: u32) {
    (0..thread_rng().gen_range(0..=most)).for_each(|_| thread::sleep(Duration::ZERO));
}

/// Runs `work` on another thread.
fn aside<T: Send + 'static>(
    bus: &EventBus,
    work: impl FnOnce(&EventBus) -> T + Send + 'static,
) -> thread::JoinHandle<T> {
    let bus = bus.clone();
    thread::spawn(move || work(&bus))
}

/// A thread's first publish goes the general way, and its later ones the fast way.
fn publish(bus: &EventBus, numbers: Range<u32>) {
    numbers.for_each(|n| bus.publish(Number(n)).unwrap());
}

fn publish_aside(bus: &EventBus, numbers: Range<u32>) -> thread::JoinHandle<()> {
    aside(bus, |bus| publish(bus, numbers))
}

fn join_all(threads: impl IntoIterator<Item = thread::JoinHandle<()>>) {
    threads.into_iter().for_each(|t| t.join().unwrap());
}

/// Subscribes a handler and has it stuck in event 0, until the gate is opened.
fn stick(bus: &EventBus) -> (Subscription, Notes, Gate) {
    let (seen, [entered, gate]) = (Notes::default(), <[Gate; 2]>::default());
    let (note, inside, shut) = (seen.handler(), entered.clone(), gate.clone());
    let subscription = bus.subscribe(move |number: &Number| {
        inside.open();
        shut.wait();
        note(number);
    });
    publish(bus, 0..1);
    entered.wait();
    (subscription, seen, gate)
}

#[derive(Debug)]
struct FollowUp(u32);
impl Event for FollowUp {}

/// Each `Number` leads to a `FollowUp`, which is noted.
fn chain(bus: &EventBus) -> Notes {
    let (seen, weak) = (Notes::default(), bus.downgrade());
    let noted = seen.clone();
    bus.subscribe(move |number: &Number| weak.publish(FollowUp(number.0)).unwrap())
        .detach();
    bus.subscribe(move |next: &FollowUp| {
        dawdle(20);
        noted.push(next.0);
    })
    .detach();
    seen
}
