//! A store in a process that the system holds to tight limits.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use typebus::{Broker, DiskDir, Fsync, TopicError};

use crate::child::{Child, in_child, this_binary, this_binary_after};
use crate::files::{builder, notes, open_with, snapshot, texts, thirty_notes, write};
use crate::suite::{assert_fails, at, earliest, take};
use crate::support::within_deadline;

#[test]
fn an_append_that_the_system_stops_half_way_is_handed_back_and_later_ones_work() {
    in_child(|dir| {
        let (_broker, notes) = notes(dir);
        write(&notes, ["a"]);
        let refused = notes.publish("b".repeat(500_000)).unwrap_err();
        assert!(matches!(
            refused.error(),
            TopicError::Io { error, .. } if error.kind() == ErrorKind::FileTooLarge
        ));
        assert_eq!(refused.into_event().len(), 500_000);
        write(&notes, ["c", "d"]);
    });
    within_deadline(|| {
        let dir = tempfile::tempdir().unwrap();
        // A limit on the size of a file cuts a write short just as a full disk does.
        let limited = this_binary_after("trap '' XFSZ; ulimit -f 100");
        Child::start(limited, dir.path()).finish();
        let (broker, notes) = notes(&dir);
        assert_eq!(texts(&notes), ["a", "c", "d"]);
        assert_eq!(broker.repairs(), []);
    });
}

#[test]
fn a_thousand_partitions_work_with_256_open_files() {
    in_child(|dir| {
        let broker = open_with(dir, Fsync::Never);
        let notes = builder(&broker).partitions(1_000).create().unwrap();
        write(&notes, 0..2_000);
        drop((notes, broker));
        let notes = builder(&Broker::open(dir).unwrap()).open().unwrap();
        let mut reader = earliest(&notes).group("g").reader().unwrap();
        take(&mut reader, 2_000);
        reader.commit().unwrap();
        assert!(notes.lag("g").unwrap().iter().all(|lag| lag.committed == 2));
    });
    within_deadline(|| {
        let dir = tempfile::tempdir().unwrap();
        Child::start(this_binary_after("ulimit -n 256"), dir.path()).finish();
    });
}

#[cfg(target_os = "linux")]
#[test]
fn memory_does_not_grow_with_the_log() {
    fn peak_kib() -> u64 {
        let status = fs::read_to_string("/proc/self/status").unwrap();
        let line = status.lines().find(|line| line.starts_with("VmHWM"));
        let number = line.unwrap().split_whitespace().nth(1);
        number.unwrap().parse().unwrap()
    }
    in_child(|dir| {
        let broker = open_with(dir, Fsync::Never);
        let notes = builder(&broker).segment_bytes(1 << 20).create().unwrap();
        let grow_and_replay = |more| {
            write(&notes, (0..more).map(|_| "x".repeat(50_000)));
            let mut reader = earliest(&notes).reader().unwrap();
            (0..more / 10).for_each(|_| drop(take(&mut reader, 10)));
            peak_kib()
        };
        let (small, large) = (grow_and_replay(100), grow_and_replay(2_000));
        assert!(large < small + 4_096, "{small} KiB, then {large} at 100 MB");
    });
    within_deadline(|| {
        let dir = tempfile::tempdir().unwrap();
        Child::start(this_binary(), dir.path()).finish();
    });
}

fn set_mode(path: &Path, dirs: u32, files: u32) {
    let mode = if path.is_dir() { dirs } else { files };
    fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
    for entry in fs::read_dir(path).into_iter().flatten() {
        set_mode(&entry.unwrap().path(), dirs, files);
    }
}

fn is_refused_and_can_be_inspected(dir: &Path) {
    assert_fails!(Broker::open(dir), TopicError::ReadOnly { path, .. } if path == dir);
    let stored = DiskDir::open(dir).unwrap();
    assert_eq!(stored.verify().unwrap(), []);
    assert_eq!(stored.read("notes", at(0, 29), 9).unwrap()[0].value, b"29");
    assert_fails!(stored.salvage(), TopicError::ReadOnly { .. });
}

#[test]
fn a_directory_that_nobody_may_write_to_is_refused_even_to_root() {
    let (dir, empty) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    thirty_notes(&dir);
    let before = snapshot(&dir);
    set_mode(dir.path(), 0o555, 0o644);
    set_mode(empty.path(), 0o555, 0o644);
    is_refused_and_can_be_inspected(dir.path());
    assert_fails!(Broker::open(&empty), TopicError::ReadOnly { .. });
    assert_eq!((snapshot(&dir), snapshot(&empty).len()), (before, 0));
    set_mode(dir.path(), 0o755, 0o644);
}

/// The directory's own mode allows writing, so here it is the system that refuses.
#[test]
fn a_store_whose_files_this_user_may_not_write_is_refused() {
    in_child(is_refused_and_can_be_inspected);
    within_deadline(|| {
        let home = tempfile::tempdir().unwrap();
        let dir = home.path().join("store");
        thirty_notes(&dir);
        let before = snapshot(&dir);
        set_mode(home.path(), 0o755, 0o444);
        let mut binary = this_binary();
        if fs::metadata(&dir).unwrap().uid() == 0 {
            // Root may write to anything, so the child is `nobody`, with a binary that it can reach.
            // `cp` makes the copy: a file that this process had open for writing might still be
            // open in another test's child, and could not be run.
            let copy = home.path().join("tests");
            let copied = Command::new("cp")
                .arg(binary.get_program())
                .arg(&copy)
                .status();
            assert!(copied.unwrap().success());
            set_mode(&copy, 0, 0o755);
            binary = Command::new(copy);
            binary.uid(65_534).gid(65_534).current_dir(&home);
        }
        Child::start(binary, &dir).finish();
        assert_eq!(snapshot(&dir), before);
    });
}
