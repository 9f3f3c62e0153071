//! What a shutdown must clear up after its workers: their threads, and turns that nobody will run.

use std::mem;
use std::sync::{Arc, Weak};

use crate::runtime::sync::{Mutex, spawn_named, thread};
use crate::runtime::time::Instant;
use crate::runtime::wait::{self, Hold, Listener, Signal};

/// Somewhere that turns wait which may never be run, such as a pump whose loop has ended.
pub(crate) trait TurnQueue: Send + Sync {
    fn drop_turns_of(&self, owner: &Arc<WorkerThreads>);
}

/// The threads that were started for one bus or broker.
#[derive(Debug, Default)]
pub(crate) struct WorkerThreads {
    state: Mutex<State>,
    all_ended: Signal,
}

#[derive(Debug, Default)]
struct State {
    active: usize,
    handles: Vec<thread::JoinHandle<()>>,
    turn_queues: Vec<Weak<dyn TurnQueue>>,
    dismissed: bool,
}

/// A worker's use of one of these threads. Shutdown waits until it is dropped.
pub(crate) struct ActiveThread(pub(crate) Arc<WorkerThreads>);

impl Drop for ActiveThread {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.active -= 1;
        if state.active == 0 {
            drop(state);
            self.0.all_ended.notify();
        }
    }
}

impl WorkerThreads {
    pub(crate) fn activate(self: &Arc<Self>) -> ActiveThread {
        self.state.lock().active += 1;
        ActiveThread(self.clone())
    }

    /// Takes threads that end as soon as their workers do.
    pub(crate) fn adopt(&self, handles: impl IntoIterator<Item = thread::JoinHandle<()>>) {
        let mut state = self.state.lock();
        // An ended thread keeps its stack until its handle goes.
        if state.handles.len() >= 2 * state.active + 16 {
            state.handles.retain(|handle| !thread::is_finished(handle));
        }
        state.handles.extend(handles);
    }

    pub(crate) fn uses(&self, queue: Weak<dyn TurnQueue>) {
        let queues = &mut self.state.lock().turn_queues;
        queues.retain(|known| known.strong_count() > 0 && !known.ptr_eq(&queue));
        queues.push(queue);
    }

    /// Ends the workers whose turns are waiting in a `TurnQueue`, and those that come to one later.
    pub(crate) fn dismiss(self: &Arc<Self>) {
        let mut state = self.state.lock();
        state.dismissed = true;
        let queues = mem::take(&mut state.turn_queues);
        drop(state);
        queues
            .iter()
            .filter_map(Weak::upgrade)
            .for_each(|queue| queue.drop_turns_of(self));
    }

    pub(crate) fn is_dismissed(&self) -> bool {
        self.state.lock().dismissed
    }

    /// Ready when no thread has work left.
    pub(crate) async fn finished(&self) {
        loop {
            let all_ended = Listener::new(&self.all_ended);
            if self.state.lock().active == 0 {
                return;
            }
            all_ended.await;
        }
    }

    /// Joins the threads, or leaves them at the deadline. Call it after `finished`.
    ///
    /// A thread ends only when its thread-locals have been dropped, which is user code, and `join`
    /// has no timeout. So another thread does the joining.
    pub(crate) async fn join(&self, deadline: Option<Instant>) {
        let mut handles = mem::take(&mut self.state.lock().handles);
        handles.retain(|handle| handle.thread().id() != thread::current().id());
        if handles.is_empty() {
            return;
        }
        let (hold, joined) = Hold::new();
        let join_all = move || {
            let _hold = hold;
            handles.into_iter().for_each(|handle| drop(handle.join()));
        };
        let joiner = spawn_named("typebus shutdown", Box::new(join_all));
        if let (Some(()), Ok(joiner)) = (wait::until(deadline, joined.opened()).await, joiner) {
            let _ = joiner.join();
        }
    }
}
