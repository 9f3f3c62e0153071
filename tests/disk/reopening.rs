//! What outlives the process, and what retention takes.

use std::fs;
use std::time::Duration;

use typebus::{Broker, DiskDir, Fsync, Start, TopicError, WhenFull};

use crate::files::*;
use crate::suite::{Order, assert_fails, at, earliest, keyed, take};
use crate::support::{LONG, eventually, within_deadline};

#[test]
fn records_commits_and_dead_letters_outlive_the_broker_under_every_setting() {
    within_deadline(|| {
        let hourly = Fsync::Every(Duration::from_secs(3_600));
        for fsync in [Fsync::Always, Fsync::Never, hourly] {
            let dir = tempfile::tempdir().unwrap();
            let broker = open_with(&dir, fsync);
            let orders = broker.topic("orders").partitions(3).postcard().create();
            let orders = orders.unwrap().with_header("from", "till");
            let sent = orders.publish(keyed(1, "ada")).unwrap();
            let billing = earliest(&orders).group("billing");
            let billing = billing.subscribe(|_| anyhow::bail!("declined"));
            billing.unwrap().detach();
            let before = take(&mut earliest(&orders).reader().unwrap(), 1).remove(0);
            broker.shutdown(LONG).unwrap();
            drop((broker, orders));

            let broker = open_with(&dir, fsync);
            let open = |name| broker.topic::<Order>(name).postcard().open().unwrap();
            let (orders, letters) = (open("orders"), open("orders.billing.dlq"));
            assert_eq!((orders.partitions(), broker.repairs()), (3, &[][..]));
            let after = take(&mut earliest(&orders).reader().unwrap(), 1).remove(0);
            assert_eq!(format!("{after:?}"), format!("{before:?}"));
            assert_eq!(after.timestamp(), before.timestamp());
            let lag = orders.lag("billing").unwrap();
            assert_eq!(lag[sent.partition as usize].committed, 1);
            let letter = take(&mut earliest(&letters).reader().unwrap(), 1).remove(0);
            assert_eq!(*letter, keyed(1, "ada"));
        }
    });
}

#[test]
fn the_longest_names_work_and_groups_may_differ_only_by_case() {
    let (dir, long) = (tempfile::tempdir().unwrap(), "n".repeat(249));
    let open = |name: &str| {
        let topic = Broker::open(&dir).unwrap().topic::<String>(name);
        topic.raw().create().unwrap()
    };
    write(&open(&long), ["a"]);
    assert_eq!(texts(&open(&long)), ["a"]);

    write(&open("t"), ["a"]);
    let groups = [
        ("G", Start::Latest),
        ("g", Start::Earliest),
        (&long[..240], Start::Latest),
    ];
    for (group, start) in groups {
        open("t").reset_group(group, start).unwrap();
    }
    let commits = groups.map(|(group, _)| open("t").lag(group).unwrap()[0].committed);
    assert_eq!(commits, [1, 0, 1]);
}

#[test]
fn a_deleted_topic_or_group_stays_deleted_and_takes_no_room() {
    let dir = tempfile::tempdir().unwrap();
    thirty_notes(&dir);
    notes(&dir).1.delete_group("g").unwrap();
    let (broker, old) = notes(&dir);
    assert!(old.groups().unwrap().is_empty());
    broker.delete_topic("notes").unwrap();
    assert_eq!(snapshot(&dir).len(), 2, "only the marker and the lock");
    write(&builder(&broker).create().unwrap(), ["new"]);
    assert!(old.publish("old".to_owned()).is_err());
    drop((broker, old));
    assert_eq!(texts(&notes(&dir).1), ["new"]);
}

#[test]
fn a_reader_that_retention_overtakes_gets_the_gap_even_with_that_segment_open() {
    let dir = tempfile::tempdir().unwrap();
    let topic = builder(&Broker::open(&dir).unwrap()).retain_records(100);
    drop(topic.segment_records(10).create().unwrap());
    // Opened with no settings: the stored ones apply.
    let (_broker, notes) = notes(&dir);
    notes.publish_batch(&mut numbers(0..10)).unwrap();
    let mut reader = earliest(&notes).group("g").reader().unwrap();
    take(&mut reader, 5);
    reader.commit().unwrap();
    notes.publish_batch(&mut numbers(10..200)).unwrap();

    assert!(!segment(&dir, 90).exists() && segment(&dir, 100).exists());
    assert_fails!(reader.poll(1, LONG), TopicError::Gap { missed, .. } if missed == (5..100));
    assert_eq!(*take(&mut reader, 1)[0], "100");
}

#[test]
fn retention_by_size_keeps_at_least_that_much_and_not_much_more() {
    let dir = tempfile::tempdir().unwrap();
    let topic = builder(&open_with(&dir, Fsync::Never)).retain_bytes(100_000);
    write(
        &topic.create().unwrap(),
        (0..500).map(|n| format!("{n:1000}")),
    );
    let topics = DiskDir::open(&dir).unwrap().topics().unwrap();
    let kept = &topics[0].partitions[0];
    assert!((100_000..115_000).contains(&kept.bytes), "{kept:?}");
    let expected = kept.offsets.clone().map(|n| format!("{n:1000}"));
    assert!(expected.eq(texts(&notes(&dir).1)));
}

#[test]
fn retention_by_age_empties_an_idle_topic_and_its_offsets_go_on() {
    let dir = tempfile::tempdir().unwrap();
    let topic = builder(&Broker::open(&dir).unwrap()).retain_for(Duration::from_millis(50));
    let topic = topic.create().unwrap();
    write(&topic, 0..3);
    eventually("all expire", || offsets(&topic) == (3..3));
    drop(topic);
    assert_eq!(fs::read_dir(in_topic(&dir, "0")).unwrap().count(), 2);
    assert_eq!(notes(&dir).1.publish(String::new()).unwrap(), at(0, 3));
}

#[test]
fn by_default_a_topic_keeps_seven_days() {
    let dir = tempfile::tempdir().unwrap();
    drop(notes(&dir));
    let settings = fs::read(in_topic(&dir, "settings")).unwrap();
    let week = Duration::from_secs(7 * 24 * 3_600).as_nanos() as u64;
    let limits = [0, 0, week].map(u64::to_le_bytes).concat();
    assert_eq!(settings[24..48], limits);
}

#[test]
fn a_dead_letter_topic_has_no_retention_limit() {
    let dir = tempfile::tempdir().unwrap();
    let (broker, notes) = notes(&dir);
    let member = notes.consumer().group("g");
    let _failing = member.subscribe(|_| anyhow::bail!("no")).unwrap();
    write(&notes, 0..1);
    broker.shutdown(crate::support::LONG).unwrap();
    let settings = fs::read(dir.path().join("notes.g.dlq.topic/settings")).unwrap();
    assert_eq!(settings[24..48], [0; 24]);
}

#[test]
fn a_cap_on_unread_records_holds_after_a_reopen() {
    let dir = tempfile::tempdir().unwrap();
    let topic = builder(&Broker::open(&dir).unwrap()).retain_until_read(3, WhenFull::Reject);
    write(&topic.create().unwrap(), 0..3);
    let refused = notes(&dir).1.publish(String::new()).unwrap_err();
    assert!(matches!(refused.error(), TopicError::Full { .. }));
}

#[test]
fn short_runs_whose_reader_starts_at_the_latest_keep_a_bounded_backlog() {
    const CAP: u64 = 10;
    let dir = tempfile::tempdir().unwrap();
    for run in 0..40 {
        let broker = open_with(&dir, Fsync::Never);
        let notes = builder(&broker).retain_until_read(CAP, WhenFull::Reject);
        let notes = notes.segment_records(4).create().unwrap();
        // Nobody reads the first of each run.
        let _earlier = notes.try_publish(String::new());
        let mut latest = notes.consumer().reader().unwrap();
        write(&notes, [run]);
        assert_eq!(latest.poll(1, LONG).unwrap().len(), 1);
        drop(latest);
        let kept = offsets(&notes);
        let allowed = kept.end.min(2 * CAP)..=3 * CAP + 4;
        assert!(
            allowed.contains(&(kept.end - kept.start)),
            "{kept:?} in run {run}"
        );
    }
}
