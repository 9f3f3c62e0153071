//! An event on its way into a queue's memory, with as much of its type as the compiler is to know.
//!
//! The more it knows, the fewer instructions a write takes, and the more often its code is repeated.
#![allow(unsafe_code)]

use std::alloc::Layout;
use std::mem::{self, ManuallyDrop};
use std::ptr::{self, NonNull};

use super::{Event, Kind, KindOf, Unsent, UnsentOf};

/// # Safety
/// It owns an event of `kind`, and `size` and `needs_drop` are that kind's.
pub(crate) unsafe trait Movable {
    fn kind(&self) -> &'static Kind;

    fn size(&self) -> usize;

    fn needs_drop(&self) -> bool;

    /// # Safety
    /// `to` must be writable, with the size and alignment of the event's kind.
    unsafe fn move_to(self, to: NonNull<()>);

    /// Its layout, but for the alignment.
    #[inline(always)]
    fn bytes(&self) -> Layout {
        // SAFETY: it is the size of a type, and 1 is a power of two.
        unsafe { Layout::from_size_align_unchecked(self.size(), 1) }
    }
}

// SAFETY: by the invariant of `Unsent`.
unsafe impl Movable for Unsent<'_> {
    #[inline(always)]
    fn kind(&self) -> &'static Kind {
        self.kind()
    }

    #[inline(always)]
    fn size(&self) -> usize {
        self.kind().layout().size()
    }

    #[inline(always)]
    fn needs_drop(&self) -> bool {
        self.kind().needs_drop()
    }

    #[inline(always)]
    unsafe fn move_to(self, to: NonNull<()>) {
        // SAFETY: by the caller's promise.
        unsafe { self.move_to(to) }
    }
}

// SAFETY: by the invariants of the two.
unsafe impl<E: Event> Movable for (UnsentOf<'_, E>, KindOf<E>) {
    #[inline(always)]
    fn kind(&self) -> &'static Kind {
        self.1.erase()
    }

    #[inline(always)]
    fn size(&self) -> usize {
        size_of::<E>()
    }

    #[inline(always)]
    fn needs_drop(&self) -> bool {
        mem::needs_drop::<E>()
    }

    #[inline(always)]
    unsafe fn move_to(self, to: NonNull<()>) {
        // SAFETY: by the caller's promise.
        unsafe { to.cast().write(self.0.into_inner()) }
    }
}

/// An event of which only the size and the need of a destructor are known, so types share its code.
pub(crate) struct OfSize<'a, const SIZE: usize, const NEEDS_DROP: bool>(Unsent<'a>);

impl<'a, const SIZE: usize, const NEEDS_DROP: bool> OfSize<'a, SIZE, NEEDS_DROP> {
    #[inline(always)]
    pub(crate) fn new<E: Event>(event: UnsentOf<'a, E>, kind: KindOf<E>) -> Self {
        assert!(size_of::<E>() == SIZE && mem::needs_drop::<E>() == NEEDS_DROP);
        Self(event.erase(kind))
    }

    #[inline(always)]
    pub(crate) fn erase(self) -> Unsent<'a> {
        self.0
    }
}

// SAFETY: by the invariant of `Unsent`, and the check in `new`.
unsafe impl<const SIZE: usize, const NEEDS_DROP: bool> Movable for OfSize<'_, SIZE, NEEDS_DROP> {
    #[inline(always)]
    fn kind(&self) -> &'static Kind {
        self.0.kind()
    }

    #[inline(always)]
    fn size(&self) -> usize {
        SIZE
    }

    #[inline(always)]
    fn needs_drop(&self) -> bool {
        NEEDS_DROP
    }

    #[inline(always)]
    unsafe fn move_to(self, to: NonNull<()>) {
        let from = ManuallyDrop::new(self).0.address();
        // SAFETY: by the caller's promise. The event is `SIZE` bytes long, and is not dropped here.
        unsafe { ptr::copy_nonoverlapping::<u8>(from.as_ptr().cast(), to.as_ptr().cast(), SIZE) }
    }
}
