//! Waking those who wait for a topic, at a cost that does not grow with their number.
//!
//! A listener registers and then looks at the state again; a notifier changes the state and then
//! looks at `armed`. Each has a fence between its two steps, so at least one sees the other's
//! first step, and no wake-up is lost.

use std::collections::HashMap;
use std::sync::Arc;
use std::task::{Wake, Waker};

use smallvec::SmallVec;

use crate::sync::Mutex;
use crate::sync::atomic::Ordering::{Relaxed, SeqCst};
use crate::sync::atomic::{AtomicBool, fence};

#[derive(Default)]
pub(super) struct Signal {
    armed: AtomicBool,
    /// By the address of each waker's data, so that listening twice takes one place.
    waiting: Mutex<HashMap<usize, SmallVec<[Waker; 1]>>>,
}

impl Signal {
    /// Has `waker` woken once, by the next `notify`. The caller must then look at the state again.
    pub(super) fn listen(&self, waker: &Waker) {
        let mut waiting = self.waiting.lock();
        let alike = waiting.entry(waker.data().addr()).or_default();
        if !alike.iter().any(|known| known.will_wake(waker)) {
            alike.push(waker.clone());
        }
        self.armed.store(true, Relaxed);
        drop(waiting);
        fence(SeqCst);
    }

    pub(super) fn forget(&self, waker: &Waker) {
        let forgotten = self.waiting.lock().remove(&waker.data().addr());
        // A waker may listen for two sessions, and one of them may still need it.
        forgotten.into_iter().flatten().for_each(Waker::wake);
    }

    #[inline]
    pub(super) fn notify(self: &Arc<Self>) {
        fence(SeqCst);
        if self.armed.load(Relaxed) {
            self.wake_by_ref();
        }
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        let mut waiting = self.waiting.lock();
        self.armed.store(false, Relaxed);
        let woken: SmallVec<[Waker; 4]> = waiting.drain().flat_map(|(_, alike)| alike).collect();
        drop(waiting);
        woken.into_iter().for_each(Waker::wake);
    }
}
