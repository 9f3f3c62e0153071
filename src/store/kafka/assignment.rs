//! What a session and the thread that keeps its membership tell each other.
//!
//! The thread `grant`s partitions and the session `adopt`s them. To take one back the thread
//! `revoke`s it, and waits until the session has `release`d it; then it commits the last marks, and
//! only then answers the group. A partition stays `lost` until the session has been told, so a mark
//! from before cannot land after the partition has come back.

use std::collections::BTreeSet;
use std::mem;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use crate::runtime::sync::atomic::AtomicBool;
use crate::runtime::sync::atomic::Ordering::SeqCst;
use crate::runtime::sync::{Condvar, Mutex, MutexGuard};
use crate::store::{Position, Result, TopicError};

/// Wakes whoever polled a session last.
#[derive(Default)]
pub(super) struct SessionWaker(Mutex<Option<Waker>>);

impl SessionWaker {
    pub(super) fn register(&self, waker: &Waker) {
        let mut known = self.0.lock();
        if !known.as_ref().is_some_and(|known| known.will_wake(waker)) {
            let _replaced = known.replace(waker.clone());
            drop(known);
        }
    }

    pub(super) fn wake(&self) {
        let waker = self.0.lock().clone();
        waker.into_iter().for_each(crate::runtime::wait::wake);
    }

    pub(super) fn clear(&self) {
        let _waker = self.0.lock().take();
    }
}

/// What this process's members of one group know together, for the sake of `flush`.
///
/// Kafka does not tell a member that a partition is on its way. So for a while after any change,
/// every partition may be, and counts as unread unless one of us has got to its end.
#[derive(Default)]
pub(super) struct GroupProgress(Mutex<Progress>);

#[derive(Default)]
struct Progress {
    /// By partition, as far as any is known.
    next_offsets: Vec<u64>,
    settles_at: Option<Instant>,
    /// The numbers that members have now.
    members: BTreeSet<usize>,
}

impl GroupProgress {
    /// Well over the longest silence in a hand-over: a heartbeat, and the client's pause between joins.
    const SETTLING: Duration = Duration::from_secs(4);

    pub(super) fn note_change(&self) {
        self.0.lock().settles_at = Some(Instant::now() + Self::SETTLING);
    }

    /// Replaces the partition's next offset with `update` of it.
    pub(super) fn update(&self, partition: u32, update: impl FnOnce(u64) -> u64) {
        let offsets = &mut self.0.lock().next_offsets;
        let offset = grown_to(offsets, partition);
        *offset = update(*offset);
    }

    /// The lowest number that no other member has, until the result is dropped.
    pub(super) fn number_member(self: &Arc<Self>) -> MemberNumber {
        let members = &mut self.0.lock().members;
        let free = (0..members.len()).find(|number| !members.contains(number));
        let number = free.unwrap_or(members.len());
        members.insert(number);
        MemberNumber(number, self.clone())
    }
}

/// Tells apart one process's members of a group on one topic.
pub(super) struct MemberNumber(pub(super) usize, Arc<GroupProgress>);

impl Drop for MemberNumber {
    fn drop(&mut self) {
        self.1.0.lock().members.remove(&self.0);
    }
}

/// The partition's element, for which the list is lengthened if the topic has grown.
pub(super) fn grown_to<T: Default>(list: &mut Vec<T>, partition: u32) -> &mut T {
    let index = partition as usize;
    if list.len() <= index {
        list.resize_with(index + 1, T::default);
    }
    &mut list[index]
}

pub(super) struct Assignment {
    pub(super) progress: Arc<GroupProgress>,
    pub(super) waker: Arc<SessionWaker>,
    pull: bool,
    /// Whether any slot is `wanted` or `lost`. Written under `state`.
    revoked: AtomicBool,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
pub(super) struct State {
    slots: Vec<PartitionState>,
    /// Granted, and not yet adopted.
    grants: Vec<Position>,
    /// The session is in a poll, and may have records of any partition in hand.
    polling: bool,
    /// When the oldest mark that is not committed was made.
    pub(super) marked_at: Option<Instant>,
    /// Somebody waits for the marks to be committed.
    pub(super) urgent: bool,
    /// A flush waits for the group to settle, and must be woken to look again.
    pub(super) flush_waiting: bool,
    /// A flush waits for a partition that the group was not known to have started.
    pub(super) check_starts: bool,
    /// The client has events to be polled.
    pub(super) has_events: bool,
    pub(super) joined: bool,
    pub(super) leaving: bool,
    pub(super) left: bool,
    /// Why the last commit failed, if it did.
    pub(super) commit_error: Option<TopicError>,
    /// Why the membership is over.
    pub(super) failure: Option<TopicError>,
}

#[derive(Clone, Default)]
struct PartitionState {
    /// The group has a commit here. Until then no member may have been given the partition.
    started: bool,
    held: bool,
    wanted: bool,
    lost: bool,
    /// A reader has polled records and not committed them.
    uncommitted: bool,
    /// To be committed.
    mark: Option<u64>,
    committed: Option<u64>,
}

impl Assignment {
    pub(super) fn new(progress: Arc<GroupProgress>, pull: bool, waker: Arc<SessionWaker>) -> Self {
        Self {
            progress,
            waker,
            pull,
            revoked: AtomicBool::new(false),
            state: Mutex::default(),
            changed: Condvar::default(),
        }
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Changes the state, and tells whoever waits on it.
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let outcome = change(&mut self.lock());
        self.changed.notify_all();
        outcome
    }

    pub(super) fn wait<'a>(
        &self,
        state: MutexGuard<'a, State>,
        until: Instant,
    ) -> MutexGuard<'a, State> {
        self.changed.wait(state, Some(until))
    }

    pub(super) fn wait_until(
        &self,
        deadline: Instant,
        done: impl Fn(&State) -> bool,
    ) -> MutexGuard<'_, State> {
        let mut state = self.lock();
        while !done(&state) && Instant::now() < deadline {
            state = self.wait(state, deadline);
        }
        state
    }
}

/// The session's side.
impl Assignment {
    #[inline]
    pub(super) fn revoked(&self) -> bool {
        self.revoked.load(SeqCst)
    }

    /// The partitions granted since the last call, unless something must be released first.
    pub(super) fn adopt(&self, polling: bool) -> Result<Option<Vec<Position>>> {
        let mut state = self.lock();
        state.failure.clone().map_or(Ok(()), Err)?;
        if self.revoked() {
            return Ok(None);
        }
        state.polling = polling;
        Ok(Some(mem::take(&mut state.grants)))
    }

    /// Ends a poll. For each partition that advanced: where its last record ends, and where it is.
    pub(super) fn polled(&self, moved: impl Iterator<Item = (u32, u64, u64)>) {
        let mut state = self.lock();
        state.polling = false;
        let mut notify = self.revoked();
        for (partition, after_record, next) in moved {
            let slot = grown_to(&mut state.slots, partition);
            if slot.mark.or(slot.committed) != Some(after_record) {
                slot.uncommitted = true;
            } else if after_record < next {
                // Only transaction markers follow the mark. Left there, they would show as lag.
                notify |= self.note(
                    &mut state,
                    Position {
                        partition,
                        offset: next,
                    },
                ) == Some(true);
            }
        }
        drop(state);
        if notify {
            self.changed.notify_all();
        }
    }

    pub(super) fn release(&self) -> Vec<u32> {
        self.update(|state| {
            state.give_up_wanted();
            self.revoked.store(false, SeqCst);
            let slots = (0..).zip(&mut state.slots);
            slots
                .filter_map(|(partition, slot)| mem::take(&mut slot.lost).then_some(partition))
                .collect()
        })
    }

    /// `None` if the partition is not ours, or else whether this is the first mark since a commit.
    fn note(&self, state: &mut State, at: Position) -> Option<bool> {
        let slot = grown_to(&mut state.slots, at.partition);
        if !slot.held || slot.lost {
            return None;
        }
        slot.uncommitted = false;
        self.progress.update(at.partition, |_| at.offset);
        if slot.mark.is_none() && slot.committed == Some(at.offset) {
            return Some(false);
        }
        slot.mark = Some(at.offset);
        let first = state.marked_at.is_none();
        state.marked_at.get_or_insert_with(Instant::now);
        Some(first)
    }

    /// Notes the marks of the partitions that are ours, and names one that is not.
    pub(super) fn mark(&self, next: &[Position]) -> Option<u32> {
        let mut state = self.lock();
        let (mut fenced, mut notify) = (None, self.revoked());
        for &at in next {
            match self.note(&mut state, at) {
                Some(first) => notify |= first,
                None => fenced = Some(at.partition),
            }
        }
        drop(state);
        if notify {
            self.changed.notify_all();
        }
        fenced
    }

    pub(super) fn commit(&self, next: &[Position], deadline: Instant) -> Result<()> {
        let fenced = self.mark(next);
        self.store_marks(deadline)?;
        let state = self.lock();
        let dropped =
            |at: &&Position| state.slots[at.partition as usize].committed != Some(at.offset);
        let fenced = fenced.or(next.iter().find(dropped).map(|at| at.partition));
        fenced.map_or(Ok(()), |partition| Err(TopicError::Fenced { partition }))
    }

    /// Waits until every mark is committed, or dropped with its partition.
    pub(super) fn store_marks(&self, deadline: Instant) -> Result<()> {
        self.update(|state| state.urgent = state.marked_at.is_some());
        let over =
            |state: &State| state.marked_at.is_none() || state.failure.is_some() || state.left;
        let state = self.wait_until(deadline, over);
        if state.marked_at.is_none() {
            return Ok(());
        }
        let known = state.failure.clone().or_else(|| state.commit_error.clone());
        Err(known.unwrap_or_else(|| TopicError::Unavailable {
            reason: "Kafka did not acknowledge a commit in time".to_owned(),
        }))
    }

    pub(super) fn held(&self) -> Vec<u32> {
        let state = self.lock();
        let held = (0..).zip(&state.slots).filter(|(_, slot)| slot.held);
        held.map(|(partition, _)| partition).collect()
    }

    /// What lies before `ends`, given what the fetcher says of the partitions that it reads.
    pub(super) fn unread(&self, ends: &[u64], read: impl Fn(u32, u64) -> Option<u64>) -> u64 {
        let mut state = self.lock();
        let progress = self.progress.0.lock();
        let settled = state.joined && progress.settles_at <= Some(Instant::now());
        let (mut ours, mut maybe) = (0, false);
        for (partition, &end) in (0..).zip(ends) {
            let next = progress.next_offsets.get(partition as usize);
            let behind = end.saturating_sub(next.copied().unwrap_or(0));
            let slot = grown_to(&mut state.slots, partition);
            if slot.held {
                let unread = read(partition, end).filter(|_| !slot.lost);
                ours += unread.unwrap_or(behind);
            } else if behind > 0 && !(settled && slot.started) {
                maybe = true;
                state.check_starts |= settled;
            }
        }
        drop(progress);
        if maybe && !mem::replace(&mut state.flush_waiting, true) {
            drop(state);
            self.changed.notify_all();
        }
        ours.max(maybe.into())
    }
}

/// The thread's side.
impl Assignment {
    pub(super) fn grant(&self, from: &[Position]) {
        self.progress.note_change();
        self.update(|state| {
            for &Position { partition, offset } in from {
                let slot = grown_to(&mut state.slots, partition);
                (slot.held, slot.started, slot.committed) = (true, true, Some(offset));
                self.progress.update(partition, |_| offset);
            }
            state.grants.extend(from);
            state.joined = true;
        });
        self.waker.wake();
    }

    /// Asks for the partitions back. If they are `gone` already, there is nothing to wait for.
    pub(super) fn revoke(&self, partitions: &[u32], gone: bool) {
        self.update(|state| {
            for &partition in partitions {
                let slot = grown_to(&mut state.slots, partition);
                slot.wanted = slot.held;
                self.revoked.fetch_or(slot.held, SeqCst);
            }
            if gone {
                state.give_up_wanted();
            }
        });
        self.waker.wake();
    }

    /// Whether nothing that is wanted is still held. An idle reader's partitions are simply taken.
    pub(super) fn is_released(&self, state: &mut State) -> bool {
        let uncommitted = |slot: &PartitionState| slot.wanted && slot.uncommitted;
        let idle = self.pull && !state.polling && !state.slots.iter().any(uncommitted);
        if idle || state.leaving {
            state.give_up_wanted();
        }
        !state.slots.iter().any(|slot| slot.wanted)
    }
}

impl State {
    pub(super) fn note_starts(&mut self, commits: &[Option<u64>]) {
        for (partition, commit) in (0..).zip(commits) {
            grown_to(&mut self.slots, partition).started |= commit.is_some();
        }
    }

    fn give_up_wanted(&mut self) {
        for slot in self.slots.iter_mut().filter(|slot| slot.wanted) {
            (slot.held, slot.wanted, slot.lost, slot.uncommitted) = (false, false, true, false);
        }
        self.grants
            .retain(|at| self.slots[at.partition as usize].held);
    }

    pub(super) fn marks(&self) -> Vec<Position> {
        let mark = |(partition, slot): (u32, &PartitionState)| {
            Some(Position {
                partition,
                offset: slot.mark?,
            })
        };
        (0..).zip(&self.slots).filter_map(mark).collect()
    }

    pub(super) fn committed(&mut self, marks: &[Position]) {
        for at in marks {
            let slot = grown_to(&mut self.slots, at.partition);
            slot.committed = Some(at.offset);
            slot.mark = slot.mark.filter(|newer| *newer != at.offset);
        }
        (self.marked_at, self.commit_error) = (Some(Instant::now()), None);
        self.drop_marks(&[]);
    }

    /// Forgets the marks of partitions that have gone, and says whether there were any.
    pub(super) fn drop_marks(&mut self, partitions: &[u32]) -> bool {
        let take = |&partition: &u32| self.slots.get_mut(partition as usize)?.mark.take();
        let dropped = partitions.iter().filter_map(take).count();
        if self.slots.iter().all(|slot| slot.mark.is_none()) {
            (self.marked_at, self.urgent) = (None, false);
        }
        dropped > 0
    }
}
