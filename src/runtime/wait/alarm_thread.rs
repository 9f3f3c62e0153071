//! Wakes tasks at their deadlines, from one thread that runs only while a deadline is pending.

use std::collections::BTreeMap;
// The timer thread outlives any one run of a model checker, so it does not use the shim.
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::task::Waker;
use std::time::Duration;

use crate::runtime::time::Instant;

/// How long the timer thread stays for another deadline.
const LINGER: Duration = Duration::from_millis(50);

const RECENT: usize = 64;

/// A deadline and its ticket.
type Timer = (Instant, u64);

struct Timers {
    pending: BTreeMap<Timer, Waker>,
    /// The newest, by ticket. Most timeouts are cancelled at once, and then are never sorted.
    recent: [Option<(Timer, Waker)>; RECENT],
    tickets: u64,
    /// When the timer thread next looks, if it runs.
    looks_at: Option<Instant>,
}

static TIMERS: Mutex<Timers> = Mutex::new(Timers {
    pending: BTreeMap::new(),
    recent: [const { None }; RECENT],
    tickets: 0,
    looks_at: None,
});
static SOONER: Condvar = Condvar::new();

fn timers() -> MutexGuard<'static, Timers> {
    TIMERS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn cancel(due: Instant, ticket: u64) {
    let mut timers = timers();
    let recent = timers.recent[ticket as usize % RECENT].take_if(|((_, own), _)| *own == ticket);
    let _dropped_unlocked = match recent {
        Some((_, waker)) => Some(waker),
        None => timers.pending.remove(&(due, ticket)),
    };
    drop(timers);
}

/// Returns a ticket to cancel it with.
pub(super) fn schedule(due: Instant, waker: &Waker) -> u64 {
    let stored = waker.clone();
    let mut timers = timers();
    timers.tickets += 1;
    let ticket = timers.tickets;
    if let Some((older, waker)) =
        timers.recent[ticket as usize % RECENT].replace(((due, ticket), stored))
    {
        timers.pending.insert(older, waker);
    }
    match timers.looks_at {
        Some(then) if then <= due => {}
        Some(_) => SOONER.notify_one(),
        None if std::thread::Builder::new()
            .name("typebus-timer".into())
            .spawn(run)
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
    let mut state = timers();
    let mut lingered = false;
    loop {
        let Timers {
            pending, recent, ..
        } = &mut *state;
        pending.extend(recent.iter_mut().filter_map(Option::take));
        let now = Instant::now();
        let next = match state.pending.first_entry() {
            Some(first) if first.key().0 <= now => {
                let waker = first.remove();
                drop(state);
                super::wake(waker);
                (state, lingered) = (timers(), false);
                continue;
            }
            Some(first) => Some(first.key().0),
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
