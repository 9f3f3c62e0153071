//! Reading a copy-on-write value with no atomic read-modify-write, and state for each thread.
//!
//! An `ArcSwap` guard costs two such steps, which is more than the rest of a publish. Here a reader
//! only *notes* the address that it reads, in a slot of its own. A writer takes the value out, and
//! drops it unless a slot notes it; a reader that finds the value changed as it leaves does the
//! dropping instead. So a replaced value goes as soon as its last reader has, with no further traffic.
//!
//! Each side writes, then reads what the other writes, which needs a fence between. Where the kernel
//! can fence every running thread on request (Linux's `membarrier`), writers pay for both sides.
//! If Linux refuses that call, nothing is leased, and readers take the `ArcSwap`'s guard.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Deref;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use arc_swap::{ArcSwapOption, Guard};
use crossbeam::utils::CachePadded;

use crate::runtime::cold_path;
use crate::runtime::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering, fence};
use crate::runtime::sync::{Mutex, ThreadLocal};

/// How many leases one thread can hold at a time.
const NOTES: usize = 8;
/// The notes of a thread that does not lease, or not yet. They are not 0, so none is free.
const LEASING_OFF: usize = 1;

/// Each thread's notes, beside its state `S`, so that one look-up finds both.
pub(crate) struct Threads<S> {
    slots: ThreadLocal<CachePadded<Slot<S>>>,
    /// Replaced values that were still being read.
    retired: Mutex<Vec<Arc<dyn Send + Sync>>>,
}

/// The state comes first, so that a publish needs one register for both addresses.
#[repr(C)]
struct Slot<S> {
    state: S,
    notes: [AtomicUsize; NOTES],
    /// See `Current::protect`. It is std's atomic, since it is written under a `DashMap`'s lock, where a
    /// model checker must not switch threads.
    protected: std::sync::atomic::AtomicUsize,
    /// Whether the thread relies on the kernel's fence, so that only that makes its notes visible.
    skips_fences: AtomicBool,
}

impl<S: Default> Default for Slot<S> {
    fn default() -> Self {
        Self {
            notes: [LEASING_OFF; NOTES].map(AtomicUsize::new),
            protected: 0.into(),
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
            slot: self.slots.get_or_default(),
            on_this_thread: PhantomData,
        }
    }

    /// As `current`, if that takes no call.
    #[inline(always)]
    pub(crate) fn peek(&self) -> Option<Current<'_, S>> {
        let (slot, on_this_thread) = (&**self.slots.peek()?, PhantomData);
        Some(Current {
            slot,
            on_this_thread,
        })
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
        // Acquire: pairs with the stores that begin and end a lease or a `Protected`, so what the
        // thread read under an earlier note comes before the drop.
        let mut noted = Vec::new();
        for slot in self.slots.iter() {
            let notes = slot.notes.iter().map(|note| note.load(Ordering::Acquire));
            let notes = notes.chain([slot.protected.load(Ordering::Acquire)]);
            noted.extend(notes.filter(|&address| address > LEASING_OFF));
        }
        let _dropped_unlocked: Vec<_> = retired
            .extract_if(.., |value| !noted.contains(&Arc::as_ptr(value).addr()))
            .collect();
        drop(retired);
    }

    /// For a value that has been taken out of reach under the lock that `Current::protect` is called
    /// with. If a thread has noted it, this returns true, and keeps it for a `collect` after that.
    pub(crate) fn keep_while_protected(&self, value: &Arc<impl Send + Sync + 'static>) -> bool {
        // Acquire: pairs with the store that ends a `Protected`.
        let mut notes = self
            .slots
            .iter()
            .map(|slot| slot.protected.load(Ordering::Acquire));
        let is_protected = notes.any(|note| note == Arc::as_ptr(value).addr());
        if is_protected {
            self.retired.lock().push(value.clone());
        }
        is_protected
    }

    /// The writer's fence. If it fails, any value may be in use.
    fn make_notes_visible(&self) -> bool {
        fence(Ordering::SeqCst);
        let own = self.slots.get_or_default();
        let is_hidden = |slot: &CachePadded<Slot<S>>| {
            !ptr::eq(slot, own) && slot.skips_fences.load(Ordering::Acquire)
        };
        // A sandbox may forbid the kernel's fence after threads have begun to rely on it. Values then
        // stay until each of those threads has ended, or has noticed that in `prepare`.
        !self.slots.iter().any(is_hidden)
            || kernel::fence_all_threads()
            || !self.slots.iter_live().any(is_hidden)
    }
}

#[inline(always)]
fn is_free(note: &&AtomicUsize) -> bool {
    note.load(Ordering::Relaxed) == 0
}

/// The calling thread's slot. It derefs to that thread's state.
pub(crate) struct Current<'a, S> {
    slot: &'a Slot<S>,
    on_this_thread: PhantomData<*const ()>,
}

impl<'a, S: Default> Current<'a, S> {
    #[inline(always)]
    pub(crate) fn state(&self) -> &'a S {
        &self.slot.state
    }

    /// As `lease`, with no search for a note. It fails if the first is in use.
    #[inline(always)]
    pub(crate) fn lease_for_inline<T>(&self, cell: &'a Leased<T, S>) -> Option<Lease<'a, T, S>> {
        self.lease_with(self.free_note(0)?, cell)
    }

    /// As `lease_for_inline`, with the last note, for a lease that may be taken inside that one.
    #[inline(always)]
    pub(crate) fn lease_for_queue<T>(&self, cell: &'a Leased<T, S>) -> Option<Lease<'a, T, S>> {
        self.lease_with(self.free_note(NOTES - 1)?, cell)
    }

    /// As `lease_for_inline`, with a third note, for a lease that outlives those inside it.
    #[inline(always)]
    pub(crate) fn lease_for_epoch<T>(&self, cell: &'a Leased<T, S>) -> Option<Lease<'a, T, S>> {
        self.lease_with(self.free_note(NOTES - 2)?, cell)
    }

    #[inline(always)]
    fn free_note(&self, index: usize) -> Option<&'a AtomicUsize> {
        let note = &self.slot.notes[index];
        if !is_free(&note) {
            cold_path();
            return None;
        }
        Some(note)
    }

    /// The value, unless there is none, it is being replaced, or this thread has no note left.
    #[inline(always)]
    pub(crate) fn lease<T>(&self, cell: &'a Leased<T, S>) -> Option<Lease<'a, T, S>> {
        let mut notes = self.slot.notes[1..].iter();
        self.lease_with(notes.find(is_free)?, cell)
    }

    #[inline(always)]
    fn lease_with<T>(
        &self,
        note: &'a AtomicUsize,
        cell: &'a Leased<T, S>,
    ) -> Option<Lease<'a, T, S>> {
        debug_assert!(ptr::eq(self.slot, cell.threads.current().slot));
        let Some(noted) = NonNull::new(cell.current.load(Ordering::Relaxed)) else {
            cold_path();
            return None;
        };
        note.store(noted.addr().get(), Ordering::Release);
        kernel::reader_fence();
        // Acquire: pairs with the store in `replace`.
        match NonNull::new(cell.current.load(Ordering::Acquire)) {
            Some(value) if value == noted => Some(Lease { value, cell, note }),
            _ => {
                note.store(0, Ordering::Release);
                kernel::reader_fence();
                cell.collect();
                None
            }
        }
    }

    /// Notes a value that the caller has found under a lock, which makes the note visible to whoever
    /// takes the value away. It fails if this thread has such a note already.
    #[inline(always)]
    pub(crate) fn protect<T>(&self, value: &T) -> Option<Protected<'a>> {
        let note = &self.slot.protected;
        (note.load(Ordering::Relaxed) == 0).then(|| {
            note.store(ptr::from_ref(value).addr(), Ordering::Release);
            Protected(note)
        })
    }

    /// Lets this thread lease from now on or, if the kernel has begun to refuse its fence, stops that.
    /// Call it whenever a lease has failed.
    #[inline]
    pub(crate) fn prepare(&self, threads: &Threads<S>) {
        let leases = self.slot.notes[0].load(Ordering::Relaxed) != LEASING_OFF;
        if leases != kernel::allows_leases() {
            self.set_leasing(!leases, threads);
        }
    }

    #[cold]
    fn set_leasing(&self, leases: bool, threads: &Threads<S>) {
        let (notes, skips_fences) = (&self.slot.notes, &self.slot.skips_fences);
        let set_notes = |to| {
            notes
                .iter()
                .for_each(|note| note.store(to, Ordering::Release))
        };
        if leases {
            skips_fences.store(kernel::FENCES_FOR_READERS, Ordering::Relaxed);
            fence(Ordering::SeqCst);
            set_notes(0);
        } else if notes.iter().all(|note| note.load(Ordering::Relaxed) == 0) {
            set_notes(LEASING_OFF);
            skips_fences.store(false, Ordering::Release);
            threads.collect();
        }
    }
}

/// See `Current::protect`.
pub(crate) struct Protected<'a>(&'a std::sync::atomic::AtomicUsize);

impl Drop for Protected<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.store(0, Ordering::Release);
    }
}

impl<S> Clone for Current<'_, S> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<S> Copy for Current<'_, S> {}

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

    #[inline(always)]
    pub(crate) fn threads(&self) -> &Threads<S> {
        &self.threads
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

impl<T, S: Default> Leased<T, S> {
    #[cold]
    #[inline(never)]
    fn collect(&self) {
        self.threads.collect();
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
        kernel::reader_fence();
        if self.cell.current.load(Ordering::Relaxed) != self.value.as_ptr() {
            self.cell.collect();
        }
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

    pub(super) const FENCES_FOR_READERS: bool = true;

    #[inline]
    pub(super) fn allows_leases() -> bool {
        AVAILABLE.load(Ordering::Relaxed)
    }

    /// This and a `fence_all_threads` order memory as two `SeqCst` fences would.
    #[inline(always)]
    pub(super) fn reader_fence() {
        compiler_fence(Ordering::SeqCst);
    }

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

    pub(super) const FENCES_FOR_READERS: bool = false;

    #[inline]
    pub(super) fn allows_leases() -> bool {
        true
    }

    #[inline(always)]
    pub(super) fn reader_fence() {
        super::fence(super::Ordering::SeqCst);
    }

    pub(super) fn fence_all_threads() -> bool {
        false
    }
}
