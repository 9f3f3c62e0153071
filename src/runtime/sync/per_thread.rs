//! A value for each thread. Unlike the `thread_local` crate's, it works while a thread's own
//! thread-locals are being dropped, which is when one that holds a bus or a subscription needs it.

use std::cell::Cell;
use std::sync::OnceLock;

use super::Mutex;

const NONE: usize = usize::MAX;
/// Threads whose values are one step away.
const NEAR: usize = 32;

/// Numbers that ended threads gave back, and the lowest never used.
static NUMBERS: Mutex<(Vec<usize>, usize)> = Mutex::new((Vec::new(), 0));

struct GiveBack;

impl Drop for GiveBack {
    fn drop(&mut self) {
        NUMBERS.lock().0.push(NUMBER.replace(NONE));
    }
}

thread_local! {
    static NUMBER: Cell<usize> = const { Cell::new(NONE) };
    static GIVE_BACK: GiveBack = const { GiveBack };
    /// For a number taken by a destructor that ran after `GIVE_BACK`'s. A third is never given back.
    static GIVE_BACK_AGAIN: GiveBack = const { GiveBack };
}

fn number() -> usize {
    if NUMBER.get() == NONE {
        let (free, fresh) = &mut *NUMBERS.lock();
        NUMBER.set(
            free.pop()
                .unwrap_or_else(|| std::mem::replace(fresh, *fresh + 1)),
        );
        let _ = GIVE_BACK
            .try_with(|_| ())
            .or_else(|_| GIVE_BACK_AGAIN.try_with(|_| ()));
    }
    NUMBER.get()
}

type Slot<T> = OnceLock<Box<T>>;

/// No two live threads share a value, but a new thread may inherit an ended one's.
pub(crate) struct ThreadLocal<T> {
    near: [Slot<T>; NEAR],
    /// Bucket `n` is for the numbers from `NEAR << n` up to twice that.
    far: [OnceLock<Box<[Slot<T>]>>; 24],
}

impl<T: Default> ThreadLocal<T> {
    pub(crate) fn new() -> Self {
        Self {
            near: Default::default(),
            far: Default::default(),
        }
    }

    #[inline(always)]
    pub(crate) fn get_or_default(&self) -> &T {
        match self.near.get(NUMBER.get()).and_then(OnceLock::get) {
            Some(value) => value,
            None => self.find_or_make(),
        }
    }

    #[inline(never)]
    fn find_or_make(&self) -> &T {
        let number = number();
        let slot = self.near.get(number).unwrap_or_else(|| {
            let bucket = (number / NEAR).ilog2() as usize;
            let start = NEAR << bucket;
            &self.far[bucket].get_or_init(|| (0..start).map(|_| Slot::new()).collect())
                [number - start]
        });
        slot.get_or_init(Box::default)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.numbered().map(|(_, value)| value)
    }

    /// Leaves out the values of threads that have ended.
    pub(crate) fn iter_live(&self) -> impl Iterator<Item = &T> {
        let ended = NUMBERS.lock().0.clone();
        let live = self.numbered().filter(move |(n, _)| !ended.contains(n));
        live.map(|(_, value)| value)
    }

    fn numbered(&self) -> impl Iterator<Item = (usize, &T)> {
        let far = self.far.iter().filter_map(OnceLock::get);
        // A bucket's first number is its length.
        let far = far.flat_map(|bucket| (bucket.len()..).zip(bucket));
        let slots = self.near.iter().enumerate().chain(far);
        slots.filter_map(|(number, slot)| Some((number, &**slot.get()?)))
    }
}
