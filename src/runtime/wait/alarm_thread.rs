//! Wakes tasks at their deadlines, from one thread that runs only while a deadline is pending.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
// The timer thread outlives any one run of a model checker, so it does not use the shim.
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::task::Waker;
use std::time::Duration;

use crate::runtime::id_map::IdMap;
use crate::runtime::time::Instant;

/// How long the timer thread stays for another deadline.
const LINGER: Duration = Duration::from_millis(50);

struct Timers {
    /// By ticket. Only the timer thread sorts them, since most timeouts are cancelled before it looks.
    pending: IdMap<(Instant, Waker)>,
    tickets: u64,
    /// When the timer thread next looks, if it runs.
    looks_at: Option<Instant>,
}

static TIMERS: Mutex<Timers> = Mutex::new(Timers {
    pending: IdMap::new(),
    tickets: 0,
    looks_at: None,
});
static SOONER: Condvar = Condvar::new();

fn timers() -> MutexGuard<'static, Timers> {
    TIMERS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn cancel(ticket: u64) {
    let _dropped_unlocked = timers().pending.remove(ticket);
}

/// Returns a ticket to cancel it with.
pub(super) fn schedule(due: Instant, waker: &Waker) -> u64 {
    let stored = waker.clone();
    let mut timers = timers();
    timers.tickets += 1;
    let ticket = timers.tickets;
    timers.pending.get_or_insert(ticket, (due, stored));
    match timers.looks_at {
        Some(then) if then <= due => {}
        Some(_) => SOONER.notify_one(),
        None if std::thread::Builder::new()
            .name("typebus-timer".into())
            .spawn(Box::new(run) as Box<dyn FnOnce() + Send>)
            .is_ok() =>
        {
            timers.looks_at = Some(due);
        }
        // With no thread to be had, polling is the only way to keep the deadline.
        None => {
            drop(timers);
            waker.wake_by_ref();
        }
    }
    ticket
}

fn run() {
    // Deadlines with their tickets, the soonest on top. Some of them have been cancelled.
    let mut sorted = BinaryHeap::new();
    let (mut state, mut first_unsorted, mut lingered) = (timers(), 0, false);
    loop {
        if sorted.len() > 2 * state.pending.len() {
            sorted.clear();
            first_unsorted = 0;
        }
        for (ticket, (due, _)) in state.pending.iter_from(first_unsorted) {
            sorted.push(Reverse((*due, ticket)));
        }
        first_unsorted = state.tickets + 1;
        let now = Instant::now();
        let next = match sorted.peek() {
            Some(&Reverse((due, ticket))) if due <= now || state.pending.get(ticket).is_none() => {
                sorted.pop();
                if let Some((_, waker)) = state.pending.remove(ticket) {
                    drop(state);
                    super::wake(waker);
                    (state, lingered) = (timers(), false);
                }
                continue;
            }
            Some(&Reverse((due, _))) => Some(due),
            None if lingered => break state.looks_at = None,
            None => None,
        };
        lingered = next.is_none();
        // A cancelled deadline tells nobody, so a far one must not keep the thread for long.
        let next = next.map_or(now + LINGER, |due| due.min(now + 20 * LINGER));
        state.looks_at = Some(next);
        let woken = SOONER.wait_timeout(state, next - now);
        state = woken.unwrap_or_else(PoisonError::into_inner).0;
    }
}

#[cfg(all(test, not(shuttle)))]
mod tests {
    use std::sync::{Arc, mpsc};
    use std::task::Wake;

    use super::*;

    struct Tell(u64, mpsc::Sender<(u64, Instant)>);

    impl Wake for Tell {
        fn wake(self: Arc<Self>) {
            self.1.send((self.0, Instant::now())).unwrap();
        }
    }

    #[test]
    fn alarms_ring_once_and_not_early_among_many_that_are_cancelled() {
        let ((tell, told), start) = (mpsc::channel(), Instant::now());
        let due = |millis| start + Duration::from_millis(millis);
        let set = |millis| schedule(due(millis), &Arc::new(Tell(millis, tell.clone())).into());
        let ring = |millis| {
            let (rung, at) = told.recv_timeout(Duration::from_secs(60)).unwrap();
            assert!(rung == millis && at >= due(millis));
        };
        let far: Vec<_> = (0..100).map(|n| set(3_600_000 + n)).collect();
        let _ = [1, 50, 100].map(set);
        // By now the thread has sorted the far ones, and their going makes it sort the rest anew.
        ring(1);
        far.into_iter().for_each(cancel);
        ring(50);
        ring(100);
        drop(tell);
        let last = told.recv_timeout(Duration::from_secs(60));
        assert_eq!(last, Err(mpsc::RecvTimeoutError::Disconnected));
    }
}
