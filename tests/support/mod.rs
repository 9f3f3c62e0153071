//! What every test binary waits with. Nothing here sleeps, and every wait has a deadline.
#![allow(dead_code, reason = "each test binary uses its own part")]

use std::sync::{Arc, Condvar, Mutex, mpsc};
use std::time::{Duration, Instant};
use std::{panic, thread};

/// Far longer than any healthy step: reaching it means a hang.
pub const LONG: Duration = Duration::from_secs(30);

/// Runs `test`, and fails if it hangs.
pub fn within_deadline(test: impl FnOnce() + Send + 'static) {
    let (alive, ended) = mpsc::channel::<()>();
    let name = thread::current().name().unwrap_or("test").to_owned();
    let running = thread::Builder::new().name(name).spawn(move || {
        let _alive = alive;
        test();
    });
    let outcome = ended.recv_timeout(4 * LONG);
    assert_ne!(outcome, Err(mpsc::RecvTimeoutError::Timeout), "it hung");
    if let Err(panic) = running.unwrap().join() {
        panic::resume_unwind(panic);
    }
}

/// Waits for a state that no latch can announce, such as a statistic.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < LONG, "never happened: {what}");
        thread::yield_now();
    }
}

/// A shared list that handlers append to and a test waits on.
pub struct Seen<T>(Arc<(Mutex<Vec<T>>, Condvar)>);

impl<T: Clone> Seen<T> {
    pub fn new() -> Self {
        Self(Arc::default())
    }

    pub fn push(&self, value: T) {
        self.0.0.lock().unwrap().push(value);
        self.0.1.notify_all();
    }

    pub fn get(&self) -> Vec<T> {
        self.0.0.lock().unwrap().clone()
    }

    /// Everything so far, once that is at least `count` values.
    #[track_caller]
    pub fn wait_for(&self, count: usize) -> Vec<T> {
        let (values, grew) = &*self.0;
        let short = |values: &mut Vec<T>| values.len() < count;
        let waited = grew.wait_timeout_while(values.lock().unwrap(), LONG, short);
        let values = waited.unwrap().0.clone();
        assert!(values.len() >= count, "got {} of {count}", values.len());
        values
    }
}

impl<T> Clone for Seen<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

/// A gate that opens once and stays open.
#[derive(Clone)]
pub struct Latch(Seen<()>);

impl Latch {
    pub fn new() -> Self {
        Self(Seen::new())
    }

    pub fn open(&self) {
        if !self.is_open() {
            self.0.push(());
        }
    }

    pub fn is_open(&self) -> bool {
        !self.0.get().is_empty()
    }

    #[track_caller]
    pub fn wait(&self) {
        self.0.wait_for(1);
    }
}
