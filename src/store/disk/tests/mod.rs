//! The store on the simulated file layer. What needs no fault injected is in `tests/disk`.

mod crashes;
mod failures;
mod full;
mod inspecting;
mod model;
mod reading;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::task::Waker;

use super::format::record;
use super::sim::{Rng, Sim};
use super::{DiskStore, StoredRecord, layout};
use crate::store::{
    ByteLog, ByteStore, Fsync, Headers, Join, Polled, RawEntry, Result, Retention, Settings,
    Timestamp,
};

#[path = "../../../../tests/support/mod.rs"]
mod support;

const ROOT: &str = "/var/store";

fn open(sim: &Sim, fsync: Fsync) -> Result<DiskStore> {
    DiskStore::open_on(sim.fs(), Path::new(ROOT), fsync)
}

fn for_ever() -> Settings {
    Settings {
        retention: Some(Retention::default()),
        ..Settings::default()
    }
}

/// A store with the topic `t`, which is made if need be.
fn open_topic(sim: &Sim, fsync: Fsync) -> (DiskStore, Arc<dyn ByteLog>) {
    let store = open(sim, fsync).unwrap();
    let log = store.open("t", Some(&for_ever())).unwrap();
    (store, log)
}

fn partition_dir() -> PathBuf {
    layout::partition(&layout::topic(Path::new(ROOT), "t"), 0)
}

/// Returns the offset that each value was given, if any.
fn append_at(
    log: &dyn ByteLog,
    partition: u32,
    values: &[Vec<u8>],
    time: Timestamp,
) -> (Vec<Option<u64>>, Result<()>) {
    let headers = &Headers::new();
    let entries = values.iter().map(|value| RawEntry {
        partition,
        key: None,
        headers,
        value: Some(value),
        offset: None,
    });
    let mut entries: Vec<_> = entries.collect();
    let outcome = log.append(&mut entries, time, 0);
    (entries.iter().map(|entry| entry.offset).collect(), outcome)
}

fn append(log: &Arc<dyn ByteLog>, value: impl Into<Vec<u8>>) -> Result<u64> {
    let (offsets, outcome) = append_at(&**log, 0, &[value.into()], Timestamp::now());
    outcome.map(|()| offsets[0].unwrap())
}

/// Up to `max` records from the offsets `start` on, and the gaps among them.
fn read_from(
    log: &Arc<dyn ByteLog>,
    start: &[u64],
    max: usize,
) -> Result<(Vec<StoredRecord>, Vec<Range<u64>>)> {
    let (group, pull) = (None, true);
    let mut session = log.clone().join(Join { group, start, pull })?;
    let (mut records, mut gaps) = (Vec::new(), Vec::new());
    while let more @ 1.. = max - records.len() {
        match session.poll(&mut records, more, Waker::noop())? {
            Polled::Records => {}
            Polled::Gap { missed, .. } => gaps.push(missed),
            Polled::Idle => break,
        }
    }
    Ok((records, gaps))
}

/// Every value kept, by partition and offset.
fn contents(log: &Arc<dyn ByteLog>) -> Result<BTreeMap<(u32, u64), Vec<u8>>> {
    let start: Vec<_> = log.bounds()?.iter().map(|kept| kept.start).collect();
    let (records, gaps) = read_from(log, &start, usize::MAX)?;
    assert_eq!(gaps, []);
    let place = |it: StoredRecord| ((it.position.partition, it.position.offset), it.value);
    Ok(records.into_iter().map(place).collect())
}

fn values(log: &Arc<dyn ByteLog>) -> Vec<Vec<u8>> {
    contents(log).unwrap().into_values().collect()
}

#[test]
fn a_record_takes_as_many_bytes_as_its_segment_counts_for_it() {
    for (size, count) in [(0, 0), (1, 1), (127, 2), (128, 128), (16_384, 3)] {
        let bytes = vec![1; size];
        let headers: Headers = (0..count).map(|n| (n.to_string(), &bytes[..])).collect();
        for field in [None, Some(&bytes[..])] {
            let entry = RawEntry {
                partition: 0,
                key: field,
                headers: &headers,
                value: field,
                offset: None,
            };
            let mut written = Vec::new();
            record::write(&entry, &mut written);
            assert_eq!(record::len(&entry), written.len(), "{size} {count}");
        }
    }
}

#[test]
fn the_fuzz_target_passes_on_seeded_noise() {
    let mut rng = Rng(1);
    for _ in 0..500 {
        let byte = |rng: &mut Rng| [rng.below(16), rng.below(256)][rng.below(2)] as u8;
        let input: Vec<_> = (0..rng.below(300)).map(|_| byte(&mut rng)).collect();
        super::fuzz::segment(&input);
    }
}
