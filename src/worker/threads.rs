//! What a shutdown must clear up after its workers.

use std::mem;
use std::sync::{Arc, Weak};

use crate::runtime::sync::{Mutex, thread};
use crate::runtime::wait::{Listener, Signal};

/// Somewhere that turns wait which may never be run, such as a pump whose loop has ended.
pub(crate) trait Depot: Send + Sync {
    fn drop_turns_of(&self, crew: &Arc<WorkerThreads>);
}

/// The threads that were started for one bus or broker.
#[derive(Debug, Default)]
pub(crate) struct WorkerThreads {
    state: Mutex<CrewState>,
    shift_ended: Signal,
}

#[derive(Debug, Default)]
struct CrewState {
    on_shift: usize,
    threads: Vec<thread::JoinHandle<()>>,
    depots: Vec<Weak<dyn Depot>>,
    dismissed: bool,
}

/// Work on one of the crew's threads that is not over.
pub(crate) struct Shift(pub(crate) Arc<WorkerThreads>);

impl Drop for Shift {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.on_shift -= 1;
        if state.on_shift == 0 {
            drop(state);
            self.0.shift_ended.notify();
        }
    }
}

impl WorkerThreads {
    pub(crate) fn enlist(self: &Arc<Self>) -> Shift {
        self.state.lock().on_shift += 1;
        Shift(self.clone())
    }

    /// Takes threads that end as soon as their shifts do.
    pub(crate) fn adopt(&self, threads: impl IntoIterator<Item = thread::JoinHandle<()>>) {
        let mut state = self.state.lock();
        // An ended thread keeps its stack until its handle goes.
        if state.threads.len() >= 2 * state.on_shift + 16 {
            state.threads.retain(|handle| !thread::is_finished(handle));
        }
        state.threads.extend(threads);
    }

    pub(crate) fn uses(&self, depot: Weak<dyn Depot>) {
        let depots = &mut self.state.lock().depots;
        depots.retain(|known| known.strong_count() > 0 && !known.ptr_eq(&depot));
        depots.push(depot);
    }

    /// Ends the workers that are waiting in a depot, and those that come to one later.
    pub(crate) fn dismiss(self: &Arc<Self>) {
        let mut state = self.state.lock();
        state.dismissed = true;
        let depots = mem::take(&mut state.depots);
        drop(state);
        depots
            .iter()
            .filter_map(Weak::upgrade)
            .for_each(|depot| depot.drop_turns_of(self));
    }

    pub(crate) fn is_dismissed(&self) -> bool {
        self.state.lock().dismissed
    }

    /// Ready when no thread has work left.
    pub(crate) async fn finished(&self) {
        loop {
            let shift_ended = Listener::new(&self.shift_ended);
            if self.state.lock().on_shift == 0 {
                return;
            }
            shift_ended.await;
        }
    }

    /// Joins the threads. Call it after `finished`, or it may wait for a handler.
    pub(crate) fn join(&self) {
        let threads = mem::take(&mut self.state.lock().threads);
        let me = thread::current().id();
        for thread in threads
            .into_iter()
            .filter(|thread| thread.thread().id() != me)
        {
            let _ = thread.join();
        }
    }
}
