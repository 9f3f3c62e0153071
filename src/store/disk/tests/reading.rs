//! How much is read, and how much is held open.

use std::sync::Arc;

use super::{append, append_at, for_ever, open, open_topic, partition_dir, read_from};
use crate::store::disk::layout;
use crate::store::disk::sim::{Rng, Sim};
use crate::store::{ByteLog, ByteStore, Fsync, Settings, Timestamp};

/// Record `n` begins with `n`, and each ten are one append, stamped with the first's `n`.
fn fill(log: &Arc<dyn ByteLog>, records: u64) {
    for first in (0..records).step_by(10) {
        let values = (first..first + 10).map(|n| n.to_le_bytes().repeat(500));
        let values: Vec<_> = values.collect();
        append_at(&**log, 0, &values, Timestamp(first)).1.unwrap();
    }
}

fn filled(records: u64) -> Sim {
    let sim = Sim::new(0);
    fill(&open_topic(&sim, Fsync::Always).1, records);
    sim
}

fn bytes_read(sim: &Sim, work: impl FnOnce()) -> u64 {
    let before = sim.machine().bytes_read;
    work();
    sim.machine().bytes_read - before
}

fn assert_finds(log: &Arc<dyn ByteLog>, offset: u64) {
    let (records, _) = read_from(log, &[offset], 1).unwrap();
    assert_eq!(records[0].value[..8], offset.to_le_bytes());
    let found = log.offsets_at(Timestamp(offset)).unwrap();
    assert_eq!(found, [offset.next_multiple_of(10)]);
}

#[test]
fn opening_and_seeking_read_about_as_much_of_ten_times_the_data() {
    let [small, large] = [100, 1_000].map(|records| {
        let sim = filled(records);
        let opening = bytes_read(&sim, || drop(open_topic(&sim, Fsync::Always)));
        let (_store, log) = open_topic(&sim, Fsync::Always);
        let seek = |n| assert_finds(&log, records - n);
        [opening, bytes_read(&sim, || (1..50).for_each(seek))]
    });
    assert_eq!(small[0], large[0]);
    assert!(large[1] < small[1] * 3 / 2, "{small:?} {large:?}");
}

#[test]
fn opening_after_a_crash_reads_only_the_tail() {
    let sim = Sim::new(0);
    let (store, log) = open_topic(&sim, Fsync::Always);
    fill(&log, 1_000);
    append(&log, "last").unwrap();
    sim.machine().dead = true;
    drop((store, log));
    sim.restart(None);
    let read = bytes_read(&sim, || drop(open_topic(&sim, Fsync::Always)));
    assert!(read < 300_000, "read {read} bytes of 4 MB");
}

#[test]
fn an_index_that_is_missing_or_wrong_is_rebuilt_and_misleads_nobody() {
    let spoilers: [fn(&mut Vec<u8>); 4] = [
        Vec::clear,
        |bytes| bytes.truncate(100),
        |bytes| bytes.iter_mut().for_each(|byte| *byte ^= 1),
        |bytes| bytes[44..].rotate_left(28),
    ];
    let index = layout::index(&partition_dir(), 0);
    for (number, spoil) in spoilers.into_iter().enumerate() {
        let sim = filled(200);
        let whole = sim.fs().read(&index, usize::MAX).unwrap();
        sim.edit(&index, spoil);
        let (store, log) = open_topic(&sim, Fsync::Always);
        (0..200).step_by(7).for_each(|at| assert_finds(&log, at));
        assert_eq!(store.repairs(), []);
        // Slots that are sound but out of place are not noticed, and only cost time.
        assert!(number == 3 || sim.fs().read(&index, usize::MAX).unwrap() == whole);
    }
}

#[test]
fn any_offset_and_time_is_found_across_segments() {
    let settings = Settings {
        segment_bytes: Some(150_000),
        ..for_ever()
    };
    let store = open(&Sim::new(0), Fsync::Always).unwrap();
    let log = store.open("t", Some(&settings)).unwrap();
    fill(&log, 300);
    (0..300).for_each(|offset| assert_finds(&log, offset));
}

#[test]
fn time_never_falls_within_a_partition_even_across_a_reopen() {
    let sim = filled(20);
    let (_store, log) = open_topic(&sim, Fsync::Always);
    append_at(&*log, 0, &[vec![]], Timestamp(3)).1.unwrap();
    let (records, _) = read_from(&log, &[20], 1).unwrap();
    assert_eq!(Timestamp::from(records[0].timestamp), Timestamp(10));
}

#[test]
fn a_thousand_partitions_keep_few_files_open_and_none_afterwards() {
    let sim = Sim::new(0);
    let store = open(&sim, Fsync::Always).unwrap();
    let settings = Settings {
        partitions: 1_000,
        ..for_ever()
    };
    let log = store.open("t", Some(&settings)).unwrap();
    let mut rng = Rng(0);
    for _ in 0..2_000 {
        let partition = rng.below(1_000) as u32;
        append_at(&*log, partition, &[vec![1]], Timestamp(0))
            .1
            .unwrap();
        assert!(sim.machine().open_files <= 130);
    }
    let (records, _) = read_from(&log, &[0; 1_000], usize::MAX).unwrap();
    assert_eq!(records.len(), 2_000);
    assert!(sim.machine().open_files <= 130);
    drop((store, log));
    assert_eq!(sim.machine().open_files, 0);
}
