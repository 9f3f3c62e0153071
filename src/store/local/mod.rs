//! Sessions and consumer groups for the stores that live in this process.

mod backlog;
mod balance;
mod bytes;
mod group;
mod growth;
mod offsets;
mod session;
mod storage;
mod waiters;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use self::backlog::Backlog;
use self::group::Group;
use self::growth::Growth;
use self::waiters::Waiters;
use super::{Log, Result, Retention, Room, Settings, Timestamp, TopicError, WhenFull};
use crate::runtime::sync::Mutex;
use crate::runtime::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use crate::runtime::sync::atomic::{AtomicBool, AtomicU64};

pub(crate) use storage::{ByteStorage, Read, Storage};

/// One topic: a [`Storage`], its groups, and the sessions that wait for it to grow.
pub(crate) struct Local<S> {
    name: String,
    partitions: u32,
    storage: S,
    growth: Growth,
    grew: Arc<Waiters>,
    groups: Mutex<BTreeMap<String, Arc<Group>>>,
    backlog: Backlog,
    /// Whether retention goes by count, size or age.
    has_other_limit: AtomicBool,
    /// Held to change the retention.
    updating: Mutex<()>,
    /// Counts those changes, which a publisher that waits for room must hear of.
    updates: AtomicU64,
    next_id: AtomicU64,
    retired: AtomicBool,
}

impl<S: Storage> Local<S> {
    /// `groups` are the stored commits, none beyond its partition's end.
    pub(crate) fn new(
        name: &str,
        settings: &Settings,
        storage: S,
        groups: Vec<(String, Vec<u64>)>,
    ) -> Arc<Self> {
        let local = Self {
            name: name.to_owned(),
            partitions: settings.partitions,
            backlog: Backlog::new(name, settings.partitions, &storage),
            has_other_limit: AtomicBool::new(false),
            updating: Mutex::default(),
            updates: AtomicU64::new(0),
            storage,
            growth: Growth::new(settings.partitions),
            grew: Arc::default(),
            groups: Mutex::default(),
            next_id: AtomicU64::new(0),
            retired: AtomicBool::new(false),
        };
        local.note_retention(settings.retention.unwrap_or_default());
        for (name, offsets) in groups {
            let group = local.new_group(&name, &offsets);
            group.vary_first_turn();
            local.groups.lock().insert(name, group);
        }
        // A whole segment behind every group would have gone, had anybody read it.
        let was_read = |partition, offset| !local.storage.can_trim(partition, offset);
        local.backlog.take_as_read(was_read);
        Arc::new(local)
    }

    fn note_retention(&self, kept: Retention) {
        let has_other_limit = kept.records.or(kept.bytes).is_some() || kept.age.is_some();
        self.has_other_limit.store(has_other_limit, SeqCst);
        self.backlog.set_limit(kept.until_read);
        self.updates.fetch_add(1, SeqCst);
    }

    pub(crate) fn storage(&self) -> &S {
        &self.storage
    }

    /// Admits up to `count` records, and has `write` append as many as were admitted, at least one.
    /// `headroom` raises the cap on unread records for this call.
    #[inline(always)]
    pub(crate) fn append_with<T>(
        &self,
        partition: u32,
        count: usize,
        headroom: u64,
        write: impl FnOnce(usize) -> Result<T>,
    ) -> Result<T> {
        self.check_live()?;
        let written = match self.backlog.has_cap() {
            false => write(count),
            true => (self.backlog).admit(&self.storage, partition, count, headroom, write),
        };
        self.growth.note(partition);
        self.grew.notify();
        written
    }

    /// Call `wake_publishers` afterwards, once no lock is held.
    fn new_group(&self, name: &str, offsets: &[u64]) -> Arc<Group> {
        let group = Group::new(name, offsets);
        self.backlog.track(&group.commits);
        Arc::new(group)
    }

    /// Gives a group that has no members new offsets, or with none deletes it.
    fn replace_group(&self, name: &str, offsets: Option<&[u64]>) -> Result<()> {
        self.check_live()?;
        let mut groups = self.groups.lock();
        if groups.get(name).is_some_and(|group| group.is_active()) {
            let group = name.to_owned();
            return Err(TopicError::GroupActive { group });
        }
        let old = if let Some(offsets) = offsets {
            self.storage.save_group(name, offsets)?;
            groups.insert(name.to_owned(), self.new_group(name, offsets))
        } else {
            self.storage.delete_group(name)?;
            groups.remove(name)
        };
        drop(groups);
        if let Some(old) = &old {
            self.backlog.untrack(&self.storage, &old.commits);
        }
        // Whoever moves a group past records that it was owed asks for them to be skipped.
        if let Some(offsets) = offsets.filter(|_| old.is_some()) {
            let is_slowest = |partition: u32, slowest| offsets[partition as usize] == slowest;
            self.backlog.take_as_read(is_slowest);
            self.backlog.trim(&self.storage);
        }
        self.wake_publishers();
        Ok(())
    }

    fn wake_publishers(&self) {
        self.backlog.room.notify();
    }

    #[inline]
    fn check_live(&self) -> Result<()> {
        if self.retired.load(Acquire) {
            return Err(TopicError::unknown_topic(&self.name));
        }
        Ok(())
    }
}

impl<S: Storage> Log for Local<S> {
    fn partitions(&self) -> u32 {
        self.partitions
    }

    fn bounds(&self) -> Result<Vec<Range<u64>>> {
        self.check_live()?;
        let bounds = |partition| self.storage.start(partition)..self.storage.end(partition);
        Ok((0..self.partitions).map(bounds).collect())
    }

    fn offsets_at(&self, time: Timestamp) -> Result<Vec<u64>> {
        self.check_live()?;
        let offset = |partition| self.storage.offset_at(partition, time);
        (0..self.partitions).map(offset).collect()
    }

    fn groups(&self) -> Result<Vec<String>> {
        self.check_live()?;
        Ok(self.groups.lock().keys().cloned().collect())
    }

    fn committed(&self, group: &str) -> Result<Vec<Option<u64>>> {
        self.check_live()?;
        Ok(match self.groups.lock().get(group) {
            Some(group) => group.offsets().into_iter().map(Some).collect(),
            None => vec![None; self.partitions as usize],
        })
    }

    fn reset(&self, group: &str, offsets: &[u64]) -> Result<()> {
        self.replace_group(group, Some(offsets))
    }

    fn delete_group(&self, group: &str) -> Result<()> {
        self.replace_group(group, None)
    }

    fn retire(&self) {
        self.retired.store(true, Release);
        self.grew.notify();
        self.wake_publishers();
    }

    fn settings(&self, asked: &Settings) -> Result<Settings> {
        self.check_live()?;
        let mut stored = self.storage.settings();
        (stored.replication, stored.min_in_sync) = (asked.replication, asked.min_in_sync);
        // A file holds an age in 64 bits of nanoseconds, and so cuts a longer one.
        let longest = Some(Duration::from_nanos(u64::MAX));
        if let (Some(stored), Some(asked)) = (&mut stored.retention, asked.retention)
            && stored.age.min(asked.age) >= longest
        {
            stored.age = asked.age;
        }
        Ok(stored)
    }

    fn set_retention(&self, retention: Retention) -> Result<()> {
        self.check_live()?;
        let updating = self.updating.lock();
        self.storage.set_retention(retention)?;
        self.note_retention(retention);
        drop(updating);
        self.storage.apply_retention();
        self.backlog.trim(&self.storage);
        self.wake_publishers();
        Ok(())
    }

    fn room(&self, partition: u32) -> Room<'_> {
        let updates = self.updates.load(SeqCst);
        Box::pin(self.backlog.room.until(move || {
            self.backlog.has_room(partition)
                || self.updates.load(SeqCst) != updates
                || self.check_live().is_err()
        }))
    }

    fn free_slots(&self, partition: u32) -> u64 {
        self.backlog.free_slots(partition)
    }

    fn makes_room_itself(&self) -> bool {
        self.has_other_limit.load(SeqCst)
    }

    fn when_full(&self) -> WhenFull {
        self.backlog.when_full()
    }
}
