//! Checks every trusted byte of a store, and writes nothing.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::error::{At, damaged, required};
use super::format::frame::{FIRST_FRAME, Frame};
use super::format::record;
use super::groups::Commits;
use super::handles::Files;
use super::owner::{despite_owner, unless_deleted};
use super::recovery::{self, Tail};
use super::report::Damage;
use super::scan::{Scan, Window};
use super::segment::{Segment, Span};
use super::{directory, layout, topic};
use crate::store::{Result, Settings};

pub(super) struct Finding {
    pub(super) damage: Damage,
    pub(super) part: Part,
}

/// What is damaged, with what salvage needs to know of it.
pub(super) enum Part {
    Marker,
    Settings {
        partitions: u32,
    },
    Group {
        partitions: u32,
    },
    /// Its directory, or all of its segments.
    Partition,
    Segment {
        dir: PathBuf,
        base: u64,
        /// The base of the next segment, if there is one.
        next: Option<u64>,
    },
}

struct Verifier<'a> {
    files: &'a Arc<Files>,
    findings: Vec<Finding>,
}

pub(super) fn store(files: &Arc<Files>, root: &Path) -> Result<Vec<Finding>> {
    let (fs, findings) = (&*files.fs, Vec::new());
    let mut verifier = Verifier { files, findings };
    verifier.check(Part::Marker, || directory::check_marker(fs, root))?;
    for name in topic::names(fs, root)? {
        let found = unless_deleted(fs, root, &name, |dir| {
            let findings = Vec::new();
            let mut verifier = Verifier { files, findings };
            verifier.topic(dir).map(|()| verifier.findings)
        })?;
        verifier.findings.extend(found.into_iter().flatten());
    }
    Ok(verifier.findings)
}

impl Verifier<'_> {
    fn check<T>(&mut self, part: Part, look: impl FnMut() -> Result<T>) -> Result<Option<T>> {
        let seen = Damage::catch(despite_owner(look))?;
        let note = |damage| self.findings.push(Finding { damage, part });
        Ok(seen.map_err(note).ok())
    }

    fn topic(&mut self, dir: &Path) -> Result<()> {
        let fs = &*self.files.fs;
        let entries = fs.list(dir).at("list", dir)?;
        let present = layout::partitions(&entries).into_iter();
        let last = present.filter(|&number| number < Settings::MAX_PARTITIONS.into());
        let partitions = last.max().unwrap_or(0) as u32 + 1;
        let part = Part::Settings { partitions };
        let settings = self.check(part, || topic::read_settings(fs, dir))?;
        let partitions = settings.map_or(partitions, |settings| settings.partitions);
        for number in layout::groups(&entries) {
            let read = || Commits::read(fs, dir, number, partitions);
            self.check(Part::Group { partitions }, read)?;
        }
        (0..partitions).try_for_each(|number| self.partition(&layout::partition(dir, number)))
    }

    fn partition(&mut self, dir: &Path) -> Result<()> {
        let files = self.files;
        let list = || recovery::bases(&*files.fs, dir);
        let bases = self.check(Part::Partition, list)?.unwrap_or_default();
        for (index, &base) in bases.iter().enumerate() {
            let next = bases.get(index + 1).copied();
            let Err(error) = segment(files, dir, base, next) else {
                continue;
            };
            // The owner may have removed it since, or have made one that the listing missed.
            let listed = despite_owner(list)?;
            let Ok(index) = listed.binary_search(&base) else {
                continue;
            };
            let next = listed.get(index + 1).copied();
            let again = Damage::catch(segment(files, dir, base, next).map_err(|_| error))?;
            if let Err(damage) = again
                && despite_owner(list)?.contains(&base)
            {
                let dir = dir.to_owned();
                let part = Part::Segment { dir, base, next };
                self.findings.push(Finding { damage, part });
            }
        }
        Ok(())
    }
}

fn segment(files: &Arc<Files>, dir: &Path, base: u64, next: Option<u64>) -> Result<()> {
    let segment = Segment::new(files, dir, base);
    let (len, next) = match next {
        Some(next) => {
            let len = files.fs.len(segment.path()).at("read", segment.path());
            (required(len)?, next)
        }
        None => match Tail::of(&*files.fs, &segment)?.tip {
            tip if tip.last.is_none() => return Ok(()),
            tip => (tip.len, tip.next),
        },
    };
    let (span, window) = (Span { segment, len, next }, &mut Window::default());
    let scan = &mut span.scan(window)?;
    scan.check_segment_header(base)?;
    let (mut at, mut first) = (FIRST_FRAME, base);
    while first < next {
        let frame = span.header(scan, at, first)?;
        records(scan, &frame)?;
        (at, first) = (frame.end(), frame.next);
    }
    if at < len {
        return Err(damaged(scan.path, at, "bytes follow its last record"));
    }
    Ok(())
}

/// The body of `frame`, checked down to each record.
pub(super) fn records<'a>(scan: &'a mut Scan<'_>, frame: &Frame) -> Result<&'a [u8]> {
    let path = scan.path;
    let body = scan.body(frame)?;
    if !frame.is_lost() && !record::are_well_formed(body, frame.next - frame.first) {
        return Err(damaged(path, frame.at, "a record is malformed"));
    }
    Ok(body)
}
