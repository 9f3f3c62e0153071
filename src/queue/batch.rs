use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crossbeam::utils::CachePadded;

use super::Epoch;
use crate::event::{Cause, Parcel, prefetch_after};
use crate::worker::{Member, Tally};

/// Who gets one event type on one shard, in calling order, as it was when the event was published.
pub(crate) struct Roster {
    pub(crate) members: Arc<[Member]>,
    door: CachePadded<Door>,
    /// Written by the shard's worker alone.
    pub(super) finished: CachePadded<Tally>,
}

/// The part of a roster that publishers write, under the lane's lock.
struct Door {
    /// The open batch that last listed the roster, and where.
    listed: AtomicU64,
    entered: AtomicU64,
}

impl Roster {
    pub(crate) fn new(members: Arc<[Member]>) -> Arc<Self> {
        let (listed, entered) = (AtomicU64::new(u64::MAX), AtomicU64::new(0));
        Arc::new(Self {
            members,
            door: CachePadded::new(Door { listed, entered }),
            finished: CachePadded::default(),
        })
    }

    /// Events that its members have yet to finish.
    pub(crate) fn queued(&self) -> u64 {
        let finished = self.finished.get();
        self.door.entered.load(Relaxed).saturating_sub(finished)
    }

    /// Takes back an event that the worker will never see.
    pub(super) fn withdraw(&self) {
        self.door
            .entered
            .store(self.door.entered.load(Relaxed) - 1, Relaxed);
    }
}

/// Events of one epoch, in order. Fields drop in order, so the epoch outlasts their destructors.
#[derive(Default)]
pub(super) struct Batch {
    pub(super) parcels: VecDeque<Parcel>,
    /// On a shard, each parcel's place in `rosters`.
    roster_of: VecDeque<u16>,
    rosters: Vec<Arc<Roster>>,
    pub(super) cause: Cause,
    pub(super) epoch_id: u64,
    epoch: Option<Arc<Epoch>>,
}

impl Batch {
    /// Small enough for `roster_of`, and for a buffer that is worth keeping.
    pub(super) const MAX_LEN: usize = 1024;

    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.parcels.len()
    }

    /// `epoch` may be a later one than was `asked` for, if that has ended meanwhile.
    pub(super) fn join(&mut self, epoch: Option<Arc<Epoch>>, asked: u64) {
        self.epoch_id = epoch.as_ref().map_or(asked, |epoch| epoch.id);
        self.epoch = epoch;
    }

    /// `number` tells this batch from every other that `roster` has been in.
    #[inline(always)]
    pub(super) fn push(&mut self, parcel: Parcel, roster: Option<&Arc<Roster>>, number: u64) {
        self.parcels.push_back(parcel);
        self.parcels.back().inspect(|&last| prefetch_after(last));
        let Some(roster) = roster else { return };
        // A roster is counted once for each batch, not for each event.
        let mut listed = roster.door.listed.load(Relaxed);
        if listed >> 16 != number {
            listed = number << 16 | self.rosters.len() as u64;
            roster.door.listed.store(listed, Relaxed);
            self.rosters.push(roster.clone());
        }
        self.roster_of.push_back(listed as u16);
        roster
            .door
            .entered
            .store(roster.door.entered.load(Relaxed) + 1, Relaxed);
    }

    #[inline(always)]
    pub(super) fn roster(&self, index: usize) -> Option<&Arc<Roster>> {
        self.roster_of
            .get(index)
            .map(|&at| &self.rosters[usize::from(at)])
    }

    pub(super) fn rosters(&self) -> &[Arc<Roster>] {
        &self.rosters
    }

    /// Up to `most` parcels from `at` on, if all in the batch have the same recipients.
    pub(super) fn run(&self, at: usize, most: usize) -> &[Parcel] {
        let rest = self
            .parcels
            .as_slices()
            .0
            .get(at..)
            .filter(|_| self.rosters.len() <= 1);
        rest.map_or(&[], |rest| &rest[..most.min(rest.len())])
    }

    pub(super) fn pop(&mut self) -> Option<Parcel> {
        self.roster_of.pop_front();
        self.parcels.pop_front()
    }

    /// Fills this empty batch from `other`. Each keeps its buffers.
    pub(super) fn take_from(&mut self, other: &mut Self) {
        self.parcels.append(&mut other.parcels);
        if !other.rosters.is_empty() {
            self.roster_of.append(&mut other.roster_of);
            self.rosters.append(&mut other.rosters);
        }
        self.join(other.epoch.take(), other.epoch_id);
    }

    /// Empties the batch for another use. It runs destructors, so no lock may be held.
    pub(super) fn clear(&mut self) {
        Parcel::drop_all(self.parcels.drain(..));
        self.roster_of.clear();
        self.rosters.clear();
        self.cause = Cause::NONE;
        self.epoch = None;
    }
}
