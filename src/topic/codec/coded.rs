//! The adapter that puts a typed topic on a store of bytes.

use std::mem;
use std::ops::Range;
use std::sync::Arc;
use std::task::Waker;

use smallvec::SmallVec;

use crate::event::Key;
use crate::store::{
    Batch, ByteLog, Chunk, Fetched, FullChunk, Join, Outgoing, Polled, Position, RawEntry,
    RawRecord, Result, Run, Scratch, Session, Sink, Slots, Source, Stored, Timestamp, TopicError,
    Undecodable, Value,
};
use crate::topic::Codec;

/// Records that are decoded together share an allocation of about this size, which is what keeping
/// one of them can hold on to.
const CHUNK_BYTES: usize = 16 << 10;

/// Runs a codec, whose panic is an error like any other.
#[inline]
fn guarded<T>(codec: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<T> {
    crate::runtime::unwind::catch(codec)?
}

#[cold]
fn not_encoded(error: anyhow::Error) -> TopicError {
    let reason = format!("{error:#}");
    TopicError::Encode { reason }
}

pub(crate) struct Coded<E> {
    pub(crate) log: Arc<dyn ByteLog>,
    pub(crate) codec: Arc<dyn Codec<E>>,
    pub(crate) max_record_bytes: usize,
    /// Whether a publish calls [`Codec::check`].
    pub(crate) checks: bool,
}

impl<E> Clone for Coded<E> {
    fn clone(&self) -> Self {
        Self {
            log: self.log.clone(),
            codec: self.codec.clone(),
            max_record_bytes: self.max_record_bytes,
            checks: self.checks,
        }
    }
}

impl<E: Send + Sync + 'static> Coded<E> {
    /// Appends the entries that have no offset yet, as far as the first that cannot be encoded.
    pub(crate) fn append(
        &self,
        entries: &mut [Outgoing<E>],
        time: Timestamp,
        headroom: u64,
    ) -> Result<()> {
        let (mut values, mut scratch) = (Scratch::take(), Scratch::take());
        let mut raw = SmallVec::<[RawEntry<'_>; 1]>::with_capacity(entries.len());
        // For each value that the codec had to write: its place in `raw`, and in `values`.
        let mut written = SmallVec::<[(usize, Range<usize>); 1]>::new();
        let mut unsent = entries.iter().filter(|entry| entry.offset.is_none());
        let encoded = unsent.try_for_each(|entry| {
            let value = self.encode(entry, &mut scratch)?;
            if value.is_none() {
                if written.is_empty() {
                    written.reserve(entries.len());
                    values.reserve(scratch.len().saturating_mul(entries.len()).min(16 << 20));
                }
                written.push((raw.len(), values.len()..values.len() + scratch.len()));
                values.extend_from_slice(&scratch);
            }
            raw.push(RawEntry {
                partition: entry.partition,
                key: entry.key.as_ref().map(Key::as_bytes),
                headers: &entry.headers,
                value,
                offset: None,
            });
            Ok(())
        });
        if raw.is_empty() {
            return encoded;
        }
        for (index, span) in written {
            raw[index].value = Some(&values[span]);
        }

        // Both sorts are stable, so `order` says where each of `raw` came from.
        let mut order: SmallVec<[usize; 1]> = SmallVec::new();
        if !raw.is_sorted_by_key(|entry| entry.partition) {
            order.extend(0..raw.len());
            order.sort_by_key(|&index| raw[index].partition);
            raw.sort_by_key(|entry| entry.partition);
        }
        let appended = self.log.append(&mut raw, time, headroom);
        let mut offsets: SmallVec<[_; 1]> = raw.iter().map(|entry| entry.offset).collect();
        for (&index, entry) in order.iter().zip(raw) {
            offsets[index] = entry.offset;
        }
        let unsent = entries.iter_mut().filter(|entry| entry.offset.is_none());
        for (entry, &offset) in unsent.zip(&offsets) {
            entry.offset = offset;
        }
        appended.and(encoded)
    }

    /// Returns the encoding if the event holds it, and otherwise leaves it in `out`.
    #[inline]
    fn encode<'a>(&self, entry: &'a Outgoing<E>, out: &mut Vec<u8>) -> Result<Option<&'a [u8]>> {
        out.clear();
        let value = entry.value.as_ref().expect("only memory takes the value");
        let encode = || match self.codec.encoded(value.event()) {
            None => self.codec.encode(value.event(), out).map(|()| None),
            held => Ok(held),
        };
        let held = guarded(encode).map_err(not_encoded)?;
        let key = entry.key.as_ref().map_or(0, |key| key.as_bytes().len());
        // Each header counts for its framing too, so that empty ones are not free.
        let headers = entry.headers.iter().map(|(k, v)| k.len() + v.len() + 8);
        let size = key + headers.sum::<usize>() + held.unwrap_or(out).len();
        if size > self.max_record_bytes {
            let limit = self.max_record_bytes;
            return Err(TopicError::TooLarge { size, limit });
        }
        if self.checks && held.is_none() {
            guarded(|| self.codec.check(value.event(), out)).map_err(not_encoded)?;
        }
        Ok(held)
    }

    pub(crate) fn join(&self, topic: &Arc<str>, join: Join) -> Result<Box<dyn Session<Batch<E>>>> {
        let decoder = Decoder {
            topic: topic.clone(),
            source: Arc::new(Source::new(topic.clone(), 0)),
            codec: self.codec.clone(),
            // A dead letter holds the value as it was, with any fields that `E` does not know.
            keeps_encoded: join.group.is_some() && !join.pull,
            expected: (0, 0),
            room: 0,
            records: Vec::new(),
            encoded: Vec::new(),
            spans: Vec::new(),
            chunks: Vec::new(),
            out: Batch::new(),
        };
        let bytes = self.log.clone().join(join)?;
        Ok(Box::new(Decoding { bytes, decoder }))
    }
}

struct Decoder<E> {
    topic: Arc<str>,
    codec: Arc<dyn Codec<E>>,
    keeps_encoded: bool,
    /// The records and bytes in the last chunk, which the next is likely to match.
    expected: (usize, usize),
    source: Arc<Source>,
    /// How many more bytes fit in `records`, judged by their encoding.
    room: usize,
    records: Vec<Stored<E>>,
    encoded: Vec<u8>,
    spans: Vec<Option<Range<usize>>>,
    /// The chunks of the run that is being read.
    chunks: Vec<FullChunk<E>>,
    out: Batch<E>,
}

impl<E> Decoder<E> {
    fn end_chunk(&mut self) {
        let count = self.records.len();
        self.room = 0;
        if count == 0 {
            return;
        }
        self.expected = (count, self.encoded.len().min(CHUNK_BYTES));
        let chunk = Arc::new(Chunk {
            source: self.source.clone(),
            slots: Slots::Decoded {
                records: mem::take(&mut self.records),
                encoded: mem::take(&mut self.encoded),
                spans: mem::take(&mut self.spans),
            },
        });
        self.chunks.push((chunk, count));
    }

    fn end_run(&mut self) {
        self.end_chunk();
        let run = Run::across(&mut self.chunks);
        self.out.extend(run.map(Fetched::Run));
    }

    /// Makes room for a record of this `partition` that does not fit in the chunk so far.
    #[cold]
    fn begin_chunk(&mut self, partition: u32) {
        if self.source.partition != partition {
            self.end_run();
            self.source = Arc::new(Source::new(self.topic.clone(), partition));
        }
        self.end_chunk();
        self.room = CHUNK_BYTES;
        self.records.reserve_exact(self.expected.0);
        if self.keeps_encoded {
            self.encoded.reserve_exact(self.expected.1);
            self.spans.reserve_exact(self.expected.0);
        }
    }

    #[cold]
    fn refuse(&mut self, record: RawRecord<'_>, error: &anyhow::Error) {
        self.end_run();
        self.out
            .push_back(Fetched::Undecodable(Box::new(Undecodable {
                position: record.position,
                key: record.key.map(<[u8]>::to_vec),
                headers: record.headers,
                value: record.value.map(<[u8]>::to_vec),
                reason: format!("{error:#}"),
            })));
    }
}

impl<E: 'static> Sink for Decoder<E> {
    fn record(&mut self, mut record: RawRecord<'_>) {
        let mut bytes = size_of::<Stored<E>>() + record.value.map_or(0, <[u8]>::len);
        if record.key.is_some() || !record.headers.is_empty() {
            bytes += key_and_header_bytes(&record);
        }
        let partition = record.position.partition;
        if bytes > self.room || self.source.partition != partition {
            self.begin_chunk(partition);
        }
        self.room = self.room.saturating_sub(bytes);
        // The event must go from the codec to its slot with nothing in between that could unwind.
        // Each such step, a `?` or a `push` that may grow, keeps a copy of it on the stack.
        let key = record.key.map(owned_key);
        self.records.reserve(1);
        let stored = guarded(|| {
            let decoded = match record.value {
                Some(bytes) => self.codec.decode(bytes),
                None => self.codec.decode_null(),
            };
            if self.records.len() == self.records.capacity() {
                unreachable!("room was reserved");
            }
            decoded.map(|event| {
                self.records.push(Stored {
                    offset: record.position.offset,
                    time: record.time,
                    key,
                    headers: mem::take(&mut record.headers),
                    value: Value::Own(event),
                })
            })
        });
        if let Err(error) = stored {
            return self.refuse(record, &error);
        }
        if self.keeps_encoded {
            let from = self.encoded.len();
            self.encoded.extend(record.value.unwrap_or_default());
            let span = record.value.map(|_| from..self.encoded.len());
            self.spans.push(span);
        }
    }
}

#[inline(never)]
fn key_and_header_bytes(record: &RawRecord<'_>) -> usize {
    let headers = record.headers.iter().map(|(k, v)| k.len() + v.len());
    record.key.map_or(0, <[u8]>::len) + headers.sum::<usize>()
}

/// Integers and UUIDs need no allocation.
#[inline]
fn owned_key(bytes: &[u8]) -> Key<'static> {
    match (bytes.try_into(), <[u8; 16]>::try_from(bytes)) {
        (Ok(word), _) => u64::from_be_bytes(word).into(),
        (_, Ok(wide)) => wide.into(),
        _ => bytes.to_vec().into(),
    }
}

struct Decoding<E> {
    bytes: Box<dyn Session<dyn Sink>>,
    decoder: Decoder<E>,
}

impl<E: Send + Sync + 'static> Session<Batch<E>> for Decoding<E> {
    fn poll(&mut self, out: &mut Batch<E>, max: usize, waker: &Waker) -> Result<Polled> {
        let polled = self.bytes.poll(&mut self.decoder, max, waker);
        self.decoder.end_run();
        out.append(&mut self.decoder.out);
        polled
    }

    fn revoked(&self) -> bool {
        self.bytes.revoked()
    }

    fn release(&mut self) -> Result<Vec<u32>> {
        self.bytes.release()
    }

    fn mark(&mut self, next: &[Position]) -> Result<()> {
        self.bytes.mark(next)
    }

    fn advance(&mut self, next: Position) {
        self.bytes.advance(next);
    }

    fn commit(&mut self, next: &[Position]) -> Result<()> {
        self.bytes.commit(next)
    }

    fn seek(&mut self, to: Position) -> Result<()> {
        self.bytes.seek(to)
    }

    fn set_paused(&mut self, partition: u32, is_paused: bool) {
        self.bytes.set_paused(partition, is_paused);
    }

    fn assignment(&self) -> Vec<u32> {
        self.bytes.assignment()
    }

    fn unread(&mut self, ends: &[u64]) -> u64 {
        self.bytes.unread(ends)
    }
}
