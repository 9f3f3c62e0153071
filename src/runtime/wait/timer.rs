//! Deadlines. A thread that polls a future itself also keeps its time; for pools and runtimes an
//! alarm does.

use std::cell::Cell;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::alarm;
use crate::runtime::sync::{HAS_THREADS, thread_local};
use crate::runtime::time::Instant;

#[derive(Clone, Copy)]
struct Keeper {
    waker: *const (),
    due: Option<Instant>,
    /// Deadlines up to this one count as past.
    skipped_to: Option<Instant>,
}

thread_local! {
    static KEEPER: Cell<Option<Keeper>> = const { Cell::new(None) };
}

/// Runs `poll`, and returns the earliest deadline set for `waker`. The caller must poll again then.
pub(crate) fn keeping_time<T>(waker: &Waker, poll: impl FnOnce() -> T) -> (T, Option<Instant>) {
    skipping_time(None, waker, poll)
}

/// As `keeping_time`, as if the time were `skipped_to` already. Only for a target with no threads.
pub(super) fn skipping_time<T>(
    skipped_to: Option<Instant>,
    waker: &Waker,
    poll: impl FnOnce() -> T,
) -> (T, Option<Instant>) {
    struct Restore(Option<Keeper>);
    impl Drop for Restore {
        fn drop(&mut self) {
            KEEPER.with(|keeper| keeper.set(self.0));
        }
    }
    let this = Keeper {
        waker: waker.data(),
        due: None,
        skipped_to,
    };
    let _outer = Restore(KEEPER.with(|keeper| keeper.replace(Some(this))));
    let output = poll();
    (output, KEEPER.with(Cell::get).and_then(|keeper| keeper.due))
}

/// The keeper of this task's time, if its thread is one.
#[inline]
fn keeper_of(cx: &Context<'_>) -> Option<Keeper> {
    let keeper = KEEPER.with(Cell::get);
    keeper.filter(|keeper| keeper.waker == cx.waker().data())
}

/// Whether a deadline of this task needs an alarm, because its thread does not keep the time.
#[inline]
pub(crate) fn needs_alarm(cx: &Context<'_>) -> bool {
    keeper_of(cx).is_none()
}

/// Ready at `due`; never, if that is `None`.
pub(crate) fn sleep_until(due: Option<Instant>) -> Sleep {
    Sleep {
        due,
        ticket: None,
        skips_first_clock_read: false,
    }
}

/// Ready after `time`, which counts from this call.
#[inline]
pub(crate) fn sleep(time: Duration) -> Sleep {
    Sleep {
        due: super::deadline(time),
        ticket: None,
        skips_first_clock_read: !time.is_zero(),
    }
}

#[derive(Debug)]
pub(crate) struct Sleep {
    due: Option<Instant>,
    ticket: Option<u64>,
    /// Whether `due` was ahead a moment ago, so that the first poll need not read the clock. If it has
    /// passed since, the task is woken at once.
    skips_first_clock_read: bool,
}

impl Sleep {
    #[inline]
    fn leave(&mut self) {
        if let Some(ticket) = self.ticket.take() {
            alarm::cancel(ticket);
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
        if !std::mem::take(&mut self.skips_first_clock_read) && Instant::now() >= due {
            return Poll::Ready(());
        }
        match keeper_of(cx) {
            Some(keeper) => {
                if !HAS_THREADS && Some(due) <= keeper.skipped_to {
                    return Poll::Ready(());
                }
                let due = Some(keeper.due.map_or(due, |other| other.min(due)));
                KEEPER.with(|cell| cell.set(Some(Keeper { due, ..keeper })));
            }
            None => self.ticket = Some(alarm::schedule(due, cx.waker())),
        }
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        self.leave();
    }
}

/// Has an alarm wake `waker` at `due`, or at once. It cannot be cancelled.
pub(crate) fn wake_at(due: Instant, waker: &Waker) {
    alarm::schedule(due, waker);
}
