//! Beginning a subscription with retained events, so that none comes after a newer one.
//!
//! A queue gets them under the registry's lock, before any publisher can find it. An inline handler
//! gets them afterwards, on the subscribing thread, while a gate holds back other threads' calls.

use std::sync::Arc;

use anyhow::anyhow;

use crate::bus::core::Core;
use crate::bus::routing::{Added, RetainedEvent};
use crate::event::View;
use crate::queue::{AfterUnlock, Function, Item, shard_for};
use crate::runtime::wait::graph::{self, Actor};
use crate::runtime::wait::{self, Hold, Latch};
use crate::worker::{CallResult, Cause, Count, EventContext};

/// What is left of a replay once the registry is unlocked.
#[derive(Default)]
pub(super) struct Replay {
    inline: Vec<Item>,
    gate: Option<(Hold, Actor)>,
    wakeups: Vec<AfterUnlock>,
    /// What a queue that was closed meanwhile did not take.
    refused: Vec<Item>,
}

impl Replay {
    /// Puts a gate before `function`, if it `is_gated`.
    pub(super) fn new(is_gated: bool, function: &mut Box<dyn Function>) -> Self {
        let mut replay = Self::default();
        if is_gated {
            let ((hold, opened), replayer) = (Hold::new(), Actor::new());
            let inner = std::mem::replace(function, Box::new(()));
            *function = Box::new(Gated {
                opened,
                replayer,
                inner,
            });
            replay.gate = Some((hold, replayer));
        }
        replay
    }

    /// Call it under the registry's lock.
    pub(super) fn queue(&mut self, added: &Added, events: Vec<RetainedEvent>) {
        for retained in events {
            let context = EventContext::lasting(retained.layers.as_ref(), Cause::NONE);
            let item = Item::new(retained.event, context, added.handler.clone().into());
            let Some(queues) = &added.entry.queues else {
                self.inline.push(item);
                continue;
            };
            let (queue, reader) = (
                shard_for(queues, retained.shard_hash),
                added.entry.reader.as_ref(),
            );
            match queue
                .ops()
                .push_extra(reader, item, Some(&retained.key), usize::MAX)
            {
                Ok(wakeups) => self.wakeups.extend(wakeups.if_any()),
                Err((item, _)) => self.refused.push(item),
            }
        }
    }

    pub(super) fn finish(self, core: &Core) {
        if let Some((hold, replayer)) = self.gate {
            core.shared
                .thread()
                .add(Count::Accepted, self.inline.len() as u64);
            let role = replayer.play();
            core.replay_inline(self.inline, || drop((role, hold)));
        }
    }
}

struct Gated {
    opened: Arc<Latch>,
    replayer: Actor,
    inner: Box<dyn Function>,
}

impl Function for Gated {
    fn call(&self, event: View<'_>, item: Option<&Item>) -> CallResult {
        if !self.opened.is_open() && !graph::playing().contains(&self.replayer) {
            let Some(_waiting) = graph::wait_for_lock(self.replayer) else {
                let error = anyhow!("this handler's replay is in a call that waits for this one");
                return CallResult::Failed(error);
            };
            wait::block_on(self.opened.opened());
        }
        self.inner.call(event, item)
    }
}
