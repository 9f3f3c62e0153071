//! The subscribers of each key.
//!
//! A publisher cannot call a handler under the map's lock, since the handler may subscribe or cancel.
//! Counting a reference to it instead would be a third of the time of a publish, and more among many
//! keys, where the count is not in the cache. So the publisher notes the handler's address while it
//! has the lock, as a lease does, and whoever removes a handler looks for such notes.
#![allow(unsafe_code)]

use std::borrow::Borrow;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::ptr;
use std::sync::Arc;

use dashmap::DashMap;
use dashmap::mapref::entry::Entry;

use crate::event::Key;
use crate::queue::{ErasedHandler, Rank, Recipients};
use crate::runtime::lease::{Current, Note, Threads};
use crate::worker::ThreadState;

/// Publishers read it with no lock of the registry's, so a change of one key's subscribers makes no
/// snapshot stale, and costs the same however many keys there are.
///
/// Invariant: a handler leaves `map` only in `remove`, or when the map is dropped.
pub(in crate::bus) struct KeyMap {
    map: DashMap<OwnedKey, Recipients, foldhash::fast::RandomState>,
    threads: Arc<Threads<ThreadState>>,
}

#[derive(PartialEq, Eq, Hash)]
struct OwnedKey(Key<'static>);

/// Lets a key that borrows from an event find one that is owned.
impl<'a> Borrow<Key<'a>> for OwnedKey {
    fn borrow(&self) -> &Key<'a> {
        &self.0
    }
}

/// The subscribers that a key had when it was looked up.
pub(in crate::bus) struct Subscribers<'a> {
    /// With a note, this is a copy of the map's own, and must not be dropped.
    recipients: ManuallyDrop<Recipients>,
    note: Option<Note<'a>>,
}

impl KeyMap {
    pub(super) fn new(threads: &Arc<Threads<ThreadState>>) -> Self {
        Self {
            map: DashMap::with_hasher_and_shard_amount(Default::default(), 16),
            threads: threads.clone(),
        }
    }

    #[inline]
    pub(super) fn get(&self, key: &Key<'_>) -> Option<Recipients> {
        self.map.get(key).map(|found| found.clone())
    }

    /// As `get`, with no reference counted where the key has one subscriber.
    ///
    /// Call it inside a lease of the route's snapshot, whose end drops a handler removed meanwhile.
    #[inline(always)]
    pub(in crate::bus) fn lease<'a>(
        &'a self,
        key: &Key<'_>,
        thread: Current<'a, ThreadState>,
    ) -> Option<Subscribers<'a>> {
        debug_assert!(ptr::eq(thread.state(), self.threads.current().state()));
        let found = self.map.get(key)?;
        let note = found.only().and_then(|only| thread.note(only));
        let recipients = ManuallyDrop::new(match note {
            // SAFETY: the copy is never dropped, and its handler outlives the note. The map outlives
            // `'a`, and `remove` needs the lock that is held here, so it sees the note and keeps the
            // handler until that has gone.
            Some(_) => unsafe { ptr::read(&*found) },
            None => found.clone(),
        });
        Some(Subscribers { recipients, note })
    }

    pub(super) fn contains(&self, key: &Key<'_>) -> bool {
        self.map.contains_key(key)
    }

    pub(super) fn insert(&self, key: &Key<'static>, handler: &Arc<ErasedHandler>) {
        let mut members = self.map.entry(OwnedKey(key.clone())).or_default();
        members.insert(handler.clone());
    }

    /// Removes a handler from its keys, and says whether a publisher is still using it. If one is,
    /// the caller must make the snapshots stale, so that the end of that publish drops the handler.
    pub(super) fn remove(
        &self,
        keys: &[Key<'static>],
        rank: Rank,
    ) -> Option<(Arc<ErasedHandler>, bool)> {
        let mut removed = None;
        for key in keys {
            if let Entry::Occupied(mut members) = self.map.entry(OwnedKey(key.clone())) {
                removed = members.get_mut().remove(rank).or(removed);
                if members.get().is_empty() {
                    members.remove();
                }
            }
        }
        let is_in_use = self.threads.keep_while_noted(removed.as_ref()?);
        removed.map(|handler| (handler, is_in_use))
    }
}

impl Deref for Subscribers<'_> {
    type Target = Recipients;

    #[inline(always)]
    fn deref(&self) -> &Recipients {
        &self.recipients
    }
}

impl Drop for Subscribers<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.note.is_none() {
            drop(std::mem::take(&mut *self.recipients));
        }
    }
}
