//! When a subscription lets others have its thread, and when it lets a batch grow.

use std::sync::Arc;
use std::time::Duration;

use crate::delivery::Stamp;
use crate::dispatch::Seat;
use crate::wait;

/// A batch below this size says that the subscriber is right behind the publisher.
const SMALL_BATCH: usize = 256;
/// About what it costs to put a thread to sleep and wake it.
const GATHER: Duration = Duration::from_micros(8);

pub(super) struct Pace {
    seat: Arc<Seat>,
    /// When progress was last marked, or the last wait ended.
    since: Stamp,
    pause_due: bool,
    small_batch: bool,
}

impl Pace {
    pub(super) fn new(seat: Arc<Seat>) -> Self {
        Self {
            seat,
            since: Stamp::now(),
            pause_due: false,
            small_batch: false,
        }
    }

    pub(super) fn resume(&mut self) {
        self.since = Stamp::now();
    }

    /// Counts a record, and returns whether to pause: when its turn is over, and every few
    /// milliseconds, so that even a slow handler's progress is marked often.
    #[inline]
    pub(super) fn count_record(&mut self) -> bool {
        self.seat.begin_events(1);
        self.pause_due = self.seat.allowance_left() == 0 || Stamp::now() != self.since;
        self.pause_due
    }

    pub(super) async fn share_thread(&mut self) {
        if std::mem::take(&mut self.pause_due) {
            if !self.seat.has_own_thread() {
                wait::yield_now().await;
            }
            self.resume();
        }
    }

    pub(super) fn fetched(&mut self, records: usize) {
        self.small_batch = records < SMALL_BATCH;
    }

    /// Reading each record as it is written, and being woken for it, would slow the publisher.
    pub(super) fn gather(&mut self) {
        if std::mem::take(&mut self.small_batch) {
            wait::linger(GATHER);
        }
    }
}
