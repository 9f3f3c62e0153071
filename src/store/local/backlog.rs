//! Retention "until every reader has read it", and the cap on what is unread.
//!
//! Readers are counted under every retention, so that an update can switch to this one while they
//! read. A reader's move costs the logarithm of their number.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;
use std::sync::Arc;

use super::Storage;
use super::offsets::Offsets;
use super::waiters::Waiters;
use crate::runtime::sync::Mutex;
use crate::runtime::sync::atomic::Ordering::{Relaxed, SeqCst};
use crate::runtime::sync::atomic::{AtomicBool, AtomicU64};
use crate::store::{Result, TopicError, UntilRead, WhenFull};

pub(super) struct Backlog {
    topic: String,
    /// The most unread records in a partition. 0 if records are not kept until read.
    cap: AtomicU64,
    blocks: AtomicBool,
    pub(super) room: Arc<Waiters>,
    partitions: Box<[Unread]>,
}

struct Unread {
    /// The slowest reader's offset. With no reader it stays, so records wait for the first.
    floor: AtomicU64,
    /// The partition's end, counting appends that are under way.
    admitted: AtomicU64,
    readers: Mutex<Readers>,
}

/// The readers of one partition: every group, and every live reader that has none.
#[derive(Default)]
struct Readers {
    /// How many are at each offset.
    at: BTreeMap<u64, usize>,
    /// Every record below this has been read by somebody, so it may go once all are past it.
    read_to: u64,
    /// Where the readers were when they were first all beyond `read_to`. They started there, so the
    /// records in between wait for a reader that starts earlier.
    skipped_to: Option<u64>,
    /// The partition's end when it was opened.
    opened_at: u64,
}

impl Readers {
    fn add(&mut self, offset: u64) {
        *self.at.entry(offset).or_default() += 1;
    }

    fn remove(&mut self, offset: u64) {
        if let Entry::Occupied(mut count) = self.at.entry(offset) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }

    fn slowest(&self) -> Option<u64> {
        self.at.first_key_value().map(|(&offset, _)| offset)
    }

    /// Moves `read_to` over the skipped records once they have been read, or have waited behind
    /// `cap` newer ones. A topic whose only readers start at the latest would otherwise grow for
    /// ever. Returns those that nobody read.
    fn release_skipped(&mut self, floor: u64, end: u64, cap: u64) -> Option<Range<u64>> {
        if floor <= self.read_to {
            self.skipped_to = None;
            return None;
        }
        let unread = self.read_to..*self.skipped_to.get_or_insert(floor);
        if !unread.is_empty() && end.saturating_sub(unread.end) <= cap {
            return self.release_earlier_runs(unread, end, cap);
        }
        (self.read_to, self.skipped_to) = (floor, None);
        Some(unread).filter(|unread| !unread.is_empty())
    }

    /// `skipped_to` is not stored, so a program that publishes less than `cap` in each run would never
    /// release anything. But a record was within `cap` of the end when it was skipped, so one that is
    /// twice that behind has waited long enough. They go `cap` at a time, to keep the warnings few.
    fn release_earlier_runs(
        &mut self,
        unread: Range<u64>,
        end: u64,
        cap: u64,
    ) -> Option<Range<u64>> {
        let overdue_to = end.saturating_sub(cap.saturating_mul(2));
        let overdue = unread.start..overdue_to.min(unread.end).min(self.opened_at);
        let is_due = end > unread.end && overdue.end.saturating_sub(overdue.start) >= cap;
        is_due.then(|| {
            self.read_to = overdue.end;
            overdue
        })
    }
}

impl Backlog {
    pub(super) fn new(topic: &str, partitions: u32, storage: &impl Storage) -> Self {
        let unread = |partition| Unread {
            floor: AtomicU64::new(storage.start(partition)),
            admitted: AtomicU64::new(0),
            readers: Mutex::new(Readers {
                opened_at: storage.end(partition),
                ..Readers::default()
            }),
        };
        Self {
            topic: topic.to_owned(),
            cap: AtomicU64::new(0),
            blocks: AtomicBool::new(false),
            room: Arc::default(),
            partitions: (0..partitions).map(unread).collect(),
        }
    }

    pub(super) fn set_limit(&self, limit: Option<UntilRead>) {
        // A publish that has just been refused still goes by the old rule if the cap is lifted.
        if let Some(limit) = limit {
            self.blocks
                .store(limit.when_full == WhenFull::Block, SeqCst);
        }
        self.cap.store(limit.map_or(0, |limit| limit.cap), SeqCst);
    }

    #[inline]
    pub(super) fn has_cap(&self) -> bool {
        self.cap.load(Relaxed) != 0
    }

    pub(super) fn when_full(&self) -> WhenFull {
        match self.blocks.load(SeqCst) {
            true => WhenFull::Block,
            false => WhenFull::Reject,
        }
    }

    #[inline(never)]
    pub(super) fn admit<T>(
        &self,
        storage: &impl Storage,
        partition: u32,
        count: usize,
        headroom: u64,
        write: impl FnOnce(usize) -> Result<T>,
    ) -> Result<T> {
        let unread = &self.partitions[partition as usize];
        // Some records were never admitted: those from before the cap, or of a write that failed.
        let end = storage.end(partition);
        if unread.admitted.load(SeqCst) < end {
            unread.admitted.fetch_max(end, SeqCst);
        }
        if !self.has_room(partition) {
            // Another limit may have removed what the slowest reader was holding on to.
            unread.floor.fetch_max(storage.start(partition), SeqCst);
        }
        let mut taken = 0;
        let take = |admitted| {
            taken = self.room_at(unread, admitted, headroom).min(count as u64);
            (taken > 0).then_some(admitted + taken)
        };
        if unread.admitted.fetch_update(SeqCst, SeqCst, take).is_err() {
            return Err(TopicError::Full { partition });
        }
        write(taken as usize).inspect_err(|_| {
            unread.admitted.fetch_sub(taken, SeqCst);
            self.room.notify();
        })
    }

    pub(super) fn has_room(&self, partition: u32) -> bool {
        self.free_slots(partition) > 0
    }

    pub(super) fn free_slots(&self, partition: u32) -> u64 {
        let unread = &self.partitions[partition as usize];
        self.room_at(unread, unread.admitted.load(SeqCst), 0)
    }

    fn room_at(&self, unread: &Unread, admitted: u64, headroom: u64) -> u64 {
        let limit = match self.cap.load(SeqCst) {
            0 => u64::MAX,
            cap => unread.floor.load(SeqCst).saturating_add(cap),
        };
        limit.saturating_add(headroom).saturating_sub(admitted)
    }

    /// Trims nothing, since more readers may be about to follow. It may make room, and wakes nobody.
    pub(super) fn track(&self, reader: &Offsets) {
        for (unread, offset) in self.partitions.iter().zip(&reader.counted) {
            let mut readers = unread.readers.lock();
            readers.add(offset.load(Relaxed));
            unread.note_floor(&readers);
        }
    }

    pub(super) fn untrack(&self, storage: &impl Storage, reader: &Offsets) {
        for (partition, offset) in (0..).zip(&reader.counted) {
            self.change(storage, partition, |readers| {
                readers.remove(offset.load(Relaxed));
            });
        }
    }

    /// Takes note of where a tracked reader is now.
    pub(super) fn moved(&self, storage: &impl Storage, reader: &Offsets, partition: u32) {
        let index = partition as usize;
        self.change(storage, partition, |readers| {
            let to = reader.next[index].load(Relaxed);
            let from = reader.counted[index].swap(to, Relaxed);
            readers.add(to);
            readers.remove(from);
            if from <= readers.read_to || from <= storage.start(partition) {
                readers.read_to = readers.read_to.max(to);
            }
        });
    }

    /// Counts what lies behind every reader as read, in the partitions that are `chosen` by their
    /// slowest reader's offset. Trims nothing.
    pub(super) fn take_as_read(&self, chosen: impl Fn(u32, u64) -> bool) {
        for (partition, unread) in (0..).zip(&self.partitions) {
            let mut readers = unread.readers.lock();
            if let Some(slowest) = readers.slowest().filter(|&at| chosen(partition, at)) {
                readers.read_to = readers.read_to.max(slowest);
            }
        }
    }

    /// Removes what has been read, in every partition.
    pub(super) fn trim(&self, storage: &impl Storage) {
        for partition in 0..self.partitions.len() as u32 {
            self.change(storage, partition, |_| ());
        }
    }

    /// Changes a partition's readers, and then removes what they have all read.
    fn change(&self, storage: &impl Storage, partition: u32, change: impl FnOnce(&mut Readers)) {
        let unread = &self.partitions[partition as usize];
        let mut readers = unread.readers.lock();
        let before = readers.slowest();
        change(&mut readers);
        let (Some(floor), cap @ 1..) = (unread.note_floor(&readers), self.cap.load(SeqCst)) else {
            return;
        };
        let start = storage.start(partition);
        unread.floor.fetch_max(start, SeqCst);
        readers.read_to = readers.read_to.max(start);
        if let Some(before) = before.filter(|&before| before > readers.read_to) {
            readers.skipped_to.get_or_insert(before);
        }
        let missed = readers.release_skipped(floor, storage.end(partition), cap);
        let read_by_all = floor.min(readers.read_to);
        drop(readers);

        let topic = &self.topic;
        if let Some(missed) = missed {
            tracing::warn!(target: "typebus", topic, partition, ?missed, "every reader started after these records, and they are no longer kept");
        }
        if let Err(error) = storage.trim(partition, read_by_all) {
            tracing::warn!(target: "typebus", topic, partition, %error, "records that were read could not be removed");
        }
        if self.has_room(partition) {
            self.room.notify();
        }
    }
}

impl Unread {
    fn note_floor(&self, readers: &Readers) -> Option<u64> {
        let floor = readers.slowest()?;
        self.floor.store(floor, SeqCst);
        Some(floor)
    }
}
