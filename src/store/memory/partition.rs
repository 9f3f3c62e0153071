//! One partition: appending to its segments, reading them, and retention by count and size.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use crossbeam::utils::CachePadded;

use super::limits::{Limits, slot_bytes};
use super::{Gate, Measure};
use crate::runtime::sync::Mutex;
use crate::runtime::sync::atomic::AtomicU64;
use crate::runtime::sync::atomic::Ordering::{Acquire, Release};
use crate::runtime::unwind::{self, discard};
use crate::store::cells::{Cells, Filler};
use crate::store::local::Read;
use crate::store::{Batch, Chunk, Fetched, Result, Run, Slots, Source, Stored, Timestamp};

pub(super) const NEVER: Timestamp = Timestamp(u64::MAX);
/// A larger event gets an allocation of its own.
const MAX_INLINE_BYTES: usize = 128;

pub(super) struct Partition<E> {
    source: Arc<Source>,
    /// Taken before `segments`.
    pub(super) tail: CachePadded<Mutex<Tail<E>>>,
    pub(super) segments: Mutex<Segments<E>>,
    /// Its `Release` follows the filling of every slot below it.
    end: CachePadded<AtomicU64>,
}

pub(super) struct Tail<E> {
    /// The last segment, while it takes more records.
    pub(super) open: Option<Open<E>>,
    end: u64,
    newest: Timestamp,
    pub(super) limits: Limits,
    /// An append from this time on must see to retention by age, because no alarm will.
    pub(super) expire_at: Timestamp,
    /// Counts alarms. Only the newest is acted on.
    pub(super) alarms: u64,
}

/// Writes the slots of a segment.
pub(super) enum Open<E> {
    Inline(Filler<Stored<E>>),
    Linked(Filler<Arc<Chunk<E>>>),
}

pub(super) struct Segments<E> {
    pub(super) list: VecDeque<Segment<E>>,
    /// The sum of their `bytes`.
    bytes: u64,
    /// The records below this offset have been measured, or are being measured.
    measured_to: u64,
}

/// It ends where the next begins.
pub(super) struct Segment<E> {
    base: u64,
    capacity: usize,
    /// The size of its records, as far as they have been measured.
    bytes: u64,
    chunk: Arc<Chunk<E>>,
}

/// Neighbouring records of one segment: their offsets, their chunk and their slots in it.
type Slice<E> = (Range<u64>, Arc<Chunk<E>>, Range<usize>);

impl<E> Segment<E> {
    /// How many records pass `test`, which holds for a prefix of them.
    fn count(&self, test: impl Fn(&Stored<E>) -> bool) -> usize {
        match &self.chunk.slots {
            Slots::Inline(cells) => cells.count(test),
            Slots::Linked(cells) => cells.count(|single| test(single.get(0))),
            _ => unreachable!("a segment is made of cells"),
        }
    }

    pub(super) fn oldest(&self) -> Timestamp {
        self.chunk.get(0).time
    }

    pub(super) fn newest(&self) -> Timestamp {
        let last = self.count(|_| true).checked_sub(1);
        last.map_or(NEVER, |last| self.chunk.get(last).time)
    }
}

impl<E> Segments<E> {
    pub(super) fn pop(&mut self) -> Option<Segment<E>> {
        self.list.pop_front().inspect(|old| self.bytes -= old.bytes)
    }

    /// The index of the segment that holds `offset`, unless that has been removed.
    fn index_of(&self, offset: u64) -> Option<usize> {
        let after = self.list.partition_point(|segment| segment.base <= offset);
        after.checked_sub(1)
    }

    /// The first of `wanted` and those after it in its segment.
    fn find(&self, wanted: Range<u64>) -> Option<Slice<E>> {
        let index = self.index_of(wanted.start)?;
        let Segment { base, chunk, .. } = &self.list[index];
        let next = self.list.get(index + 1);
        let end = next.map_or(wanted.end, |next| next.base.min(wanted.end));
        let slots = (wanted.start - base) as usize..(end - base) as usize;
        Some((wanted.start..end, chunk.clone(), slots))
    }

    fn oldest_ends_by(&self, offset: u64) -> bool {
        let next = self.list.get(1).map(|next| next.base);
        let when_full = |only: &Segment<E>| only.base + only.capacity as u64;
        let end = next.or(self.list.front().map(when_full));
        end.is_some_and(|end| end <= offset)
    }
}

impl<E: Send + Sync + 'static> Partition<E> {
    pub(super) fn new(source: Source, limits: Limits) -> Arc<Self> {
        Arc::new(Self {
            source: Arc::new(source),
            tail: CachePadded::new(Mutex::new(Tail {
                open: None,
                end: 0,
                newest: Timestamp::default(),
                limits,
                expire_at: limits.age.map_or(NEVER, |_| Timestamp::default()),
                alarms: 0,
            })),
            segments: Mutex::new(Segments {
                list: VecDeque::new(),
                bytes: 0,
                measured_to: 0,
            }),
            end: CachePadded::default(),
        })
    }

    #[inline]
    pub(super) fn end(&self) -> u64 {
        self.end.load(Acquire)
    }

    pub(super) fn start(&self) -> u64 {
        let (segments, end) = (self.segments.lock(), self.end());
        segments.list.front().map_or(end, |old| old.base.min(end))
    }

    pub(super) fn offset_at(&self, time: Timestamp) -> u64 {
        let (segments, end) = (self.segments.lock(), self.end());
        let list = &segments.list;
        let found = list.get(list.partition_point(|old| old.newest() < time));
        let first = |found: &Segment<E>| found.base + found.count(|old| old.time < time) as u64;
        found.map_or(end, first).min(end)
    }

    pub(super) fn read(&self, wanted: Range<u64>, out: &mut Batch<E>) -> Read {
        let found = self.segments.lock().find(wanted);
        let Some((offsets, chunk, slots)) = found else {
            let start = self.start();
            return Read::Gone { start };
        };
        out.push_back(Fetched::Run(Run::new(chunk, slots)));
        Read::Records { next: offsets.end }
    }

    #[inline(always)]
    pub(super) fn append(
        self: &Arc<Self>,
        count: usize,
        time: Timestamp,
        gate: impl Gate,
        mut fill: impl FnMut(u64, Timestamp) -> Stored<E>,
    ) -> Result<Range<u64>> {
        let mut guard = self.tail.lock();
        gate()?;
        let tail = &mut *guard;
        tail.newest = tail.newest.max(time);
        let (offsets, mut excess) = (tail.end..tail.end + count as u64, 0);
        for _ in 0..count {
            let begin = || self.begin(tail.end, &tail.limits);
            let has_room = match tail.open.get_or_insert_with(begin) {
                Open::Inline(cells) => cells.push(fill(tail.end, tail.newest)),
                Open::Linked(cells) => cells.push(self.single(fill(tail.end, tail.newest))),
            };
            tail.end += 1;
            if !has_room {
                (tail.open, excess) = (None, offsets.end.saturating_sub(tail.limits.records));
            }
        }
        self.end.store(tail.end, Release);
        let must_expire = tail.newest >= tail.expire_at;
        drop(guard);

        if must_expire {
            self.expire().into_iter().for_each(discard);
        }
        if excess > 0 {
            self.remove_below(excess);
        }
        Ok(offsets)
    }

    fn single(&self, record: Stored<E>) -> Arc<Chunk<E>> {
        let (source, slots) = (self.source.clone(), Slots::Single(Some(record)));
        Arc::new(Chunk { source, slots })
    }

    /// A kept record holds on to its whole allocation. Sharing one makes a publish about twice as
    /// fast, so small events that own no memory do, until one of them becomes a dead letter.
    #[cold]
    fn begin(&self, base: u64, limits: &Limits) -> Open<E> {
        let (smallest, largest) = limits.segment;
        let capacity = base.clamp(smallest, largest) as usize;
        let is_light = !std::mem::needs_drop::<E>() && size_of::<E>() <= MAX_INLINE_BYTES;
        let (slots, open) = if is_light && !self.source.has_dead_letters() {
            let (cells, filler) = Cells::new(capacity);
            (Slots::Inline(cells), Open::Inline(filler))
        } else {
            let (cells, filler) = Cells::new(capacity);
            (Slots::Linked(cells), Open::Linked(filler))
        };
        let source = self.source.clone();
        self.segments.lock().list.push_back(Segment {
            base,
            capacity,
            bytes: 0,
            chunk: Arc::new(Chunk { source, slots }),
        });
        open
    }

    /// The open segment was sized for the old limits, so it ends here.
    pub(super) fn set_limits(&self, limits: Limits) {
        let mut tail = self.tail.lock();
        tail.limits = limits;
        // The segment still holds the events, so this drops none.
        tail.open = None;
    }

    pub(super) fn apply_limits(self: &Arc<Self>) {
        let records = self.tail.lock().limits.records;
        self.remove_below(self.end().saturating_sub(records));
        self.expire().into_iter().for_each(discard);
    }

    /// Measures the new records, under no lock since that may run a codec, and applies the limit
    /// on bytes.
    #[inline(never)]
    pub(super) fn apply_byte_limit(&self, measure: &Measure<E>) {
        let limits = self.tail.lock().limits;
        let (Some(limit), end) = (limits.bytes, self.end()) else {
            return;
        };
        while let Some((offsets, chunk, slots)) = self.claim_unmeasured(end) {
            let bytes: u64 = slots.map(|slot| size(chunk.get(slot), measure)).sum();
            let (mut tail, mut segments) = (self.tail.lock(), self.segments.lock());
            if let Some(index) = segments.index_of(offsets.start) {
                segments.bytes += bytes;
                segments.list[index].bytes += bytes;
                let is_last = index + 1 == segments.list.len();
                if is_last && segments.list[index].bytes >= limits.segment_bytes {
                    tail.open = None;
                }
            }
            drop((segments, tail));
        }
        self.remove_while(|all| {
            all.list
                .front()
                .is_some_and(|old| all.bytes - old.bytes >= limit)
        });
    }

    fn claim_unmeasured(&self, end: u64) -> Option<Slice<E>> {
        let mut segments = self.segments.lock();
        let from = segments.measured_to.max(segments.list.front()?.base);
        let claimed = (from < end).then(|| segments.find(from..end))??;
        segments.measured_to = claimed.0.end;
        Some(claimed)
    }

    /// Removes the segments that end at or below `offset`.
    #[inline(never)]
    pub(super) fn remove_below(&self, offset: u64) {
        self.remove_while(|all| all.oldest_ends_by(offset));
    }

    fn remove_while(&self, oldest_goes: impl Fn(&Segments<E>) -> bool) {
        loop {
            let mut segments = self.segments.lock();
            if !oldest_goes(&segments) {
                return;
            }
            let removed = segments.pop();
            drop(segments);
            discard(removed);
        }
    }
}

fn size<E>(record: &Stored<E>, measure: &Measure<E>) -> u64 {
    let key = record.key.as_ref().map_or(0, |key| key.as_bytes().len());
    let headers = record.headers.iter().map(|(k, v)| k.len() + v.len());
    let event = unwind::catch(|| measure(record.value.event())).unwrap_or(0);
    slot_bytes::<E>() + (key + headers.sum::<usize>() + event) as u64
}
