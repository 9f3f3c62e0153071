//! Deadlines. A thread that polls a future itself also keeps its time; for pools and runtimes one
//! timer thread does, and only while a deadline is pending.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::pin::Pin;
// The timer thread outlives any one run of a model checker, so it does not use the shim.
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use crate::runtime::sync::thread_local;
use crate::runtime::time::Instant;

/// How long the timer thread stays for another deadline.
const LINGER: Duration = Duration::from_millis(50);

#[derive(Clone, Copy)]
struct Keeper {
    waker: *const (),
    due: Option<Instant>,
}

thread_local! {
    static KEEPER: Cell<Option<Keeper>> = const { Cell::new(None) };
}

/// Runs `poll`, and returns the earliest deadline set for `waker`. The caller must poll again then.
pub(crate) fn keeping_time<T>(waker: &Waker, poll: impl FnOnce() -> T) -> (T, Option<Instant>) {
    struct Restore(Option<Keeper>);
    impl Drop for Restore {
        fn drop(&mut self) {
            KEEPER.with(|keeper| keeper.set(self.0));
        }
    }
    let this = Keeper {
        waker: waker.data(),
        due: None,
    };
    let _outer = Restore(KEEPER.with(|keeper| keeper.replace(Some(this))));
    let output = poll();
    (output, KEEPER.with(Cell::get).and_then(|keeper| keeper.due))
}

/// Ready at `due`; never, if that is `None`.
pub(crate) fn sleep_until(due: Option<Instant>) -> Sleep {
    Sleep { due, ticket: None }
}

#[derive(Debug)]
pub(crate) struct Sleep {
    due: Option<Instant>,
    ticket: Option<u64>,
}

impl Sleep {
    fn leave(&mut self) {
        if let Some(entry) = self.due.zip(self.ticket.take()) {
            let _dropped_unlocked = timers().pending.remove(&entry);
        }
    }
}

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        self.leave();
        let Some(due) = self.due else {
            return Poll::Pending;
        };
        if Instant::now() >= due {
            return Poll::Ready(());
        }
        match KEEPER.with(Cell::get) {
            Some(keeper) if keeper.waker == cx.waker().data() => {
                let due = Some(keeper.due.map_or(due, |other| other.min(due)));
                KEEPER.with(|cell| cell.set(Some(Keeper { due, ..keeper })));
            }
            _ => self.ticket = Some(schedule(due, cx.waker())),
        }
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        self.leave();
    }
}

struct Timers {
    pending: BTreeMap<(Instant, u64), Waker>,
    tickets: u64,
    /// When the timer thread next looks, if it runs.
    looks_at: Option<Instant>,
}

static TIMERS: Mutex<Timers> = Mutex::new(Timers {
    pending: BTreeMap::new(),
    tickets: 0,
    looks_at: None,
});
static SOONER: Condvar = Condvar::new();

fn timers() -> MutexGuard<'static, Timers> {
    TIMERS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Has the timer thread wake `waker` at `due`, or at once. It cannot be cancelled.
pub(crate) fn wake_at(due: Instant, waker: &Waker) {
    schedule(due, waker);
}

fn schedule(due: Instant, waker: &Waker) -> u64 {
    let stored = waker.clone();
    let mut timers = timers();
    timers.tickets += 1;
    let ticket = timers.tickets;
    timers.pending.insert((due, ticket), stored);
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
