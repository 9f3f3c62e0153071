//! How `flush` knows that work is done.
//!
//! Unfinished work holds the epoch that it was published in, and a handler's follow-up events
//! inherit it. A flush starts a new epoch, and waits until nothing holds an older one.

use std::collections::VecDeque;
use std::mem;
use std::sync::{Arc, Weak};

use crate::runtime::lease::{Leased, Threads};
use crate::runtime::sync::Mutex;
use crate::runtime::sync::atomic::{AtomicU64, Ordering};
use crate::runtime::wait::{Listener, Signal};
use crate::worker::ThreadState;

pub(crate) struct Epochs {
    current_id: AtomicU64,
    /// The current epoch, for a thread that must hold it with no atomic step.
    pub(crate) leased: Leased<Epoch, ThreadState>,
    state: Mutex<State>,
    ended: Signal,
}

struct State {
    current: Arc<Epoch>,
    /// Those that are still held, oldest first.
    older: VecDeque<(u64, Weak<Epoch>)>,
}

impl State {
    fn position(&self, id: u64) -> Option<usize> {
        self.older.binary_search_by_key(&id, |(id, _)| *id).ok()
    }
}

/// Dropping the last hold on one wakes a flush, so that must not happen under a lock.
pub(crate) struct Epoch {
    pub(crate) id: u64,
    owner: Weak<Epochs>,
}

impl Drop for Epoch {
    fn drop(&mut self) {
        if let Some(epochs) = self.owner.upgrade() {
            let mut state = epochs.state.lock();
            if let Some(at) = state.position(self.id) {
                state.older.remove(at);
            }
            drop(state);
            epochs.ended.notify();
        }
    }
}

impl Epochs {
    pub(crate) fn new(threads: &Arc<Threads<ThreadState>>) -> Arc<Self> {
        Arc::new_cyclic(|owner| {
            let owner = owner.clone();
            let (current, older) = (Arc::new(Epoch { id: 1, owner }), VecDeque::new());
            let leased = Leased::empty(threads);
            leased.replace(Some(current.clone()));
            Self {
                current_id: AtomicU64::new(1),
                leased,
                state: Mutex::new(State { current, older }),
                ended: Signal::default(),
            }
        })
    }

    pub(crate) fn current_id(&self) -> u64 {
        self.current_id.load(Ordering::Acquire)
    }

    /// A hold on epoch `id` or, if that is 0 or is over, on the current one.
    pub(crate) fn hold(&self, id: u64) -> Arc<Epoch> {
        let state = self.state.lock();
        let older = state
            .position(id)
            .and_then(|at| state.older[at].1.upgrade());
        older.unwrap_or_else(|| state.current.clone())
    }

    /// Starts a new epoch, and returns a hold on the one before.
    pub(crate) fn advance(self: &Arc<Self>, threads: &Threads<ThreadState>) -> Arc<Epoch> {
        let mut state = self.state.lock();
        let (id, owner) = (state.current.id + 1, Arc::downgrade(self));
        let last = mem::replace(&mut state.current, Arc::new(Epoch { id, owner }));
        state.older.push_back((last.id, Arc::downgrade(&last)));
        self.leased.replace(Some(state.current.clone()));
        self.current_id.store(id, Ordering::Release);
        drop(state);
        threads.collect();
        last
    }

    /// Ready when epoch `id` and all before it are over.
    pub(crate) async fn past(&self, id: u64) {
        loop {
            let ended = Listener::new(&self.ended);
            let oldest = self.state.lock().older.front().map(|(oldest, _)| *oldest);
            if oldest.is_none_or(|oldest| oldest > id) {
                return;
            }
            ended.await;
        }
    }
}
