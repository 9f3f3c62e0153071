//! One segment file with its index, and how to find a frame in it.

use std::path::Path;
use std::sync::Arc;

use super::error::{At, damaged, required};
use super::format::frame::{self, FIRST_FRAME, Frame};
use super::fs::{Access, Fs, or_absent};
use super::handles::{Files, Handle};
use super::index::Index;
use super::layout;
use super::scan::{Scan, Window};
use crate::store::{Result, Timestamp};

pub(super) struct Segment {
    /// The offset of its first record.
    pub(super) base: u64,
    pub(super) log: Handle,
    pub(super) index: Index,
}

impl Segment {
    /// Names a segment of the partition in `dir`. Nothing is opened yet.
    pub(super) fn new(files: &Arc<Files>, dir: &Path, base: u64) -> Arc<Self> {
        Arc::new(Self {
            base,
            log: files.handle(layout::segment(dir, base), Access::Write),
            index: Index(files.handle(layout::index(dir, base), Access::Create)),
        })
    }

    /// Makes the file of an empty segment. Neither it nor its name is synced.
    pub(super) fn create(fs: &dyn Fs, dir: &Path, base: u64) -> Result<()> {
        let path = layout::segment(dir, base);
        let file = fs.open(&path, Access::Create).at("create", &path)?;
        let written = file.write_at(&frame::segment_header(base), 0);
        written.at("write", &path)
    }

    pub(super) fn path(&self) -> &Path {
        self.log.path()
    }

    pub(super) fn scan<'a>(&'a self, len: u64, window: &'a mut Window) -> Result<Scan<'a>> {
        Ok(Scan {
            file: required(self.log.get())?,
            path: self.path(),
            len,
            window,
        })
    }

    pub(super) fn retire(&self) {
        self.log.retire();
        self.index.0.retire();
    }

    /// The index goes first, since one without its segment would be left for ever.
    pub(super) fn remove(&self, fs: &dyn Fs) -> Result<()> {
        self.retire();
        let remove = |path| or_absent(fs.remove_file(path)).at("remove", path);
        remove(self.index.0.path()).and_then(|()| remove(self.path()))
    }
}

/// The part of a segment that may be read: `len` bytes, which hold the offsets up to `next`.
#[derive(Clone)]
pub(super) struct Span {
    pub(super) segment: Arc<Segment>,
    pub(super) len: u64,
    pub(super) next: u64,
}

impl Span {
    pub(super) fn is_empty(&self) -> bool {
        self.segment.base == self.next
    }

    pub(super) fn scan<'a>(&'a self, window: &'a mut Window) -> Result<Scan<'a>> {
        self.segment.scan(self.len, window)
    }

    /// The header of the frame that must be at `at` and begin with the offset `first`.
    pub(super) fn header(&self, scan: &mut Scan<'_>, at: u64, first: u64) -> Result<Frame> {
        let frame = scan.header(at, first)?;
        if frame.next > self.next {
            let reason = format!("it runs into the next segment, at offset {}", self.next);
            return Err(damaged(scan.path, at, reason));
        }
        Ok(frame)
    }

    /// The header of the frame that holds `offset`, which lies in this span.
    pub(super) fn frame_of(&self, scan: &mut Scan<'_>, offset: u64) -> Result<Frame> {
        let Segment { base, index, .. } = &*self.segment;
        scan.check_segment_header(*base)?;
        let start = if offset == *base {
            (FIRST_FRAME, offset)
        } else {
            index.seek(scan, *base, |slot| slot.first <= offset)
        };
        self.walk(scan, start, |frame| frame.next > offset)
    }

    /// The first offset stamped at or after `time`, or else `next`.
    pub(super) fn offset_at(&self, time: Timestamp) -> Result<u64> {
        if self.is_empty() {
            return Ok(self.next);
        }
        let Segment { base, index, .. } = &*self.segment;
        let window = &mut Window::default();
        let scan = &mut self.scan(window)?;
        scan.check_segment_header(*base)?;
        let start = index.seek(scan, *base, |slot| slot.time < time);
        let frame = self.walk(scan, start, |frame| frame.time >= time)?;
        Ok(if frame.time >= time {
            frame.first
        } else {
            frame.next
        })
    }

    /// When the record at `offset` was published.
    pub(super) fn time_of(&self, offset: u64) -> Result<Timestamp> {
        let window = &mut Window::default();
        Ok(self.frame_of(&mut self.scan(window)?, offset)?.time)
    }

    /// From `start` to the first frame that is `wanted`, or else the last.
    fn walk(
        &self,
        scan: &mut Scan<'_>,
        (mut at, mut first): (u64, u64),
        wanted: impl Fn(&Frame) -> bool,
    ) -> Result<Frame> {
        loop {
            let frame = self.header(scan, at, first)?;
            if wanted(&frame) || frame.next == self.next {
                return Ok(frame);
            }
            (at, first) = (frame.end(), frame.next);
        }
    }
}
