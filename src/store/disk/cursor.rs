//! Reads records, and remembers where it stopped so that the next read need not search.

use std::collections::HashMap;
use std::ops::Range;

use super::error::damaged;
use super::format::frame::Frame;
use super::format::record;
use super::scan::{Scan, Window};
use super::segment::Span;
use crate::store::local::Read;
use crate::store::{Position, RawRecord, Result, Sink};

/// A session has at most this many buffers, however many partitions it reads.
const WINDOWS: usize = 16;
/// One read stops after this many bytes, so that many large records are not all held at once.
const READ_LIMIT: u64 = 8 << 20;

/// One session's buffers, and its place in each partition of one topic.
#[derive(Default)]
pub(crate) struct Cursor {
    /// Each with the partition and segment that it last held.
    windows: [((u32, u64), Window); WINDOWS],
    places: HashMap<u32, Place>,
}

/// The record at `offset` begins `byte` bytes into the body of `frame`, or else follows it.
#[derive(Clone, Copy)]
struct Place {
    base: u64,
    frame: Frame,
    offset: u64,
    byte: usize,
}

impl Cursor {
    /// Hands `out` records from `wanted.start`, which lies in `span`, on.
    pub(super) fn read(
        &mut self,
        span: &Span,
        partition: u32,
        wanted: Range<u64>,
        out: &mut dyn Sink,
    ) -> Result<Read> {
        let base = span.segment.base;
        let (held, window) = &mut self.windows[partition as usize % WINDOWS];
        if *held != (partition, base) {
            *held = (partition, base);
            window.clear();
        }
        let scan = &mut span.scan(window)?;
        let mut place = match self.places.get(&partition) {
            Some(&place) if place.base == base && place.offset == wanted.start => place,
            _ => Place::new(base, span.frame_of(scan, wanted.start)?),
        };
        let ended = place.read(span, scan, partition, &wanted, out);
        if ended.is_err() || place.offset == span.next {
            scan.window.clear();
        }
        if place.offset <= wanted.start {
            self.places.remove(&partition);
            let start = place.frame.next;
            return ended.map(|()| Read::Gone { start });
        }
        // What stopped this read short will stop the next at once, and be reported then.
        self.places.insert(partition, place);
        Ok(Read::Records { next: place.offset })
    }
}

impl Place {
    fn new(base: u64, frame: Frame) -> Self {
        Self {
            base,
            frame,
            offset: frame.first,
            byte: 0,
        }
    }

    /// Moves on as far as it can. It hands out nothing and is `Ok` only at a lost frame.
    fn read(
        &mut self,
        span: &Span,
        scan: &mut Scan<'_>,
        partition: u32,
        wanted: &Range<u64>,
        out: &mut dyn Sink,
    ) -> Result<()> {
        let (path, end) = (scan.path, wanted.end.min(span.next));
        let limit = self.frame.end() + READ_LIMIT;
        while self.offset < end && self.frame.at < limit {
            if self.offset == self.frame.next {
                let frame = span.header(scan, self.frame.end(), self.offset)?;
                *self = Self::new(self.base, frame);
            }
            let frame = self.frame;
            let body = scan.body(&frame)?;
            if frame.is_lost() {
                break;
            }
            let mut rest = &body[self.byte..];
            for offset in self.offset..end.min(frame.next) {
                let Some(parts) = record::take(&mut rest) else {
                    return Err(damaged(path, frame.at, "a record is malformed"));
                };
                if offset >= wanted.start {
                    out.record(RawRecord {
                        position: Position { partition, offset },
                        time: frame.time,
                        key: parts.key,
                        headers: parts.headers,
                        value: parts.value,
                    });
                }
                (self.offset, self.byte) = (offset + 1, body.len() - rest.len());
            }
        }
        Ok(())
    }
}
