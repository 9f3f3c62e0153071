//! Records in a chain of chunks: their form, and the `Tail` that writes them. The queue's README.md
//! tells the protocol.
//!
//! A record's first word is null until the record is complete. Then it is `JUMP`, `EPOCH`, or the
//! address of a `Header`. Every cursor that is open when a record is written owns a part of it, and
//! every cursor that is open when a chunk is begun has a share of that chunk.
#![allow(unsafe_code)]

mod read;

pub(super) use read::{Batch, Cursor};
use std::any::TypeId;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize, Ordering};

use crossbeam::utils::CachePadded;
use dashmap::DashMap;
use once_cell::sync::Lazy;

use super::chunk::{ALIGN, BODY, Chunk, Preallocated, Size, Space};
use super::event_ref::{Stored, stride_of};
use super::{EventRef, Item, Recipients};
use crate::event::{Kind, Movable, Unsent};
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
pub(crate) struct Header {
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
    headers: Vec<Arc<Header>>,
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
            headers: Vec::new(),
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
        self.headers.push(header.clone());
        header
    }

    /// Lets go of a header or, if it returns true, keeps it for `sweep`.
    pub(super) fn retire(&mut self, header: &Arc<Header>) -> bool {
        // A shard has one header for each event type, so the list is short.
        let at = self.headers.iter().position(|own| Arc::ptr_eq(own, header));
        let own = at.map(|at| self.headers.swap_remove(at));
        let in_use = own.filter(|header| header.unfinished() > 0);
        in_use.map(|header| self.retired.push(header)).is_some()
    }

    #[inline]
    pub(super) fn has_retired(&self) -> bool {
        !self.retired.is_empty()
    }

    /// Hands out the retired headers that no record points to, and says whether others remain.
    pub(super) fn sweep(&mut self, unused: &mut Vec<Arc<Header>>) -> bool {
        unused.extend(
            self.retired
                .extract_if(.., |header| header.unfinished() == 0),
        );
        self.has_retired()
    }

    pub(super) fn headers(&self) -> impl Iterator<Item = &Arc<Header>> {
        self.headers.iter().chain(&self.retired)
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

    /// As `write_event` with one log, and makes the caller one more owner of the event.
    ///
    /// # Safety
    /// As for `write_event`.
    #[inline(always)]
    pub(super) unsafe fn write_and_keep(
        &mut self,
        header: &Header,
        event: Unsent<'_>,
    ) -> (EventRef, usize) {
        let kind = event.kind();
        let owners = kind.needs_drop().then_some(self.readers + 1);
        let (record, chunk) = (self.space.take(event_stride(&event)), self.space.lend(1));
        // SAFETY: the record is new, and of this type's stride. The caller's part of it, and of the
        // chunk, has been counted above.
        let kept = unsafe {
            let stored = Stored::prepare(record, chunk, kind.layout(), owners);
            event.move_to(stored.event);
            stored.into_ref(kind)
        };
        (kept, self.complete_with(record, header))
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
