//! The reading side of a log: each reader's `Cursor`, and the `Batch` that it has taken.
#![allow(unsafe_code)]

use super::{EPOCH, EPOCH_STRIDE, Form, Header, JUMP, Release, SharedItem, body, first_word};
use crate::event::View;
use crate::queue::chunk::{BODY, Chunk};
use crate::queue::event_ref::{Stored, is_last_owner};
use crate::queue::{ErasedHandler, Item, Recipients};
use crate::runtime::cold_path;
use std::ops::ControlFlow;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering;

/// A reader's place: the first record that it has not taken. Dropped before its end, it leaks the rest.
///
/// Invariant: `at` is a record's start in `chunk`. It has a share of that chunk and of each later
/// one up to `end`, and owns a part of each record between the two.
pub(in crate::queue) struct Cursor {
    pub(super) chunk: Chunk,
    pub(super) at: NonNull<u8>,
    pub(super) end: Option<NonNull<u8>>,
    pub(super) epoch: u64,
}

// SAFETY: records hold only what is `Send + Sync`, and are not written to once they are complete.
unsafe impl Send for Cursor {}

impl Cursor {
    pub(in crate::queue) fn is_closed(&self) -> bool {
        self.end.is_some()
    }

    /// Moves up to `max` records, at least 1, into the empty `batch`, and returns how many. They
    /// are all in one chunk and one epoch.
    #[inline]
    pub(in crate::queue) fn take(&mut self, batch: &mut Batch, max: usize) -> usize {
        assert!(batch.left == 0);
        let stop = self.end.map_or(ptr::null_mut(), NonNull::as_ptr);
        // Acquire: pairs with the stores in `Tail`.
        let word_at = |at: NonNull<u8>| match at.as_ptr() == stop {
            true => ptr::null_mut(),
            false => first_word(at).load(Ordering::Acquire),
        };
        let mut word = word_at(self.at);
        while word == JUMP || word == EPOCH {
            self.pass_control(word);
            word = word_at(self.at);
        }
        let (mut end, mut count) = (self.at, 0);
        // SAFETY: the tail keeps a header for as long as a record points to it.
        let stride_of = |word: *mut Header| unsafe { (*word).stride };
        while count < max && word > EPOCH {
            // The stride is used again while it stays the same, so that the processor can load the
            // next record before this one's header has arrived.
            let stride = stride_of(word);
            loop {
                // SAFETY: the next record starts a stride on, in the same chunk.
                (end, count) = (unsafe { end.add(stride) }, count + 1);
                word = word_at(end);
                if count == max || word <= EPOCH || stride_of(word) != stride {
                    break;
                }
            }
        }
        batch.begin(self, count);
        self.at = end;
        count
    }

    #[cold]
    fn pass_control(&mut self, word: *mut Header) {
        // SAFETY: the word says what the body is. By the invariant the cursor has a share of the
        // next chunk, and it is done with this one.
        unsafe {
            if word == EPOCH {
                self.epoch = body::<u64>(self.at).read();
                self.at = self.at.add(EPOCH_STRIDE);
            } else {
                let next = body::<Chunk>(self.at).read();
                self.at = next.first_record();
                std::mem::replace(&mut self.chunk, next).release(1);
            }
        }
    }
}

impl Drop for Cursor {
    fn drop(&mut self) {
        // SAFETY: by the invariant, and nothing follows a drop.
        unsafe { self.chunk.release(1) }
    }
}

/// The records that a reader has taken. Dropped before its end, it leaks the rest.
///
/// Invariant: with a `chunk`, it has a share of that, and `at` is a record's start there. It owns a
/// part of the `left` records from `at` on.
pub(in crate::queue) struct Batch {
    chunk: Option<Chunk>,
    at: NonNull<u8>,
    left: usize,
    epoch: u64,
    /// Shares of another queue's chunk, from pointers that it has passed. They go back in one step.
    borrowed: Option<(Chunk, usize)>,
}

// SAFETY: as for `Cursor`.
unsafe impl Send for Batch {}

/// The first record of a batch.
#[derive(Clone, Copy)]
pub(in crate::queue) struct Record<'a> {
    header: &'a Header,
    at: NonNull<u8>,
    chunk: &'a Option<Chunk>,
}

impl Batch {
    pub(in crate::queue) fn new() -> Self {
        Self {
            chunk: None,
            at: NonNull::dangling(),
            left: 0,
            epoch: 0,
            borrowed: None,
        }
    }

    #[inline(always)]
    fn begin(&mut self, cursor: &Cursor, count: usize) {
        if self.chunk != Some(cursor.chunk) {
            self.move_to(Some(cursor.chunk));
        }
        if count == 0 && self.borrowed.is_some() {
            self.return_borrowed();
        }
        (self.at, self.left, self.epoch) = (cursor.at, count, cursor.epoch);
    }

    /// It has a share of its own, so that `has_news` is safe whatever becomes of the cursor.
    #[cold]
    fn move_to(&mut self, chunk: Option<Chunk>) {
        // SAFETY: the caller's cursor has a share of the new chunk, and the batch one of the old.
        unsafe {
            chunk.inspect(|new| new.add_share());
            std::mem::replace(&mut self.chunk, chunk).inspect(|old| old.release(1));
        }
    }

    #[inline(always)]
    pub(in crate::queue) fn len(&self) -> usize {
        self.left
    }

    pub(in crate::queue) fn epoch(&self) -> u64 {
        self.epoch
    }

    /// For a batch that is over: whether something has been written after it. It takes no lock.
    #[inline(always)]
    pub(in crate::queue) fn has_news(&self) -> bool {
        self.chunk.is_none() || !first_word(self.at).load(Ordering::Relaxed).is_null()
    }

    /// For a reader that spins on `has_news`. Most records reach into a second cache line, and this
    /// fetches that beside the first, and not after it.
    #[inline(always)]
    pub(in crate::queue) fn prefetch_next_line(&self) {
        #[cfg(all(target_arch = "x86_64", not(miri)))]
        // SAFETY: a prefetch has no effect but on the cache, whatever the address.
        unsafe {
            std::arch::asm!("prefetcht0 [{} + 64]", in(reg) self.at.addr().get(), options(nostack, nomem, preserves_flags));
        }
    }

    /// For a batch that is over: whether it ended for want of records, and not at a chunk's end.
    pub(in crate::queue) fn has_caught_up(&self) -> bool {
        self.chunk.is_some() && first_word(self.at).load(Ordering::Relaxed) != JUMP
    }

    #[inline(always)]
    pub(in crate::queue) fn first(&self) -> Option<Record<'_>> {
        (self.left > 0).then(|| Record {
            // SAFETY: `take` has seen a header's address in this word, which no longer changes. The
            // header is kept until `pop` counts the record.
            header: unsafe { &**self.at.cast::<*const Header>().as_ptr() },
            at: self.at,
            chunk: &self.chunk,
        })
    }

    /// The worker's hot loop. Gives `deliver` each of up to `max` events, and passes it as `pop` does.
    /// It stops at a record that needs `first`, and at one that `deliver` returns `Break` for, which
    /// stays the first.
    ///
    /// The records of a shard name their recipient. Any other log must give its reader's `own`.
    #[inline(always)]
    pub(in crate::queue) fn pop_while<B>(
        &mut self,
        max: usize,
        own: Option<&ErasedHandler>,
        mut deliver: impl FnMut(View<'_>, &ErasedHandler) -> ControlFlow<B>,
        mut passed: impl FnMut(),
    ) -> Option<B> {
        // The loop's speed depends on how few jumps it takes, so every other case is marked as cold.
        // The position is copied into locals, to stay in registers.
        // If `deliver` panicked, the rest of the batch would leak.
        let (mut record, all) = (self.at, std::mem::take(&mut self.left));
        let (mut left, mut stopped) = (max.min(all), None);
        let untouched = all - left;
        while left > 0 {
            // SAFETY: as in `first`, `contents` and `pop`.
            unsafe {
                let header = record.cast::<*const Header>().read();
                let (kind, event) = match ((*header).hot_event, (*header).hot_pointer) {
                    (Some(kind), _) => (kind, record.add(BODY).cast()),
                    (_, Some(kind)) => {
                        cold_path();
                        (kind, (*body::<Stored>(record)).event)
                    }
                    _ => {
                        cold_path();
                        break;
                    }
                };
                let Some(handler) = own.or_else(|| (*header).recipients.only()) else {
                    cold_path();
                    break;
                };
                if let ControlFlow::Break(value) = deliver(View::from_raw(event, kind), handler) {
                    cold_path();
                    stopped = Some(value);
                    break;
                }
                if (*header).release != Release::Nothing {
                    cold_path();
                    match (*header).release {
                        Release::Share => self.give_back((*body::<Stored>(record)).chunk),
                        Release::Owner | Release::Nothing => self.release((*header).form, record),
                    }
                }
                (record, left) = (record.add((*header).stride), left - 1);
                if own.is_none() {
                    (*header).finished.add(1);
                }
            }
            passed();
        }
        (self.at, self.left) = (record, untouched + left);
        stopped
    }

    /// Passes the first record, and drops its event if nobody else has yet to. That is user code.
    ///
    /// Only the queue's worker may pass a record that it has `finished`; anyone may discard one.
    #[inline(always)]
    pub(in crate::queue) fn pop(&mut self, finished: bool) {
        assert!(self.left > 0);
        let record = self.at;
        // SAFETY: as in `first`. Only a pointer is kept, as the header may go once it is counted.
        unsafe {
            let header = record.cast::<*const Header>().read();
            (self.at, self.left) = (record.add((*header).stride), self.left - 1);
            if (*header).release != Release::Nothing {
                self.release((*header).form, record);
            }
            if (*header).recipients.is_empty() {
            } else if finished {
                (*header).finished.add(1);
            } else {
                (*header).discarded.fetch_add(1, Ordering::Release);
            }
        }
    }

    /// # Safety
    /// The batch owns a part of `record`, which has this form, and does not use it afterwards.
    unsafe fn release(&mut self, form: Form, record: NonNull<u8>) {
        // SAFETY: the form says what the body is, and the caller gives up its part.
        unsafe {
            match form {
                Form::Event(kind) => own_event(record, &self.chunk).release_event(kind),
                Form::Pointer(kind) => {
                    let stored = body::<Stored>(record).read();
                    stored.release_event(kind);
                    self.give_back(stored.chunk);
                }
                Form::Item => {
                    let shared = body::<SharedItem>(record);
                    if is_last_owner(&(*shared).owners) {
                        (&raw mut (*shared).item).drop_in_place();
                    }
                }
            }
        }
    }

    /// # Safety
    /// The batch has a share of `chunk`, from a pointer that it has passed.
    #[inline(always)]
    unsafe fn give_back(&mut self, chunk: Chunk) {
        match &mut self.borrowed {
            Some((run, shares)) if *run == chunk => *shares += 1,
            _ => {
                self.return_borrowed();
                self.borrowed = Some((chunk, 1));
            }
        }
    }

    #[cold]
    fn return_borrowed(&mut self) {
        if let Some((chunk, shares)) = self.borrowed.take() {
            // SAFETY: each came with a pointer that the batch has passed.
            unsafe { chunk.release(shares) }
        }
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        self.return_borrowed();
        self.move_to(None);
    }
}

#[inline(always)]
fn own_event(record: NonNull<u8>, chunk: &Option<Chunk>) -> Stored {
    Stored {
        // SAFETY: a record is longer than its first word.
        event: unsafe { record.add(BODY).cast() },
        chunk: chunk.expect("a batch with records has a chunk"),
    }
}

impl<'a> Record<'a> {
    /// Whether `pop_while` takes it.
    pub(in crate::queue) fn is_hot(self) -> bool {
        self.header.hot_event.or(self.header.hot_pointer).is_some()
    }

    /// The event, who gets it if the record says so, and its item if it is in one.
    #[inline(always)]
    pub(in crate::queue) fn contents(self) -> (View<'a>, &'a Recipients, Option<&'a Item>) {
        let recipients = &self.header.recipients;
        // SAFETY: the form says what the body is, and the batch, which is borrowed, keeps it alive.
        unsafe {
            let (event, kind) = match self.header.form {
                Form::Event(kind) => (self.at.add(BODY).cast(), kind),
                Form::Pointer(kind) => ((*body::<Stored>(self.at)).event, kind),
                Form::Item => {
                    let item = &(*body::<SharedItem>(self.at)).item;
                    return (item.event.view(), &item.recipients, Some(item));
                }
            };
            (View::from_raw(event, kind), recipients, None)
        }
    }

    /// The record as an item that does not depend on the batch.
    pub(in crate::queue) fn to_item(self) -> Item {
        // SAFETY: as in `contents`. The batch owns a part of the event, and has a share of its chunk
        // or holds the pointer's.
        let event = unsafe {
            match self.header.form {
                Form::Event(kind) => own_event(self.at, self.chunk).to_ref(kind),
                Form::Pointer(kind) => body::<Stored>(self.at).read().to_ref(kind),
                Form::Item => return (*body::<SharedItem>(self.at)).item.clone(),
            }
        };
        Item::new(event, None, self.header.recipients.clone())
    }
}
