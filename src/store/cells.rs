//! A fixed row of cells that one writer fills in order while any number of threads read.
//!
//! `OnceLock` would do, but it arbitrates between writers, and its two atomic exchanges were a
//! quarter of a publish. With one writer a plain store is enough.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::sync::Arc;

use crate::runtime::sync::atomic::AtomicBool;
use crate::runtime::sync::atomic::Ordering::{Acquire, Release};
use crate::runtime::unwind;

/// Invariant: once `full` is set, `value` is initialised and is not written again.
struct Cell<T> {
    full: AtomicBool,
    value: UnsafeCell<MaybeUninit<T>>,
}

// SAFETY: threads share `&T`, and a `T` is written on one thread and may be dropped on another.
unsafe impl<T: Send + Sync> Sync for Cell<T> {}

impl<T> Cell<T> {
    #[inline]
    fn get(&self) -> Option<&T> {
        // Acquire: pairs with the store in `push`.
        let full = self.full.load(Acquire);
        // SAFETY: by the invariant.
        full.then(|| unsafe { (*self.value.get()).assume_init_ref() })
    }
}

impl<T> Drop for Cell<T> {
    fn drop(&mut self) {
        if *self.full.get_mut() {
            // One by one, since two destructors that panic together abort the process.
            // SAFETY: by the invariant, and nothing follows a drop.
            unwind::contain("an event's destructor", || unsafe {
                self.value.get_mut().assume_init_drop();
            });
        }
    }
}

pub(crate) struct Cells<T>(Arc<[Cell<T>]>);

/// Invariant: it is its cells' only writer, and those from `next` on are empty.
pub(crate) struct Filler<T> {
    cells: Arc<[Cell<T>]>,
    next: usize,
}

impl<T> Cells<T> {
    pub(crate) const BYTES_EACH: usize = size_of::<Cell<T>>();

    pub(crate) fn new(capacity: usize) -> (Self, Filler<T>) {
        let empty = |_| Cell {
            full: AtomicBool::new(false),
            value: UnsafeCell::new(MaybeUninit::uninit()),
        };
        let cells: Arc<[_]> = (0..capacity).map(empty).collect();
        (Self(cells.clone()), Filler { cells, next: 0 })
    }

    #[inline]
    pub(crate) fn get(&self, index: usize) -> Option<&T> {
        self.0.get(index)?.get()
    }

    /// How many values pass `test`, which holds for a prefix of them.
    pub(crate) fn count(&self, test: impl Fn(&T) -> bool) -> usize {
        self.0.partition_point(|cell| cell.get().is_some_and(&test))
    }
}

impl<T> Filler<T> {
    /// Fills the next cell, and returns whether another is left.
    ///
    /// # Panics
    /// If none was left.
    #[inline(always)]
    pub(crate) fn push(&mut self, value: T) -> bool {
        let cell = &self.cells[self.next];
        // SAFETY: by the invariant the cell is empty, so no reader touches it, nor any other writer.
        unsafe { (*cell.value.get()).write(value) };
        cell.full.store(true, Release);
        self.next += 1;
        self.next < self.cells.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::sync::thread;

    /// A reader sees nothing or a whole value, in order, and each value is dropped once.
    fn fill_while_reading() {
        let (alive, (cells, mut filler)) = (Arc::new(()), Cells::new(4));
        let held = alive.clone();
        let writer = thread::spawn(move || {
            (0..3).for_each(|n| assert!(filler.push((n, held.clone()))));
        });
        for index in (0..3).rev() {
            if let Some((n, _)) = cells.get(index) {
                assert_eq!(*n, index);
                assert!(cells.count(|_| true) > index);
            }
        }
        writer.join().unwrap();
        assert_eq!((cells.count(|_| true), Arc::strong_count(&alive)), (3, 4));
        drop(cells);
        assert_eq!(Arc::strong_count(&alive), 1);
    }

    /// As a model, it guards the order of the write and the store in `Filler::push`.
    #[test]
    fn a_reader_sees_whole_values_and_each_is_dropped_once() {
        #[cfg(shuttle)]
        crate::models::check(1_000, fill_while_reading);
        #[cfg(not(shuttle))]
        (0..if cfg!(miri) { 10 } else { 200 }).for_each(|_| fill_while_reading());
    }
}
