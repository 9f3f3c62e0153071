//! What a crash leaves at the end of a log.

use std::fs;

use typebus::{Broker, DiskDir, Repair, Start};

use crate::files::*;
use crate::suite::{earliest, take};

/// A store with `A` and `B`, and the bytes of its segment that `B` takes.
fn two_notes() -> (Snapshot, std::ops::Range<usize>) {
    let dir = tempfile::tempdir().unwrap();
    let (broker, notes) = notes(&dir);
    write(&notes, ["A"]);
    let start = len(&segment(&dir, 0));
    write(&notes, ["BBBB"]);
    drop((broker, notes));
    (snapshot(&dir), start..len(&segment(&dir, 0)))
}

/// Tears the segment, and returns what was trimmed and lost. `C` must then follow `kept`.
#[track_caller]
fn survives(files: &Snapshot, tear: impl FnOnce(&mut Vec<u8>), kept: &[&str]) -> [usize; 3] {
    let dir = restore(files);
    edit(&segment(&dir, 0), tear);
    assert_eq!(DiskDir::open(&dir).unwrap().verify().unwrap(), []);
    let (broker, topic) = notes(&dir);
    let [
        Repair::Trimmed {
            file,
            byte: offset,
            removed: bytes,
            synced_records_lost,
            ..
        },
    ] = broker.repairs()
    else {
        panic!("repairs: {:?}", broker.repairs());
    };
    assert_eq!(*file, segment(&dir, 0));
    let trimmed = [*offset, *bytes, *synced_records_lost].map(|n| n as usize);
    write(&topic, ["C"]);
    drop((broker, topic));

    let (broker, topic) = notes(&dir);
    assert_eq!(texts(&topic), [kept, &["C"]].concat());
    assert_eq!(broker.repairs(), []);
    trimmed
}

#[test]
fn a_record_cut_at_any_byte_is_trimmed_and_reported() {
    let (files, b) = two_notes();
    for cut in b.clone() {
        let trimmed = survives(&files, |bytes| bytes.truncate(cut), &["A"]);
        assert_eq!(trimmed, [b.start, cut - b.start, 1]);
    }
}

#[test]
fn a_record_zeroed_from_any_byte_is_trimmed_and_reported() {
    let (files, b) = two_notes();
    for from in b.clone() {
        let trimmed = survives(&files, |bytes| bytes[from..].fill(0), &["A"]);
        assert_eq!(trimmed, [b.start, b.len(), 1]);
    }
}

#[test]
fn zeros_or_stale_bytes_after_the_last_record_are_trimmed() {
    let (files, b) = two_notes();
    let repeat = files[&segment("", 0)][b.clone()].to_vec();
    for extra in [vec![0; 100_000], vec![0xAB; 300], vec![0xFF; 3], repeat] {
        let trimmed = survives(&files, |bytes| bytes.extend(&extra), &["A", "BBBB"]);
        assert_eq!(trimmed, [b.end, extra.len(), 0]);
    }
}

#[test]
fn a_segment_cut_within_its_header_starts_again() {
    let (files, _) = two_notes();
    for cut in [0, 1, 16, 27] {
        let trimmed = survives(&files, |bytes| bytes.truncate(cut), &[]);
        assert_eq!(trimmed, [0, cut, 2]);
    }
}

#[test]
fn a_torn_record_that_holds_a_whole_segment_is_still_only_torn() {
    let dir = restore(&two_notes().0);
    let inner = fs::read(segment(&dir, 0)).unwrap();
    let topic = Broker::open(&dir).unwrap().topic::<Vec<u8>>("notes");
    topic.raw().open().unwrap().publish(inner).unwrap();
    let cut = |bytes: &mut Vec<u8>| bytes.truncate(bytes.len() - 1);
    survives(&snapshot(&dir), cut, &["A", "BBBB"]);
}

#[test]
fn an_empty_newest_segment_and_an_empty_draft_of_the_offsets_do_no_harm() {
    let dir = tempfile::tempdir().unwrap();
    thirty_notes(&dir);
    fs::write(segment(&dir, 30), "").unwrap();
    fs::write(in_topic(&dir, "0.tmp"), "").unwrap();
    let (_broker, notes) = notes(&dir);
    assert_eq!(notes.lag("g").unwrap()[0].committed, 5);
    assert_eq!(notes.publish("30".to_owned()).unwrap().offset, 30);
    assert_eq!(texts(&notes), numbers(0..31));
}

#[test]
fn a_commit_past_the_end_is_clamped_saved_and_reported() {
    let (files, b) = two_notes();
    let dir = restore(&files);
    notes(&dir).1.reset_group("g", Start::Latest).unwrap();
    edit(&segment(&dir, 0), |bytes| bytes.truncate(b.start));

    let (broker, topic) = notes(&dir);
    assert!(matches!(
        broker.repairs(),
        [Repair::Clamped { group, partition: 0, from: 2, to: 1, .. }, Repair::Trimmed { .. }]
            if group == "g"
    ));
    // Were the clamp not saved, the old commit would be in range again and would skip `C`.
    write(&topic, ["C", "D"]);
    drop((broker, topic));
    let mut reader = earliest(&notes(&dir).1).group("g").reader().unwrap();
    assert_eq!(*take(&mut reader, 1)[0], "C");
}
