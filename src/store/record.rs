//! Typed records, and the shared chunks that hold the one copy of each.

use std::collections::VecDeque;
use std::fmt;
use std::ops::{Deref, Range};
use std::sync::Arc;
use std::time::SystemTime;

use super::cells::Cells;
use super::{Headers, Position, Timestamp};
use crate::event::Key;
use crate::runtime::unwind;

/// An event in a topic, with where and when it was published. It derefs to the event.
///
/// A record is a handle: cloning copies no event. It keeps alive the records that it is stored
/// with, at most 1,024, so to keep a few events for long, copy them out.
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

/// Neighbouring records of one partition.
pub(crate) struct Chunk<E> {
    pub(crate) topic: Arc<str>,
    pub(crate) partition: u32,
    pub(crate) slots: Slots<E>,
}

pub(crate) enum Slots<E> {
    /// A segment of the memory store, which is read while it fills.
    Filling(Cells<Stored<E>>),
    /// What a codec decoded. If it kept the encoded values, `spans` says where each is.
    Decoded {
        records: Vec<Stored<E>>,
        encoded: Vec<u8>,
        spans: Vec<Option<Range<usize>>>,
    },
}

impl<E> Drop for Chunk<E> {
    fn drop(&mut self) {
        if let Slots::Decoded { records, .. } = &mut self.slots {
            // One by one, since two destructors that panic together abort the process.
            records.drain(..).for_each(unwind::discard);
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
        &self.chunk.topic
    }

    /// Its partition.
    #[inline]
    pub fn partition(&self) -> u32 {
        self.chunk.partition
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
        Value::Shared(match &self.stored().value {
            Value::Own(_) => self.clone(),
            Value::Shared(original) => original.clone(),
        })
    }

    #[inline]
    fn stored(&self) -> &Stored<E> {
        match &self.chunk.slots {
            Slots::Filling(slots) => slots.get(self.index).expect("below the end"),
            Slots::Decoded { records, .. } => &records[self.index],
        }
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
        let (chunk, index) = (self.chunk.clone(), self.index);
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
            Self::Run(run) => run.end - run.first.index,
            Self::Undecodable(_) => 1,
        }
    }
}

/// One or more records of a chunk. Stepping through it touches no reference count.
pub(crate) struct Run<E> {
    pub(crate) first: Record<E>,
    end: usize,
}

impl<E> Run<E> {
    pub(crate) fn new(chunk: Arc<Chunk<E>>, slots: Range<usize>) -> Self {
        let (index, end) = (slots.start, slots.end);
        let first = Record { chunk, index };
        Self { first, end }
    }

    /// Moves on to the next record, or returns `false` if `first` is the last.
    #[inline]
    pub(crate) fn advance(&mut self) -> bool {
        let more = self.first.index + 1 < self.end;
        self.first.index += usize::from(more);
        more
    }

    /// The first `count` records, at least one, and the rest if there are more.
    pub(crate) fn split(mut self, count: usize) -> (Self, Option<Self>) {
        let middle = self.end.min(self.first.index.saturating_add(count));
        let rest =
            (middle < self.end).then(|| Self::new(self.first.chunk.clone(), middle..self.end));
        self.end = middle;
        (self, rest)
    }

    pub(crate) fn into_records(self) -> impl Iterator<Item = Record<E>> {
        let Record { chunk, index } = self.first;
        let handles = std::iter::repeat_n(chunk, self.end - index).zip(index..self.end);
        handles.map(|(chunk, index)| Record { chunk, index })
    }
}

pub(crate) struct Undecodable {
    pub(crate) position: Position,
    pub(crate) key: Option<Vec<u8>>,
    pub(crate) headers: Headers,
    pub(crate) value: Option<Vec<u8>>,
    pub(crate) reason: String,
}
