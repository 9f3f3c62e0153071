//! Finds where a partition ends, and tells a torn tail from damage.
//!
//! A segment is synced before the next is made, so only the newest can be torn. [`examine`] only
//! reads, and [`Found::repair`] then makes what it found durable.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::error::{At, damaged, required};
use super::format::SECTOR;
use super::format::frame::{FIRST_FRAME, Frame, HEADER};
use super::fs::Fs;
use super::handles::Files;
use super::index::Checkpoint;
use super::layout;
use super::report::Repair;
use super::scan::{Scan, Window};
use super::segment::{Segment, Span};
use crate::store::{Result, Timestamp, TopicError};

/// The end of a segment's sound frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Tip {
    pub(super) len: u64,
    /// Where the last frame begins, if there is one.
    pub(super) last: Option<u64>,
    pub(super) next: u64,
    pub(super) time: Timestamp,
}

impl Tip {
    pub(super) fn empty(base: u64, time: Timestamp) -> Self {
        Self {
            len: FIRST_FRAME,
            last: None,
            next: base,
            time,
        }
    }

    /// The tip of an empty segment whose header has yet to be written.
    pub(super) fn without_header(base: u64, time: Timestamp) -> Self {
        let empty = Self::empty(base, time);
        Self { len: 0, ..empty }
    }

    pub(super) fn has_header(&self) -> bool {
        self.len > 0
    }

    pub(super) fn after(frame: &Frame) -> Self {
        Self {
            len: frame.end(),
            last: Some(frame.at),
            next: frame.next,
            time: frame.time,
        }
    }

    pub(super) fn checkpoint(&self) -> Checkpoint {
        Checkpoint {
            len: self.len,
            last: self.last.unwrap_or(0),
            next: self.next,
        }
    }
}

/// The state of a partition's newest segment.
pub(super) struct Tail {
    pub(super) tip: Tip,
    /// How much of the file is sound: `tip.len`, or 0 if even its header is torn.
    sound: u64,
    file_len: u64,
    /// How much of the file is known to have been synced.
    synced: u64,
    checkpoint: Option<Checkpoint>,
}

/// A partition as it was found.
pub(super) struct Found {
    pub(super) dir: PathBuf,
    pub(super) sealed: Vec<Span>,
    pub(super) newest: Span,
    pub(super) tail: Tail,
}

/// The first offsets of the segments that the partition in `dir` should have, ascending.
pub(super) fn bases(fs: &dyn Fs, dir: &Path) -> Result<Vec<u64>> {
    let entries = required(fs.list(dir).at("list", dir))?;
    let mut bases = layout::segments(&entries);
    // A checkpoint proves that its segment existed. Without this, the loss of the newest file
    // would pass for a shorter log.
    let newest = bases.last().copied();
    let orphans = layout::indexes(&entries).into_iter();
    let orphans = orphans.filter(|&base| Some(base) > newest);
    bases.extend(orphans.filter(|&base| Checkpoint::read(fs, &layout::index(dir, base)).is_some()));
    if bases.is_empty() {
        return Err(damaged(dir, 0, "the partition has no segment"));
    }
    Ok(bases)
}

pub(super) fn examine(files: &Arc<Files>, dir: &Path) -> Result<Found> {
    let bases = bases(&*files.fs, dir)?;
    let sealed = |pair: &[u64]| {
        let (segment, next) = (Segment::new(files, dir, pair[0]), pair[1]);
        let len = required(files.fs.len(segment.path()).at("read", segment.path()))?;
        Ok(Span { segment, len, next })
    };
    let sealed = bases.windows(2).map(sealed).collect::<Result<_>>()?;
    let segment = Segment::new(files, dir, bases[bases.len() - 1]);
    let tail = Tail::of(&*files.fs, &segment)?;
    let Tip { len, next, .. } = tail.tip;
    Ok(Found {
        dir: dir.to_owned(),
        sealed,
        newest: Span { segment, len, next },
        tail,
    })
}

impl Tail {
    pub(super) fn of(fs: &dyn Fs, segment: &Segment) -> Result<Self> {
        let checkpoint = Checkpoint::read(fs, segment.index.0.path());
        let window = &mut Window::default();
        let scan = &mut segment.scan(0, window)?;
        scan.len = scan.file.len().at("read", scan.path)?;
        let mut tail = Self {
            tip: Tip::empty(segment.base, Timestamp::default()),
            sound: 0,
            file_len: scan.len,
            synced: checkpoint.map_or(0, |checkpoint| checkpoint.len),
            checkpoint,
        };
        match scan.check_segment_header(segment.base) {
            Err(TopicError::Damaged { .. }) if tail.is_torn(scan, FIRST_FRAME)? => return Ok(tail),
            checked => checked?,
        }
        if let Some(checkpoint) = checkpoint
            && let Some(frame) = scan.try_frame(checkpoint.last.min(scan.len))?
            && Tip::after(&frame).checkpoint() == checkpoint
            && frame.first >= segment.base
        {
            tail.tip = Tip::after(&frame);
        }
        loop {
            let Tip { len: at, next, .. } = tail.tip;
            tail.sound = at;
            if at == scan.len {
                return Ok(tail);
            }
            let frame = scan.header(at, next);
            match frame.and_then(|frame| scan.body(&frame).map(|_| frame)) {
                Ok(frame) => {
                    tail.tip = Tip::after(&frame);
                    tail.synced = tail.synced.max(frame.synced);
                }
                Err(TopicError::Damaged { .. }) if tail.is_torn_frame(scan)? => return Ok(tail),
                Err(error) => return Err(error),
            }
        }
    }

    /// Where the next append goes, once the segment has been repaired.
    pub(super) fn write_from(&self) -> Tip {
        match self.sound {
            0 => Tip::without_header(self.tip.next, self.tip.time),
            _ => self.tip,
        }
    }

    /// Whether an interrupted write explains the bad frame that follows the sound ones.
    fn is_torn_frame(&self, scan: &mut Scan<'_>) -> Result<bool> {
        let (at, next) = (self.sound, self.tip.next);
        if let Some(frame) = scan.try_header(at)? {
            return Ok(frame.first == next && self.is_torn(scan, frame.end())?);
        }
        if self.is_torn(scan, at + HEADER as u64)? {
            return Ok(true);
        }
        // Some file systems show old blocks where a write did not land. A frame that has merely
        // rotted still has one of its two offsets right.
        let header = scan.bytes(at, HEADER)?.first_chunk();
        let ours = header.map(|header| Frame::unchecked(header, at));
        let ours = ours.is_some_and(|frame| {
            frame.first == next || (1..=u32::MAX.into()).contains(&frame.next.wrapping_sub(next))
        });
        Ok(at >= self.synced && !ours && scan.search(at)?.is_none())
    }

    /// Whether the bad bytes from `sound` to `end` are bytes that never reached the device.
    fn is_torn(&self, scan: &mut Scan<'_>, end: u64) -> Result<bool> {
        let at = self.sound;
        if scan.is_zero(end - 1, scan.len)? {
            return Ok(true);
        }
        // A power cut can also keep a later sector and lose an earlier one. That leaves a hole of
        // zeros, and only among bytes that nothing says were synced.
        let mut hole = false;
        for sector in at / SECTOR..end.div_ceil(SECTOR) {
            hole = hole || scan.is_zero(at.max(sector * SECTOR), (sector + 1) * SECTOR)?;
        }
        if !hole || at < self.synced {
            return Ok(false);
        }
        let mut from = end;
        while let Some(later) = scan.search(from)? {
            if later.synced > at {
                return Ok(false);
            }
            from = later.end();
        }
        Ok(true)
    }
}

impl Found {
    pub(super) fn spans(&self) -> impl Iterator<Item = &Span> {
        self.sealed.iter().chain([&self.newest])
    }

    pub(super) fn start(&self) -> u64 {
        self.sealed.first().unwrap_or(&self.newest).segment.base
    }

    /// Trims a torn tail and syncs the rest. Returns how many bytes are then known to be synced.
    ///
    /// It makes no file longer, so it works on a full disk. A torn header waits for the first frame.
    pub(super) fn repair(&self, fs: &dyn Fs, repairs: &mut Vec<Repair>) -> Result<u64> {
        let (segment, tail) = (&self.newest.segment, &self.tail);
        let checkpoint = tail.write_from().checkpoint();
        if tail.sound > 0 && tail.sound == tail.file_len {
            match (tail.checkpoint, tail.tip.last) {
                (Some(stored), _) if stored == checkpoint => return Ok(tail.sound),
                (None, None) => return Ok(0),
                _ => {}
            }
        }
        let (file, path) = (segment.log.get()?, segment.path());
        file.set_len(tail.sound).at("trim", path)?;
        // After a failed fsync, Linux still shows the pages that it could not write but never
        // tries them again. Writing them anew is the only way to make the next fsync cover them.
        let window = &mut Window::default();
        let mut scan = segment.scan(tail.sound, window)?;
        for at in (tail.synced..tail.sound).step_by(1 << 17) {
            let bytes = scan.bytes(at, 1 << 17)?;
            file.write_at(bytes, at).at("write", path)?;
        }
        file.sync().at("sync", path)?;
        fs.sync_parent(path)?;

        // Bytes that were synced can be gone only if something else cut the file, or the device
        // lied. The old checkpoint must then never be seen again.
        let lost = tail.checkpoint.filter(|stored| stored.len > tail.sound);
        let noted = segment.index.write_checkpoint(checkpoint);
        if lost.is_some() {
            let index = &segment.index.0;
            noted.and_then(|()| index.get()?.sync().at("sync", index.path()))?;
        }
        let removed = tail.file_len - tail.sound;
        if removed > 0 || lost.is_some() {
            repairs.push(Repair::Trimmed {
                file: path.to_owned(),
                byte: tail.sound,
                removed,
                synced_records_lost: lost.map_or(0, |lost| lost.next.saturating_sub(tail.tip.next)),
            });
        }
        Ok(tail.sound)
    }
}
