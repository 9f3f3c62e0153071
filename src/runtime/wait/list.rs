//! Publishers that wait for room, served in the order they came and woken one for each free place.

use std::collections::VecDeque;
use std::task::Waker;

/// Plain data, for use under the lock of whatever is full. It hands wakers back, and calls none.
///
/// A waiter has a ticket, and lower ones go first. A place that is *granted* to a waiter is kept for
/// it until it leaves, so that no newcomer takes it first.
#[derive(Debug, Default)]
pub(crate) struct WaitList {
    waiting: VecDeque<(u64, Option<Waker>)>,
    granted: VecDeque<u64>,
}

impl WaitList {
    /// Does nothing if the ticket is in the list already. Returns whether it has gone ahead of another.
    pub(crate) fn join(&mut self, ticket: u64) -> bool {
        let (Err(at), false) = (self.find(ticket), self.is_granted(ticket)) else {
            return false;
        };
        self.waiting.insert(at, (ticket, None));
        at + 1 < self.waiting.len()
    }

    /// Gives up the ticket's turn or its place. Returns its waker, to be dropped after the lock.
    pub(crate) fn leave(&mut self, ticket: u64) -> Option<Waker> {
        if let Ok(at) = self.granted.binary_search(&ticket) {
            self.granted.remove(at);
        }
        let (_, waker) = self.waiting.remove(self.find(ticket).ok()?)?;
        if self.waiting.is_empty() {
            self.waiting.shrink_to(4);
        }
        waker
    }

    /// Returns the waker that is no longer needed, to be dropped after the lock.
    pub(crate) fn set_waker(&mut self, ticket: u64, waker: Waker) -> Option<Waker> {
        match self.find(ticket) {
            Ok(at) => self.waiting[at].1.replace(waker),
            Err(_) => Some(waker),
        }
    }

    /// Grants up to `places` to those who have waited longest.
    pub(crate) fn grant(&mut self, places: usize, woken: &mut impl Extend<Waker>) {
        for (ticket, waker) in self.waiting.drain(..places.min(self.waiting.len())) {
            let at = self.granted.partition_point(|&other| other < ticket);
            self.granted.insert(at, ticket);
            woken.extend(waker);
        }
    }

    /// Grants a place to a waiter that is running. Returns its waker, to be dropped after the lock.
    pub(crate) fn grant_to(&mut self, ticket: u64) -> Option<Waker> {
        let waker = self.leave(ticket);
        let at = self.granted.partition_point(|&other| other < ticket);
        self.granted.insert(at, ticket);
        waker
    }

    /// Forgets the places that have been granted and not used.
    pub(crate) fn revoke_grants(&mut self) {
        self.granted.clear();
    }

    pub(crate) fn is_waiting(&self, ticket: u64) -> bool {
        self.find(ticket).is_ok()
    }

    /// Wakes everyone, and grants nothing.
    pub(crate) fn wake_all(&mut self, woken: &mut impl Extend<Waker>) {
        woken.extend(
            self.waiting
                .iter_mut()
                .filter_map(|(_, waker)| waker.take()),
        );
    }

    pub(crate) fn is_granted(&self, ticket: u64) -> bool {
        self.granted.binary_search(&ticket).is_ok()
    }

    /// Places that are kept for waiters who have yet to use them.
    pub(crate) fn granted(&self) -> usize {
        self.granted.len()
    }

    /// Whether anyone has no place yet.
    pub(crate) fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// The ticket that has waited longest for a place, and its waker.
    pub(crate) fn first(&self) -> Option<(u64, Option<&Waker>)> {
        let (ticket, waker) = self.waiting.front()?;
        Some((*ticket, waker.as_ref()))
    }

    /// How many wait for a place, or have yet to use one.
    pub(crate) fn len(&self) -> usize {
        self.waiting.len() + self.granted.len()
    }

    fn find(&self, ticket: u64) -> Result<usize, usize> {
        self.waiting.binary_search_by_key(&ticket, |(own, _)| *own)
    }
}
