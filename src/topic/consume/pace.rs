//! When a subscription lets others have its thread, and when it lets a batch grow.

use std::sync::Arc;
use std::time::Duration;

use crate::runtime::wait;
use crate::worker::Stamp;
use crate::worker::WorkerStatus;

/// A batch below this size says that the subscriber is right behind the publisher.
const SMALL_BATCH: usize = 256;
/// About what it costs to put a thread to sleep and wake it.
const GATHER: Duration = Duration::from_micros(8);

pub(crate) struct Pace {
    status: Arc<WorkerStatus>,
    /// When progress was last marked, or the last wait ended.
    since: Stamp,
    pause_due: bool,
    small_batch: bool,
}

impl Pace {
    pub(crate) fn new(status: Arc<WorkerStatus>) -> Self {
        Self {
            status,
            since: Stamp::now(),
            pause_due: false,
            small_batch: false,
        }
    }

    pub(crate) fn resume(&mut self) {
        self.since = Stamp::now();
    }

    /// Counts a record, and returns whether to pause: when its turn is over, and every few
    /// milliseconds, so that even a slow handler's progress is marked often.
    #[inline]
    pub(crate) fn count_record(&mut self) -> bool {
        self.status.begin_events(1);
        self.pause_due = self.status.allowance_left() == 0 || Stamp::now() != self.since;
        self.pause_due
    }

    pub(crate) async fn share_thread(&mut self) {
        if std::mem::take(&mut self.pause_due) {
            if !self.status.has_own_thread() {
                wait::yield_now().await;
            }
            self.resume();
        }
    }

    pub(crate) fn fetched(&mut self, records: usize) {
        self.small_batch = records < SMALL_BATCH;
    }

    /// Reading each record as it is written, and being woken for it, would slow the publisher.
    pub(crate) fn gather(&mut self) {
        if std::mem::take(&mut self.small_batch) {
            wait::linger(GATHER);
        }
    }
}
