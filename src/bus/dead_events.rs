use std::collections::VecDeque;
use std::fmt;

use crate::event::DeadEvent;
use crate::runtime::sync::Mutex;

/// The newest events that nobody had subscribed to.
pub struct DeadEventQueue {
    limit: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    events: VecDeque<DeadEvent>,
    evicted: u64,
}

impl DeadEventQueue {
    pub(super) fn new(limit: usize) -> Self {
        Self {
            limit,
            state: Mutex::default(),
        }
    }

    /// How many events are kept.
    pub fn len(&self) -> usize {
        self.state.lock().events.len()
    }

    /// Whether no event is kept.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Takes every event, oldest first.
    pub fn drain(&self) -> Vec<DeadEvent> {
        self.take().into()
    }

    pub(super) fn take(&self) -> VecDeque<DeadEvent> {
        std::mem::take(&mut self.state.lock().events)
    }

    /// How many events have been let go to stay within the limit.
    pub fn evicted(&self) -> u64 {
        self.state.lock().evicted
    }

    /// Returns what was evicted, to be dropped outside the lock.
    pub(super) fn push(&self, event: DeadEvent) -> Option<DeadEvent> {
        let mut state = self.state.lock();
        state.events.push_back(event);
        if state.events.len() <= self.limit {
            return None;
        }
        state.evicted += 1;
        state.events.pop_front()
    }
}

impl fmt::Debug for DeadEventQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeadEventQueue")
            .field("len", &self.len())
            .field("evicted", &self.evicted())
            .finish()
    }
}
