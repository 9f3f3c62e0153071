//! Whether a publisher that found a lane full may wait for it.

use std::sync::Arc;

use super::lane::{Audience, Drive};
use super::{Lane, Overflow};
use crate::runtime::sync::{patience, thread};
use crate::runtime::wait::graph::{self, Actors, Waiting};
use crate::runtime::wait::{Latch, Listener, Signal};

/// How a publisher would wait.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Manner {
    Blocking,
    BlockingUntilDeadline,
    Async,
}

pub(crate) enum Stall {
    /// It is worth offering the event again now.
    Over,
    /// The policy rules out waiting, or the headroom is used up too.
    Refused,
    /// Waiting could deadlock, so the lane's headroom may be used.
    Overdraw,
    /// Wait for the listener, and keep the edge until then.
    Wait(Listener<Arc<Signal>>, Option<Waiting>),
}

impl Lane {
    /// `overdrawn` says that the headroom is full too. `draining` opens when shutdown begins.
    pub(crate) fn stall(&self, manner: Manner, overdrawn: bool, draining: &Latch) -> Stall {
        // Shutdown does not wait for a receiver, so its handlers put off waiting for one.
        let puts_off = || matches!(self.drive, Drive::Receiver(_)) && draining.is_open();
        if self.settings.overflow != Overflow::Block || (overdrawn && !puts_off()) {
            return Stall::Refused;
        }
        // Shutdown opens the latch and then notifies every lane, so it is read once the wait is set up.
        match self.prepare_to_wait(manner) {
            Stall::Overdraw if overdrawn => Stall::Refused,
            Stall::Wait(..) if !overdrawn && puts_off() => Stall::Overdraw,
            Stall::Wait(..) if draining.is_open() && !self.shared.thread().is_inside() => {
                Stall::Over
            }
            stall => stall,
        }
    }

    fn prepare_to_wait(&self, manner: Manner) -> Stall {
        let blocks = manner != Manner::Async;
        if blocks
            && matches!(&self.drive, Drive::Workers(dispatcher, _) if dispatcher.needs_current_thread())
        {
            return Stall::Overdraw;
        }
        let mut waiter = graph::playing();
        let in_handler = !waiter.is_empty() || self.shared.thread().is_inside();
        // A wait with a deadline ends by itself, and its caller has asked to be told.
        waiter.extend(graph::pulling().filter(|_| manner == Manner::Blocking));
        let involved = in_handler || !waiter.is_empty();

        let room = Listener::new(self.room.clone());
        let mut state = self.lock();
        if state.log.waiting < self.settings.capacity || state.log.live == 0 {
            return Stall::Over;
        }
        state.audience = state.audience.max(if involved {
            Audience::Handlers
        } else {
            Audience::Publishers
        });
        let mut awaited = Actors::new();
        match &self.drive {
            _ if !involved => {}
            Drive::Receiver(puller) => awaited.extend(puller.get()),
            Drive::Workers(..) => {
                for status in state.log.laggards(self.settings.capacity) {
                    if in_handler && blocks && !status.watch_thread() {
                        return Stall::Overdraw;
                    }
                    awaited.push(status.actor);
                }
            }
        }
        // A few workers usually make room sooner than this thread could sleep and be woken.
        let looks = if blocks && state.log.live <= 8 {
            patience(32)
        } else {
            0
        };
        drop(state);

        let edge = match waiter.is_empty() {
            true => None,
            false => match graph::wait_for_room(waiter, awaited, &room) {
                None => return Stall::Overdraw,
                edge => edge,
            },
        };
        (0..looks)
            .take_while(|_| !room.is_ready())
            .for_each(|_| thread::yield_now());
        Stall::Wait(room, edge)
    }
}
