//! Replaces damaged files with what can be saved of them.
//!
//! A file is copied aside, durably, before it is replaced, atomically. So a crash at any point
//! loses nothing, and another run finishes the work.

use std::io::ErrorKind;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::directory::{self, Lock};
use super::error::At;
use super::format::frame::{self, FIRST_FRAME, Frame, HEADER};
use super::format::{group, settings};
use super::fs::{Access, File, Fs, or_absent};
use super::handles::Files;
use super::index::Checkpoint;
use super::layout;
use super::recovery::{self, Tip};
use super::report::{Damage, Salvaged};
use super::scan::{Scan, Window};
use super::segment::{Segment, Span};
use super::verify::{self, Finding, Part};
use crate::store::{Result, Settings, Timestamp};

pub(super) fn store(fs: Arc<dyn Fs>, root: &Path) -> Result<Vec<Salvaged>> {
    let _lock = Lock::take(&*fs, root)?;
    let files = Files::new(fs, false);
    let findings = verify::store(&files, root)?;
    let mend = |finding| mend(&files, root, finding);
    findings.into_iter().map(mend).collect()
}

fn mend(files: &Arc<Files>, root: &Path, Finding { damage, part }: Finding) -> Result<Salvaged> {
    let (fs, path) = (&*files.fs, &*damage.file);
    let kept = match part {
        Part::Partition => None,
        _ => keep(fs, path)?,
    };
    let mut lost = Vec::new();
    match part {
        Part::Marker => directory::write_marker(fs, root)?,
        Part::Settings { partitions } => {
            let keep_all = Settings {
                partitions,
                ..Settings::default()
            };
            fs.replace(path, &settings::encode(&keep_all))?;
        }
        Part::Group { partitions } => mend_group(fs, path, partitions)?,
        Part::Partition => {
            fs.ensure_dir(path)?;
            fs.replace(&layout::segment(path, 0), &frame::segment_header(0))?;
        }
        Part::Segment { dir, base, next } => {
            let start = Tip::empty(base, time_before(files, &dir, base).unwrap_or_default());
            lost = mend_segment(fs, &dir, start, next, kept.as_deref())?;
        }
    }
    Ok(Salvaged { damage, kept, lost })
}

/// Copies the file to a name that is not taken, and returns that. `None` if the file is missing.
fn keep(fs: &dyn Fs, path: &Path) -> Result<Option<PathBuf>> {
    let file = match fs.open(path, Access::Read) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        opened => opened.at("open", path)?,
    };
    let mut number = 1;
    let copy = loop {
        let copy = layout::kept(path, number);
        match fs.len(&copy) {
            Err(error) if error.kind() == ErrorKind::NotFound => break copy,
            taken => taken.at("read", &copy)?,
        };
        number += 1;
    };
    fs.replace_with(&copy, |out, draft| {
        let (mut buf, mut at) = (vec![0; 1 << 16], 0);
        loop {
            let read = file.read_at(&mut buf, at).at("read", path)?;
            if read == 0 {
                return Ok(());
            }
            out.write_at(&buf[..read], at).at("write", draft)?;
            at += read as u64;
        }
    })?;
    Ok(Some(copy))
}

fn mend_group(fs: &dyn Fs, path: &Path, partitions: u32) -> Result<()> {
    let bytes = fs.read(path, group::slot_at(partitions as usize))?;
    let Some(name) = group::sound_name(&bytes) else {
        fs.remove_file(path).at("remove", path)?;
        return fs.sync_parent(path);
    };
    let offset = |partition| group::offset(&bytes, partition, path).unwrap_or(0);
    let offsets: Vec<_> = (0..partitions).map(offset).collect();
    fs.replace(path, &group::encode(name, &offsets))
}

/// When the record before a segment was published. Even lost records must be stamped no earlier.
fn time_before(files: &Arc<Files>, dir: &Path, next: u64) -> Option<Timestamp> {
    let bases = recovery::bases(&*files.fs, dir).ok()?;
    let segment = Segment::new(files, dir, bases.into_iter().rfind(|&base| base < next)?);
    let len = files.fs.len(segment.path()).ok()?;
    Span { segment, len, next }.time_of(next - 1).ok()
}

/// Writes the segment anew from `copy`, and returns the offsets that it could not save.
fn mend_segment(
    fs: &dyn Fs,
    dir: &Path,
    start: Tip,
    next: Option<u64>,
    copy: Option<&Path>,
) -> Result<Vec<Range<u64>>> {
    let base = start.next;
    let (path, index) = (layout::segment(dir, base), layout::index(dir, base));
    let known = Checkpoint::read(fs, &index).map_or(base, |checkpoint| checkpoint.next);
    fs.replace_with(&path, |file, draft| {
        let header = frame::segment_header(base);
        file.write_at(&header, 0).at("write", draft)?;
        let mut out = Rewrite {
            file,
            draft,
            tip: start,
            lost: Vec::new(),
        };
        let reached = copy.map_or(Ok(base), |copy| out.copy_sound(fs, copy, next))?;
        let end = next.unwrap_or(reached.max(known).min(i64::MAX as u64));
        out.lose_until(end, out.tip.time)?;
        // Frames have moved, so the old checkpoint must be gone before the new file appears.
        or_absent(fs.remove_file(&index)).at("remove", &index)?;
        fs.sync_parent(&index)?;
        Ok(out.lost)
    })
}

struct Rewrite<'a> {
    file: &'a dyn File,
    draft: &'a Path,
    tip: Tip,
    lost: Vec<Range<u64>>,
}

impl Rewrite<'_> {
    /// Copies the sound frames below `limit`. Returns the offset that the segment reached, as far
    /// as can be told, so that the offsets of lost records are not given out again.
    fn copy_sound(&mut self, fs: &dyn Fs, path: &Path, limit: Option<u64>) -> Result<u64> {
        let file = fs.open(path, Access::Read).at("open", path)?;
        let (len, window) = (file.len().at("read", path)?, &mut Window::default());
        let scan = &mut Scan {
            file,
            path,
            len,
            window,
        };
        let (mut at, mut sound_end) = (FIRST_FRAME, FIRST_FRAME);
        while let Some(frame) = scan.search(at)? {
            at = frame.end();
            if frame.first < self.tip.next || limit.is_some_and(|limit| frame.next > limit) {
                continue;
            }
            if let Ok(body) = Damage::catch(verify::records(scan, &frame))? {
                self.lose_until(frame.first, frame.time)?;
                self.put(frame.next, frame.time, body)?;
                sound_end = at;
            }
        }
        let mut reached = self.tip.next;
        while let Some(frame) = scan.try_header(sound_end)? {
            (reached, sound_end) = (reached.max(frame.next), frame.end());
        }
        let more = !scan.is_zero(sound_end + HEADER as u64, len)?;
        Ok(reached + u64::from(more))
    }

    fn lose_until(&mut self, offset: u64, time: Timestamp) -> Result<()> {
        if offset > self.tip.next {
            self.lost.push(self.tip.next..offset);
            self.put(offset, time, &[])?;
        }
        Ok(())
    }

    fn put(&mut self, next: u64, time: Timestamp, body: &[u8]) -> Result<()> {
        let (at, first, mut bytes) = (self.tip.len, self.tip.next, Vec::new());
        // All of the draft is synced before it takes the segment's name.
        let frame = Frame::write(&mut bytes, at, first, time, at, |out| {
            out.extend_from_slice(body);
            next - first
        });
        self.tip = Tip::after(&frame);
        self.file.write_at(&bytes, at).at("write", self.draft)
    }
}
