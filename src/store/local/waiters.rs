//! Waking those who wait for a topic, at a cost that does not grow with their number.
//!
//! A listener registers and then looks at the state again; a notifier changes the state and then
//! looks at `armed`. Each has a fence between its two steps, so at least one sees the other's
//! first step, and no wake-up is lost.

use std::collections::HashMap;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Wake, Waker};

use smallvec::SmallVec;

use crate::runtime::sync::atomic::Ordering::{Relaxed, SeqCst};
use crate::runtime::sync::atomic::{AtomicBool, fence};
use crate::runtime::sync::{Mutex, MutexGuard};
use crate::runtime::time::Instant;
use crate::runtime::wait;

#[derive(Default)]
pub(super) struct Waiters {
    armed: AtomicBool,
    /// By the address of each waker's data, so that listening twice takes one place.
    waiting: Mutex<Waiting>,
}

type Waiting = HashMap<usize, SmallVec<[Waker; 1]>>;

/// A notifier wakes this many itself. It leaves more to the timer thread.
const FEW: usize = 2;

impl Waiters {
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

    /// Waits until `is_ready`. A wait that is dropped takes its waker with it.
    pub(super) async fn until(&self, is_ready: impl Fn() -> bool) {
        let mut listening = Listening(self, None);
        poll_fn(|cx| {
            if is_ready() {
                return Poll::Ready(());
            }
            let old = listening.1.replace(cx.waker().clone());
            if let Some(old) = old.filter(|old| old.data() != cx.waker().data()) {
                self.forget(&old);
            }
            self.listen(cx.waker());
            match is_ready() {
                true => Poll::Ready(()),
                false => Poll::Pending,
            }
        })
        .await;
    }

    pub(super) fn forget(&self, waker: &Waker) {
        let mut waiting = self.waiting.lock();
        let forgotten = waiting.remove(&waker.data().addr());
        // A `notify` walks the whole table, so it must not stay as large as it once was.
        if waiting.capacity() > 8 * (waiting.len() + 8) {
            waiting.shrink_to_fit();
        }
        drop(waiting);
        // A waker may listen for two sessions, and one of them may still need it.
        forgotten.into_iter().flatten().for_each(wait::wake);
    }

    #[inline]
    pub(super) fn notify(self: &Arc<Self>) {
        fence(SeqCst);
        if self.armed.load(Relaxed) {
            self.wake_or_delegate();
        }
    }

    #[cold]
    fn wake_or_delegate(self: &Arc<Self>) {
        let waiting = self.waiting.lock();
        if waiting.len() <= FEW {
            return self.wake_all(waiting);
        }
        let first = self.armed.swap(false, Relaxed);
        drop(waiting);
        if first {
            wait::wake_at(Instant::now(), &Waker::from(self.clone()));
        }
    }

    fn wake_all(&self, mut waiting: MutexGuard<'_, Waiting>) {
        self.armed.store(false, Relaxed);
        let woken: SmallVec<[Waker; FEW]> = waiting.drain().flat_map(|(_, alike)| alike).collect();
        drop(waiting);
        for waker in woken {
            wait::wake(waker);
        }
    }
}

/// The waker that one wait has registered.
struct Listening<'a>(&'a Waiters, Option<Waker>);

impl Drop for Listening<'_> {
    fn drop(&mut self) {
        if let Some(waker) = &self.1 {
            self.0.forget(waker);
        }
    }
}

impl Wake for Waiters {
    fn wake(self: Arc<Self>) {
        self.wake_all(self.waiting.lock());
    }
}
