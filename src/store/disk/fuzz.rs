//! The body of the fuzz target for the segment reader, which the unit tests also run.
//!
//! Random bytes would never pass a checksum, so the input is a small program. It builds a segment
//! and its index from parts that are sealed correctly but say anything, and then spoils them.

use std::path::Path;

use super::format::frame::{self, Frame};
use super::format::{Kind, put_block, record};
use super::handles::Files;
use super::report::Damage;
use super::sim::Sim;
use super::{StoredRecord, directory, inspect, layout, recovery, salvage, topic, verify};
use crate::store::{Headers, Position, RawEntry, Result, Settings, Timestamp};

struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    fn bytes(&mut self) -> &'a [u8] {
        let len = usize::from(self.byte()).min(self.0.len());
        self.0.split_off(..len).unwrap_or_default()
    }

    fn number(&mut self) -> u64 {
        u64::from_le_bytes([(); 8].map(|()| self.byte()))
    }

    /// Mostly `right`, sometimes near it, and sometimes anything.
    fn near(&mut self, right: u64) -> u64 {
        match self.byte() {
            0..=239 => right,
            240..=249 => right.wrapping_add_signed((self.byte() as i8).into()),
            _ => self.number(),
        }
    }

    fn place(&mut self, len: usize) -> usize {
        (usize::from(self.byte()) << 16 | usize::from(self.byte()) << 8 | usize::from(self.byte()))
            % (len + 1)
    }
}

#[derive(Default)]
struct Built {
    log: Vec<u8>,
    index: Vec<u8>,
    /// Where the last frame begins, its first offset, and the offset after it.
    last: [u64; 3],
}

impl Built {
    fn frame(&mut self, input: &mut Input<'_>, count: u64, body: &[u8]) {
        let at = self.log.len() as u64;
        let (first, time) = (input.near(self.last[2]), Timestamp(input.near(at)));
        let count = input.near(count).min(u64::MAX - first);
        let synced = input.near(self.last[0]);
        Frame::write(&mut self.log, at, first, time, synced, |out| {
            out.extend_from_slice(body);
            count
        });
        self.last = [at, first, first + count];
    }

    fn records(&mut self, input: &mut Input<'_>, value: &[u8]) {
        let (shape, mut body) = (input.byte(), Vec::new());
        let headers = (0..shape & 1)
            .map(|_| ("name", "value"))
            .collect::<Headers>();
        let entry = RawEntry {
            partition: 0,
            key: (shape & 2 != 0).then_some(b"key"),
            headers: &headers,
            value: Some(value),
            offset: None,
        };
        let count = 1 + u64::from(shape >> 6);
        (0..count).for_each(|_| record::write(&entry, &mut body));
        self.frame(input, count, &body);
    }

    fn step(&mut self, input: &mut Input<'_>) {
        let (len, [at, first, next]) = (self.log.len(), self.last);
        match input.byte() % 16 {
            0..=5 => {
                let value = input.bytes();
                self.records(input, value);
            }
            6 if len < 100_000 => {
                let value = vec![input.byte(); 20_000];
                self.records(input, &value);
            }
            6 | 7 => {
                let body = input.bytes();
                self.frame(input, 1, body);
            }
            8 => self.log.extend(input.bytes()),
            9 => self.log.truncate(input.place(len)),
            10 if len > 0 => self.log[input.place(len - 1)] ^= input.byte(),
            10 | 11 => {
                let sector = self.log.chunks_mut(512).nth(input.place(len) / 512);
                sector.unwrap_or_default().fill(0);
            }
            12 => self.log.resize(len + input.place(2_000), 0),
            13 => put_block(
                &mut self.index,
                [len as u64, at, next].map(|n| input.near(n)),
            ),
            14 => put_block(&mut self.index, [at, first, at].map(|n| input.near(n))),
            _ => self.index.extend(input.bytes()),
        }
    }
}

/// Panics if reading, repairing or salvaging the segment that `input` describes goes wrong.
pub fn segment(input: &[u8]) {
    check(&mut Input(input)).unwrap();
}

fn check(input: &mut Input<'_>) -> Result<()> {
    let (mode, offset, time) = (input.byte(), input.byte().into(), input.near(200));
    let mut built = Built::default();
    if mode & 1 == 0 {
        built.log = frame::segment_header(0);
        built.index = Kind::Index.preamble();
        while !input.0.is_empty() {
            built.step(input);
        }
    } else {
        built.log = input.0.to_vec();
    }

    let (sim, root) = (Sim::new(0), Path::new("/store"));
    let (fs, dir) = (sim.fs(), layout::partition(&layout::topic(root, "t"), 0));
    directory::claim(&*fs, root)?;
    topic::create(&*fs, root, "t", &Settings::default())?;
    sim.edit(&layout::segment(&dir, 0), |bytes| *bytes = built.log);
    sim.edit(&layout::index(&dir, 0), |bytes| *bytes = built.index);
    if mode & 2 != 0 {
        let next = built.last[2].saturating_add((mode >> 6).into()).max(1);
        let header = frame::segment_header(next);
        sim.edit(&layout::segment(&dir, next), |bytes| *bytes = header);
    }

    let files = || Files::new(sim.fs(), true);
    let read = |offset| -> Result<Vec<StoredRecord>> {
        let found = recovery::examine(&files(), &dir)?;
        let _ = Damage::catch(found.spans().next().unwrap().offset_at(Timestamp(time)))?;
        let partition = 0;
        inspect::read(&sim, &found, Position { partition, offset }, usize::MAX)
    };
    let sound = verify::store(&files(), root)?.is_empty();
    let (all, some) = (Damage::catch(read(0))?, Damage::catch(read(offset))?);
    assert!(all.is_ok() || !sound, "verified, but unreadable: {all:?}");
    if let (true, Ok(all)) = (sound, &all) {
        let later = all.iter().filter(|record| record.position.offset >= offset);
        assert!(later.eq(&some.unwrap()), "seeking and reading disagree");
        recovery::examine(&files(), &dir)?.repair(&*fs, &mut Vec::new())?;
        assert_eq!(&read(0)?, all, "repair changed the records");
    }

    assert_eq!(salvage::store(sim.fs(), root)?.is_empty(), sound);
    let left = verify::store(&files(), root)?.pop().map(|it| it.damage);
    assert_eq!(left, None, "salvage left damage");
    let saved = read(0)?;
    assert!(saved.is_sorted_by(|a, b| a.position < b.position));
    Ok(())
}
