//! The memory store: each partition is a queue of segments that readers share with the publisher.
//!
//! A publisher fills a slot of the open segment and then advances `end`. A reader takes a handle on
//! a segment once for a batch, and reads the slots below `end` with no lock.

use std::any::Any;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use crossbeam::utils::CachePadded;

use super::cells::{Cells, Filler};
use super::local::{Local, Read, Storage};
use super::{Batch, Chunk, Fetched, Outgoing, Result, Run, Settings, Slots, Stored, Timestamp};
use crate::runtime::sync::Mutex;
use crate::runtime::sync::atomic::AtomicU64;
use crate::runtime::sync::atomic::Ordering::{Acquire, Release};
use crate::runtime::unwind::discard;

const DEFAULT_RECORDS: u64 = 1_000_000;
/// The most records in a chunk, and so the most that one [`Record`](super::Record) keeps alive.
pub(crate) const MAX_CHUNK: usize = 1024;
/// A partition's segments grow from this size, so that a quiet topic is small.
const FIRST_SEGMENT: u64 = 16;

pub(crate) type MemoryLog<E> = Local<Memory<E>>;

pub(crate) struct Memory<E> {
    partitions: Box<[Arc<Partition<E>>]>,
}

struct Partition<E> {
    topic: Arc<str>,
    number: u32,
    limits: Limits,
    /// Taken before `segments`.
    tail: CachePadded<Mutex<Tail<E>>>,
    segments: Mutex<VecDeque<Segment<E>>>,
    /// Its `Release` follows the filling of every slot below it.
    end: CachePadded<AtomicU64>,
}

#[derive(Clone, Copy)]
struct Limits {
    records: u64,
    age: Option<Duration>,
    /// The size of the first segment, and of the largest.
    segment: (u64, u64),
}

struct Tail<E> {
    /// The last segment, while it takes more records.
    open: Option<Filler<Stored<E>>>,
    end: u64,
    newest: Timestamp,
    /// Whether a timer is set for retention by age.
    timed: bool,
}

/// It ends where the next begins.
struct Segment<E> {
    base: u64,
    chunk: Arc<Chunk<E>>,
}

impl<E> Segment<E> {
    fn cells(&self) -> &Cells<Stored<E>> {
        match &self.chunk.slots {
            Slots::Filling(cells) => cells,
            _ => unreachable!("this store decodes nothing"),
        }
    }

    fn newest(&self) -> Timestamp {
        let last = self.cells().count(|_| true).checked_sub(1);
        let stored = last.and_then(|last| self.cells().get(last));
        stored.map_or(Timestamp(u64::MAX), |stored| stored.time)
    }
}

impl Limits {
    fn new<E>(settings: &Settings) -> Self {
        let slot = Cells::<Stored<E>>::BYTES_EACH as u64;
        let in_slots = |bytes: Option<u64>| bytes.map(|bytes| bytes.div_ceil(slot));
        let least = |a: Option<u64>, b| a.into_iter().chain(b).min();
        let kept = settings.retention.unwrap_or_default();
        let records = match settings.retention {
            Some(_) => least(kept.records, in_slots(kept.bytes)).unwrap_or(u64::MAX),
            None => DEFAULT_RECORDS,
        };
        let segment = match least(settings.segment_records, in_slots(settings.segment_bytes)) {
            Some(asked) => (asked.min(MAX_CHUNK as u64), asked.min(MAX_CHUNK as u64)),
            None => {
                // An eighth of the limit, so that retention overshoots it by little.
                let limit = kept.until_read.map_or(records, |k| k.cap.min(records));
                let largest = (limit / 8).min((1 << 20) / slot).clamp(1, MAX_CHUNK as u64);
                (FIRST_SEGMENT.min(largest), largest)
            }
        };
        Self {
            records,
            age: kept.age,
            segment,
        }
    }
}

impl<E: Send + Sync + 'static> MemoryLog<E> {
    pub(crate) fn in_memory(topic: &Arc<str>, settings: &Settings) -> Arc<Self> {
        let partition = |number| {
            Arc::new(Partition {
                topic: topic.clone(),
                number,
                limits: Limits::new::<E>(settings),
                tail: CachePadded::new(Mutex::new(Tail {
                    open: None,
                    end: 0,
                    newest: Timestamp::default(),
                    timed: false,
                })),
                segments: Mutex::new(VecDeque::new()),
                end: CachePadded::default(),
            })
        };
        let partitions = (0..settings.partitions).map(partition).collect();
        Local::new(topic, settings, Memory { partitions }, Vec::new())
    }

    /// Appends a prefix of `entries`, all of them unless it fails, and takes those values.
    pub(crate) fn append(
        &self,
        mut entries: &mut [Outgoing<E>],
        time: Timestamp,
        headroom: u64,
        gate: impl Gate,
    ) -> Result<()> {
        while let Some(number) = entries.first().map(|entry| entry.partition) {
            let alike = entries.iter().take(MAX_CHUNK);
            let run = alike.take_while(|entry| entry.partition == number).count();
            let mut each = entries.iter_mut();
            let fill = |offset, time| each.next().expect("within the run").store(offset, time);
            let written = self.append_run(number, run, time, headroom, gate, fill)?;
            entries = &mut entries[(written.end - written.start) as usize..];
        }
        Ok(())
    }

    /// Appends 1 to `count` records to one partition, and returns their offsets. `fill` makes each,
    /// under a lock.
    #[inline(always)]
    pub(crate) fn append_run(
        &self,
        partition: u32,
        count: usize,
        time: Timestamp,
        headroom: u64,
        gate: impl Gate,
        fill: impl FnMut(u64, Timestamp) -> Stored<E>,
    ) -> Result<Range<u64>> {
        let log = &self.storage().partitions[partition as usize];
        self.append_with(
            partition,
            count,
            headroom,
            #[inline(always)]
            |count| log.append(count, time, gate, fill),
        )
    }
}

/// Says whether an append may happen. It is asked under the lock that
/// [`AnyMemoryLog::wait_for_appends`] passes through, which spares every publish a count.
pub(crate) trait Gate: Fn() -> Result<()> + Copy {}
impl<F: Fn() -> Result<()> + Copy> Gate for F {}

/// A [`MemoryLog`] of any event type.
pub(crate) trait AnyMemoryLog: Any + Send + Sync {
    /// Returns once every append that has passed its gate can be read.
    fn wait_for_appends(&self);
}

impl<E: Send + Sync + 'static> AnyMemoryLog for MemoryLog<E> {
    fn wait_for_appends(&self) {
        for partition in &self.storage().partitions {
            drop(partition.tail.lock());
        }
    }
}

impl<E: Send + Sync + 'static> Partition<E> {
    #[inline(always)]
    fn append(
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
        let (offsets, mut filled) = (tail.end..tail.end + count as u64, false);
        for _ in 0..count {
            let open = tail.open.get_or_insert_with(|| self.begin(tail.end));
            let has_room = open.push(fill(tail.end, tail.newest));
            tail.end += 1;
            if !has_room {
                (tail.open, filled) = (None, true);
            }
        }
        self.end.store(tail.end, Release);
        let untimed = self.limits.age.filter(|_| !tail.timed);
        tail.timed |= untimed.is_some();
        drop(guard);

        if let Some(age) = untimed {
            self.expire_after(age);
        }
        if filled {
            self.remove_below(offsets.end.saturating_sub(self.limits.records));
        }
        Ok(offsets)
    }

    #[cold]
    fn begin(&self, base: u64) -> Filler<Stored<E>> {
        let (smallest, largest) = self.limits.segment;
        let (cells, filler) = Cells::new(base.clamp(smallest, largest) as usize);
        let chunk = Arc::new(Chunk {
            topic: self.topic.clone(),
            partition: self.number,
            slots: Slots::Filling(cells),
        });
        self.segments.lock().push_back(Segment { base, chunk });
        filler
    }

    /// Removes the segments that end at or below `offset`.
    #[inline(never)]
    fn remove_below(&self, offset: u64) {
        loop {
            let mut segments = self.segments.lock();
            let room = |only: &Segment<E>| only.base + only.cells().capacity() as u64;
            let next = segments.get(1).map(|next| next.base);
            if next
                .or(segments.front().map(room))
                .is_none_or(|end| end > offset)
            {
                return;
            }
            let removed = segments.pop_front();
            drop(segments);
            discard(removed);
        }
    }

    #[cold]
    fn expire_after(self: &Arc<Self>, wait: Duration) {
        // A timer cannot be cancelled, so it must not outlive its topic by long.
        let when = Instant::now() + wait.min(Duration::from_secs(60));
        crate::runtime::wait::wake_at(when, &Waker::from(Arc::new(Expiry(Arc::downgrade(self)))));
    }

    /// Removes the segments whose newest record is too old, and times the next.
    fn expire(self: &Arc<Self>, age: Duration) {
        let nanos = u64::try_from(age.as_nanos()).unwrap_or(u64::MAX);
        let cutoff = Timestamp(Timestamp::now().0.saturating_sub(nanos));
        let mut tail = self.tail.lock();
        // A trickle of records would otherwise keep the open segment alive for very long.
        tail.open
            .take_if(|open| open.first().is_some_and(|first| first.time <= cutoff));
        let mut segments = self.segments.lock();
        let expired = segments.partition_point(|segment| segment.newest() <= cutoff);
        let removed: Vec<_> = segments.drain(..expired).collect();
        let next = segments.front().map(Segment::newest);
        tail.timed = next.is_some();
        drop((segments, tail));
        removed.into_iter().for_each(discard);
        if let Some(next) = next {
            self.expire_after(Duration::from_nanos(next.0 - cutoff.0));
        }
    }
}

struct Expiry<E>(std::sync::Weak<Partition<E>>);

impl<E: Send + Sync + 'static> Wake for Expiry<E> {
    fn wake(self: Arc<Self>) {
        if let Some(partition) = self.0.upgrade()
            && let Some(age) = partition.limits.age
        {
            partition.expire(age);
        }
    }
}

impl<E: Send + Sync + 'static> Storage for Memory<E> {
    type Sink = Batch<E>;
    type Cursor = ();

    #[inline]
    fn end(&self, partition: u32) -> u64 {
        self.partitions[partition as usize].end.load(Acquire)
    }

    fn start(&self, partition: u32) -> u64 {
        let segments = self.partitions[partition as usize].segments.lock();
        let end = self.end(partition);
        segments.front().map_or(end, |oldest| oldest.base.min(end))
    }

    fn offset_at(&self, partition: u32, time: Timestamp) -> Result<u64> {
        let segments = self.partitions[partition as usize].segments.lock();
        let end = self.end(partition);
        let found = segments.get(segments.partition_point(|old| old.newest() < time));
        let first =
            |found: &Segment<E>| found.base + found.cells().count(|old| old.time < time) as u64;
        Ok(found.map_or(end, first).min(end))
    }

    fn read(
        &self,
        _: &mut (),
        partition: u32,
        wanted: Range<u64>,
        out: &mut Batch<E>,
    ) -> Result<Read> {
        let segments = self.partitions[partition as usize].segments.lock();
        let after = segments.partition_point(|segment| segment.base <= wanted.start);
        let limit = segments.get(after).map(|next| next.base);
        let Some(Segment { base, chunk }) = after.checked_sub(1).map(|at| &segments[at]) else {
            let start = limit.unwrap_or_else(|| self.end(partition));
            return Ok(Read::Gone { start });
        };
        let next = limit.map_or(wanted.end, |limit| limit.min(wanted.end));
        let slots = (wanted.start - base) as usize..(next - base) as usize;
        out.push_back(Fetched::Run(Run::new(chunk.clone(), slots)));
        Ok(Read::Records { next })
    }

    fn trim(&self, partition: u32, offset: u64) -> Result<()> {
        self.partitions[partition as usize].remove_below(offset);
        Ok(())
    }

    fn save_group(&self, _: &str, _: &[u64], _: bool) -> Result<()> {
        Ok(())
    }

    fn delete_group(&self, _: &str) -> Result<()> {
        Ok(())
    }
}
