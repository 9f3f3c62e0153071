//! How `flush` knows that work is done.
//!
//! Every batch holds the epoch that its events were published in, and a handler's follow-up events
//! inherit it. A flush starts a new epoch, and waits until nothing holds an older one.

use std::collections::BTreeMap;
use std::mem;
use std::sync::{Arc, Weak};

use crate::runtime::sync::Mutex;
use crate::runtime::sync::atomic::{AtomicU64, Ordering};
use crate::runtime::wait::{Listener, Signal};

pub(crate) struct Epochs {
    current_id: AtomicU64,
    state: Mutex<State>,
    ended: Signal,
}

struct State {
    current: Arc<Epoch>,
    older: BTreeMap<u64, Weak<Epoch>>,
}

pub(crate) struct Epoch {
    pub(crate) id: u64,
    owner: Weak<Epochs>,
    _parent: Option<Arc<Epoch>>,
}

impl Epoch {
    /// A hold on this epoch with a count of its own, so that cloning it contends with nobody.
    pub(super) fn branch(self: Arc<Self>) -> Arc<Self> {
        Arc::new(Self {
            id: self.id,
            owner: Weak::new(),
            _parent: Some(self),
        })
    }
}

impl Drop for Epoch {
    fn drop(&mut self) {
        if let Some(epochs) = self.owner.upgrade() {
            epochs.state.lock().older.remove(&self.id);
            epochs.ended.notify();
        }
    }
}

impl Epochs {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new_cyclic(|owner| {
            let current = Arc::new(Epoch {
                id: 1,
                owner: owner.clone(),
                _parent: None,
            });
            let state = Mutex::new(State {
                current,
                older: BTreeMap::new(),
            });
            Self {
                current_id: AtomicU64::new(1),
                state,
                ended: Signal::default(),
            }
        })
    }

    /// The epoch of a publish: the `inherited` one or, if that is 0, the current one.
    #[inline(always)]
    pub(crate) fn resolve(&self, inherited: u64) -> u64 {
        // Relaxed: a publish that must follow a flush is ordered after it by its own thread.
        if inherited == 0 {
            self.current_id.load(Ordering::Relaxed)
        } else {
            inherited
        }
    }

    /// A hold on epoch `id` or, if that is over, on the current one.
    pub(crate) fn hold(&self, id: u64) -> Arc<Epoch> {
        let state = self.state.lock();
        state
            .older
            .get(&id)
            .and_then(Weak::upgrade)
            .unwrap_or_else(|| state.current.clone())
    }

    /// Starts a new epoch, and returns the one before.
    pub(crate) fn advance(self: &Arc<Self>) -> u64 {
        let mut state = self.state.lock();
        let id = state.current.id + 1;
        let next = Arc::new(Epoch {
            id,
            owner: Arc::downgrade(self),
            _parent: None,
        });
        let last = mem::replace(&mut state.current, next);
        state.older.insert(last.id, Arc::downgrade(&last));
        self.current_id.store(id, Ordering::Relaxed);
        drop(state);
        last.id
    }

    /// Ready when epoch `id` and all before it are over.
    pub(crate) async fn past(&self, id: u64) {
        loop {
            let ended = Listener::new(&self.ended);
            if self.state.lock().older.range(..=id).next().is_none() {
                return;
            }
            ended.await;
        }
    }
}
