//! Getting an event into all its queues in one step, or into none.

use std::sync::Arc;
use std::task::Waker;

use smallvec::SmallVec;

use super::lane::{Drive, State, count_dropped};
use super::ring::Claim;
use super::{Lane, Overflow, Roster};
use crate::event::Parcel;
use crate::runtime::sync::BriefGuard;
use crate::runtime::wait::wake;
use crate::worker::Member;

/// A lane, with the roster that one event type has there if it is a shard.
pub(crate) struct Stop {
    pub(crate) lane: Arc<Lane>,
    pub(crate) roster: Option<Arc<Roster>>,
}

/// A set of lanes of which an event goes to one.
pub(crate) struct Target {
    pub(crate) stops: Box<[Stop]>,
    /// Whom the publisher calls when the lane is full, under `CallerRuns`.
    pub(crate) callees: Option<Arc<[Member]>>,
}

pub(crate) enum Refusal {
    /// A lane has lost its last subscriber since the targets were looked up.
    Stale,
    Full(Arc<Lane>),
}

impl Target {
    #[inline(always)]
    pub(crate) fn stop(&self, hash: u32) -> &Stop {
        &self.stops[Self::shard(hash, self.stops.len())]
    }

    #[inline(always)]
    pub(crate) fn shard(hash: u32, shards: usize) -> usize {
        ((u64::from(hash) * shards as u64) >> 32) as usize
    }
}

/// A place for one event in its only lane. It must be filled at once: others may be waiting for it.
pub(crate) struct Room<'a> {
    stop: &'a Stop,
    place: Place<'a>,
}

enum Place<'a> {
    Ring(Claim<'a>),
    Log(BriefGuard<'a, State>),
}

impl Room<'_> {
    /// Returns the deliveries made.
    #[inline(always)]
    pub(crate) fn fill(self, parcel: Parcel, epoch_id: u64) -> u64 {
        match self.place {
            Place::Ring(claim) => claim.fill(parcel),
            Place::Log(state) => self.stop.fill(state, parcel, epoch_id),
        }
    }
}

pub(crate) struct RoomInTwo<'a>([(&'a Stop, BriefGuard<'a, State>); 2]);

impl RoomInTwo<'_> {
    /// Returns the deliveries made.
    #[inline]
    pub(crate) fn fill(self, parcel: Parcel, epoch_id: u64) -> u64 {
        let [(first, mut one), (second, mut other)] = self.0;
        let (some, waker) = first.push(&mut one, parcel.clone(), epoch_id);
        let (more, next_waker) = second.push(&mut other, parcel, epoch_id);
        drop((one, other));
        waker.into_iter().chain(next_waker).for_each(wake);
        some + more
    }
}

impl Stop {
    /// The usual publish: this is the event's only lane, and it has room.
    #[inline(always)]
    pub(crate) fn room(&self, epoch_id: u64) -> Option<Room<'_>> {
        let lane = &*self.lane;
        if let Some(claim) = lane.ring.as_ref().and_then(|ring| ring.claim(epoch_id)) {
            return Some(Room {
                stop: self,
                place: Place::Ring(claim),
            });
        }
        let place = Place::Log(self.lock_with_room()?);
        Some(Room { stop: self, place })
    }

    /// The same for an event with two lanes, as beside a tap. `self` comes first in the lock order.
    #[inline(always)]
    pub(crate) fn room_with<'a>(&'a self, second: &'a Self) -> Option<RoomInTwo<'a>> {
        Some(RoomInTwo([
            (self, self.lock_with_room()?),
            (second, second.lock_with_room()?),
        ]))
    }

    #[inline(always)]
    fn lock_with_room(&self) -> Option<BriefGuard<'_, State>> {
        let state = self.lane.lock();
        (state.log.waiting < self.lane.settings.capacity && state.log.live > 0).then_some(state)
    }

    fn fill(&self, mut state: BriefGuard<'_, State>, parcel: Parcel, epoch_id: u64) -> u64 {
        let (deliveries, waker) = self.push(&mut state, parcel, epoch_id);
        if self.lane.ring.is_some() {
            self.open_ring(&mut state, epoch_id);
        }
        drop(state);
        if let Some(waker) = waker {
            wake(waker);
        }
        deliveries
    }

    #[inline(always)]
    fn push(&self, state: &mut State, parcel: Parcel, epoch_id: u64) -> (u64, Option<Waker>) {
        let (lane, roster) = (&*self.lane, self.roster.as_ref());
        if state
            .log
            .push(parcel, roster, lane.batch_limit(), epoch_id, || {
                lane.hold(epoch_id)
            })
        {
            lane.announce();
        }
        let deliveries = roster.map_or(state.log.live.into(), |roster| roster.members.len() as u64);
        (deliveries, state.log.begin_relay())
    }

    #[cold]
    fn open_ring(&self, state: &mut State, epoch_id: u64) {
        let lane = &*self.lane;
        let (Some(ring), Some(outlet), Drive::Workers(_, epochs)) =
            (&lane.ring, &mut state.outlet, &lane.drive)
        else {
            return;
        };
        // A flush starts the next epoch and then takes this lock to let go of the ring's. So the
        // ring may hold only the current one.
        if epoch_id != epochs.resolve(0) {
            return;
        }
        if outlet
            .epoch
            .get_or_insert_with(|| epochs.hold(epoch_id).branch())
            .id
            == epoch_id
        {
            ring.open(
                outlet,
                lane.settings.capacity - state.log.waiting,
                state.log.live,
            );
        }
    }
}

/// Every lane of one publish, locked. It is large, so it is filled and emptied in place.
#[derive(Default)]
pub(crate) struct Reservation<'a> {
    held: SmallVec<[Held<'a>; 4]>,
}

struct Held<'a> {
    target: &'a Target,
    stop: &'a Stop,
    state: BriefGuard<'a, State>,
    /// The policy that applies, if the lane is full.
    overflow: Option<Overflow>,
}

impl<'a> Reservation<'a> {
    /// `targets` come in the order of their lanes' ids, which is the lock order. The lanes named in
    /// `overdrawn` may use their headroom.
    #[inline]
    pub(crate) fn lock(
        &mut self,
        targets: &'a [Target],
        hash: u32,
        overdrawn: &[u64],
    ) -> Result<(), Refusal> {
        let mut blocking = None;
        for target in targets {
            let stop = target.stop(hash);
            let (lane, state) = (&stop.lane, stop.lane.lock());
            if state.log.live == 0 {
                return Err(Refusal::Stale);
            }
            let extra = if overdrawn.contains(&lane.id) {
                lane.settings.headroom
            } else {
                0
            };
            let overflow = (state.log.waiting >= lane.settings.capacity + extra)
                .then_some(lane.settings.overflow);
            match overflow {
                // There is no use in waiting for one lane while another refuses.
                Some(Overflow::Reject) => return Err(Refusal::Full(lane.clone())),
                Some(Overflow::Block) => blocking = blocking.or(Some(lane)),
                _ => {}
            }
            self.held.push(Held {
                target,
                stop,
                state,
                overflow,
            });
        }
        match blocking {
            Some(lane) => Err(Refusal::Full(lane.clone())),
            None => Ok(()),
        }
    }

    /// The handlers that the publisher must call itself, because their lanes are full.
    pub(crate) fn callees(&self) -> impl Iterator<Item = &'a Arc<[Member]>> {
        let full = self.held.iter().filter(|held| held.overflow.is_some());
        full.filter_map(|held| held.target.callees.as_ref())
    }

    /// Queues the event everywhere, and returns the deliveries made, dropped ones included.
    #[inline]
    pub(crate) fn commit(&mut self, parcel: Parcel, epoch_id: u64) -> u64 {
        let Some(shared) = self.held.first().map(|held| &held.stop.lane.shared) else {
            return 0;
        };
        let (mut deliveries, last) = (0, self.held.len() - 1);
        let mut woken = SmallVec::<[Waker; 4]>::new();
        let mut evicted = SmallVec::<[_; 1]>::new();
        let mut parcel = Some(parcel);
        for (
            index,
            Held {
                stop,
                state,
                overflow,
                ..
            },
        ) in self.held.iter_mut().enumerate()
        {
            if let Some(overflow) = overflow {
                let member = state
                    .log
                    .only_cursor()
                    .and_then(|cursor| cursor.member.clone());
                match overflow {
                    Overflow::DropOldest => evicted.extend(state.log.pop_oldest(|oldest| {
                        count_dropped(
                            oldest.roster(0).inspect(|roster| roster.withdraw()),
                            &member,
                        );
                    })),
                    Overflow::DropNewest => {
                        deliveries += count_dropped(stop.roster.as_ref(), &member);
                        continue;
                    }
                    _ => continue,
                }
            }
            if let Some(copy) = if index == last {
                parcel.take()
            } else {
                parcel.clone()
            } {
                let (made, waker) = stop.push(state, copy, epoch_id);
                deliveries += made;
                if let Some(waker) = waker {
                    woken.push(waker);
                }
            }
        }
        while self.held.pop().is_some() {}
        while let Some(waker) = woken.pop() {
            wake(waker);
        }
        if parcel.is_some() || !evicted.is_empty() {
            shared.discard([(parcel, evicted)]);
        }
        deliveries
    }
}
