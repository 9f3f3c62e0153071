//! The subscribers of each key.
//!
//! Among many keys, a publish spends its time on cache misses. So a key with one subscriber, as most
//! have, points straight at that one's function or queue.
//!
//! A publisher cannot call a handler under the map's lock, since the handler may subscribe or cancel.
//! Nor does it count a reference, which would be one more miss. It notes the handler's address while it
//! has the lock, as a lease does, and whoever removes a handler looks for such notes.
#![allow(unsafe_code)]

use std::hash::Hash;
use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use dashmap::DashMap;
use dashmap::mapref::entry::Entry;

use crate::event::Key;
use crate::queue::{ErasedHandler, Function, Queue, Rank, Recipients};
use crate::runtime::lease::{Current, Protected, Threads};
use crate::worker::ThreadState;

type Map<K> = DashMap<K, Members, foldhash::fast::RandomState>;

/// Publishers read it with no lock of the registry's, so a change of one key's subscribers costs the
/// same however many keys there are. Only a cancel during that handler's call makes snapshots stale.
///
/// Invariant: a handler leaves it only in `remove`, or when it is dropped.
pub(in crate::bus) struct KeyMap {
    /// Keys of 8 bytes, which every integer is. They are quicker to hash and to compare.
    words: Map<u64>,
    others: Map<Box<[u8]>>,
    threads: Arc<Threads<ThreadState>>,
    /// `Self::remove`. A cancel calls it through this pointer, so that a program with no keys does
    /// not link it.
    pub(super) remove: fn(&Self, &[Key<'_>], Rank) -> Option<Removal>,
}

/// A handler that has been removed, and whether a publisher is still using it.
type Removal = (Arc<ErasedHandler>, bool);

/// Invariant: `target` is `NO_SHORTCUT`, or `all` is one handler, which owns what `target` points to.
struct Members {
    all: Recipients,
    target: RawTarget,
}

/// An `Option` around it would make each entry of the map a word longer.
type RawTarget = Target<NonNull<dyn Function>, Option<NonNull<Queue>>>;

const NO_SHORTCUT: RawTarget = Target::Queue {
    queue: None,
    needs_arc: false,
};

// SAFETY: its pointers stand for shared references to values that are `Sync`.
unsafe impl Send for Members {}
// SAFETY: as above.
unsafe impl Sync for Members {}

/// Where the events of a key with one subscriber go.
#[derive(Clone, Copy)]
pub(in crate::bus) enum Target<F, Q> {
    Inline { function: F, subscriber: u64 },
    Queue { queue: Q, needs_arc: bool },
}

/// A key's one subscriber, which stays alive for as long as this does.
pub(in crate::bus) struct SoleSubscriber<'a> {
    /// A copy of the map's own, which must not be dropped.
    members: ManuallyDrop<Members>,
    _protected: Protected<'a>,
}

impl KeyMap {
    pub(super) fn new(threads: &Arc<Threads<ThreadState>>) -> Self {
        const SHARDS: usize = 16;
        Self {
            words: Map::with_hasher_and_shard_amount(Default::default(), SHARDS),
            others: Map::with_hasher_and_shard_amount(Default::default(), SHARDS),
            threads: threads.clone(),
            remove: Self::remove,
        }
    }

    /// Runs `look` under the map's lock.
    #[inline(always)]
    fn read<R>(&self, key: &Key<'_>, look: impl FnOnce(&Members) -> Option<R>) -> Option<R> {
        match key.as_word() {
            Some(word) => look(&*self.words.get(&word)?),
            None => look(&*self.others.get(key.as_bytes())?),
        }
    }

    fn change(&self, key: &Key<'_>, change: impl FnOnce(&mut Recipients)) {
        fn change_in<K: Hash + Eq>(map: &Map<K>, key: K, change: impl FnOnce(&mut Recipients)) {
            let changed = |members: &mut Members| {
                change(&mut members.all);
                members.target = members.all.only().map_or(NO_SHORTCUT, target_of);
                !members.all.is_empty()
            };
            match map.entry(key) {
                Entry::Occupied(mut entry) => {
                    if !changed(entry.get_mut()) {
                        entry.remove();
                    }
                }
                Entry::Vacant(entry) => {
                    let mut members = Members {
                        all: Recipients::None,
                        target: NO_SHORTCUT,
                    };
                    if changed(&mut members) {
                        entry.insert(members);
                    }
                }
            }
        }
        match key.as_word() {
            Some(word) => change_in(&self.words, word, change),
            None => change_in(&self.others, key.as_bytes().into(), change),
        }
    }

    pub(in crate::bus) fn get(&self, key: &Key<'_>) -> Option<Recipients> {
        self.read(key, |members| Some(members.all.clone()))
    }

    /// The key's subscriber, if it has only one and that is not on shards.
    ///
    /// Call it inside a lease of the route's snapshot, whose end drops a handler removed meanwhile.
    #[inline(always)]
    pub(in crate::bus) fn only<'a>(
        &'a self,
        key: &Key<'_>,
        thread: Current<'a, ThreadState>,
    ) -> Option<SoleSubscriber<'a>> {
        debug_assert!(ptr::eq(thread.state(), self.threads.current().state()));
        self.read(key, |members| {
            if matches!(members.target, Target::Queue { queue: None, .. }) {
                return None;
            }
            let _protected = thread.protect(members.all.only()?)?;
            // SAFETY: the copy is never dropped, and its handler outlives the note. The map outlives
            // `'a`, and `remove` needs the lock that is held here, so it sees the note and keeps the
            // handler until that has gone.
            let members = ManuallyDrop::new(unsafe { ptr::read(members) });
            Some(SoleSubscriber {
                members,
                _protected,
            })
        })
    }

    /// Does nothing if the handler has that key already.
    pub(super) fn insert(&self, key: &Key<'_>, handler: &Arc<ErasedHandler>) {
        self.change(key, |all| {
            if all.get(handler.rank()).is_none() {
                all.insert(handler.clone());
            }
        });
    }

    /// Removes a handler from its keys, and says whether a publisher is still using it. If one is,
    /// the caller must make the snapshots stale, so that the end of that publish drops the handler.
    fn remove(&self, keys: &[Key<'_>], rank: Rank) -> Option<Removal> {
        let mut removed = None;
        for key in keys {
            self.change(key, |all| removed = all.remove(rank).or(removed.take()));
        }
        let is_in_use = self.threads.keep_while_protected(removed.as_ref()?);
        removed.map(|handler| (handler, is_in_use))
    }
}

fn target_of(handler: &ErasedHandler) -> RawTarget {
    match handler.queues {
        None => Target::Inline {
            function: NonNull::from(&*handler.function),
            subscriber: handler.id(),
        },
        Some(_) => Target::Queue {
            queue: handler.only_queue().map(|queue| NonNull::from(&**queue)),
            needs_arc: handler.needs_arc,
        },
    }
}

impl SoleSubscriber<'_> {
    #[inline(always)]
    pub(in crate::bus) fn recipients(&self) -> &Recipients {
        &self.members.all
    }

    #[inline(always)]
    pub(in crate::bus) fn target(&self) -> Target<&dyn Function, &Queue> {
        // SAFETY: the handler owns both, changes neither while it is shared, and outlives `self`.
        unsafe {
            match self.members.target {
                Target::Inline {
                    function,
                    subscriber,
                } => Target::Inline {
                    function: function.as_ref(),
                    subscriber,
                },
                Target::Queue { queue, needs_arc } => Target::Queue {
                    queue: queue.expect("`only` has checked it").as_ref(),
                    needs_arc,
                },
            }
        }
    }
}
