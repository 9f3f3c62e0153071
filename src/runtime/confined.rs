//! Values that stay on one thread, behind handles that may go to any.
//!
//! A `Home` belongs to the thread that made it. While it lends a context there, the handle of each
//! of its values gives `&mut` access to both. Safe Rust would have to find the value and the context
//! through two more indirect calls, since a thread-local cannot be generic.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::marker::PhantomData;
use std::ptr;
use std::sync::Arc;

use super::sync::{next_id, thread_local};
use super::{cold_path, unwind};

/// A home's id, and the context that it is lending.
#[derive(Clone, Copy)]
struct Loan {
    home: u64,
    context: *mut (),
}

/// No home has this id.
const NO_LOAN: Loan = Loan {
    home: 0,
    context: ptr::null_mut(),
};

thread_local! {
    /// Invariant: unless it is `NO_LOAN`, the home is this thread's, and the pointer is a `&mut` to
    /// its type of context, which nobody is using.
    static LOAN: Cell<Loan> = const { Cell::new(NO_LOAN) };
}

#[inline(always)]
fn replace_loan(new: Loan) -> Loan {
    LOAN.with(|loan| loan.replace(new))
}

/// Confines values to this thread, and lends them a context `C`.
pub(crate) struct Home<C> {
    id: u64,
    /// Keeps it on its thread, and keeps `C` from being changed for a subtype.
    on_this_thread: PhantomData<*mut C>,
}

impl<C> Home<C> {
    pub(crate) fn new() -> Self {
        Self {
            id: next_id(),
            on_this_thread: PhantomData,
        }
    }

    /// The value lives until its `Owner` is dropped.
    pub(crate) fn confine<T: 'static>(&self, value: T) -> (Owner, Confined<C, T>) {
        let slot = Arc::new(Slot {
            value: Cell::new(Some(Box::new(value))),
            owner_is_gone: Cell::new(false),
        });
        let owner = Owner(slot.clone());
        let (home, context) = (self.id, PhantomData);
        (
            owner,
            Confined {
                home,
                slot,
                context,
            },
        )
    }

    /// Runs `run`, during which this home's values can be used on this thread.
    pub(crate) fn lend<R>(&self, context: &mut C, run: impl FnOnce() -> R) -> R {
        let (home, context) = (self.id, ptr::from_mut(context).cast());
        let outer = replace_loan(Loan { home, context });
        scopeguard::defer!(replace_loan(outer););
        run()
    }
}

/// Invariant: its cells are touched only on the home's thread, and it is empty unless an `Owner` or a
/// call of `Confined::with` is keeping it alive. So whichever thread drops it last drops no `T`.
struct Slot<T> {
    /// Out of the slot while it is in use.
    value: Cell<Option<Box<T>>>,
    owner_is_gone: Cell<bool>,
}

trait DropValue {
    fn drop_value(&self);
}

impl<T> DropValue for Slot<T> {
    fn drop_value(&self) {
        self.owner_is_gone.set(true);
        unwind::discard(self.value.take());
    }
}

/// Drops a confined value: at once or, if that is in use, when the use ends. It is not `Send`.
pub(crate) struct Owner(Arc<dyn DropValue>);

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.drop_value();
    }
}

/// The handle of a `T` that a `Home<C>` has confined.
pub(crate) struct Confined<C, T> {
    home: u64,
    slot: Arc<Slot<T>>,
    context: PhantomData<*mut C>,
}

// SAFETY: on any other thread, `with` panics before it touches the slot, and by the slot's invariant
// a drop there drops no `T`. The `Arc`'s counts are atomic, and it holds no `C`.
unsafe impl<C, T> Send for Confined<C, T> {}
// SAFETY: as above.
unsafe impl<C, T> Sync for Confined<C, T> {}

impl<C, T> Confined<C, T> {
    /// Calls `use_both`, unless the value has been dropped or is in use. If `use_both` panics, the
    /// value is dropped and the loan is over, so it should catch the panics of user code.
    ///
    /// # Panics
    /// Unless its home is lending a context on this thread, which no other value is using.
    #[inline(always)]
    pub(crate) fn with<R>(&self, use_both: impl FnOnce(&mut C, &mut T) -> R) -> Option<R> {
        let loan = LOAN.with(Cell::get);
        assert!(
            loan.home == self.home,
            "a confined value was used outside `Home::lend`, or while another was in use"
        );
        let Some(mut value) = self.slot.value.take() else {
            cold_path();
            return None;
        };
        replace_loan(NO_LOAN);
        // SAFETY: ids are not used twice, so by `LOAN`'s invariant this is a `&mut C` that nobody is
        // using. Nobody else can get it until the loan is put back, and `lend` outlasts this call,
        // since calls on one thread nest.
        let result = use_both(unsafe { &mut *loan.context.cast() }, &mut value);
        replace_loan(loan);
        if self.slot.owner_is_gone.get() {
            cold_path();
            unwind::discard(value);
        } else {
            // The slot is empty. `set` would not know that, and would look for a value to drop.
            std::mem::forget(self.slot.value.replace(Some(value)));
        }
        Some(result)
    }
}
