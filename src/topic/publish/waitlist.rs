//! The order in which publishers get room in a full partition.
//!
//! Each takes a [`Ticket`] in a [`WaitList`]. Only the first in the list listens to the store, so a
//! free slot wakes one publisher. It is then *admitted* until its append is over, and the next is
//! woken when there is room for it as well.
//!
//! A task may be woken and never polled, because its future is set aside or its thread is blocked,
//! perhaps by a publisher further down the list. So if the list stands still for [`STALL`] while
//! somebody has a turn, everybody is woken and taken off it. Those who do run come back in order.

use std::collections::HashMap;
use std::future::poll_fn;
use std::mem;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use crate::runtime::sync::atomic::AtomicUsize;
use crate::runtime::sync::atomic::Ordering::Relaxed;
use crate::runtime::sync::{Mutex, next_id};
use crate::runtime::time::Instant;
use crate::runtime::wait::{self, WaitList};

const STALL: Duration = Duration::from_millis(500);

/// The waiting publishers of one topic.
#[derive(Default)]
pub(crate) struct Waitlists {
    /// Live tickets. While there are none, a publish looks at nothing else here.
    tickets: AtomicUsize,
    by_partition: Mutex<HashMap<u32, Arc<Waitlist>>>,
}

impl Waitlists {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.tickets.load(Relaxed) == 0
    }

    /// How many publishers a newcomer to the partition would be behind.
    pub(crate) fn ahead(&self, partition: u32) -> usize {
        let list = self.by_partition.lock().get(&partition).cloned();
        list.map_or(0, |list| list.0.lock().list.len())
    }

    pub(crate) fn ticket(&self, partition: u32) -> Ticket<'_> {
        self.tickets.fetch_add(1, Relaxed);
        let mut lists = self.by_partition.lock();
        Ticket {
            lists: self,
            list: lists.entry(partition).or_default().clone(),
            partition,
            number: next_id(),
        }
    }
}

/// As a waker, it wakes its first publisher.
#[derive(Default)]
struct Waitlist(Mutex<State>);

#[derive(Default)]
struct State {
    list: WaitList,
    /// The first has been woken, and has not run since.
    first_is_due: bool,
    /// Whether the first has run, or anybody has left, since the stall timer was set.
    moved: bool,
    timer_is_set: bool,
}

impl State {
    fn is_first(&self, number: u64) -> bool {
        self.list.first().is_some_and(|(first, _)| first == number)
    }

    fn may_stall(&self) -> bool {
        let list = &self.list;
        (self.first_is_due || list.granted() > 0) && list.has_waiting() && list.len() > 1
    }
}

impl Waitlist {
    /// Applies `change`, which also says whether to wake the first publisher.
    fn update<T>(self: &Arc<Self>, change: impl FnOnce(&mut State) -> (bool, T)) -> T {
        let mut state = self.0.lock();
        let (wake_first, output) = change(&mut state);
        let first = state.list.first().and_then(|(_, waker)| waker);
        let first = first.filter(|_| wake_first).cloned();
        state.first_is_due |= first.is_some();
        let set_timer = state.may_stall() && !mem::replace(&mut state.timer_is_set, true);
        state.moved &= !set_timer;
        drop(state);
        first.into_iter().for_each(wait::wake);
        if set_timer {
            let (list, due) = (self.clone(), Instant::now() + STALL);
            wait::wake_at(due, &Arc::new(StallTimer { list, due }).into());
        }
        output
    }
}

impl Wake for Waitlist {
    fn wake(self: Arc<Self>) {
        self.update(|_| (true, ()));
    }
}

struct StallTimer {
    list: Arc<Waitlist>,
    due: Instant,
}

impl Wake for StallTimer {
    fn wake(self: Arc<Self>) {
        // With no timer thread it fires at once, and setting it again would recurse.
        if Instant::now() < self.due {
            self.list.0.lock().timer_is_set = false;
            return;
        }
        let everybody = self.list.update(|state| {
            state.timer_is_set = false;
            if state.moved || !state.may_stall() {
                return (false, Vec::new());
            }
            let mut everybody = Vec::new();
            mem::take(state).list.wake_all(&mut everybody);
            (false, everybody)
        });
        everybody.into_iter().for_each(wait::wake);
    }
}

/// One publisher's place in one partition's list. Dropping it gives the place up.
pub(crate) struct Ticket<'a> {
    lists: &'a Waitlists,
    list: Arc<Waitlist>,
    pub(crate) partition: u32,
    number: u64,
}

impl Ticket<'_> {
    /// Ready when this publisher may append. If that is refused, it waits again in the same place.
    ///
    /// `free` counts the partition's free slots, and `room` is ready when there may be one.
    pub(crate) async fn turn(&self, free: impl Fn() -> u64, room: impl Future) {
        let (mut room, wakes_first) = (pin!(room), Waker::from(self.list.clone()));
        poll_fn(|cx| {
            let waker = cx.waker().clone();
            let (admitted, _replaced) = self.list.update(|state| {
                let was_admitted = state.list.is_granted(self.number);
                if was_admitted {
                    state.list.leave(self.number);
                }
                state.list.join(self.number);
                let replaced = state.list.set_waker(self.number, waker);
                if !state.is_first(self.number) {
                    return (was_admitted, (None, replaced));
                }
                (state.first_is_due, state.moved) = (false, true);
                (false, (Some(state.list.granted() as u64), replaced))
            });
            let Some(admitted) = admitted else {
                return Poll::Pending;
            };
            let (spare, mut cx) = (
                free().saturating_sub(admitted),
                Context::from_waker(&wakes_first),
            );
            // If others are admitted, the end of their append wakes this one.
            if spare == 0 && (admitted > 0 || room.as_mut().poll(&mut cx).is_pending()) {
                return Poll::Pending;
            }
            self.list
                .update(|state| (spare > 1, state.list.grant_to(self.number)));
            Poll::Ready(())
        })
        .await;
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        self.list.update(|state| {
            let had_turn = state.list.is_granted(self.number) || state.is_first(self.number);
            state.moved |= had_turn;
            (had_turn, state.list.leave(self.number))
        });
        self.lists.tickets.fetch_sub(1, Relaxed);
    }
}
