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
    /// The clock, and the seat's count of events, when this turn began.
    turn: (Stamp, u64),
    turn_over: bool,
    small_batch: bool,
}

impl Pace {
    pub(super) fn new(seat: Arc<Seat>) -> Self {
        Self {
            seat,
            turn: (Stamp::now(), 0),
            turn_over: false,
            small_batch: false,
        }
    }

    pub(super) fn begin_turn(&mut self) {
        self.turn = (Stamp::now(), self.seat.begun());
    }

    /// Counts a record, and returns whether the turn is over. A turn lasts a few milliseconds, so
    /// even a slow handler's progress is marked often.
    #[inline]
    pub(super) fn count_record(&mut self) -> bool {
        self.seat.begin_event();
        let (began, before) = self.turn;
        self.turn_over =
            self.seat.begun() - before >= u64::from(self.seat.allowance()) || Stamp::now() != began;
        self.turn_over
    }

    pub(super) async fn share_thread(&mut self) {
        if std::mem::take(&mut self.turn_over) {
            if !self.seat.has_own_thread() {
                wait::yield_now().await;
            }
            self.begin_turn();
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
