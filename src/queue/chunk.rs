//! The memory that events live in: chunks that are filled from the front and reused when empty. This
//! replaces a call to the allocator, and a free from another thread, for every event.
#![allow(unsafe_code)]

use std::alloc::{Layout, alloc, dealloc, handle_alloc_error};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::runtime::sync::preemption_point;

/// A record is one word and a body. Bodies are aligned to this, and records are multiples of it.
pub(super) const ALIGN: usize = 16;
/// From a record's start to its body.
pub(super) const BODY: usize = 8;
/// The longest record. A larger event goes in an `Arc`.
pub(super) const MAX_RECORD: usize = 2048;
/// The shares of a new chunk, which its writer hands out without touching the count.
const WRITER_SHARES: usize = usize::MAX / 4;
/// How many spare chunks of each size the process keeps, beside those that rings have asked for.
const MAX_SPARES: usize = 512;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Size {
    /// For a queue that is mostly idle.
    Small,
    Large,
}

impl Size {
    const fn layout(self) -> Layout {
        let layout = match self {
            Self::Small => Layout::from_size_align(256, ALIGN),
            Self::Large => Layout::from_size_align(8 << 10, 64),
        };
        match layout {
            Ok(layout) => layout,
            Err(_) => panic!("both alignments are powers of two"),
        }
    }

    /// Where the first record starts. In a large chunk the count has a cache line to itself.
    const fn first_record(self) -> usize {
        self.layout().align() + ALIGN - BODY
    }

    /// The bytes for records. The last `ALIGN` are kept for the jump to the next chunk.
    pub(super) const fn room(self) -> usize {
        self.layout().size() - self.first_record() - ALIGN
    }
}

struct Head {
    /// The chunk is reused when this comes to 0.
    shares: AtomicUsize,
    size: Size,
}

/// The address of a chunk. It is valid only while its holder has a share.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Chunk(NonNull<Head>);

// SAFETY: a chunk's head is atomic or constant, and what is in the rest is its users' concern.
unsafe impl Send for Chunk {}
// SAFETY: as above.
unsafe impl Sync for Chunk {}

struct Spares {
    chunks: Vec<Chunk>,
    limit: usize,
}

fn spares(size: Size) -> MutexGuard<'static, Spares> {
    static SPARES: [Mutex<Spares>; 2] = [const {
        Mutex::new(Spares {
            chunks: Vec::new(),
            limit: MAX_SPARES,
        })
    }; 2];
    let spares = SPARES[size as usize].lock();
    spares.unwrap_or_else(PoisonError::into_inner)
}

/// Chunks that somebody has a share of.
#[cfg(all(test, shuttle))]
pub(crate) static IN_USE: AtomicUsize = AtomicUsize::new(0);

impl Chunk {
    fn allocate(size: Size) -> Self {
        // SAFETY: the layout's size is not zero.
        let memory = NonNull::new(unsafe { alloc(size.layout()) });
        Self(
            memory
                .unwrap_or_else(|| handle_alloc_error(size.layout()))
                .cast(),
        )
    }

    /// # Safety
    /// The chunk is of this size, and nothing else points to it.
    unsafe fn free(self, size: Size) {
        // SAFETY: by the caller's promise.
        unsafe { dealloc(self.0.as_ptr().cast(), size.layout()) }
    }

    /// # Safety
    /// The caller has a share.
    pub(super) unsafe fn first_record(self) -> NonNull<u8> {
        // SAFETY: the share keeps the chunk alive, and it is longer than this offset.
        unsafe { self.0.cast().add(self.0.as_ref().size.first_record()) }
    }

    /// # Safety
    /// The caller has a share already.
    #[inline]
    pub(super) unsafe fn add_share(self) {
        preemption_point();
        // SAFETY: the caller's share keeps the chunk alive.
        let shares = unsafe { &self.0.as_ref().shares };
        if shares.fetch_add(1, Ordering::Relaxed) > 2 * WRITER_SHARES {
            std::process::abort();
        }
    }

    /// # Safety
    /// The caller has this many shares, and gives them up.
    #[inline(never)]
    pub(super) unsafe fn release(self, shares: usize) {
        preemption_point();
        // SAFETY: the caller's shares keep the chunk alive up to the subtraction.
        let (count, size) = unsafe { (&self.0.as_ref().shares, self.0.as_ref().size) };
        // AcqRel: every use of a record comes before the chunk's next life.
        if count.fetch_sub(shares, Ordering::AcqRel) != shares {
            return;
        }
        #[cfg(all(test, shuttle))]
        {
            IN_USE.fetch_sub(1, Ordering::Relaxed);
            // SAFETY: no share is left. A model that reads the chunk from now on finds nonsense.
            unsafe { self.0.cast::<u8>().write_bytes(0x5a, size.layout().size()) };
        }
        let mut spares = spares(size);
        // Under a sanitizer, reuse would hide a use after the last share.
        if spares.chunks.len() < spares.limit && !cfg!(any(miri, sanitized)) {
            spares.chunks.push(self);
        } else {
            // SAFETY: no share is left.
            unsafe { self.free(size) };
        }
    }
}

/// Large chunks that are allocated beforehand, and stay among the spares until this is dropped.
pub(super) struct Preallocated(usize);

impl Preallocated {
    pub(super) fn new(bytes: usize) -> Self {
        let count = bytes.div_ceil(Size::Large.room()) + 2;
        let chunks: Vec<_> = (0..count).map(|_| Chunk::allocate(Size::Large)).collect();
        let mut spares = spares(Size::Large);
        spares.limit += count;
        spares.chunks.extend(chunks);
        Self(count)
    }
}

impl Drop for Preallocated {
    fn drop(&mut self) {
        let mut spares = spares(Size::Large);
        spares.limit -= self.0;
        let kept = spares.chunks.len().saturating_sub(self.0);
        for chunk in spares.chunks.drain(kept..) {
            // SAFETY: nothing else points to a spare chunk.
            unsafe { chunk.free(Size::Large) };
        }
    }
}

/// The unused rest of a chunk, and the writer's shares of it.
///
/// Invariant: `at` is a record's start in `chunk`, with `left + ALIGN` unused bytes from there.
pub(super) struct Space {
    at: NonNull<u8>,
    left: usize,
    chunk: Chunk,
    size: Size,
    /// Shares that it has handed out.
    lent: usize,
}

// SAFETY: it is the only way to the unused bytes.
unsafe impl Send for Space {}

impl Space {
    pub(super) fn new(size: Size) -> Self {
        let spare = spares(size).chunks.pop();
        let chunk = spare.unwrap_or_else(|| Chunk::allocate(size));
        #[cfg(all(test, shuttle))]
        IN_USE.fetch_add(1, Ordering::Relaxed);
        let shares = AtomicUsize::new(WRITER_SHARES);
        // SAFETY: the chunk is ours alone, aligned for a head, and longer than `first_record`.
        let at = unsafe {
            chunk.0.write(Head { shares, size });
            chunk.first_record()
        };
        Self {
            at,
            left: size.room(),
            chunk,
            size,
            lent: 0,
        }
    }

    #[inline(always)]
    pub(super) fn at(&self) -> NonNull<u8> {
        self.at
    }

    pub(super) fn size(&self) -> Size {
        self.size
    }

    #[inline(always)]
    pub(super) fn fits(&self, stride: usize) -> bool {
        stride <= self.left
    }

    /// Uses up a record of `stride` bytes, a multiple of `ALIGN`, and returns its start.
    #[inline(always)]
    pub(super) fn take(&mut self, stride: usize) -> NonNull<u8> {
        if !self.fits(stride) {
            no_space();
        }
        let record = self.at;
        // SAFETY: by the invariant and the check, this stays within the chunk.
        (self.at, self.left) = (unsafe { record.add(stride) }, self.left - stride);
        record
    }

    /// Hands out this many shares. One chunk's records and readers are far fewer than it has.
    #[inline(always)]
    pub(super) fn lend(&mut self, shares: usize) -> Chunk {
        self.lent += shares;
        self.chunk
    }

    /// Takes back a share of `chunk`, if that is the one which it is filling.
    #[inline(always)]
    pub(super) fn take_back(&mut self, chunk: Chunk) -> bool {
        let is_own = chunk == self.chunk && self.lent > 0;
        if is_own {
            self.lent -= 1;
        }
        is_own
    }
}

#[cold]
fn no_space() -> ! {
    unreachable!("a writer asks whether its record fits")
}

impl Drop for Space {
    fn drop(&mut self) {
        // SAFETY: these are the shares that were not handed out.
        unsafe { self.chunk.release(WRITER_SHARES - self.lent) }
    }
}
