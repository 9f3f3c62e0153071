//! A segment's sparse index, and its checkpoint. Both are hints: the segment has the last word.
//!
//! Slot `k` describes the frame that covers byte `k * STRIDE` of the segment. So what a slot holds
//! does not depend on who writes it, and a reader may rebuild an index while a publisher extends it.

use std::path::Path;

use super::error::At;
use super::format::frame::{FIRST_FRAME, Frame};
use super::format::{Kind, PREAMBLE, block, block_len, put_block};
use super::fs::Fs;
use super::handles::Handle;
use super::scan::Scan;
use crate::store::{Result, Timestamp};

pub(super) const STRIDE: u64 = 64 << 10;
/// The length of a slot, and of the checkpoint, which takes the place of slot 0.
const SLOT: usize = block_len(3);

/// Says that a segment's first `len` bytes are on the device, as is its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Checkpoint {
    pub(super) len: u64,
    /// Where the last frame in those bytes begins.
    pub(super) last: u64,
    /// The offset after that frame's.
    pub(super) next: u64,
}

impl Checkpoint {
    pub(super) fn read(fs: &dyn Fs, path: &Path) -> Option<Self> {
        let bytes = fs.read(path, PREAMBLE + SLOT).ok()?;
        let [len, last, next] = block(Kind::Index.check(&bytes, path).ok()?)?;
        Some(Self { len, last, next })
    }
}

/// How a frame begins.
#[derive(Clone, Copy)]
pub(super) struct Slot {
    pub(super) first: u64,
    pub(super) time: Timestamp,
}

impl Slot {
    fn of(frame: &Frame) -> Self {
        let &Frame { first, time, .. } = frame;
        Self { first, time }
    }
}

/// Slots for consecutive frames, waiting to be written.
#[derive(Default)]
pub(super) struct Slots {
    first: u64,
    bytes: Vec<u8>,
}

impl Slots {
    pub(super) fn add(&mut self, frame: &Frame) {
        for number in frame.at.div_ceil(STRIDE)..frame.end().div_ceil(STRIDE) {
            if self.bytes.is_empty() {
                self.first = number;
            }
            put_block(&mut self.bytes, [frame.at, frame.first, frame.time.0]);
        }
    }
}

pub(super) struct Index(pub(super) Handle);

impl Index {
    pub(super) fn write_checkpoint(&self, checkpoint: Checkpoint) -> Result<()> {
        let Checkpoint { len, last, next } = checkpoint;
        let mut bytes = Kind::Index.preamble();
        put_block(&mut bytes, [len, last, next]);
        self.write(&bytes, 0)
    }

    /// A failure costs nothing but a rebuild, so nobody is told.
    pub(super) fn extend(&self, slots: &Slots) {
        if slots.first == 1 {
            let _ = self.write(&Kind::Index.preamble(), 0);
        }
        if !slots.bytes.is_empty() {
            let _ = self.write(&slots.bytes, slot_at(slots.first));
        }
    }

    fn write(&self, bytes: &[u8], at: u64) -> Result<()> {
        let written = self.0.get()?.write_at(bytes, at);
        written.at("write", self.0.path())
    }

    /// Where a frame begins, and its first offset: the last indexed one that is `early`, or else
    /// the segment's first. `early` must hold for some first part of the frames, and no others.
    pub(super) fn seek(
        &self,
        scan: &mut Scan<'_>,
        base: u64,
        early: impl Fn(Slot) -> bool,
    ) -> (u64, u64) {
        let mut found = self.search(scan, base, &early);
        if found.is_none() && self.0.writable() {
            self.rebuild(scan, base);
            found = self.search(scan, base, &early);
        }
        found.unwrap_or((FIRST_FRAME, base))
    }

    /// `None` if the index is missing, incomplete or wrong.
    fn search(
        &self,
        scan: &mut Scan<'_>,
        base: u64,
        early: impl Fn(Slot) -> bool,
    ) -> Option<(u64, u64)> {
        let (mut low, mut high) = (1, scan.len.div_ceil(STRIDE));
        let mut best = None;
        while low < high {
            let middle = low + (high - low) / 2;
            let mut bytes = [0; SLOT];
            let file = self.0.get().ok()?;
            let read = file.read_at(&mut bytes, slot_at(middle)).ok()?;
            let [at, first, time] = block(&bytes[..read])?;
            let time = Timestamp(time);
            if early(Slot { first, time }) {
                best = Some(at);
                low = middle + 1;
            } else {
                high = middle;
            }
        }
        let Some(at) = best else {
            return Some((FIRST_FRAME, base));
        };
        let frame = scan.try_header(at.min(scan.len)).ok()??;
        early(Slot::of(&frame)).then_some((frame.at, frame.first))
    }

    /// Indexes the frames up to the end, or up to the first damage.
    fn rebuild(&self, scan: &mut Scan<'_>, base: u64) {
        let (mut at, mut first) = (FIRST_FRAME, base);
        let mut slots = Slots::default();
        while let Ok(frame) = scan.header(at, first) {
            slots.add(&frame);
            (at, first) = (frame.end(), frame.next);
        }
        self.extend(&slots);
    }
}

fn slot_at(number: u64) -> u64 {
    PREAMBLE as u64 + number * SLOT as u64
}
