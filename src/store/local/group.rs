//! A consumer group: who reads which partition, and how one changes hands.
//!
//! Each partition has an `owner`, and a `target` chosen by [`balance`]. It goes to its target as
//! soon as it is not `busy`, that is, once its owner has no record of it in hand. The owner is told
//! through its [`Flags`], and learns from `lost` what it must forget.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::Arc;
use std::task::Waker;

use smallvec::SmallVec;

use super::Storage;
use super::balance::balance;
use super::offsets::Offsets;
use crate::runtime::sync::Mutex;
use crate::runtime::sync::atomic::AtomicBool;
use crate::runtime::sync::atomic::Ordering::{Relaxed, SeqCst};
use crate::store::{Position, Result};

pub(super) struct Group {
    name: String,
    /// Each is written only by its partition's owner.
    pub(super) commits: Offsets,
    state: Mutex<State>,
    /// Orders saves, so that an older snapshot never replaces a newer one.
    saving: Mutex<()>,
}

struct State {
    members: BTreeMap<u64, Member>,
    targets: Vec<Option<u64>>,
    owners: Vec<Option<u64>>,
    busy: Vec<bool>,
    /// When each partition was last read, as a count of `turns`. It outlives the members, so those
    /// that come and go do not all begin with the same partition.
    last_turn: Vec<u64>,
    turns: u64,
}

#[derive(Default)]
struct Member {
    flags: Arc<Flags>,
    lost: BTreeSet<u32>,
    waker: Option<Waker>,
}

/// What a member checks without the group's lock.
#[derive(Default)]
pub(super) struct Flags {
    pub(super) revoked: AtomicBool,
    pub(super) granted: AtomicBool,
}

/// The members to wake once no lock is held.
#[must_use]
#[derive(Default)]
pub(super) struct Moved(Vec<Waker>);

impl Moved {
    pub(super) fn wake(self) {
        self.0.into_iter().for_each(crate::runtime::wait::wake);
    }
}

impl Group {
    pub(super) fn new(name: &str, offsets: &[u64]) -> Self {
        Self {
            name: name.to_owned(),
            commits: Offsets::new(offsets),
            state: Mutex::new(State {
                members: BTreeMap::new(),
                targets: vec![None; offsets.len()],
                owners: vec![None; offsets.len()],
                busy: vec![false; offsets.len()],
                last_turn: vec![0; offsets.len()],
                turns: offsets.len() as u64,
            }),
            saving: Mutex::default(),
        }
    }

    pub(super) fn offsets(&self) -> Vec<u64> {
        let commits = self.commits.next.iter();
        commits.map(|next| next.load(Relaxed)).collect()
    }

    /// Turns are not stored, so a group that is loaded takes its first from its commits. Stepping by
    /// the golden ratio spreads the first turns of processes that each read only a little.
    pub(super) fn vary_first_turn(&self) {
        let progress = self.offsets().into_iter().fold(0, u64::wrapping_add);
        let fraction = progress.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        let mut state = self.state.lock();
        let first = (fraction * state.last_turn.len() as u64) >> 32;
        state.last_turn[..first as usize].fill(1);
    }

    pub(super) fn is_active(&self) -> bool {
        !self.state.lock().members.is_empty()
    }

    /// Stores the commits of these partitions.
    pub(super) fn save(
        &self,
        storage: &impl Storage,
        partitions: impl Iterator<Item = u32>,
        durable: bool,
    ) -> Result<()> {
        let _saving = self.saving.lock();
        let commit = |partition: u32| Position {
            partition,
            offset: self.commits.next[partition as usize].load(Relaxed),
        };
        let mut commits: SmallVec<[_; 4]> = partitions.map(commit).collect();
        commits.sort_unstable();
        storage.save_commits(&self.name, &commits, durable)
    }

    pub(super) fn join(&self, id: u64) -> (Arc<Flags>, Moved) {
        let mut state = self.state.lock();
        let flags = state.members.entry(id).or_default().flags.clone();
        (flags, state.rebalance())
    }

    pub(super) fn leave(&self, id: u64) {
        let mut state = self.state.lock();
        let member = state.members.remove(&id);
        state.put_down_all(id);
        let moved = state.rebalance();
        drop(state);
        drop(member);
        moved.wake();
    }

    /// Has `waker` woken whenever this member gains or must give up a partition.
    pub(super) fn listen(&self, id: u64, waker: &Waker) {
        let _replaced = self.state.lock().member(id).waker.replace(waker.clone());
    }

    /// Starts `next` at the commit in each partition that the member has gained. Returns the
    /// partition that has waited longest for its turn, among those with records below `end`.
    pub(super) fn adopt(
        &self,
        id: u64,
        next: &mut [Option<u64>],
        end: impl Fn(u32) -> u64,
    ) -> Option<u32> {
        let mut state = self.state.lock();
        state.member(id).flags.granted.store(false, SeqCst);
        for (partition, next) in next.iter_mut().enumerate() {
            if next.is_none() && state.holds(id, partition) {
                *next = Some(self.commits.next[partition].load(Relaxed));
            }
        }
        let has_records = |&at: &u32| next[at as usize].is_some_and(|next| next < end(at));
        let waiting = (0..next.len() as u32).filter(has_records);
        waiting.min_by_key(|&partition| state.last_turn[partition as usize])
    }

    /// Keeps the partition from moving, unless the member has been asked to release something.
    pub(super) fn pick_up(&self, id: u64, partition: u32) -> bool {
        let mut state = self.state.lock();
        let free = !state.member(id).flags.revoked.load(SeqCst);
        if free {
            state.turns += 1;
            state.last_turn[partition as usize] = state.turns;
            state.busy[partition as usize] = true;
        }
        free
    }

    /// The member has no more of this partition in hand.
    pub(super) fn put_down(&self, id: u64, partition: u32) {
        let (mut state, index) = (self.state.lock(), partition as usize);
        if state.holds(id, index) {
            state.busy[index] = false;
            let mut moved = Moved::default();
            state.hand_over(index, &mut moved);
            drop(state);
            moved.wake();
        }
    }

    /// Gives up what the group wants, and returns all that the member has lost.
    pub(super) fn release(&self, id: u64) -> Vec<u32> {
        let mut state = self.state.lock();
        let mut moved = Moved::default();
        for index in 0..state.owners.len() {
            if state.owners[index] == Some(id) && state.targets[index] != Some(id) {
                state.busy[index] = false;
                state.hand_over(index, &mut moved);
            }
        }
        let member = state.member(id);
        member.flags.revoked.store(false, SeqCst);
        // A partition that went and came back is adopted afresh.
        member.flags.granted.store(true, SeqCst);
        let lost = mem::take(&mut member.lost);
        drop(state);
        moved.wake();
        lost.into_iter().collect()
    }

    /// Notes the commits of the partitions that the member holds, and names one that it does not.
    pub(super) fn mark(&self, id: u64, next: &[Position]) -> Option<u32> {
        let state = self.state.lock();
        let mut fenced = None;
        for &Position { partition, offset } in next {
            if state.holds(id, partition as usize) {
                self.commits.next[partition as usize].store(offset, Relaxed);
            } else {
                fenced = Some(partition);
            }
        }
        fenced
    }

    pub(super) fn assignment(&self, id: u64) -> Vec<u32> {
        let owners = &self.state.lock().owners;
        let own = (0..).zip(owners).filter(|(_, owner)| **owner == Some(id));
        own.map(|(partition, _)| partition).collect()
    }

    /// What lies between the member's place and `ends`, in the partitions that are meant for it.
    pub(super) fn unread(&self, id: u64, next: &[Option<u64>], ends: &[u64]) -> u64 {
        let state = self.state.lock();
        let unread = |index: usize| {
            let place = next[index].filter(|_| state.holds(id, index));
            ends[index].saturating_sub(place.unwrap_or(self.commits.next[index].load(Relaxed)))
        };
        let meant = (0..ends.len()).filter(|&index| state.targets[index] == Some(id));
        meant.map(unread).sum()
    }
}

impl State {
    fn member(&mut self, id: u64) -> &mut Member {
        let member = self.members.get_mut(&id);
        member.expect("a session is a member until it is dropped")
    }

    /// Whether the member owns the partition, and has done so since it last looked.
    fn holds(&self, id: u64, index: usize) -> bool {
        self.owners[index] == Some(id) && !self.members[&id].lost.contains(&(index as u32))
    }

    fn put_down_all(&mut self, id: u64) {
        for (owner, busy) in self.owners.iter().zip(&mut self.busy) {
            *busy &= *owner != Some(id);
        }
    }

    fn rebalance(&mut self) -> Moved {
        let before = self.targets.clone();
        balance(&mut self.targets, self.members.keys().copied());
        let mut moved = Moved::default();
        for (index, awaited) in before.into_iter().enumerate() {
            // One that was waiting for this partition may now have nothing left to wait for.
            if awaited != self.targets[index] && awaited != self.owners[index] {
                let member = awaited.and_then(|id| self.members.get(&id));
                moved
                    .0
                    .extend(member.and_then(|member| member.waker.clone()));
            }
            self.hand_over(index, &mut moved);
        }
        moved
    }

    /// Moves the partition to its target, or asks its owner to.
    fn hand_over(&mut self, index: usize, moved: &mut Moved) {
        let (owner, target, busy) = (self.owners[index], self.targets[index], self.busy[index]);
        if owner == target {
            return;
        }
        if let Some(member) = owner.and_then(|id| self.members.get_mut(&id)) {
            if !busy {
                member.lost.insert(index as u32);
            }
            member.flags.revoked.store(true, SeqCst);
            moved.0.extend(member.waker.clone());
        }
        if busy {
            return;
        }
        self.owners[index] = target;
        if let Some(member) = target.and_then(|id| self.members.get(&id)) {
            member.flags.granted.store(true, SeqCst);
            moved.0.extend(member.waker.clone());
        }
    }
}
