//! Damage is an error that says where. It is never a wrong record, a silent gap or a deletion.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use typebus::{Broker, DiskDir, Start, TopicError};

use crate::files::*;
use crate::suite::{assert_fails, at, earliest, take};
use crate::support::{LONG, Seen, eventually, within_deadline};

const SEGMENT_HEADER: usize = 28;
/// The frame of a two-digit note.
const FRAME: usize = 50;

/// Where the frame of note `10 + n` begins in the middle segment of `thirty_notes`.
fn frame(n: usize) -> usize {
    SEGMENT_HEADER + n * FRAME
}

fn store() -> tempfile::TempDir {
    let dir = tempfile::tempdir().unwrap();
    thirty_notes(&dir);
    dir
}

fn flip(file: &Path, byte: usize) {
    edit(file, |bytes| bytes[byte] ^= 1 << (byte % 8));
}

#[track_caller]
fn place(error: Option<TopicError>) -> (PathBuf, usize) {
    match error {
        Some(TopicError::Damaged { file, byte, .. }) => (file, byte as usize),
        other => panic!("expected damage, got {other:?}"),
    }
}

fn verify(dir: impl AsRef<Path>) -> Vec<(PathBuf, usize)> {
    let found = DiskDir::open(dir).unwrap().verify().unwrap().into_iter();
    found.map(|it| (it.file, it.byte as usize)).collect()
}

#[test]
fn a_bit_flipped_in_any_byte_of_an_older_segment_is_an_error_with_its_place() {
    let dir = store();
    let (file, before) = (segment(&dir, 10), snapshot(&dir));
    let (_broker, notes) = notes(&dir);
    for byte in 0..len(&file) {
        flip(&file, byte);
        let sound = byte.checked_sub(SEGMENT_HEADER).map(|byte| byte / FRAME);
        let expected = (file.clone(), sound.map_or(0, frame));
        let seen = replay(&notes);
        assert_eq!(seen.texts, numbers(0..10 + sound.unwrap_or(0) as u64));
        assert_eq!((place(seen.error), seen.gaps), (expected.clone(), vec![]));
        assert_eq!(verify(&dir), [expected]);
        flip(&file, byte);
    }
    assert_eq!(snapshot(&dir), before);
}

#[test]
fn a_bit_flipped_in_the_newest_segment_is_never_trimmed() {
    let dir = store();
    let file = segment(&dir, 20);
    for has_index in [true, false] {
        for byte in (0..len(&file)).step_by(3) {
            flip(&file, byte);
            let before = snapshot(&dir);
            let error = match Broker::open(&dir) {
                Ok(broker) if has_index => replay(&builder(&broker).open().unwrap()).error,
                opened => opened.err(),
            };
            assert_eq!(place(error).0, file);
            assert_eq!(snapshot(&dir), before);
            flip(&file, byte);
        }
        let _ = fs::remove_file(file.with_extension("index"));
    }
}

#[test]
fn a_bit_flipped_in_a_small_file_fails_the_opening() {
    let dir = store();
    let marker = dir.path().join("typebus.store");
    for file in [
        marker,
        in_topic(&dir, "settings"),
        in_topic(&dir, "0.group"),
    ] {
        for byte in 0..len(&file) {
            flip(&file, byte);
            assert_eq!(place(Broker::open(&dir).err()).0, file);
            assert_eq!(verify(&dir)[0].0, file);
            flip(&file, byte);
        }
    }
}

#[test]
fn an_older_segment_that_is_cut_or_missing_is_no_silent_gap() {
    let dir = store();
    edit(&segment(&dir, 10), |bytes| bytes.truncate(frame(4)));
    let seen = replay(&notes(&dir).1);
    assert_eq!(seen.texts, numbers(0..14));
    assert_eq!(place(seen.error), (segment(&dir, 10), frame(4)));

    fs::remove_file(segment(&dir, 10)).unwrap();
    let seen = replay(&notes(&dir).1);
    assert_eq!(seen.texts, numbers(0..10));
    assert_eq!(place(seen.error).0, segment(&dir, 0));
}

#[test]
fn bytes_after_an_older_segments_last_record_are_found_and_cost_no_record() {
    let dir = store();
    edit(&segment(&dir, 10), |bytes| bytes.push(0xAB));
    assert_eq!(verify(&dir), [(segment(&dir, 10), frame(10))]);
    DiskDir::open(&dir).unwrap().salvage().unwrap();
    assert_eq!(verify(&dir), []);
    assert_eq!(texts(&notes(&dir).1), numbers(0..30));
}

#[test]
fn a_missing_newest_segment_or_partition_is_not_taken_for_a_shorter_log() {
    let dir = store();
    fs::remove_file(segment(&dir, 20)).unwrap();
    assert_eq!(place(Broker::open(&dir).err()), (segment(&dir, 20), 0));
    DiskDir::open(&dir).unwrap().salvage().unwrap();
    assert_eq!(replay(&notes(&dir).1).gaps, [(20, 30)]);

    fs::remove_dir_all(in_topic(&dir, "0")).unwrap();
    assert_eq!(place(Broker::open(&dir).err()), (in_topic(&dir, "0"), 0));
    DiskDir::open(&dir).unwrap().salvage().unwrap();
    assert_eq!(offsets(&notes(&dir).1), 0..0);
}

#[test]
fn a_segment_under_the_wrong_name_is_refused() {
    let dir = store();
    fs::copy(segment(&dir, 0), segment(&dir, 10)).unwrap();
    let seen = replay(&notes(&dir).1);
    assert_eq!(seen.texts, numbers(0..10));
    assert_eq!(place(seen.error), (segment(&dir, 10), 0));
}

#[test]
fn a_reader_stays_at_the_damage_until_it_seeks_past() {
    let dir = store();
    flip(&segment(&dir, 10), frame(3) + 47);
    let (_broker, notes) = notes(&dir);
    let mut reader = earliest(&notes).reader().unwrap();
    take(&mut reader, 13);
    for _ in 0..2 {
        assert_fails!(reader.poll(1, Duration::ZERO), TopicError::Damaged { .. });
    }
    reader.seek(at(0, 14)).unwrap();
    assert_eq!(*take(&mut reader, 1)[0], "14");
}

#[test]
fn a_handler_stops_at_the_damage_and_commits_nothing_past_it() {
    within_deadline(|| {
        let dir = store();
        flip(&segment(&dir, 10), frame(3) + 47);
        let ((_broker, notes), seen) = (notes(&dir), Seen::new());
        let noted = seen.clone();
        let handler = earliest(&notes).group("g");
        let handler = handler.subscribe(move |r| noted.push(r.offset())).unwrap();
        eventually("it commits", || notes.lag("g").unwrap()[0].committed == 13);
        handler.join(LONG).unwrap();
        assert_eq!(seen.get(), Vec::from_iter(5..13));
        assert_eq!(notes.lag("g").unwrap()[0].committed, 13);
    });
}

#[test]
fn salvage_saves_every_sound_record_keeps_the_file_and_tells_readers_the_gap() {
    let dir = store();
    let file = segment(&dir, 10);
    // The segment's header, a length, a payload, and its last byte.
    for byte in [3, frame(0) + 2, frame(5) + 47, frame(10) - 1] {
        flip(&file, byte);
    }
    let (damaged, stored) = (fs::read(&file).unwrap(), DiskDir::open(&dir).unwrap());
    let owner = Broker::open(&dir).unwrap();
    assert_fails!(stored.salvage(), TopicError::Locked { .. });
    drop(owner);

    let [salvaged] = &stored.salvage().unwrap()[..] else {
        panic!("one file is damaged");
    };
    assert_eq!(salvaged.damage.file, file);
    assert_eq!(salvaged.lost, [10..11, 15..16, 19..20]);
    assert_eq!(fs::read(salvaged.kept.as_ref().unwrap()).unwrap(), damaged);
    assert_eq!((verify(&dir), stored.salvage().unwrap()), (vec![], vec![]));

    let (_broker, notes) = notes(&dir);
    let seen = replay(&notes);
    let saved = (0..30).filter(|n| ![10, 15, 19].contains(n));
    assert_eq!(seen.texts, numbers(saved));
    assert_eq!(seen.gaps, [(10, 11), (15, 16), (19, 20)]);
    let third = &stored.read("notes", at(0, 3), 1).unwrap()[0];
    let since = notes.consumer().start(Start::Time(third.timestamp));
    assert!(take(&mut since.reader().unwrap(), 1)[0].offset() <= 3);
}

#[test]
fn salvage_does_not_give_out_the_offset_of_a_lost_record_again() {
    for (byte, has_index) in [(2, true), (2, false), (47, false)] {
        let dir = store();
        flip(&segment(&dir, 20), frame(9) + byte);
        if !has_index {
            fs::remove_file(segment(&dir, 20).with_extension("index")).unwrap();
        }
        DiskDir::open(&dir).unwrap().salvage().unwrap();
        let (_broker, notes) = notes(&dir);
        assert_eq!(notes.publish(String::new()).unwrap().offset, 30);
        assert_eq!(replay(&notes).gaps, [(29, 30)]);
    }
}

#[test]
fn salvage_mends_small_files_and_overwrites_no_earlier_copy() {
    let dir = store();
    let (stored, group) = (DiskDir::open(&dir).unwrap(), in_topic(&dir, "0.group"));
    flip(&dir.path().join("typebus.store"), 0);
    flip(&in_topic(&dir, "settings"), 20);
    flip(&group, 273);
    assert_eq!(stored.salvage().unwrap().len(), 3);
    assert_eq!(texts(&notes(&dir).1), numbers(0..30));
    assert_eq!(notes(&dir).1.lag("g").unwrap()[0].committed, 0);

    flip(&group, 16);
    let kept = stored.salvage().unwrap().remove(0).kept;
    assert_eq!(kept, Some(in_topic(&dir, "0.group.damaged-2")));
    assert!(notes(&dir).1.groups().unwrap().is_empty());
}

#[test]
fn salvage_of_a_topics_settings_keeps_all_its_partitions() {
    let dir = tempfile::tempdir().unwrap();
    let broker = Broker::open(&dir).unwrap();
    let topic = builder(&broker).partitions(3).create().unwrap();
    write(&topic, 0..30);
    let before = topic.offsets().unwrap();
    drop((broker, topic));
    flip(&in_topic(&dir, "settings"), 20);
    assert_eq!(DiskDir::open(&dir).unwrap().salvage().unwrap().len(), 1);
    let topic = builder(&Broker::open(&dir).unwrap()).open().unwrap();
    assert_eq!(topic.offsets().unwrap(), before);
}
