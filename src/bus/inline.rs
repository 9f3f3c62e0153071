//! Running handlers on the publisher's thread. Nested publishes wait their turn, so the stack stays flat.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::core::{Core, Deferred};
use crate::event::{Parcel, View};
use crate::runtime::wait;
use crate::worker::{Attempt, Count, Member, ThreadState};

/// The most nested publishes that a thread keeps space for between cascades.
const KEPT_SPACE: usize = 1024;

/// Marks the thread as running inline handlers.
pub(super) struct Frame<'a>(&'a ThreadState);

impl<'a> Frame<'a> {
    #[inline(always)]
    pub(super) fn enter(local: &'a ThreadState) -> Self {
        local.inline.store(true, Relaxed);
        local.activity.begin();
        Self(local)
    }

    /// Calls `members` until one needs more than that. Returns which, and its attempt.
    #[inline(always)]
    pub(super) fn call_plainly(
        &self,
        view: &View<'_>,
        members: &[Member],
    ) -> Option<(usize, Attempt)> {
        let (mut other, mut skipped) = (Attempt::Done, 0);
        for (index, member) in members.iter().enumerate() {
            self.0.activity.call(member.id);
            if !member.call(view, &mut other) {
                let Attempt::Skipped = other else {
                    self.0.add(Count::Delivered, index as u64 - skipped);
                    return Some((index, other));
                };
                member.subscriber().count(Count::Skipped, 1);
                skipped += 1;
            }
        }
        self.0.add(Count::Delivered, members.len() as u64 - skipped);
        // It is `Done` or `Skipped`, and dropping it would be a call.
        std::mem::forget(other);
        None
    }

    /// Delivers to every member. `first` is the first one's first attempt, if that has been made.
    pub(super) fn deliver(
        &self,
        parcel: &Parcel,
        mut members: &[Member],
        mut first: Option<Attempt>,
    ) {
        loop {
            if first.is_none() && parcel.envelope().is_none() {
                let Some((index, attempt)) = self.call_plainly(&parcel.view(), members) else {
                    return;
                };
                (members, first) = (&members[index..], Some(attempt));
            }
            let Some((member, rest)) = members.split_first() else {
                return;
            };
            self.0.activity.call(member.id);
            wait::block_on(member.deliver(parcel, first.take()));
            members = rest;
        }
    }

    /// Runs what the handlers published, and leaves.
    #[inline(always)]
    pub(super) fn finish(self, core: &Core) {
        if self.0.cascade.load(Relaxed) != 0 {
            self.run_cascade(core);
        }
    }

    #[cold]
    fn run_cascade(&self, core: &Core) {
        let (local, cascade) = (self.0, core.cascades.get_or_default());
        let next = || cascade.lock().pop_front();
        while let Some(Deferred {
            parcel,
            members,
            cause,
            epoch,
        }) = next()
        {
            local.because(cause, || {
                local.set_epoch(epoch.id);
                local.activity.begin();
                self.deliver(&parcel, &members, None);
                drop((parcel, members));
            });
        }
        cascade.lock().shrink_to(KEPT_SPACE);
        local.cascade.store(0, Relaxed);
    }
}

impl Drop for Frame<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.activity.rest();
        self.0.inline.store(false, Relaxed);
    }
}

impl Core {
    /// Whether one more nested publish would pass the limit.
    pub(super) fn cascade_is_full(&self, local: &ThreadState) -> bool {
        local.inline.load(Relaxed) && local.cascade.load(Relaxed) >= self.config.max_cascade as u64
    }

    /// Delivers one publish to each list and then drops `litter`: now or, inside an inline handler,
    /// after the current event.
    pub(super) fn run_inline(
        &self,
        local: &ThreadState,
        parcel: Parcel,
        lists: &[&Arc<[Member]>],
        litter: Option<Parcel>,
    ) {
        if !local.inline.load(Relaxed) {
            let frame = Frame::enter(local);
            lists
                .iter()
                .for_each(|members| frame.deliver(&parcel, members, None));
            drop((parcel, litter));
            return frame.finish(self);
        }
        local
            .cascade
            .store(local.cascade.load(Relaxed) + 1, Relaxed);
        let (cause, epoch) = (local.cause(), self.epochs.hold(local.epoch()));
        let deliveries = lists
            .iter()
            .map(|&members| (parcel.clone(), members.clone()));
        let work = deliveries.chain(litter.map(|litter| (litter, Arc::default())));
        let work = work.map(|(parcel, members)| Deferred {
            parcel,
            members,
            cause,
            epoch: epoch.clone(),
        });
        self.cascades.get_or_default().lock().extend(work);
    }
}
