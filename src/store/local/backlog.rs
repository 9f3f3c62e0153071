//! Retention "until every reader has read it", and the cap on what is unread.

use std::sync::Arc;

use super::Storage;
use super::offsets::Offsets;
use super::waiters::Waiters;
use crate::runtime::sync::Mutex;
use crate::runtime::sync::atomic::AtomicU64;
use crate::runtime::sync::atomic::Ordering::{Relaxed, SeqCst};
use crate::store::{Result, TopicError, UntilRead};

pub(super) struct Backlog {
    pub(super) limit: UntilRead,
    pub(super) room: Arc<Waiters>,
    partitions: Box<[Unread]>,
    /// The commits of every group, and the place of every live reader that has none.
    readers: Mutex<Vec<Offsets>>,
}

struct Unread {
    /// The slowest reader's offset. With no reader it stays, so records wait for the first.
    floor: AtomicU64,
    /// The partition's end, counting appends that are under way.
    admitted: AtomicU64,
}

impl Backlog {
    pub(super) fn new(limit: UntilRead, partitions: u32, storage: &impl Storage) -> Self {
        let unread = |partition| Unread {
            floor: AtomicU64::new(storage.start(partition)),
            admitted: AtomicU64::new(storage.end(partition)),
        };
        Self {
            limit,
            room: Arc::default(),
            partitions: (0..partitions).map(unread).collect(),
            readers: Mutex::default(),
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

    /// A `write` that is about to fail, and so give back its room, did append `count` records.
    pub(super) fn keep(&self, partition: u32, count: usize) {
        let unread = &self.partitions[partition as usize];
        unread.admitted.fetch_add(count as u64, SeqCst);
    }

    pub(super) fn has_room(&self, partition: u32) -> bool {
        let unread = &self.partitions[partition as usize];
        self.room_at(unread, unread.admitted.load(SeqCst), 0) > 0
    }

    fn room_at(&self, unread: &Unread, admitted: u64, headroom: u64) -> u64 {
        let limit = unread.floor.load(SeqCst).saturating_add(self.limit.cap);
        limit.saturating_add(headroom).saturating_sub(admitted)
    }

    /// Trims nothing, since more readers may be about to follow. It may make room, and wakes nobody.
    pub(super) fn track(&self, storage: &impl Storage, reader: &Offsets) {
        self.readers.lock().push(reader.clone());
        for partition in 0..self.partitions.len() as u32 {
            self.find_floor(storage, partition);
        }
    }

    pub(super) fn untrack(&self, storage: &impl Storage, reader: &Offsets) {
        let other = |known: &Offsets| !Arc::ptr_eq(known, reader);
        self.readers.lock().retain(other);
        for partition in 0..self.partitions.len() as u32 {
            self.advance(storage, partition);
        }
    }

    pub(super) fn advance(&self, storage: &impl Storage, partition: u32) {
        let Some(floor) = self.find_floor(storage, partition) else {
            return;
        };
        if let Err(error) = storage.trim(partition, floor) {
            tracing::warn!(target: "typebus", partition, %error, "records that were read could not be removed");
        }
        self.room.notify();
    }

    fn find_floor(&self, storage: &impl Storage, partition: u32) -> Option<u64> {
        let (start, index) = (storage.start(partition), partition as usize);
        let readers = self.readers.lock();
        let offsets = readers.iter().map(|reader| reader[index].load(Relaxed));
        let floor = offsets.min()?.max(start);
        self.partitions[index].floor.store(floor, SeqCst);
        Some(floor)
    }
}
