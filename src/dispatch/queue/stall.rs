//! Whether a publisher that found a lane full may wait for it.

use std::sync::Arc;

use super::Lane;
use super::lane::{Audience, Drive};
use crate::sync::{patience, thread};
use crate::wait::graph::{self, Actors, Waiting};
use crate::wait::{Listener, Signal};

/// How a publisher would wait.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Manner {
    Blocking,
    BlockingUntilDeadline,
    Async,
}

pub(crate) enum Stall {
    /// There is room now.
    Over,
    /// Waiting could deadlock, so the lane's headroom may be used.
    Overdraw,
    /// Wait for the listener, and keep the edge until then.
    Wait(Listener<Arc<Signal>>, Option<Waiting>),
}

impl Lane {
    pub(crate) fn is_pulled(&self) -> bool {
        matches!(self.drive, Drive::Receiver(_))
    }

    pub(crate) fn stall(&self, manner: Manner) -> Stall {
        let blocks = manner != Manner::Async;
        if blocks
            && matches!(&self.drive, Drive::Workers(dispatcher, _) if dispatcher.needs_current_thread())
        {
            return Stall::Overdraw;
        }
        let mut waiter = graph::playing();
        let in_handler = !waiter.is_empty() || self.hub.local().is_inside();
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
                for seat in state.log.laggards(self.settings.capacity) {
                    if in_handler && blocks && !seat.watch_thread() {
                        return Stall::Overdraw;
                    }
                    awaited.push(seat.actor);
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
