//! Records in a chain of chunks: the `Tail` that writes them, each reader's `Cursor`, and the `Batch`
//! that it has taken. README.md tells the protocol.
//!
//! A record's first word is null until the record is complete. Then it is `JUMP`, `EPOCH`, or the
//! address of a `Header`. Every cursor that is open when a record is written owns a part of it, and
//! every cursor that is open when a chunk is begun has a share of that chunk.
#![allow(unsafe_code)]

use std::any::TypeId;
use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize, Ordering};

use crossbeam::utils::CachePadded;
use dashmap::DashMap;
use once_cell::sync::Lazy;

use super::chunk::{
    ALIGN, BODY, Chunk, Preallocated, Size, Space, Stored, is_last_owner, stride_of,
};
use super::{ErasedHandler, Item, Recipients};
use crate::event::{Kind, Movable, View};
use crate::runtime::sync::preemption_point;
use crate::worker::Tally;

/// The records go on in the chunk whose address is the body.
const JUMP: *mut Header = ptr::without_provenance_mut(1);
/// The body is the flush epoch of the records that follow.
const EPOCH: *mut Header = ptr::without_provenance_mut(2);

const fn stride_for<T>() -> usize {
    (BODY + size_of::<T>()).next_multiple_of(ALIGN)
}

pub(super) const EPOCH_STRIDE: usize = stride_for::<u64>();
pub(super) const POINTER_STRIDE: usize = stride_for::<Stored>();
pub(super) const ITEM_STRIDE: usize = stride_for::<SharedItem>();

/// The length of a record that holds this event, if it has a header.
#[inline(always)]
pub(super) fn event_stride(event: &impl Movable) -> usize {
    stride_of(event.bytes(), event.needs_drop()).unwrap_or(usize::MAX)
}

/// What the body of a record is.
#[derive(Clone, Copy)]
enum Form {
    /// The event itself.
    Event(&'static Kind),
    /// A `Stored`, which points to an event in another queue and has a share of its chunk.
    Pointer(&'static Kind),
    /// A `SharedItem`.
    Item,
}

struct SharedItem {
    item: Item,
    owners: AtomicUsize,
}

/// What the records of one event type have in common, settled when its handler list was built.
pub(super) struct Header {
    stride: usize,
    form: Form,
    release: Release,
    /// On a shard, who gets the event. Elsewhere it is empty, and each reader has its own handler.
    recipients: Recipients,
    /// How many more those are than one, which is how many readers a shard has.
    more_named: usize,
    /// The kind, under its form, if the worker's hot loop may take the record: if it is not an item,
    /// and names at most one recipient.
    hot_event: Option<&'static Kind>,
    hot_pointer: Option<&'static Kind>,
    /// On a shard, how many records have this header, and how many of them are over.
    written: CachePadded<Tally>,
    finished: CachePadded<Tally>,
    discarded: AtomicU64,
}

/// What a reader gives up when it passes a record.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Release {
    Nothing,
    /// A share of the chunk that the record points into.
    Share,
    /// Its part of something that has a destructor, and any such share.
    Owner,
}

static ITEM: Lazy<Header> = Lazy::new(|| Header::new(ITEM_STRIDE, Form::Item, Recipients::None));

impl Header {
    fn new(stride: usize, form: Form, recipients: Recipients) -> Self {
        let (event, pointer) = match form {
            Form::Event(kind) => (Some(kind), None),
            Form::Pointer(kind) => (None, Some(kind)),
            Form::Item => (None, None),
        };
        let named = recipients.len();
        Self {
            stride,
            form,
            release: match form {
                Form::Event(kind) if !kind.needs_drop() => Release::Nothing,
                Form::Pointer(kind) if !kind.needs_drop() => Release::Share,
                _ => Release::Owner,
            },
            recipients,
            more_named: named.saturating_sub(1),
            hot_event: event.filter(|_| named <= 1),
            hot_pointer: pointer.filter(|_| named <= 1),
            written: CachePadded::new(Tally::new()),
            finished: CachePadded::new(Tally::new()),
            discarded: AtomicU64::new(0),
        }
    }

    /// Whether events of this kind can be written into a queue.
    pub(super) fn fits(kind: &Kind) -> bool {
        stride_of(kind.layout(), kind.needs_drop()).is_some()
    }

    fn of(kind: &'static Kind, is_pointer: bool, recipients: Recipients) -> Arc<Self> {
        let stride =
            stride_of(kind.layout(), kind.needs_drop()).expect("the caller has asked `fits`");
        Arc::new(match is_pointer {
            true => Self::new(POINTER_STRIDE, Form::Pointer(kind), recipients),
            false => Self::new(stride, Form::Event(kind), recipients),
        })
    }

    pub(super) fn recipients(&self) -> &Recipients {
        &self.recipients
    }

    /// Records that still point to it. Call it under the queue's lock.
    pub(super) fn unfinished(&self) -> u64 {
        // Acquire, as in `Tally`: a reader's last use of the header comes before its count.
        self.written.get() - self.finished.get() - self.discarded.load(Ordering::Acquire)
    }
}

#[inline(always)]
fn first_word<'a>(record: NonNull<u8>) -> &'a AtomicPtr<Header> {
    preemption_point();
    // SAFETY: every caller has a share of the chunk, and a record's first word is aligned, cleared
    // before anybody can reach it, and only ever used through this function.
    unsafe { AtomicPtr::from_ptr(record.as_ptr().cast()) }
}

/// Clears the first word of a record that no reader can reach yet.
#[inline(always)]
fn clear(space: &Space) {
    // SAFETY: a space always has `ALIGN` unused bytes.
    unsafe { space.at().cast::<*mut Header>().write(ptr::null_mut()) }
}

#[inline(always)]
fn body<T>(record: NonNull<u8>) -> *mut T {
    record.as_ptr().wrapping_add(BODY).cast()
}

/// The end of the chain, where records are written.
///
/// Invariant: the word at `space.at()` is null. Every header that a record points to is in
/// `headers` or `retired`, or lives for ever.
pub(super) struct Tail {
    space: Space,
    /// Cursors that are open.
    readers: usize,
    /// The size of the next chunk.
    next_size: Size,
    headers: BTreeMap<usize, Arc<Header>>,
    /// Headers that will not be written again, but that records still point to.
    retired: Vec<Arc<Header>>,
    preallocated: Option<Preallocated>,
}

impl Tail {
    /// With `preallocated` bytes, it never uses a small chunk.
    pub(super) fn new(preallocated: Option<usize>) -> Self {
        let preallocated = preallocated.map(Preallocated::new);
        let size = preallocated.as_ref().map_or(Size::Small, |_| Size::Large);
        let space = Space::new(size);
        clear(&space);
        Self {
            space,
            readers: 0,
            next_size: Size::Large,
            headers: BTreeMap::new(),
            retired: Vec::new(),
            preallocated,
        }
    }

    #[inline(always)]
    pub(super) fn readers(&self) -> usize {
        self.readers
    }

    /// A header for this tail's records, until it is passed to `retire`.
    pub(super) fn header(
        &mut self,
        kind: &'static Kind,
        is_pointer: bool,
        recipients: Recipients,
    ) -> Arc<Header> {
        static COMMON: Lazy<DashMap<(TypeId, bool), Arc<Header>>> =
            Lazy::new(|| DashMap::with_shard_amount(4));
        if recipients.is_empty() {
            let common = COMMON.entry((kind.id(), is_pointer));
            return Arc::clone(&common.or_insert_with(|| Header::of(kind, is_pointer, recipients)));
        }
        let header = Header::of(kind, is_pointer, recipients);
        self.headers
            .insert(Arc::as_ptr(&header).addr(), header.clone());
        header
    }

    /// Lets go of a header or, if it returns true, keeps it for `sweep`.
    pub(super) fn retire(&mut self, header: &Arc<Header>) -> bool {
        let own = self.headers.remove(&Arc::as_ptr(header).addr());
        let in_use = own.filter(|header| header.unfinished() > 0);
        in_use.map(|header| self.retired.push(header)).is_some()
    }

    /// Hands out the retired headers that no record points to, and says whether others remain.
    pub(super) fn sweep(&mut self, unused: &mut Vec<Arc<Header>>) -> bool {
        unused.extend(
            self.retired
                .extract_if(.., |header| header.unfinished() == 0),
        );
        !self.retired.is_empty()
    }

    pub(super) fn headers(&self) -> impl Iterator<Item = &Arc<Header>> {
        self.headers.values().chain(&self.retired)
    }

    /// A cursor that reads what is written from now on, in `epoch` until a record says otherwise.
    pub(super) fn open(&mut self, epoch: u64) -> Cursor {
        self.readers += 1;
        let chunk = self.space.lend(0);
        // SAFETY: the space has shares. They are not lent, as cursors may come and go without end.
        unsafe { chunk.add_share() };
        Cursor {
            chunk,
            at: self.space.at(),
            end: None,
            epoch,
        }
    }

    /// The cursor, which must be this tail's, stops at what has been written so far.
    pub(super) fn close(&mut self, cursor: &mut Cursor) {
        if cursor.end.is_none() {
            cursor.end = Some(self.space.at());
            self.readers -= 1;
        }
    }

    #[inline(always)]
    pub(super) fn fits(&self, stride: usize) -> bool {
        self.space.fits(stride)
    }

    /// Goes on in a new chunk, unless records of `stride` bytes in all fit in this one.
    pub(super) fn make_room(&mut self, stride: usize) {
        if !self.fits(stride) {
            let next = std::mem::replace(&mut self.next_size, Size::Large);
            self.jump(if stride <= next.room() {
                next
            } else {
                Size::Large
            });
        }
    }

    /// For a queue whose only reader goes to sleep: gives up a large chunk, and keeps to small ones
    /// for as long as the reader sleeps at least once in each.
    pub(super) fn shrink(&mut self) {
        if self.readers == 1 && self.preallocated.is_none() {
            self.next_size = Size::Small;
            if self.space.size() == Size::Large {
                self.jump(Size::Small);
            }
        }
    }

    fn jump(&mut self, size: Size) {
        let old = std::mem::replace(&mut self.space, Space::new(size));
        clear(&self.space);
        let next = self.space.lend(self.readers);
        // SAFETY: a space always has `ALIGN` unused bytes, which is a word and an address.
        unsafe { body::<Chunk>(old.at()).write(next) };
        first_word(old.at()).store(JUMP, Ordering::Release);
    }

    /// Makes the record that was last taken from the space visible. The next is cleared first.
    #[inline(always)]
    fn complete(&mut self, record: NonNull<u8>, word: *const Header) {
        clear(&self.space);
        // Release: pairs with the loads in `Cursor::take`.
        first_word(record).store(word.cast_mut(), Ordering::Release);
        // A reader's core had the coming lines last, and the next lock would wait for them.
        #[cfg(all(target_arch = "x86_64", not(miri)))]
        // SAFETY: a prefetch has no effect but on the cache, whatever the address.
        unsafe {
            std::arch::asm!("prefetchw [{} + 384]", in(reg) record.addr().get(), options(nostack, nomem, preserves_flags));
        }
    }

    /// Returns the deliveries that the record is for.
    #[inline(always)]
    fn complete_with(&mut self, record: NonNull<u8>, header: &Header) -> usize {
        self.complete(record, header);
        // Only a shard needs the count, but a test would cost more.
        header.written.add(1);
        self.readers + header.more_named
    }

    /// Writes the event, and gives `second`, if there is one, a pointer to it. Returns the deliveries.
    ///
    /// It panics if a record does not fit.
    ///
    /// # Safety
    /// Each header is from its tail's `header`, for the event's kind, and is not retired. Only the second is a
    /// pointer's. If there are two, neither names recipients.
    #[inline(always)]
    pub(super) unsafe fn write_event(
        &mut self,
        header: &Header,
        event: impl Movable,
        second: Option<(&mut Self, &Header)>,
    ) -> usize {
        debug_assert!(matches!(header.form, Form::Event(own) if own.id() == event.kind().id()));
        let more = second.as_ref().map_or(0, |(tail, _)| tail.readers);
        let owners = event.needs_drop().then_some(self.readers + more);
        let (record, chunk) = (self.space.take(event_stride(&event)), self.space.lend(more));
        // SAFETY: the record is new, and of this type's stride.
        let stored = unsafe {
            let stored = Stored::prepare(record, chunk, event.bytes(), owners);
            event.move_to(stored.event);
            stored
        };
        let Some((tail, pointer)) = second else {
            return self.complete_with(record, header);
        };
        debug_assert!(header.recipients.is_empty() && pointer.recipients.is_empty());
        let other = tail.space.take(POINTER_STRIDE);
        // SAFETY: the record is new and long enough. Its readers were counted above.
        unsafe { body::<Stored>(other).write(stored) };
        self.complete(record, header);
        tail.complete(other, pointer);
        self.readers + more
    }

    /// The tail has a reader. Panics if `ITEM_STRIDE` does not fit.
    #[inline]
    pub(super) fn write_item(&mut self, item: Item) {
        let (record, owners) = (self.space.take(ITEM_STRIDE), AtomicUsize::new(self.readers));
        // SAFETY: the record is new and long enough.
        unsafe { body::<SharedItem>(record).write(SharedItem { item, owners }) };
        self.complete(record, &raw const *ITEM);
    }

    /// Panics if `EPOCH_STRIDE` does not fit.
    pub(super) fn write_epoch(&mut self, epoch: u64) {
        let record = self.space.take(EPOCH_STRIDE);
        // SAFETY: the record is new and long enough.
        unsafe { body::<u64>(record).write(epoch) };
        self.complete(record, EPOCH);
    }
}

/// A reader's place: the first record that it has not taken. Dropped before its end, it leaks the rest.
///
/// Invariant: `at` is a record's start in `chunk`. It has a share of that chunk and of each later
/// one up to `end`, and owns a part of each record between the two.
pub(super) struct Cursor {
    chunk: Chunk,
    at: NonNull<u8>,
    end: Option<NonNull<u8>>,
    epoch: u64,
}

// SAFETY: records hold only what is `Send + Sync`, and are not written to once they are complete.
unsafe impl Send for Cursor {}

impl Cursor {
    pub(super) fn is_closed(&self) -> bool {
        self.end.is_some()
    }

    /// Moves up to `max` records, at least 1, into the empty `batch`, and returns how many. They are all in one
    /// chunk and one epoch.
    #[inline]
    pub(super) fn take(&mut self, batch: &mut Batch, max: usize) -> usize {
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
        // SAFETY: the tail keeps a header for as long as a record points to it, and the next record
        // starts a stride on, in the same chunk.
        let after = |at: NonNull<u8>, word: *mut Header| unsafe { at.add((*word).stride) };
        if stop.is_null() {
            while count < max && word > EPOCH {
                (end, count) = (after(end, word), count + 1);
                word = first_word(end).load(Ordering::Acquire);
            }
        }
        while count < max && word > EPOCH {
            (end, count) = (after(end, word), count + 1);
            word = word_at(end);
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
pub(super) struct Batch {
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
pub(super) struct Record<'a> {
    header: &'a Header,
    at: NonNull<u8>,
    chunk: &'a Option<Chunk>,
}

impl Batch {
    pub(super) fn new() -> Self {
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
    pub(super) fn len(&self) -> usize {
        self.left
    }

    pub(super) fn epoch(&self) -> u64 {
        self.epoch
    }

    /// For a batch that is over: whether something has been written after it. It takes no lock.
    #[inline(always)]
    pub(super) fn has_news(&self) -> bool {
        self.chunk.is_none() || !first_word(self.at).load(Ordering::Relaxed).is_null()
    }

    /// For a batch that is over: whether it ended for want of records, and not at a chunk's end.
    pub(super) fn has_caught_up(&self) -> bool {
        self.chunk.is_some() && first_word(self.at).load(Ordering::Relaxed) != JUMP
    }

    #[inline(always)]
    pub(super) fn first(&self) -> Option<Record<'_>> {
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
    pub(super) fn pop_while<B>(
        &mut self,
        max: usize,
        own: Option<&ErasedHandler>,
        mut deliver: impl FnMut(View<'_>, &ErasedHandler) -> ControlFlow<B>,
        mut passed: impl FnMut(),
    ) -> Option<B> {
        // Kept in registers meanwhile. If `deliver` panicked, the rest of the batch would leak.
        let (mut record, all) = (self.at, std::mem::take(&mut self.left));
        let (mut left, mut stopped) = (max.min(all), None);
        let untouched = all - left;
        while left > 0 {
            // SAFETY: as in `first`, `contents` and `pop`.
            unsafe {
                let header = record.cast::<*const Header>().read();
                let (kind, event) = match ((*header).hot_event, (*header).hot_pointer) {
                    (Some(kind), _) => (kind, record.add(BODY).cast()),
                    (_, Some(kind)) => (kind, (*body::<Stored>(record)).event),
                    _ => break,
                };
                let Some(handler) = own.or_else(|| (*header).recipients.only()) else {
                    break;
                };
                if let ControlFlow::Break(value) = deliver(View::from_raw(event, kind), handler) {
                    stopped = Some(value);
                    break;
                }
                match (*header).release {
                    Release::Nothing => {}
                    Release::Share => self.give_back((*body::<Stored>(record)).chunk),
                    Release::Owner => self.release((*header).form, record),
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
    pub(super) fn pop(&mut self, finished: bool) {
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
    pub(super) fn is_hot(self) -> bool {
        self.header.hot_event.or(self.header.hot_pointer).is_some()
    }

    /// The event, who gets it if the record says so, and its item if it is in one.
    #[inline(always)]
    pub(super) fn contents(self) -> (View<'a>, &'a Recipients, Option<&'a Item>) {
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
    pub(super) fn to_item(self) -> Item {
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
