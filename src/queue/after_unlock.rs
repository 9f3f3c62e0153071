//! What code that holds a queue's lock must leave until it has unlocked, since it may be user code.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::task::Waker;

use smallvec::SmallVec;

use super::record::Header;
use super::{Epoch, Recipients};
use crate::runtime::wait::wake;

/// Dropping it calls the wakers and drops the rest, so it must be dropped with no lock held.
///
/// Most are left with one waker or nothing, and then cost two tests.
#[derive(Default)]
pub(crate) struct AfterUnlock {
    first: ManuallyDrop<Option<Waker>>,
    rest: ManuallyDrop<Option<Rest>>,
}

#[derive(Default)]
pub(super) struct Rest {
    wakers: SmallVec<[Waker; 2]>,
    pub(super) headers: Vec<Arc<Header>>,
    pub(super) handlers: Vec<Recipients>,
    pub(super) epochs: Vec<Arc<Epoch>>,
}

impl AfterUnlock {
    #[inline]
    pub(super) fn wake(&mut self, waker: Waker) {
        match *self.first {
            None => self.first = ManuallyDrop::new(Some(waker)),
            Some(_) => self.rest().wakers.push(waker),
        }
    }

    #[cold]
    pub(super) fn rest(&mut self) -> &mut Rest {
        self.rest.get_or_insert_default()
    }

    /// Itself, if it has anybody to wake.
    pub(crate) fn if_any(self) -> Option<Self> {
        self.first.is_some().then_some(self)
    }

    #[cold]
    fn finish_rest(&mut self) {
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
        if let Some(waker) = self.first.take() {
            wake(waker);
        }
        if self.rest.is_some() {
            self.finish_rest();
        }
    }
}
