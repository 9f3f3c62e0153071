//! `DiskDir`, which reads a store from outside.

use std::thread;

use typebus::{DiskDir, Fsync, Start, TopicError};

use crate::files::*;
use crate::suite::{assert_fails, at};
use crate::support::{Latch, within_deadline};

#[test]
fn it_lists_and_reads_a_store_and_writes_nothing() {
    let dir = tempfile::tempdir().unwrap();
    thirty_notes(&dir);
    let bytes = [0, 10, 20].map(|base| len(&segment(&dir, base)) as u64);
    std::fs::remove_file(segment(&dir, 20).with_extension("index")).unwrap();
    edit(&segment(&dir, 20), |bytes| bytes.extend([0; 9]));
    let (before, stored) = (snapshot(&dir), DiskDir::open(&dir).unwrap());

    let topic = stored.topics().unwrap().remove(0);
    let (partition, group) = (&topic.partitions[0], &topic.groups[0]);
    assert_eq!((&*topic.name, &*group.name), ("notes", "g"));
    assert_eq!((partition.offsets.clone(), partition.segments), (0..30, 3));
    assert_eq!(partition.bytes, bytes.iter().sum::<u64>());
    assert_eq!((group.committed[0], group.lag[0]), (5, 25));
    let records = stored.read("notes", at(0, 8), 3).unwrap().into_iter();
    assert!(records.map(|r| r.value).eq([&b"8"[..], b"9", b"10"]));
    assert_eq!(stored.read("notes", at(0, 99), 3).unwrap(), []);
    assert_fails!(
        stored.read("../notes", at(0, 0), 1),
        TopicError::UnknownTopic { .. }
    );
    assert_fails!(
        stored.read("notes", at(1, 0), 1),
        TopicError::PartitionOutOfRange { .. }
    );
    assert_eq!(snapshot(&dir), before);
}

#[test]
fn it_sees_no_damage_while_the_owner_writes_commits_and_deletes() {
    within_deadline(|| {
        let (dir, enough) = (tempfile::tempdir().unwrap(), Latch::new());
        let broker = open_with(&dir, Fsync::Never);
        let notes = builder(&broker).retain_records(20).segment_records(5);
        let (notes, stored) = (notes.create().unwrap(), DiskDir::open(&dir).unwrap());
        let look = || {
            assert_eq!(stored.verify().unwrap(), []);
            assert_eq!(stored.topics().unwrap()[0].name, "notes");
            for record in stored.read("notes", at(0, 0), 100).unwrap() {
                assert_eq!(record.value, record.position.offset.to_string().as_bytes());
            }
        };
        thread::scope(|scope| {
            let looking = scope.spawn(|| {
                while !enough.is_open() {
                    look()
                }
            });
            let writing = scope.spawn(|| {
                for round in 0..100 {
                    write(&notes, round * 7..(round + 1) * 7);
                    notes.reset_group("g", Start::Latest).unwrap();
                    notes.reset_group("brief", Start::Latest).unwrap();
                    notes.delete_group("brief").unwrap();
                    broker.topic::<String>("other").raw().create().unwrap();
                    broker.delete_topic("other").unwrap();
                }
            });
            let written = writing.join();
            enough.open();
            written.and(looking.join()).unwrap();
        });
    });
}
