//! The format is a promise. `fixtures/v1` was written once, and must never be written again.

use std::path::Path;
use std::time::{Duration, SystemTime};

use typebus::{Broker, DiskDir, TopicError};

use crate::files::*;
use crate::suite::{Order, assert_fails, at, earliest, keyed, take};

fn version_1() -> Snapshot {
    snapshot(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/disk/fixtures/v1"))
}

#[test]
fn a_directory_of_version_1_opens_and_grows() {
    let dir = restore(&version_1());
    assert_eq!(DiskDir::open(&dir).unwrap().verify().unwrap(), []);
    let (broker, notes) = notes(&dir);
    assert_eq!(broker.repairs(), []);

    // Retention has taken its first segment, and salvage one record.
    let seen = replay(&notes);
    assert_eq!(seen.texts, numbers((4..14).filter(|&n| n != 9)));
    assert_eq!(seen.gaps, [(9, 10)]);
    assert_eq!(notes.lag("g").unwrap()[0].committed, 5);
    write(&notes, 14..18);
    assert_eq!(offsets(&notes), 8..18);

    let orders = broker.topic::<Order>("orders").json().open().unwrap();
    let mut records = take(&mut earliest(&orders).reader().unwrap(), 3);
    records.sort_by_key(|record| record.id);
    let expected = [(at(0, 0), "ada"), (at(1, 0), "grace"), (at(1, 1), "")];
    for ((id, record), (position, customer)) in (1..).zip(&records).zip(expected) {
        assert_eq!(
            (record.position(), record.event()),
            (position, &keyed(id, customer))
        );
        assert_eq!(record.key(), Some(customer.as_bytes()));
        assert_eq!(record.headers().get_str("publisher"), Some("café"));
    }
    let stamped = SystemTime::UNIX_EPOCH + Duration::from_nanos(1_798_172_363_133_957_761);
    assert_eq!(records[0].timestamp(), stamped);
    let lag = orders.lag("billing").unwrap();
    assert!(lag.iter().map(|lag| lag.committed).eq([1, 2]));

    let compact = broker.topic::<Order>("compact").postcard().open().unwrap();
    let record = take(&mut earliest(&compact).reader().unwrap(), 1).remove(0);
    assert_eq!(*record, keyed(300, &"z".repeat(200)));
}

/// CRC-32C from its definition, so that the crate that the store uses is not its own witness.
fn crc32c(bytes: &[u8]) -> [u8; 4] {
    let bit = |crc: u32, _| (crc >> 1) ^ ((crc & 1) * 0x82F6_3B78);
    let byte = |crc, &byte| (0..8).fold(crc ^ u32::from(byte), bit);
    (!bytes.iter().fold(!0, byte)).to_le_bytes()
}

fn sealed(bytes: &[u8]) -> Vec<u8> {
    [bytes, &crc32c(bytes)].concat()
}

#[test]
fn a_segment_is_written_as_its_specification_says() {
    let dir = tempfile::tempdir().unwrap();
    let (_broker, notes) = notes(&dir);
    let message = typebus::Message::new("hi".to_owned()).key("k");
    notes.publish_message(message.header("h", "v")).unwrap();
    let record = take(&mut earliest(&notes).reader().unwrap(), 1).remove(0);
    let time = record.timestamp().duration_since(SystemTime::UNIX_EPOCH);

    let body = b"\x07\x01k\x01\x01h\x01v\x02hi";
    let numbers = [0, 1, time.unwrap().as_nanos() as u64, 0].map(u64::to_le_bytes);
    let header = [&b"\xF5\x0B\0\0\0"[..], &crc32c(body), &numbers.concat()].concat();
    let header_sum = crc32c(&[&28u64.to_le_bytes(), &header[..]].concat());
    let start = [sealed(b"TYPEBUSS\x01\0\0\0"), sealed(&[0; 8])].concat();
    let expected = [&start[..], &header, &header_sum, body, b"\xFA"].concat();
    assert_eq!(std::fs::read(segment(&dir, 0)).unwrap(), expected);
}

#[test]
fn a_newer_version_of_any_file_is_refused_by_name() {
    let newest = segment("", 12);
    let settings = in_topic("", "settings");
    for name in [
        "typebus.store".into(),
        settings,
        in_topic("", "0.group"),
        newest,
    ] {
        let dir = restore(&version_1());
        let newer = dir.path().join(name);
        edit(&newer, |bytes| {
            let preamble = sealed(&[&bytes[..8], &[2, 0, 0, 0]].concat());
            bytes[..16].copy_from_slice(&preamble);
        });
        let before = snapshot(&dir);
        let refused = Broker::open(&dir).unwrap_err();
        assert!(
            refused.to_string().contains("format version 2"),
            "{refused}"
        );
        assert!(matches!(refused, TopicError::NewerFormat { file, .. } if file == newer));
        let salvaged = DiskDir::open(&dir).and_then(|dir| dir.salvage());
        assert_fails!(salvaged, TopicError::NewerFormat { version: 2, .. });
        assert_eq!(snapshot(&dir), before);
    }
}
