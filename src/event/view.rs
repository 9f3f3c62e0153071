//! A borrowed event of any type, and the casts to the type that a handler asked for.
//!
//! Safe Rust cannot downcast to an `E: ?Sized`, nor turn `fn(&E) -> &dyn Trait` into a cast of
//! `Arc`s. The safe way round is an `Arc` per event and four indirect calls per handler.
#![allow(unsafe_code)]

use std::any::TypeId;
use std::marker::PhantomData;
use std::sync::Arc;
use std::{mem, ptr};

use super::{DeadEvent, Envelope, Event, Kind};

/// Invariant: `event` points to a live value of `kind`'s type, borrowed for `'a`.
pub(crate) struct View<'a> {
    event: *const (),
    kind: &'static Kind,
    envelope: Option<&'a Envelope>,
    borrow: PhantomData<&'a dyn Event>,
}

/// `value` as a `&T`, if `T` is its type.
#[inline(always)]
fn same<U: ?Sized + 'static, T: ?Sized + 'static>(value: &U) -> Option<&T> {
    // SAFETY: the two types are one, so the references have one layout.
    (TypeId::of::<U>() == TypeId::of::<T>())
        .then(|| unsafe { mem::transmute_copy::<&U, &T>(&value) })
}

impl<'a> View<'a> {
    /// # Panics
    /// If `kind` is another type's.
    #[inline(always)]
    pub(crate) fn new<E: Event + ?Sized>(event: &'a E, kind: &'static Kind) -> Self {
        assert!(event.__typebus_id() == kind.id());
        let event = ptr::from_ref(event).cast();
        Self {
            event,
            kind,
            envelope: None,
            borrow: PhantomData,
        }
    }

    #[inline]
    pub(super) fn enveloped(envelope: &'a Envelope, kind: &'static Kind) -> Self {
        Self {
            envelope: Some(envelope),
            ..Self::new(&**envelope.event(), kind)
        }
    }

    /// # Safety
    /// `event` must point to a value of `kind`'s type that is alive and not written to for `'a`.
    #[inline(always)]
    pub(super) unsafe fn from_raw(event: *const (), kind: &'static Kind) -> Self {
        Self {
            event,
            kind,
            envelope: None,
            borrow: PhantomData,
        }
    }

    #[inline]
    pub(crate) fn event(&self) -> &'a dyn Event {
        // SAFETY: by the invariant, and `widen` only attaches the vtable of `kind`'s type.
        unsafe { &*self.kind.widen(self.event.cast_mut()) }
    }

    /// The event, if `T` is its own type.
    #[inline(always)]
    pub(crate) fn exactly<T: Event + ?Sized>(&self) -> Option<&'a T> {
        let is_own = size_of::<&T>() == size_of::<&()>() && self.kind.id() == TypeId::of::<T>();
        // SAFETY: `T` is `kind`'s type, so by the invariant this thin pointer is a valid `&T`.
        is_own.then(|| unsafe { mem::transmute_copy::<*const (), &T>(&self.event) })
    }

    /// The event as its own type, as a supertype or as a dead event, whichever `T` is.
    #[inline(always)]
    pub(crate) fn get<T: Event + ?Sized>(&self) -> Option<&'a T> {
        if let Some(event) = self.exactly() {
            return Some(event);
        }
        if TypeId::of::<T>() == TypeId::of::<DeadEvent>() {
            return same(self.envelope?.as_dead_event());
        }
        let event = self.event();
        same(event).or_else(|| self.kind.casts.apply(event))
    }

    /// What `get` returns, as an owner. `None` if the event has no envelope, or if a supertype's
    /// cast returns something other than the event.
    pub(crate) fn share<T: Event + ?Sized>(&self) -> Option<Arc<T>> {
        let (envelope, target) = (self.envelope?, self.get::<T>()?);
        if let Some(dead) = same::<T, DeadEvent>(target) {
            return same::<Arc<DeadEvent>, Arc<T>>(&Arc::new(dead.clone())).cloned();
        }
        if !ptr::addr_eq(target, self.event) || target.__typebus_id() != self.kind.id() {
            return None;
        }
        let owner = Arc::into_raw(envelope.event().clone()).cast::<()>();
        let mut target = ptr::from_ref(target);
        let address = (&raw mut target).cast::<*const ()>();
        // SAFETY: `target` is the `Arc`'s own value (same address and concrete type), so its metadata
        // gives the right size, alignment and destructor. Its address word, which the assertion finds
        // to come first, is swapped for the equal one that may reach the `Arc`'s counts.
        unsafe {
            assert!(address.read() == owner);
            address.write(owner);
            Some(Arc::from_raw(target))
        }
    }
}
