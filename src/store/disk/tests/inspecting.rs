//! Looking at a store from outside, while its owner removes and remakes its parts.

use std::fmt::Debug;
use std::path::Path;
use std::sync::Arc;

use super::{ROOT, append, for_ever, open, open_topic, partition_dir};
use crate::store::disk::fs::Os;
use crate::store::disk::handles::Files;
use crate::store::disk::owner::unless_deleted;
use crate::store::disk::sim::Sim;
use crate::store::disk::{inspect, layout, recovery, verify};
use crate::store::{ByteStore, Fsync, Position, Result, TopicError};

/// Wherever in `look` the topic goes and comes back, it finds the topic whole or else `gone`.
fn assert_whole_or_gone<T: Debug + PartialEq>(
    gone: T,
    look: impl Fn(&Arc<Files>, &Path) -> Result<T>,
) {
    let sim = Sim::new(0);
    append(&open_topic(&sim, Fsync::Always).1, "one").unwrap();
    let look_without_it = |steps| {
        sim.plan(|_, _| None);
        sim.machine().absent = Some(("t.topic", steps));
        look(&Files::new(sim.fs(), false), Path::new(ROOT))
    };
    let whole = look_without_it(0..0).unwrap();
    let last = sim.machine().steps;
    for goes in 1..=last {
        for comes_back in goes..goes + 100 {
            let found = look_without_it(goes..comes_back);
            assert!(
                matches!(&found, Ok(found) if [&whole, &gone].contains(&found)),
                "gone in steps {goes}..{comes_back}: {found:?}"
            );
        }
    }
}

#[test]
fn a_topic_that_goes_and_comes_back_is_listed_or_not() {
    assert_whole_or_gone(Vec::new(), inspect::topics);
}

#[test]
fn a_topic_that_goes_and_comes_back_is_read_or_unknown() {
    let (partition, offset) = (0, 0);
    assert_whole_or_gone(None, |files, root| {
        match inspect::records(files, root, "t", Position { partition, offset }, 10) {
            Err(TopicError::UnknownTopic { .. }) => Ok(None),
            read => read.map(Some),
        }
    });
}

#[test]
fn a_topic_that_goes_and_comes_back_is_not_damage() {
    assert_whole_or_gone(Vec::new(), |files, root| {
        let findings = verify::store(files, root)?;
        Ok(findings.into_iter().map(|found| found.damage).collect())
    });
}

#[test]
fn a_look_that_spans_two_topics_of_one_name_is_discarded() {
    let root = tempfile::tempdir().unwrap();
    std::fs::create_dir(layout::topic(root.path(), "t")).unwrap();
    let look = |meanwhile: fn(&Path) -> std::io::Result<()>| {
        unless_deleted(&Os, root.path(), "t", |dir| Ok(meanwhile(dir).is_ok())).unwrap()
    };
    let remake = |dir: &Path| std::fs::remove_dir_all(dir).and(std::fs::create_dir(dir));
    assert_eq!(look(|dir| std::fs::write(dir.join("new"), "")), Some(true));
    assert_eq!(look(remake), None);
    assert_eq!(look(|dir| std::fs::remove_dir(dir)), None);
    assert_eq!(look(|_| unreachable!()), None);
}

#[test]
fn a_read_skips_a_segment_that_retention_removes_but_not_one_that_is_lost() {
    let read_without = |base| {
        let (sim, mut settings) = (Sim::new(0), for_ever());
        settings.segment_records = Some(1);
        let store = open(&sim, Fsync::Always).unwrap();
        let log = store.open("t", Some(&settings)).unwrap();
        for value in ["0", "1", "2"] {
            append(&log, value).unwrap();
        }
        let (fs, dir) = (sim.fs(), partition_dir());
        let found = recovery::examine(&Files::new(fs.clone(), false), &dir).unwrap();
        fs.remove_file(&layout::segment(&dir, base)).unwrap();
        let (partition, offset) = (0, 0);
        let records = inspect::read(&*fs, &found, Position { partition, offset }, 10);
        records.map(|all| all.into_iter().map(|it| it.value).collect::<Vec<_>>())
    };
    assert_eq!(read_without(0).unwrap(), [b"1", b"2"]);
    assert!(matches!(read_without(1), Err(TopicError::Damaged { .. })));
}
