//! Sessions and consumer groups for the stores that live in this process.

mod backlog;
mod balance;
mod bytes;
mod group;
mod offsets;
mod session;
mod storage;
mod waiters;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use self::backlog::Backlog;
use self::group::Group;
use self::offsets::Offsets;
use self::waiters::Waiters;
use super::{Log, Result, Room, Settings, Timestamp, TopicError, WhenFull};
use crate::runtime::sync::Mutex;
use crate::runtime::sync::atomic::Ordering::{Acquire, Release};
use crate::runtime::sync::atomic::{AtomicBool, AtomicU64};

pub(crate) use storage::{ByteStorage, Read, Storage};

/// One topic: a [`Storage`], its groups, and the sessions that wait for it to grow.
pub(crate) struct Local<S> {
    name: String,
    partitions: u32,
    storage: S,
    grew: Arc<Waiters>,
    groups: Mutex<BTreeMap<String, Arc<Group>>>,
    backlog: Option<Backlog>,
    /// Whether retention also goes by count, size or age.
    has_other_limit: bool,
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
        let kept = settings.retention.unwrap_or_default();
        let until_read = kept.until_read;
        let local = Self {
            name: name.to_owned(),
            partitions: settings.partitions,
            backlog: until_read.map(|limit| Backlog::new(limit, settings.partitions, &storage)),
            has_other_limit: kept.records.or(kept.bytes).is_some() || kept.age.is_some(),
            storage,
            grew: Arc::default(),
            groups: Mutex::default(),
            next_id: AtomicU64::new(0),
            retired: AtomicBool::new(false),
        };
        for (name, offsets) in groups {
            let group = local.new_group(&name, &offsets);
            local.groups.lock().insert(name, group);
        }
        Arc::new(local)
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
        let written = match &self.backlog {
            None => write(count),
            Some(backlog) => backlog.admit(&self.storage, partition, count, headroom, write),
        };
        self.grew.notify();
        written
    }

    fn new_group(&self, name: &str, offsets: &[u64]) -> Arc<Group> {
        let group = Group::new(name, offsets);
        self.track(&group.commits);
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
            self.storage.save_group(name, offsets, true)?;
            groups.insert(name.to_owned(), self.new_group(name, offsets))
        } else {
            self.storage.delete_group(name)?;
            groups.remove(name)
        };
        drop(groups);
        if let Some(old) = old {
            self.untrack(&old.commits);
        }
        self.wake_publishers();
        Ok(())
    }

    /// Call `wake_publishers` afterwards, once no lock is held.
    fn track(&self, reader: &Offsets) {
        if let Some(backlog) = &self.backlog {
            backlog.track(&self.storage, reader);
        }
    }

    fn untrack(&self, reader: &Offsets) {
        if let Some(backlog) = &self.backlog {
            backlog.untrack(&self.storage, reader);
        }
    }

    fn wake_publishers(&self) {
        if let Some(backlog) = &self.backlog {
            backlog.room.notify();
        }
    }

    /// A tracked reader has moved in this partition.
    fn progressed(&self, partition: u32) {
        if let Some(backlog) = &self.backlog {
            backlog.advance(&self.storage, partition);
        }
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

    fn room(&self, partition: u32) -> Room<'_> {
        let Some(backlog) = &self.backlog else {
            return Box::pin(std::future::ready(()));
        };
        let is_ready = move || backlog.has_room(partition) || self.check_live().is_err();
        Box::pin(backlog.room.until(is_ready))
    }

    fn makes_room_itself(&self) -> bool {
        self.has_other_limit
    }

    fn when_full(&self) -> WhenFull {
        let backlog = self.backlog.as_ref();
        backlog.map_or(WhenFull::Reject, |backlog| backlog.limit.when_full)
    }
}
