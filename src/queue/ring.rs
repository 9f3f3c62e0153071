//! A way into a lane that takes no lock: publishers claim preallocated cells with one atomic step.
//!
//! The ring is *open* or *frozen*. While it is open, every event that it takes has the same readers
//! and the same epoch, there is room for it, and no reader sleeps. Whoever would change one of those
//! holds the lane's lock and freezes the ring first, which sends publishers to the lock as well. The
//! next publish that finds all in order opens it again.

use std::sync::Arc;

use crossbeam::utils::CachePadded;

use super::Epoch;
use crate::event::{Cells, Collector, Parcel};
use crate::runtime::sync::Pause;
use crate::runtime::sync::atomic::{AtomicU64, Ordering};

const FROZEN: u64 = 1 << 63;

/// The publishers' end.
pub(super) struct Ring {
    cells: Cells,
    /// The next position to claim, and `FROZEN`.
    tail: CachePadded<AtomicU64>,
    /// Positions below this have room.
    limit: AtomicU64,
    epoch_id: AtomicU64,
    readers: AtomicU64,
}

/// The readers' end, kept under the lane's lock.
pub(super) struct Outlet {
    collector: Collector,
    pub(super) is_open: bool,
    /// The epoch of the events in the ring. It is let go at each flush.
    pub(super) epoch: Option<Arc<Epoch>>,
}

impl Outlet {
    /// The position of the next event.
    pub(super) fn head(&self) -> u64 {
        self.collector.position()
    }
}

pub(super) struct Claim<'a> {
    ring: &'a Ring,
    position: u64,
    readers: u64,
}

impl Claim<'_> {
    /// Returns how many will read the event.
    #[inline(always)]
    pub(super) fn fill(self, parcel: Parcel) -> u64 {
        self.ring.cells.put(self.position, parcel);
        self.readers
    }
}

impl Ring {
    pub(super) fn new(capacity: usize) -> (Self, Outlet) {
        let (cells, collector) = Cells::new(capacity);
        let [limit, epoch_id, readers] = [0; 3].map(AtomicU64::new);
        let ring = Self {
            cells,
            tail: CachePadded::new(AtomicU64::new(FROZEN)),
            limit,
            epoch_id,
            readers,
        };
        (
            ring,
            Outlet {
                collector,
                is_open: false,
                epoch: None,
            },
        )
    }

    /// Claims the next cell, if the ring is open for this epoch and has room.
    #[inline(always)]
    pub(super) fn claim(&self, epoch_id: u64) -> Option<Claim<'_>> {
        // Acquire: pairs with the store in `open`.
        let mut position = self.tail.load(Ordering::Acquire);
        loop {
            // A frozen position is above every limit. Acquire: the cell has been emptied.
            if position >= self.limit.load(Ordering::Acquire)
                || epoch_id != self.epoch_id.load(Ordering::Relaxed)
            {
                return None;
            }
            let readers = self.readers.load(Ordering::Relaxed);
            // `open` skips a position, so success shows that the ring was not frozen since the load.
            match self.tail.compare_exchange(
                position,
                position + 1,
                Ordering::AcqRel,
                Ordering::Acquire,
            ) {
                Ok(_) => {
                    return Some(Claim {
                        ring: self,
                        position,
                        readers,
                    });
                }
                Err(now) => position = now,
            }
        }
    }

    #[inline]
    pub(super) fn is_filled(&self, position: u64) -> bool {
        self.cells.is_filled(position)
    }

    /// Hands `sink` every event that is complete.
    pub(super) fn drain(&self, outlet: &mut Outlet, mut sink: impl FnMut(Parcel, &Arc<Epoch>)) {
        let Some(epoch) = &outlet.epoch else { return };
        while let Some(parcel) = outlet.collector.take() {
            sink(parcel, epoch);
        }
    }

    /// Stops further claims, and hands `sink` every event that was claimed.
    pub(super) fn freeze(&self, outlet: &mut Outlet, mut sink: impl FnMut(Parcel, &Arc<Epoch>)) {
        if !std::mem::take(&mut outlet.is_open) {
            return;
        }
        let end = self.tail.fetch_or(FROZEN, Ordering::AcqRel);
        self.drain(outlet, &mut sink);
        let mut pause = Pause::default();
        while outlet.head() != end {
            // A publisher is between its claim and its write, where it runs no user code.
            pause.wait();
            self.drain(outlet, &mut sink);
        }
    }

    /// Opens a frozen ring for `room` events of the outlet's epoch.
    pub(super) fn open(&self, outlet: &mut Outlet, room: usize, readers: u32) {
        let Some(epoch) = &outlet.epoch else { return };
        outlet.collector.skip();
        outlet.is_open = true;
        self.epoch_id.store(epoch.id, Ordering::Relaxed);
        self.readers.store(readers.into(), Ordering::Relaxed);
        self.limit
            .store(outlet.head() + room as u64, Ordering::Release);
        self.tail.store(outlet.head(), Ordering::Release);
    }

    /// Tells publishers of `room`, if that is `step` more than they know: each write costs them a miss.
    pub(super) fn grant(&self, outlet: &Outlet, room: usize, step: usize) {
        let limit = outlet.head() + room as u64;
        if outlet.is_open && limit > self.limit.load(Ordering::Relaxed) + step as u64 {
            self.limit.store(limit, Ordering::Release);
        }
    }
}
