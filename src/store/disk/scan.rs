//! Reads and checks the frames of one segment, through a buffer.

use std::path::Path;
use std::sync::Arc;

use super::error::{At, damaged};
use super::format::frame::{self, FIRST_FRAME, Frame, HEADER, OPEN};
use super::fs::File;
use crate::store::Result;

/// The least that one read asks for.
const READ_AHEAD: usize = 32 << 10;
/// A buffer that a large record grew past this is not kept.
const KEEP: usize = 128 << 10;

/// Some bytes of a segment. Whoever keeps one must use it with that segment alone.
#[derive(Default)]
pub(super) struct Window {
    buf: Vec<u8>,
    /// `buf[..filled]` is the file from byte `at` on.
    at: u64,
    filled: usize,
    /// The frame whose body has been checked since the buffer was last filled.
    checked: Option<u64>,
}

impl Window {
    /// Makes it fit for another segment.
    pub(super) fn clear(&mut self) {
        self.filled = 0;
        self.checked = None;
        if self.buf.len() > KEEP {
            self.buf = Vec::new();
        }
    }
}

/// The first `len` bytes of a segment, which do not change.
pub(super) struct Scan<'a> {
    pub(super) file: Arc<dyn File>,
    pub(super) path: &'a Path,
    pub(super) len: u64,
    pub(super) window: &'a mut Window,
}

impl Scan<'_> {
    /// `want` bytes from `at` on, or as many as there are. So no length that a file claims can
    /// make a buffer larger than the file.
    pub(super) fn bytes(&mut self, at: u64, want: usize) -> Result<&[u8]> {
        let left = usize::try_from(self.len.saturating_sub(at)).unwrap_or(usize::MAX);
        let want = want.min(left);
        let window = &mut *self.window;
        if at < window.at || at + want as u64 > window.at + window.filled as u64 {
            // Taking the next header along makes it one read for each large frame.
            let size = (want + HEADER).max(READ_AHEAD).min(left);
            window.filled = 0;
            window.checked = None;
            if size <= KEEP {
                window.clear();
            }
            if window.buf.len() < size {
                window.buf.reserve_exact(size - window.buf.len());
                window.buf.resize(size, 0);
            }
            let read = self.file.read_at(&mut window.buf[..size], at);
            window.filled = read.at("read", self.path)?;
            window.at = at;
        }
        let held = &window.buf[(at - window.at) as usize..window.filled];
        Ok(&held[..want.min(held.len())])
    }

    pub(super) fn check_segment_header(&mut self, base: u64) -> Result<()> {
        let mut header = [0; FIRST_FRAME as usize];
        let read = self.file.read_at(&mut header, 0).at("read", self.path)?;
        frame::check_segment_header(&header[..read.min(self.len as usize)], base, self.path)
    }

    /// The frame at `at`, if its header is sound. Its body may not be.
    pub(super) fn try_header(&mut self, at: u64) -> Result<Option<Frame>> {
        let header = self.bytes(at, HEADER)?.first_chunk();
        Ok(header.and_then(|header| Frame::parse(header, at)))
    }

    /// The body of `frame`, if it is whole and sound.
    pub(super) fn try_body(&mut self, frame: &Frame) -> Result<Option<&[u8]>> {
        let (at, len) = (frame.at + HEADER as u64, frame.len as usize);
        if frame.end() > self.len {
            return Ok(None);
        }
        if self.window.checked != Some(frame.at) {
            let rest = self.bytes(at, len + 1)?;
            if rest.len() <= len || !frame.matches(rest) {
                return Ok(None);
            }
            self.window.checked = Some(frame.at);
        }
        self.bytes(at, len).map(Some)
    }

    /// The frame at `at`, if all of it is sound.
    pub(super) fn try_frame(&mut self, at: u64) -> Result<Option<Frame>> {
        let Some(frame) = self.try_header(at)? else {
            return Ok(None);
        };
        Ok(self.try_body(&frame)?.map(|_| frame))
    }

    /// The header of the frame that must be at `at` and begin with the offset `first`.
    pub(super) fn header(&mut self, at: u64, first: u64) -> Result<Frame> {
        let reason = match self.try_header(at)? {
            Some(frame) if frame.first != first => {
                format!("offset {first} should come next, not {}", frame.first)
            }
            Some(frame) if frame.end() <= self.len => return Ok(frame),
            None if at + HEADER as u64 <= self.len => "a frame's header is corrupt".to_owned(),
            _ => format!("the records from offset {first} on are cut off or missing"),
        };
        Err(damaged(self.path, at, reason))
    }

    pub(super) fn body(&mut self, frame: &Frame) -> Result<&[u8]> {
        let (path, offsets) = (self.path, frame.first..frame.next);
        let reason = || format!("the frame of offsets {offsets:?} fails its checksum");
        self.try_body(frame)?
            .ok_or_else(|| damaged(path, frame.at, reason()))
    }

    /// The first sound frame at or after `at`, wherever it begins.
    pub(super) fn search(&mut self, mut at: u64) -> Result<Option<Frame>> {
        loop {
            let some = self.bytes(at, 512)?;
            match some.iter().position(|&byte| byte == OPEN) {
                None if some.is_empty() => return Ok(None),
                None => at += some.len() as u64,
                Some(skipped) => {
                    at += skipped as u64;
                    match self.try_frame(at)? {
                        None => at += 1,
                        found => return Ok(found),
                    }
                }
            }
        }
    }

    /// Whether every byte of `from..to` that the file has is zero.
    pub(super) fn is_zero(&mut self, mut from: u64, to: u64) -> Result<bool> {
        while from < to {
            let some = self.bytes(from, (to - from).min(READ_AHEAD as u64) as usize)?;
            if some.is_empty() {
                break;
            }
            if some.iter().any(|&byte| byte != 0) {
                return Ok(false);
            }
            from += some.len() as u64;
        }
        Ok(true)
    }
}
