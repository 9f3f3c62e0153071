//! Reading a copy-on-write value with no atomic read-modify-write.
//!
//! An `ArcSwap` guard costs two of those, which is more than the rest of a publish. Here a reader
//! only *notes* the address that it reads in a slot of its own. A writer takes the value out, and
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

use crate::runtime::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};
use crate::runtime::sync::{Mutex, ThreadLocal};

/// Each thread's slot, beside its `L`, so that one look-up finds both.
pub(crate) struct Threads<L: Send> {
    slots: ThreadLocal<CachePadded<Slot<L>>>,
    /// Replaced values that were still being read.
    retired: Mutex<Vec<Arc<dyn Send + Sync>>>,
}

#[derive(Default)]
struct Slot<L> {
    reading: AtomicUsize,
    local: L,
}

impl<L: Default + Send + Sync> Threads<L> {
    pub(crate) fn new() -> Arc<Self> {
        fences::prepare();
        Arc::new(Self {
            slots: ThreadLocal::new(),
            retired: Mutex::default(),
        })
    }

    #[inline(always)]
    pub(crate) fn local(&self) -> &L {
        &self.slots.get_or_default().local
    }

    pub(crate) fn locals(&self) -> impl Iterator<Item = &L> {
        self.slots.iter().map(|slot| &slot.local)
    }

    /// Drops the replaced values that nobody reads. Call it after `Leased::replace`, with no lock held.
    #[cold]
    pub(crate) fn collect(&self) {
        let mut retired = self.retired.lock();
        if retired.is_empty() {
            return;
        }
        fences::heavy();
        // Acquire: pairs with the store that ends a lease.
        let reading = self
            .slots
            .iter()
            .map(|slot| slot.reading.load(Ordering::Acquire));
        let reading: Vec<_> = reading.filter(|&address| address != 0).collect();
        let _unread: Vec<_> = retired
            .extract_if(.., |value| !reading.contains(&Arc::as_ptr(value).addr()))
            .collect();
        drop(retired);
    }
}

/// An optional `Arc<T>` that the threads of one `Threads` can lease.
///
/// Invariant: `current` is null, or points to a value that `owner` or `threads.retired` keeps alive.
pub(crate) struct Leased<T, L: Send> {
    current: AtomicPtr<T>,
    threads: Arc<Threads<L>>,
    owner: ArcSwapOption<T>,
}

impl<T: Send + Sync + 'static, L: Default + Send + Sync> Leased<T, L> {
    pub(crate) fn empty(threads: &Arc<Threads<L>>) -> Self {
        Self {
            current: AtomicPtr::new(ptr::null_mut()),
            threads: threads.clone(),
            owner: ArcSwapOption::empty(),
        }
    }

    /// The value, unless there is none, it is being replaced, or this thread holds a lease already.
    #[inline(always)]
    pub(crate) fn lease(&self) -> Option<Lease<'_, T, L>> {
        let slot = self.threads.slots.get_or_default();
        let noted = NonNull::new(self.current.load(Ordering::Relaxed))?;
        if slot.reading.load(Ordering::Relaxed) != 0 {
            return None;
        }
        slot.reading.store(noted.addr().get(), Ordering::Relaxed);
        let mut lease = Lease {
            value: noted,
            cell: self,
            slot,
            on_this_thread: PhantomData,
        };
        fences::light();
        // Acquire: pairs with the store in `replace`.
        lease.value =
            NonNull::new(self.current.load(Ordering::Acquire)).filter(|&now| now == noted)?;
        Some(lease)
    }

    /// The slower way, which always works.
    pub(crate) fn load(&self) -> Guard<Option<Arc<T>>> {
        self.owner.load()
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

pub(crate) struct Lease<'a, T, L: Default + Send + Sync> {
    value: NonNull<T>,
    cell: &'a Leased<T, L>,
    slot: &'a Slot<L>,
    on_this_thread: PhantomData<*const ()>,
}

impl<'a, T, L: Default + Send + Sync> Lease<'a, T, L> {
    #[inline(always)]
    pub(crate) fn local(&self) -> &'a L {
        &self.slot.local
    }
}

impl<T, L: Default + Send + Sync> Deref for Lease<'_, T, L> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the value was still current after this thread's slot noted it and fenced. It is
        // dropped only by a `collect` that fences after it was replaced, which therefore sees the note.
        unsafe { self.value.as_ref() }
    }
}

impl<T, L: Default + Send + Sync> Drop for Lease<'_, T, L> {
    #[inline(always)]
    fn drop(&mut self) {
        self.slot.reading.store(0, Ordering::Release);
        fences::light();
        if self.cell.current.load(Ordering::Relaxed) != self.value.as_ptr() {
            self.cell.threads.collect();
        }
    }
}

/// A `light` and a `heavy` fence order memory between them as two `SeqCst` fences would.
#[cfg(all(target_os = "linux", not(miri), not(shuttle)))]
mod fences {
    use std::sync::Once;
    use std::sync::atomic::{AtomicBool, Ordering, compiler_fence, fence};

    use rustix::thread::{MembarrierCommand, membarrier};

    static KERNEL_FENCES: AtomicBool = AtomicBool::new(false);

    pub(super) fn prepare() {
        static ONCE: Once = Once::new();
        ONCE.call_once(|| {
            let commands = [
                MembarrierCommand::RegisterPrivateExpedited,
                MembarrierCommand::PrivateExpedited,
            ];
            KERNEL_FENCES.store(
                commands
                    .into_iter()
                    .all(|command| membarrier(command).is_ok()),
                Ordering::Relaxed,
            );
        });
    }

    #[inline(always)]
    pub(super) fn light() {
        compiler_fence(Ordering::SeqCst);
        if !KERNEL_FENCES.load(Ordering::Relaxed) {
            fence(Ordering::SeqCst);
        }
    }

    pub(super) fn heavy() {
        static ASKING: std::sync::RwLock<()> = std::sync::RwLock::new(());
        fence(Ordering::SeqCst);
        let asking = ASKING.read();
        if KERNEL_FENCES.load(Ordering::Relaxed)
            && membarrier(MembarrierCommand::PrivateExpedited).is_err()
        {
            drop(asking);
            // A sandbox has forbidden the call since. Readers fence for themselves from now on, and
            // every writer waits out the stores, good for nanoseconds, of those that did not.
            let _alone = ASKING.write();
            KERNEL_FENCES.store(false, Ordering::SeqCst);
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
    }
}

#[cfg(not(all(target_os = "linux", not(miri), not(shuttle))))]
mod fences {
    use crate::runtime::sync::atomic::{Ordering, fence};

    pub(super) fn prepare() {}

    #[inline(always)]
    pub(super) fn light() {
        fence(Ordering::SeqCst);
    }

    pub(super) fn heavy() {
        fence(Ordering::SeqCst);
    }
}
