//! Reading a copy-on-write value with no atomic read-modify-write, and state for each thread.
//!
//! An `ArcSwap` guard costs two such steps, which is more than the rest of a publish. Here a reader
//! only *notes* the address that it reads, in a slot of its own. A writer takes the value out, and
//! drops it unless a slot notes it; a reader that finds the value changed as it leaves does the
//! dropping instead. So a replaced value goes as soon as its last reader has, with no further traffic.
//!
//! Each side writes, then reads what the other writes, which needs a fence between. Where the kernel
//! can fence every running thread on request (Linux's `membarrier`), writers pay for both sides.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Deref;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use arc_swap::{ArcSwapOption, Guard};
use crossbeam::utils::CachePadded;

use crate::runtime::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering, fence};
use crate::runtime::sync::{Mutex, ThreadLocal};

/// How many leases one thread can hold at a time.
const NOTES: usize = 4;
/// The note of a thread that has never leased. It is not 0, so the first lease takes the slow branch.
const NEVER_USED: usize = 1;

/// Each thread's notes, beside its state `S`, so that one look-up finds both.
pub(crate) struct Threads<S> {
    slots: ThreadLocal<CachePadded<Slot<S>>>,
    /// Replaced values that were still being read.
    retired: Mutex<Vec<Arc<dyn Send + Sync>>>,
}

struct Slot<S> {
    notes: [AtomicUsize; NOTES],
    /// Whether the thread relies on the kernel's fence, so that only that makes its notes visible.
    skips_fences: AtomicBool,
    state: S,
}

impl<S: Default> Default for Slot<S> {
    fn default() -> Self {
        Self {
            notes: [NEVER_USED; NOTES].map(AtomicUsize::new),
            skips_fences: AtomicBool::new(false),
            state: S::default(),
        }
    }
}

impl<S: Default> Threads<S> {
    pub(crate) fn new() -> Arc<Self> {
        kernel::register();
        Arc::new(Self {
            slots: ThreadLocal::new(),
            retired: Mutex::default(),
        })
    }

    #[inline(always)]
    pub(crate) fn current(&self) -> Current<'_, S> {
        Current {
            threads: self,
            slot: self.slots.get_or_default(),
            on_this_thread: PhantomData,
        }
    }

    pub(crate) fn states(&self) -> impl Iterator<Item = &S> {
        self.slots.iter().map(|slot| &slot.state)
    }

    /// Drops the replaced values that nobody reads. Call it after `Leased::replace`, with no lock held.
    #[cold]
    pub(crate) fn collect(&self) {
        let mut retired = self.retired.lock();
        if retired.is_empty() || !self.make_notes_visible() {
            return;
        }
        // Acquire: pairs with the stores that begin and end a lease, so what the thread read under
        // an earlier note comes before the drop.
        let notes = self.slots.iter().flat_map(|slot| &slot.notes);
        let noted = notes.map(|note| note.load(Ordering::Acquire));
        let noted: Vec<_> = noted.filter(|&address| address > NEVER_USED).collect();
        let _dropped_unlocked: Vec<_> = retired
            .extract_if(.., |value| !noted.contains(&Arc::as_ptr(value).addr()))
            .collect();
        drop(retired);
    }

    /// The writer's fence. If it fails, any value may be in use.
    fn make_notes_visible(&self) -> bool {
        fence(Ordering::SeqCst);
        let own = self.slots.get_or_default();
        let is_hidden = |slot: &CachePadded<Slot<S>>| {
            !ptr::eq(slot, own) && slot.skips_fences.load(Ordering::Acquire)
        };
        // A sandbox may forbid the kernel's fence after threads have begun to rely on it. Values then
        // stay until each of those threads has ended, or has ended a lease with a fence of its own.
        !self.slots.iter().any(is_hidden)
            || kernel::fence_all_threads()
            || !self.slots.iter_live().any(is_hidden)
    }
}

/// The calling thread's slot. It derefs to that thread's state.
pub(crate) struct Current<'a, S> {
    threads: &'a Threads<S>,
    slot: &'a Slot<S>,
    on_this_thread: PhantomData<*const ()>,
}

impl<'a, S: Default> Current<'a, S> {
    #[inline(always)]
    pub(crate) fn state(&self) -> &'a S {
        &self.slot.state
    }

    /// The value, unless there is none, it is being replaced, or this thread holds a lease already.
    #[inline(always)]
    pub(crate) fn lease<T>(&self, cell: &'a Leased<T, S>) -> Option<Lease<'a, T, S>> {
        let note = &self.slot.notes[0];
        if note.load(Ordering::Relaxed) != 0 {
            self.prepare();
            return None;
        }
        self.lease_with(note, cell)
    }

    /// As `lease`, for a thread that may hold others. It fails if the thread has no note left.
    #[inline(always)]
    pub(crate) fn lease_another<T>(&self, cell: &'a Leased<T, S>) -> Option<Lease<'a, T, S>> {
        let mut notes = self.slot.notes[1..].iter();
        self.lease_with(notes.find(|note| note.load(Ordering::Relaxed) == 0)?, cell)
    }

    #[inline(always)]
    fn lease_with<T>(
        &self,
        note: &'a AtomicUsize,
        cell: &'a Leased<T, S>,
    ) -> Option<Lease<'a, T, S>> {
        debug_assert!(ptr::eq(self.threads, &*cell.threads));
        let noted = NonNull::new(cell.current.load(Ordering::Relaxed))?;
        note.store(noted.addr().get(), Ordering::Release);
        let mut lease = Lease {
            value: noted,
            cell,
            note,
        };
        if !kernel::fences_for_us() {
            fence(Ordering::SeqCst);
        }
        // Acquire: pairs with the store in `replace`.
        lease.value =
            NonNull::new(cell.current.load(Ordering::Acquire)).filter(|&now| now == noted)?;
        Some(lease)
    }

    /// Before a thread's first lease, tells writers that it will rely on the kernel's fence.
    #[cold]
    fn prepare(&self) {
        let Slot {
            notes,
            skips_fences,
            ..
        } = self.slot;
        if notes[0].load(Ordering::Relaxed) == NEVER_USED {
            skips_fences.store(kernel::fences_for_us(), Ordering::Relaxed);
            fence(Ordering::SeqCst);
            notes
                .iter()
                .for_each(|note| note.store(0, Ordering::Release));
        }
    }
}

impl<S> Deref for Current<'_, S> {
    type Target = S;

    #[inline(always)]
    fn deref(&self) -> &S {
        &self.slot.state
    }
}

/// An optional `Arc<T>` that the threads of one `Threads` can lease.
///
/// Invariant: `current` is null, or points to a value that `owner` or `threads.retired` keeps alive.
pub(crate) struct Leased<T, S> {
    current: AtomicPtr<T>,
    threads: Arc<Threads<S>>,
    owner: ArcSwapOption<T>,
}

impl<T: Send + Sync + 'static, S> Leased<T, S> {
    pub(crate) fn empty(threads: &Arc<Threads<S>>) -> Self {
        Self {
            current: AtomicPtr::new(ptr::null_mut()),
            threads: threads.clone(),
            owner: ArcSwapOption::empty(),
        }
    }

    /// The slower way to read, which always works.
    pub(crate) fn load(&self) -> Guard<Option<Arc<T>>> {
        self.owner.load()
    }

    /// Whether `value`, which the caller is reading, has not been replaced.
    pub(crate) fn holds(&self, value: &T) -> bool {
        ptr::eq(self.current.load(Ordering::Acquire), value)
    }

    /// The old value, if there was one, waits for `Threads::collect`.
    pub(crate) fn replace(&self, value: Option<Arc<T>>) {
        // Held throughout, so that a reader who sees the change finds the old value in the list.
        let mut retired = self.threads.retired.lock();
        let address = value.as_ref().map_or(ptr::null(), Arc::as_ptr).cast_mut();
        retired.extend(self.owner.swap(value).map(|old| old as _));
        self.current.store(address, Ordering::Release);
    }
}

pub(crate) struct Lease<'a, T, S: Default> {
    value: NonNull<T>,
    cell: &'a Leased<T, S>,
    note: &'a AtomicUsize,
}

impl<T, S: Default> Deref for Lease<'_, T, S> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the value was still current after this thread's slot noted it and fenced. It is
        // dropped only by a `collect` that fences after it was replaced, which therefore sees the note.
        unsafe { self.value.as_ref() }
    }
}

impl<T, S: Default> Drop for Lease<'_, T, S> {
    #[inline(always)]
    fn drop(&mut self) {
        self.note.store(0, Ordering::Release);
        if !kernel::fences_for_us() {
            fence_after_lease(&self.cell.threads);
        }
        if self.cell.current.load(Ordering::Relaxed) != self.value.as_ptr() {
            self.cell.threads.collect();
        }
    }
}

#[cfg_attr(target_os = "linux", cold)]
fn fence_after_lease<S: Default>(threads: &Threads<S>) {
    fence(Ordering::SeqCst);
    let skips_fences = &threads.slots.get_or_default().skips_fences;
    if skips_fences.load(Ordering::Relaxed) {
        skips_fences.store(false, Ordering::Release);
        threads.collect();
    }
}

#[cfg(all(target_os = "linux", not(miri), not(shuttle)))]
mod kernel {
    use std::sync::Once;
    use std::sync::atomic::{AtomicBool, Ordering, compiler_fence, fence};

    use rustix::thread::{MembarrierCommand, membarrier};

    static AVAILABLE: AtomicBool = AtomicBool::new(false);

    pub(super) fn register() {
        static ONCE: Once = Once::new();
        ONCE.call_once(|| {
            let available = membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok()
                && membarrier(MembarrierCommand::PrivateExpedited).is_ok();
            AVAILABLE.store(available, Ordering::Relaxed);
        });
    }

    /// If true, this call and a `fence_all_threads` order memory as two `SeqCst` fences would.
    #[inline(always)]
    pub(super) fn fences_for_us() -> bool {
        compiler_fence(Ordering::SeqCst);
        AVAILABLE.load(Ordering::Relaxed)
    }

    /// Once it has failed, readers fence for themselves.
    pub(super) fn fence_all_threads() -> bool {
        let fenced = membarrier(MembarrierCommand::PrivateExpedited).is_ok();
        if !fenced {
            AVAILABLE.store(false, Ordering::Relaxed);
            fence(Ordering::SeqCst);
        }
        fenced
    }
}

#[cfg(not(all(target_os = "linux", not(miri), not(shuttle))))]
mod kernel {
    pub(super) fn register() {}

    #[inline(always)]
    pub(super) fn fences_for_us() -> bool {
        false
    }

    pub(super) fn fence_all_threads() -> bool {
        false
    }
}
