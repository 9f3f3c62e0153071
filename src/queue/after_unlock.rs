//! What code that holds a queue's lock must leave until it has unlocked, since it may be user code.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::task::Waker;

use super::record::Header;
use super::{Epoch, Recipients};
use crate::runtime::wait::wake;

/// Dropping it calls the wakers and drops the rest, so it must be dropped with no lock held.
///
/// Most are left with a waker or two at most, and then cost no allocation.
#[derive(Default)]
pub(crate) struct AfterUnlock {
    wakers: ManuallyDrop<[Option<Waker>; 2]>,
    rest: ManuallyDrop<Option<Box<Rest>>>,
}

#[derive(Default)]
pub(super) struct Rest {
    wakers: Vec<Waker>,
    pub(super) headers: Vec<Arc<Header>>,
    pub(super) handlers: Vec<Recipients>,
    pub(super) epochs: Vec<Arc<Epoch>>,
}

impl AfterUnlock {
    #[inline]
    pub(super) fn wake(&mut self, waker: Waker) {
        match &mut *self.wakers {
            [free @ None, _] | [_, free @ None] => *free = Some(waker),
            _ => self.rest().wakers.push(waker),
        }
    }

    #[cold]
    pub(super) fn rest(&mut self) -> &mut Rest {
        self.rest.get_or_insert_default()
    }

    /// Itself, if it has anybody to wake.
    pub(crate) fn if_any(self) -> Option<Self> {
        self.wakers[0].is_some().then_some(self)
    }

    #[inline(never)]
    fn finish(&mut self) {
        self.wakers
            .iter_mut()
            .filter_map(Option::take)
            .for_each(wake);
        if let Some(mut rest) = self.rest.take() {
            rest.wakers.drain(..).for_each(wake);
        }
    }
}

impl Extend<Waker> for AfterUnlock {
    #[inline]
    fn extend<I: IntoIterator<Item = Waker>>(&mut self, wakers: I) {
        wakers.into_iter().for_each(|waker| self.wake(waker));
    }
}

impl Drop for AfterUnlock {
    #[inline(always)]
    fn drop(&mut self) {
        if self.wakers[0].is_some() || self.rest.is_some() {
            self.finish();
        }
    }
}
