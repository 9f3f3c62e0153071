//! A value for each thread. Unlike the `thread_local` crate's, it works while a thread's own
//! thread-locals are being dropped, which is when one that holds a bus or a subscription needs it.

use std::cell::Cell;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use once_cell::race::OnceBox;

use super::Mutex;

const NONE: usize = usize::MAX;
/// Threads whose values are one step away.
const NEAR: usize = 128;
/// What `NEAR_NUMBER` is for any other thread.
const NOT_NEAR: u8 = NEAR as u8;

/// Numbers that ended threads gave back.
static GIVEN_BACK: Mutex<Vec<usize>> = Mutex::new(Vec::new());
/// The lowest number that no thread has had.
static NEXT_NUMBER: AtomicUsize = AtomicUsize::new(0);

struct GiveBack;

impl Drop for GiveBack {
    fn drop(&mut self) {
        NEAR_NUMBER.set(NOT_NEAR);
        GIVEN_BACK.lock().push(NUMBER.replace(NONE));
    }
}

thread_local! {
    static NUMBER: Cell<usize> = const { Cell::new(NONE) };
    /// The number as a byte, which indexes a table with no check of its bounds.
    static NEAR_NUMBER: Cell<u8> = const { Cell::new(NOT_NEAR) };
    static GIVE_BACK: GiveBack = const { GiveBack };
    /// For a number taken by a destructor that ran after `GIVE_BACK`'s. A third is never given back.
    static GIVE_BACK_AGAIN: GiveBack = const { GiveBack };
}

fn number() -> usize {
    if NUMBER.get() == NONE {
        let given_back = GIVEN_BACK.lock().pop();
        NUMBER.set(given_back.unwrap_or_else(|| NEXT_NUMBER.fetch_add(1, Relaxed)));
        NEAR_NUMBER.set(NUMBER.get().min(NEAR) as u8);
        let _ = GIVE_BACK
            .try_with(|_| ())
            .or_else(|_| GIVE_BACK_AGAIN.try_with(|_| ()));
    }
    NUMBER.get()
}

type Slot<T> = OnceBox<T>;

/// No two live threads share a value, but a new thread may inherit an ended one's.
pub(crate) struct ThreadLocal<T> {
    /// Those from `NEAR` on stay empty.
    near: [Slot<T>; 256],
    /// Bucket `n` is for the numbers from `NEAR << n` up to twice that.
    far: [OnceLock<Box<[Slot<T>]>>; 24],
}

impl<T: Default> ThreadLocal<T> {
    pub(crate) fn new() -> Self {
        Self {
            near: [const { Slot::new() }; _],
            far: Default::default(),
        }
    }

    #[inline(always)]
    pub(crate) fn get_or_default(&self) -> &T {
        match self.peek() {
            Some(value) => value,
            None => self.find_or_make(),
        }
    }

    /// This thread's value, if it has been made and is one step away.
    #[inline(always)]
    pub(crate) fn peek(&self) -> Option<&T> {
        self.near[usize::from(NEAR_NUMBER.get())].get()
    }

    #[cold]
    #[inline(never)]
    fn find_or_make(&self) -> &T {
        let number = number();
        let slot = match far_place(number) {
            None => &self.near[number],
            Some((bucket, at)) => {
                let empty = || (0..NEAR << bucket).map(|_| Slot::new()).collect();
                &self.far[bucket].get_or_init(empty)[at]
            }
        };
        slot.get_or_init(Box::default)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        numbers().filter_map(|number| self.of(number))
    }

    /// Leaves out the values of threads that have ended.
    pub(crate) fn iter_live(&self) -> impl Iterator<Item = &T> {
        let live = numbers().filter(|&number| !has_ended(number));
        live.filter_map(|number| self.of(number))
    }

    #[inline(never)]
    fn of(&self, number: usize) -> Option<&T> {
        match far_place(number) {
            None => self.near.get(number)?.get(),
            Some((bucket, at)) => self.far.get(bucket)?.get()?.get(at)?.get(),
        }
    }
}

/// A thread takes its number before it makes a value, so whoever must see the value sees its number too.
fn numbers() -> Range<usize> {
    0..NEXT_NUMBER.load(Relaxed)
}

fn has_ended(number: usize) -> bool {
    GIVEN_BACK.lock().contains(&number)
}

/// The bucket of a number that is not near, and its place there.
fn far_place(number: usize) -> Option<(usize, usize)> {
    let bucket = (number / NEAR).checked_ilog2()? as usize;
    Some((bucket, number - (NEAR << bucket)))
}
