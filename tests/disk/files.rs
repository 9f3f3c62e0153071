//! Opens small stores, and gets at their files.

use std::collections::BTreeMap;
use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use typebus::{Broker, BrokerConfig, Fsync, StoreKind, Topic, TopicBuilder, TopicError};

use crate::suite::earliest;

pub fn open_with(dir: impl AsRef<Path>, fsync: Fsync) -> Broker {
    let mut config = BrokerConfig::default();
    config.store = StoreKind::Disk;
    config.path = Some(dir.as_ref().to_owned());
    config.fsync = fsync;
    Broker::from_config(config).unwrap()
}

pub fn builder(broker: &Broker) -> TopicBuilder<String> {
    broker.topic::<String>("notes").raw()
}

/// The store in `dir`, and its topic of text, which is made if need be.
pub fn notes(dir: impl AsRef<Path>) -> (Broker, Topic<String>) {
    let broker = Broker::open(dir).unwrap();
    let notes = builder(&broker).create().unwrap();
    (broker, notes)
}

/// Publishes each by itself.
pub fn write(notes: &Topic<String>, texts: impl IntoIterator<Item = impl ToString>) {
    for text in texts {
        notes.publish(text.to_string()).unwrap();
    }
}

/// Leaves the notes `0` to `29` in `dir`, ten to a segment, and the group `g` at 5.
pub fn thirty_notes(dir: impl AsRef<Path>) {
    let broker = Broker::open(dir).unwrap();
    let notes = builder(&broker).segment_records(10).create().unwrap();
    write(&notes, 0..30);
    let fifth = typebus::Start::At(crate::suite::at(0, 5));
    notes.reset_group("g", fifth).unwrap();
}

pub fn numbers(numbers: impl IntoIterator<Item = u64>) -> Vec<String> {
    numbers.into_iter().map(|n| n.to_string()).collect()
}

/// What a reader gets from the earliest record on.
#[derive(Debug, Default)]
pub struct Replay {
    pub texts: Vec<String>,
    pub gaps: Vec<(u64, u64)>,
    pub error: Option<TopicError>,
}

pub fn replay(notes: &Topic<String>) -> Replay {
    let (mut reader, mut seen) = (earliest(notes).reader().unwrap(), Replay::default());
    while seen.error.is_none() {
        match reader.poll(100, Duration::ZERO) {
            Ok(records) if records.is_empty() => break,
            Ok(records) => seen.texts.extend(records.iter().map(|r| r.event().clone())),
            Err(TopicError::Gap { missed, .. }) => seen.gaps.push((missed.start, missed.end)),
            Err(error) => seen.error = Some(error),
        }
    }
    seen
}

#[track_caller]
pub fn texts(notes: &Topic<String>) -> Vec<String> {
    let seen = replay(notes);
    assert!(seen.gaps.is_empty() && seen.error.is_none(), "{seen:?}");
    seen.texts
}

pub fn offsets(notes: &Topic<String>) -> Range<u64> {
    notes.offsets().unwrap().remove(0)
}

pub fn in_topic(dir: impl AsRef<Path>, name: &str) -> PathBuf {
    dir.as_ref().join("notes.topic").join(name)
}

pub fn segment(dir: impl AsRef<Path>, base: u64) -> PathBuf {
    in_topic(dir, "0").join(format!("{base:020}.log"))
}

pub fn len(file: &Path) -> usize {
    fs::metadata(file).unwrap().len() as usize
}

pub fn edit(file: &Path, edit: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(file).unwrap();
    edit(&mut bytes);
    fs::write(file, bytes).unwrap();
}

/// Every file under a directory, by its path from there.
pub type Snapshot = BTreeMap<PathBuf, Vec<u8>>;

pub fn snapshot(dir: impl AsRef<Path>) -> Snapshot {
    let mut files = Snapshot::new();
    for entry in fs::read_dir(dir).unwrap().map(Result::unwrap) {
        let name = PathBuf::from(entry.file_name());
        if entry.path().is_dir() {
            let inside = snapshot(entry.path()).into_iter();
            files.extend(inside.map(|(path, bytes)| (name.join(path), bytes)));
        } else {
            files.insert(name, fs::read(entry.path()).unwrap());
        }
    }
    files
}

/// A new directory with these files.
pub fn restore(files: &Snapshot) -> tempfile::TempDir {
    let dir = tempfile::tempdir().unwrap();
    for (path, bytes) in files {
        let path = dir.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }
    dir
}
