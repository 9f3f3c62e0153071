//! Retention by age.
//!
//! An alarm on the shared timer takes old segments out of their partition. Dropping their events
//! is user code, which may be slow, so a second thread does that.

use std::collections::VecDeque;
// As with the timer, the thread outlives any one run of a model checker.
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::task::{Wake, Waker};
use std::time::Duration;

use super::partition::{NEVER, Partition, Segment};
use crate::runtime::time::Instant;
use crate::runtime::unwind::discard;
use crate::runtime::wait;
use crate::store::Timestamp;

const SHORTEST_WAIT: Duration = Duration::from_millis(1);
/// An alarm cannot be cancelled, so it must not outlive its topic by long.
const LONGEST_WAIT: Duration = Duration::from_secs(60);
/// With no timer thread, publishers remove old records, at most this often.
const RETRY_NANOS: u64 = 1_000_000_000;
/// How long the thread that drops events stays for more.
const LINGER: Duration = Duration::from_millis(50);

impl<E: Send + Sync + 'static> Partition<E> {
    /// Takes out the segments whose newest record is too old, and sets an alarm for the next.
    #[cold]
    pub(super) fn expire(self: &Arc<Self>) -> Vec<Segment<E>> {
        let mut tail = self.tail.lock();
        (tail.expire_at, tail.alarms) = (NEVER, tail.alarms + 1);
        let Some(age) = tail.limits.age else {
            return Vec::new();
        };
        let nanos = u64::try_from(age.as_nanos()).unwrap_or(u64::MAX);
        let cutoff = Timestamp(Timestamp::now().0.saturating_sub(nanos));
        let mut segments = self.segments.lock();
        // A trickle of records would otherwise keep the open segment alive for very long.
        let last = segments.list.back();
        if last.is_some_and(|last| last.oldest() <= cutoff) {
            tail.open = None;
        }
        let expired = segments.list.partition_point(|old| old.newest() <= cutoff);
        let removed = (0..expired).filter_map(|_| segments.pop()).collect();
        let Some(next) = segments.list.front().map(Segment::newest) else {
            tail.expire_at = Timestamp::default();
            return removed;
        };
        let number = tail.alarms;
        drop((segments, tail));

        let wait = Duration::from_nanos(next.0 - cutoff.0).clamp(SHORTEST_WAIT, LONGEST_WAIT);
        let (partition, due) = (Arc::downgrade(self), Instant::now() + wait);
        let alarm = Alarm {
            partition,
            number,
            due,
        };
        wait::wake_at(due, &Waker::from(Arc::new(alarm)));
        removed
    }
}

struct Alarm<E> {
    partition: Weak<Partition<E>>,
    number: u64,
    due: Instant,
}

impl<E: Send + Sync + 'static> Wake for Alarm<E> {
    fn wake(self: Arc<Self>) {
        let Some(partition) = self.partition.upgrade() else {
            return;
        };
        let mut tail = partition.tail.lock();
        let is_current = tail.alarms == self.number;
        // The timer wakes at once if it cannot start its thread. Setting another alarm would recurse.
        let is_early = Instant::now() < self.due;
        if is_current && is_early {
            tail.expire_at = Timestamp(Timestamp::now().0.saturating_add(RETRY_NANOS));
        }
        drop(tail);
        let removed = match is_current && !is_early {
            true => partition.expire(),
            false => Vec::new(),
        };
        // The topic may have been dropped meanwhile, which leaves all its events to us.
        let last_owned = Arc::into_inner(partition);
        if !removed.is_empty() || last_owned.is_some() {
            drop_elsewhere(Box::new((removed, last_owned)));
        }
    }
}

struct Expired {
    queue: VecDeque<Box<dyn Send>>,
    has_thread: bool,
}

static EXPIRED: Mutex<Expired> = Mutex::new(Expired {
    queue: VecDeque::new(),
    has_thread: false,
});
static MORE: Condvar = Condvar::new();

fn expired() -> MutexGuard<'static, Expired> {
    EXPIRED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// If no thread can start, the events wait until a later call can start one.
fn drop_elsewhere(events: Box<dyn Send>) {
    let mut expired = expired();
    expired.queue.push_back(events);
    if !expired.has_thread {
        let thread = std::thread::Builder::new().name("typebus-expiry".into());
        expired.has_thread = thread.spawn(drop_expired).is_ok();
    }
    MORE.notify_one();
}

fn drop_expired() {
    loop {
        let waited = MORE.wait_timeout_while(expired(), LINGER, |it| it.queue.is_empty());
        let mut expired = waited.unwrap_or_else(PoisonError::into_inner).0;
        let Some(events) = expired.queue.pop_front() else {
            expired.has_thread = false;
            return;
        };
        drop(expired);
        discard(events);
    }
}
