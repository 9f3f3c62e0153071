//! Typed records, and the shared chunks that hold the one copy of each.

use std::collections::VecDeque;
use std::fmt;
use std::ops::{Deref, Range};
use std::sync::Arc;

use super::cells::Cells;
use super::{Headers, Position, Timestamp};
use crate::event::Key;
use crate::runtime::sync::atomic::AtomicBool;
use crate::runtime::sync::atomic::Ordering::Relaxed;
use crate::runtime::time::SystemTime;
use crate::runtime::unwind;

/// An event in a topic, with where and when it was published. It derefs to the event.
///
/// A record is a handle: cloning copies no event. Small records share an allocation, which one that
/// is kept holds on to: 16 KiB of records that were decoded together, or in memory up to 1,024
/// events that own no memory and take at most 128 bytes each.
///
/// Its own methods, such as `key`, hide an event's of the same name: reach those through
/// [`event`](Self::event).
///
/// ```
/// use std::time::Duration;
/// use typebus::Broker;
///
/// let lines = Broker::in_memory().topic::<String>("lines").create()?;
/// let mut reader = lines.consumer().reader()?;
/// let position = lines.publish("hello".to_owned())?;
/// let records = reader.poll(1, Duration::from_secs(10))?;
/// assert_eq!((records[0].position(), records[0].len()), (position, 5));
/// # anyhow::Ok(())
/// ```
pub struct Record<E> {
    chunk: Arc<Chunk<E>>,
    index: usize,
}

/// The partition that a chunk belongs to.
pub(crate) struct Source {
    topic: Arc<str>,
    pub(crate) partition: u32,
    /// Whether a dead-letter topic in memory shares one of its records.
    has_dead_letters: AtomicBool,
}

impl Source {
    pub(crate) fn new(topic: Arc<str>, partition: u32) -> Self {
        Self {
            topic,
            partition,
            has_dead_letters: AtomicBool::new(false),
        }
    }

    pub(crate) fn has_dead_letters(&self) -> bool {
        self.has_dead_letters.load(Relaxed)
    }
}

/// Neighbouring records of one partition.
pub(crate) struct Chunk<E> {
    pub(crate) source: Arc<Source>,
    pub(crate) slots: Slots<E>,
}

pub(crate) enum Slots<E> {
    /// A segment of the memory store, which is read while it fills.
    Inline(Cells<Stored<E>>),
    /// The same, with each record in a `Single` chunk. A handle that leaves the store points to
    /// that chunk, so that keeping it keeps no other record.
    Linked(Cells<Arc<Chunk<E>>>),
    /// `None` only while it is dropped.
    Single(Option<Stored<E>>),
    /// What a codec decoded. If it kept the encoded values, `spans` says where each is.
    Decoded {
        records: Vec<Stored<E>>,
        encoded: Vec<u8>,
        spans: Vec<Option<Range<usize>>>,
    },
}

impl<E> Chunk<E> {
    /// The record in a slot that has been filled.
    #[inline]
    pub(crate) fn get(&self, index: usize) -> &Stored<E> {
        let stored = match &self.slots {
            Slots::Inline(cells) => cells.get(index),
            Slots::Linked(cells) => cells.get(index).and_then(|single| match &single.slots {
                Slots::Single(record) => record.as_ref(),
                _ => None,
            }),
            Slots::Single(record) => record.as_ref(),
            Slots::Decoded { records, .. } => records.get(index),
        };
        stored.expect("below the end")
    }
}

impl<E> Drop for Chunk<E> {
    fn drop(&mut self) {
        match &mut self.slots {
            // One by one, since two destructors that panic together abort the process.
            Slots::Decoded { records, .. } => {
                let mut left = records.drain(..);
                while left.len() > 0 {
                    unwind::contain("a destructor", || left.by_ref().for_each(drop));
                }
            }
            Slots::Single(record) => unwind::discard(record.take()),
            Slots::Inline(_) | Slots::Linked(_) => {}
        }
    }
}

pub(crate) struct Stored<E> {
    pub(crate) offset: u64,
    pub(crate) time: Timestamp,
    pub(crate) key: Option<Key<'static>>,
    pub(crate) headers: Headers,
    pub(crate) value: Value<E>,
}

pub(crate) enum Value<E> {
    Own(E),
    /// A dead letter in memory, whose event cannot be cloned.
    Shared(Record<E>),
}

/// A typed record on its way into a store.
pub(crate) struct Outgoing<E> {
    pub(crate) partition: u32,
    pub(crate) key: Option<Key<'static>>,
    pub(crate) headers: Headers,
    /// The memory store takes it.
    pub(crate) value: Option<Value<E>>,
    /// Set once the record is acknowledged.
    pub(crate) offset: Option<u64>,
}

impl<E> Outgoing<E> {
    #[inline]
    pub(crate) fn store(&mut self, offset: u64, time: Timestamp) -> Stored<E> {
        self.offset = Some(offset);
        Stored {
            offset,
            time,
            key: self.key.take(),
            headers: std::mem::take(&mut self.headers),
            value: self.value.take().expect("an entry is stored once"),
        }
    }
}

impl<E> Value<E> {
    #[inline]
    pub(crate) fn event(&self) -> &E {
        match self {
            Self::Own(event) => event,
            Self::Shared(record) => record.event(),
        }
    }
}

impl<E> Record<E> {
    /// The event.
    #[inline]
    pub fn event(&self) -> &E {
        self.stored().value.event()
    }

    /// The name of its topic.
    pub fn topic(&self) -> &str {
        &self.chunk.source.topic
    }

    /// Its partition.
    #[inline]
    pub fn partition(&self) -> u32 {
        self.chunk.source.partition
    }

    /// Its number in that partition.
    #[inline]
    pub fn offset(&self) -> u64 {
        self.stored().offset
    }

    /// Its partition and offset.
    #[inline]
    pub fn position(&self) -> Position {
        let (partition, offset) = (self.partition(), self.offset());
        Position { partition, offset }
    }

    /// The key that it was published with.
    pub fn key(&self) -> Option<&[u8]> {
        self.stored().key.as_ref().map(Key::as_bytes)
    }

    /// When it was published, by the publisher's clock.
    pub fn timestamp(&self) -> SystemTime {
        self.stored().time.into()
    }

    /// The headers that it was published with.
    pub fn headers(&self) -> &Headers {
        &self.stored().headers
    }

    /// The value as the store had it, if the session kept that. The inner `None` is a null value.
    pub(crate) fn encoded(&self) -> Option<Option<&[u8]>> {
        let Slots::Decoded { encoded, spans, .. } = &self.chunk.slots else {
            return None;
        };
        Some(spans.get(self.index)?.clone().map(|range| &encoded[range]))
    }

    /// A value for another topic that shares this record's event.
    pub(crate) fn share(&self) -> Value<E> {
        self.chunk.source.has_dead_letters.store(true, Relaxed);
        Value::Shared(match &self.stored().value {
            Value::Own(_) => self.clone(),
            Value::Shared(original) => original.clone(),
        })
    }

    #[inline]
    fn stored(&self) -> &Stored<E> {
        self.chunk.get(self.index)
    }
}

impl<E> Deref for Record<E> {
    type Target = E;

    #[inline]
    fn deref(&self) -> &E {
        self.event()
    }
}

impl<E> Clone for Record<E> {
    fn clone(&self) -> Self {
        let (chunk, index) = match &self.chunk.slots {
            Slots::Linked(cells) => (cells.get(self.index).expect("below the end").clone(), 0),
            _ => (self.chunk.clone(), self.index),
        };
        Self { chunk, index }
    }
}

impl<E: fmt::Debug> fmt::Debug for Record<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Record")
            .field("topic", &self.topic())
            .field("partition", &self.partition())
            .field("offset", &self.offset())
            .field("key", &self.stored().key)
            .field("headers", self.headers())
            .field("event", self.event())
            .finish()
    }
}

/// What a typed session reads into.
pub(crate) type Batch<E> = VecDeque<Fetched<E>>;

pub(crate) enum Fetched<E> {
    Run(Run<E>),
    /// A record that the codec refused.
    Undecodable(Box<Undecodable>),
}

impl<E> Fetched<E> {
    /// Where its first record is.
    pub(crate) fn position(&self) -> Position {
        match self {
            Self::Run(run) => run.first.position(),
            Self::Undecodable(bad) => bad.position,
        }
    }

    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Run(run) => run.len,
            Self::Undecodable(_) => 1,
        }
    }
}

/// A chunk that takes no more records, and how many it has.
pub(crate) type FullChunk<E> = (Arc<Chunk<E>>, usize);

/// One or more neighbouring records. Stepping through a chunk touches no reference count.
pub(crate) struct Run<E> {
    pub(crate) first: Record<E>,
    /// How many records it has, from `first` on.
    len: usize,
    /// The index after its last record in the chunk of `first`.
    end: usize,
    /// All its chunks if it has several, and which of them comes next.
    chunks: Option<(Arc<[FullChunk<E>]>, usize)>,
}

impl<E> Run<E> {
    pub(crate) fn new(chunk: Arc<Chunk<E>>, slots: Range<usize>) -> Self {
        let index = slots.start;
        Self {
            first: Record { chunk, index },
            len: slots.len(),
            end: slots.end,
            chunks: None,
        }
    }

    /// Takes all of `chunks`. `None` if there are none.
    pub(crate) fn across(chunks: &mut Vec<FullChunk<E>>) -> Option<Self> {
        let (chunk, len) = chunks.first()?;
        let mut run = Self::new(chunk.clone(), 0..*len);
        run.len = chunks.iter().map(|(_, len)| len).sum();
        run.chunks = (chunks.len() > 1).then(|| (chunks.drain(..).collect(), 1));
        chunks.clear();
        Some(run)
    }

    /// Moves on to the next record, or returns `false` if `first` is the last.
    #[inline]
    pub(crate) fn advance(&mut self) -> bool {
        let more = self.len > 1;
        if more {
            self.skip(1);
        }
        more
    }

    /// Passes `count` records, which must leave at least one.
    #[inline]
    fn skip(&mut self, count: usize) {
        self.len -= count;
        self.first.index += count;
        while self.first.index >= self.end {
            self.enter_next_chunk();
        }
    }

    #[cold]
    fn enter_next_chunk(&mut self) {
        let (chunks, next) = self.chunks.as_mut().expect("a record is left");
        self.first.index -= self.end;
        (self.first.chunk, self.end) = chunks[*next].clone();
        *next += 1;
    }

    /// The first `count` records, at least one, and the rest if there are more.
    pub(crate) fn split(mut self, count: usize) -> (Self, Option<Self>) {
        if count >= self.len {
            return (self, None);
        }
        let mut rest = Self::new(self.first.chunk.clone(), self.first.index..self.end);
        (rest.len, rest.chunks) = (self.len, self.chunks.clone());
        rest.skip(count);
        self.len = count;
        (self, Some(rest))
    }

    pub(crate) fn into_records(mut self) -> impl Iterator<Item = Record<E>> {
        (0..self.len).map(move |_| {
            let record = self.first.clone();
            self.advance();
            record
        })
    }
}

pub(crate) struct Undecodable {
    pub(crate) position: Position,
    pub(crate) key: Option<Vec<u8>>,
    pub(crate) headers: Headers,
    pub(crate) value: Option<Vec<u8>>,
    pub(crate) reason: String,
}
