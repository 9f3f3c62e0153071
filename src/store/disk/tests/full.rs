//! A disk with no room left can be opened, read and emptied.

use std::io::ErrorKind;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use super::support::eventually;
use super::{append, for_ever, open, open_topic, read_from, values};
use crate::store::disk::sim::{Fault, Keep, Op, Sim};
use crate::store::disk::{DiskStore, StoredRecord};
use crate::store::{
    ByteLog, ByteStore, Fsync, Join, Retention, Settings, TopicError, UntilRead, WhenFull,
};

/// The topic `t` with three records, on a disk that is then full.
fn filled(seed: u64, settings: &Settings) -> (Sim, DiskStore, Arc<dyn ByteLog>) {
    let sim = Sim::new(seed);
    let store = open(&sim, Fsync::Always).unwrap();
    let log = store.open("t", Some(settings)).unwrap();
    (1..=3).for_each(|n| _ = append(&log, [n; 500]).unwrap());
    sim.machine().room = Some(0);
    (sim, store, log)
}

fn keeping(retention: Retention) -> Settings {
    let retention = Some(retention);
    Settings {
        retention,
        ..Settings::default()
    }
}

fn for_age(age: Duration) -> Retention {
    Retention {
        age: Some(age),
        ..Retention::default()
    }
}

#[test]
fn a_disk_that_filled_at_a_new_segment_opens_reads_and_deletes() {
    let settings = Settings {
        segment_records: Some(3),
        ..for_ever()
    };
    let (sim, store, log) = filled(0, &settings);
    assert!(matches!(append(&log, "d"), Err(TopicError::Io { .. })));
    drop((store, log));
    let (store, log) = open_topic(&sim, Fsync::Always);
    assert_eq!(values(&log).len(), 3);

    sim.machine().room = Some(100);
    assert_eq!(append(&log, "d").unwrap(), 3);
    drop((store, log));
    let (store, log) = open_topic(&sim, Fsync::Always);
    assert_eq!(values(&log)[3], b"d");
    store.delete("t").unwrap();
    assert!(sim.machine().room > Some(1_500));
}

#[test]
fn retention_by_age_frees_the_only_segment() {
    let (_sim, _store, log) = filled(0, &keeping(for_age(Duration::from_millis(300))));
    eventually("a publish works", || append(&log, [4; 400]).is_ok());
}

#[test]
fn an_update_frees_a_full_disk_and_a_power_cut_keeps_its_offsets() {
    for seed in 0..20 {
        let (sim, store, log) = filled(seed, &for_ever());
        let brief = for_age(Duration::from_nanos(1));
        log.set_retention(brief).unwrap();
        assert_eq!(log.bounds().unwrap()[0], 3..3);
        sim.machine().dead = true;
        drop((store, log));
        sim.restart(Some(Keep::Torn));
        let (_store, log) = open_topic(&sim, Fsync::Always);
        assert_eq!(log.settings(&for_ever()).unwrap().retention, Some(brief));
        assert_eq!(append(&log, "d").unwrap(), 3);
    }
}

#[test]
fn reading_frees_the_only_segment_of_a_topic_that_is_kept_until_read() {
    let (cap, when_full) = (1_000, WhenFull::Reject);
    let settings = keeping(Retention {
        until_read: Some(UntilRead { cap, when_full }),
        ..Retention::default()
    });
    for read_first in [true, false] {
        let (_sim, _store, log) = filled(0, &settings);
        let read = || assert_eq!(read_from(&log, &[0], 3).unwrap().0.len(), 3);
        read_first.then(read);
        append(&log, "refused").unwrap_err();
        (!read_first).then(read);
        assert_eq!(append(&log, "d").unwrap(), 3);
    }
}

#[test]
fn a_commit_past_the_end_is_moved_back_on_a_full_disk() {
    let sim = Sim::new(0);
    let (store, log) = open_topic(&sim, Fsync::Always);
    log.reset("g", &[7]).unwrap();
    drop((store, log));
    sim.machine().room = Some(0);
    let (_store, log) = open_topic(&sim, Fsync::Always);
    assert_eq!(log.committed("g").unwrap(), [Some(0)]);
}

/// As on a file system that copies on write.
#[test]
fn a_disk_that_takes_no_write_at_all_opens_after_a_crash() {
    let (sim, store, log) = filled(0, &for_ever());
    sim.machine().dead = true;
    drop((store, log));
    sim.restart(None);
    sim.plan(|_, op| (op == Op::Write).then_some(Fault::Fail(ErrorKind::StorageFull)));
    let (store, log) = open_topic(&sim, Fsync::Always);
    assert_eq!(values(&log).len(), 3);
    assert!(matches!(
        append(&log, "d"),
        Err(TopicError::NeedsReopen { .. })
    ));
    store.delete("t").unwrap();
}

#[test]
fn a_member_that_is_dropped_stores_how_far_it_had_advanced() {
    let (sim, store, log) = filled(0, &for_ever());
    sim.machine().room = None;
    let (group, start, pull) = (Some("g"), &[0][..], false);
    let mut member = log.clone().join(Join { group, start, pull }).unwrap();
    let mut records = Vec::<StoredRecord>::new();
    member.poll(&mut records, 3, Waker::noop()).unwrap();
    member.advance(records[2].position);
    drop((member, store, log));
    let (_store, log) = open_topic(&sim, Fsync::Always);
    assert_eq!(log.committed("g").unwrap(), [Some(2)]);
}
