//! Appending: frames, rolling to a new segment, and taking back a write that failed.

use std::sync::Arc;

use super::{Partition, Writer};
use crate::store::disk::error::{At, is_full};
use crate::store::disk::format::frame::{self, FIRST_FRAME, Frame};
use crate::store::disk::format::record;
use crate::store::disk::fs::{Access, File};
use crate::store::disk::index::Slots;
use crate::store::disk::recovery::Tip;
use crate::store::disk::segment::{Segment, Span};
use crate::store::{RawEntry, Result, Scratch, Timestamp, TopicError};

/// A frame ends once its body is this long. It is the unit of reading, and of loss to damage.
const FRAME_BYTES: usize = 32 << 10;
/// A large batch is written in pieces of about this size.
const WRITE_BYTES: usize = 256 << 10;

/// The entries that one append has written so far.
#[derive(Default)]
struct Written {
    count: usize,
    next: u64,
    ticket: u64,
    /// Whether the partition has sealed segments, which retention might now remove.
    sealed: bool,
    /// Kept open until the fsync: a file that is opened anew may not hear of a failed write.
    _file: Option<Arc<dyn File>>,
}

impl Partition {
    /// Appends `entries` one after another, and sets the offset of each that is acknowledged.
    pub(crate) fn append(&self, entries: &mut [RawEntry<'_>], time: Timestamp) -> Result<()> {
        let (mut written, mut outcome) = (Written::default(), Ok(()));
        let mut writer = self.writer.lock();
        while written.count < entries.len() && outcome.is_ok() {
            outcome = self.fill_segment(&mut writer, entries, time, &mut written);
        }
        drop(writer);
        if self.waits_for_sync {
            self.sync_in_company(written.ticket)
                .map_err(indeterminate)?;
        }
        let offsets = written.next - written.count as u64..written.next;
        for (entry, offset) in entries.iter_mut().zip(offsets) {
            entry.offset = Some(offset);
        }
        if written.sealed {
            self.remove_excess();
        }
        if outcome.as_ref().is_err_and(is_full) {
            self.free_room();
        }
        outcome
    }

    /// Writes as many more of `entries` as fit in a segment: all of those, or none.
    fn fill_segment(
        &self,
        writer: &mut Writer,
        entries: &[RawEntry<'_>],
        time: Timestamp,
        written: &mut Written,
    ) -> Result<()> {
        let state = self.state.lock();
        state.check()?;
        let (segment, mut tip, synced) =
            (state.active.segment.clone(), state.written, state.synced);
        let limits = state.limits;
        drop(state);
        tip.time = tip.time.max(time);

        let entries = &entries[written.count..];
        let count = limits.fit(segment.base, &tip, writer.born, entries);
        if count == 0 || writer.rolling {
            return self.roll(writer);
        }
        let file = segment.log.get()?;
        let mut slots = Slots::default();
        let tip = match write(&*file, tip, synced, &entries[..count], &mut slots) {
            Ok(tip) => tip,
            Err(error) => {
                self.roll_back(&*file, &segment, tip.len)?;
                return Err(error).at("write", segment.path());
            }
        };
        segment.index.extend(&slots);
        writer.born.get_or_insert(tip.time);

        let mut state = self.state.lock();
        (state.written, state.out_of_room) = (tip, false);
        if !self.waits_for_sync {
            self.show(&mut state, tip);
        }
        *written = Written {
            count: written.count + count,
            next: tip.next,
            ticket: state.change(),
            sealed: !state.sealed.is_empty(),
            _file: Some(file),
        };
        Ok(())
    }

    /// The cut is synced, or a power cut could bring the bytes back among those of later appends.
    #[cold]
    fn roll_back(&self, file: &dyn File, segment: &Segment, len: u64) -> Result<()> {
        if let Err(error) = file.set_len(len).at("trim", segment.path()) {
            return Err(indeterminate(self.fail(&mut self.state.lock(), &error)));
        }
        let ticket = self.state.lock().change();
        self.sync_to(ticket).map_err(indeterminate)
    }

    /// Seals the active segment, which is not empty, and starts the next.
    ///
    /// The old one is synced first under every setting: recovery trusts all but the newest.
    pub(super) fn roll(&self, writer: &mut Writer) -> Result<()> {
        self.sync()?;
        let tip = self.state.lock().written;
        writer.rolling = true;
        let segment = Segment::new(&self.files, &self.dir, tip.next);
        let file = self.files.fs.open(segment.path(), Access::Create);
        let file = file.at("create", segment.path())?;
        // An empty file takes no room. So on a full disk the old segment can still be sealed and
        // removed, and the header waits for the first frame.
        let header = file.write_at(&frame::segment_header(tip.next), 0);
        *writer = Writer::new(None);
        let active = Span {
            segment,
            len: FIRST_FRAME,
            next: tip.next,
        };

        let mut state = self.state.lock();
        // An fsync that retention began since must not be credited to the new segment.
        while state.syncing {
            state = self.sync_ended.wait(state, None);
        }
        let sealed = std::mem::replace(&mut state.active, active);
        state.sealed_bytes += sealed.len;
        state.sealed.push_back(sealed);
        state.written = match header {
            Ok(()) => Tip::empty(tip.next, tip.time),
            Err(_) => Tip::without_header(tip.next, tip.time),
        };
        (state.synced, state.checkpointed, state.dir_changed) = (0, 0, true);
        Ok(())
    }
}

/// Writes `entries` after `tip`, and returns the new tip.
fn write(
    file: &dyn File,
    mut tip: Tip,
    synced: u64,
    entries: &[RawEntry<'_>],
    slots: &mut Slots,
) -> std::io::Result<Tip> {
    let mut out = Scratch::take();
    let mut entries = entries.iter();
    if !tip.has_header() {
        out.extend(frame::segment_header(tip.next));
        tip.len = FIRST_FRAME;
    }
    while entries.len() > 0 {
        let frame = Frame::write(&mut out, tip.len, tip.next, tip.time, synced, |out| {
            let (full, before) = (out.len() + FRAME_BYTES, entries.len());
            while out.len() < full
                && let Some(entry) = entries.next()
            {
                record::write(entry, out);
            }
            (before - entries.len()) as u64
        });
        slots.add(&frame);
        tip = Tip::after(&frame);
        if out.len() >= WRITE_BYTES || entries.len() == 0 {
            file.write_at(&out, tip.len - out.len() as u64)?;
            out.clear();
        }
    }
    Ok(tip)
}

fn indeterminate(error: TopicError) -> TopicError {
    match error {
        TopicError::UnknownTopic { .. } => error,
        _ => TopicError::Indeterminate {
            reason: error.to_string(),
        },
    }
}
