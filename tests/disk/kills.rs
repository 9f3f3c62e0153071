//! Real processes, really killed.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{env, panic, process, thread};

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use typebus::{Broker, DiskDir, Fsync, Message, Repair, TopicError};

use crate::child::{Child, hang, in_child, say, this_binary};
use crate::files::{builder, notes, open_with, texts, write};
use crate::suite::{assert_fails, at, earliest, list, runtime, sorted, take};
use crate::support::{LONG, within_deadline};

#[test]
fn a_directory_has_one_owner_and_is_free_once_that_is_killed() {
    in_child(|dir| {
        let (_broker, notes) = notes(dir);
        write(&notes, ["held"]);
        say("holding");
        hang()
    });
    within_deadline(|| {
        let dir = tempfile::tempdir().unwrap();
        let mut child = Child::start(this_binary(), dir.path());
        assert_eq!(child.hear().unwrap(), "holding");
        assert_fails!(Broker::open(&dir), TopicError::Locked { path, .. } if path == dir.path());
        child.kill();
        assert_eq!(texts(&notes(&dir).1), ["held"]);
    });
}

#[test]
fn after_a_concurrent_consumer_is_killed_nothing_is_lost_and_only_what_was_read_ahead_repeats() {
    const STUCK: u64 = 3000;
    const READ_AHEAD: u64 = 2048;
    in_child(|dir| {
        let ((_broker, notes), (_runtime, tokio)) = (notes(dir), runtime());
        let message = |n: u64| Message::new(n.to_string()).key(n);
        notes
            .publish_messages(&mut (0..10_000).map(message).collect())
            .unwrap();
        let member = earliest(&notes).group("g").dispatcher(tokio).concurrency(8);
        let _handler = member.subscribe_async(|record| async move {
            if record.offset() == STUCK {
                std::future::pending::<()>().await;
            }
            say(&record);
        });
        hang()
    });
    within_deadline(|| {
        let dir = tempfile::tempdir().unwrap();
        let mut child = Child::start(this_binary(), dir.path());
        let number = |said: String| said.parse::<u64>().unwrap();
        let (mut handled, mut due) = (Vec::new(), STUCK + READ_AHEAD / 2 - 1);
        while due > 0 {
            handled.push(number(child.hear().unwrap()));
            due -= u64::from(handled.last() < Some(&(STUCK + READ_AHEAD / 2)));
        }
        child.kill();
        handled.extend(std::iter::from_fn(|| child.hear()).map(number));
        let handled = sorted(handled);
        assert_eq!(handled[..STUCK as usize], list(0..STUCK));
        assert!(handled.is_sorted_by(|a, b| a < b) && !handled.contains(&STUCK));
        assert!(handled.last() < Some(&(STUCK + READ_AHEAD)));

        let (_broker, notes) = notes(&dir);
        let mut reader = earliest(&notes).group("g").reader().unwrap();
        // The store writes a commit a moment after it is made, so it may be a little behind.
        let resumed = take(&mut reader, 1)[0].offset();
        assert!((STUCK - READ_AHEAD..=STUCK).contains(&resumed), "{resumed}");
    });
}

#[test]
fn a_record_that_was_being_handled_when_its_process_was_killed_comes_again() {
    in_child(|dir| {
        let (broker, notes) = notes(dir);
        let _handler = earliest(&notes).group("g").subscribe(|record| {
            if record.offset() == 5 {
                say("handling 5");
                hang();
            }
        });
        write(&notes, 0..5);
        broker.flush(LONG).unwrap();
        write(&notes, [5]);
        hang()
    });
    within_deadline(|| {
        let dir = tempfile::tempdir().unwrap();
        let mut child = Child::start(this_binary(), dir.path());
        assert_eq!(child.hear().unwrap(), "handling 5");
        child.kill();
        let (_broker, notes) = notes(&dir);
        let mut reader = earliest(&notes).group("g").reader().unwrap();
        assert_eq!(*take(&mut reader, 1)[0], "5");
    });
}

const ROUND: &str = "TYPEBUS_TEST_ROUND";

/// The text that begins with `id`. Some span several pages, so that a kill can tear them.
fn text(id: u64) -> String {
    let len = if id.is_multiple_of(7) {
        20_000
    } else {
        id % 200
    };
    format!("{id} {}", "x".repeat(len as usize))
}

fn id(text: &[u8]) -> u64 {
    let text = str::from_utf8(text).unwrap();
    let id = text.split(' ').next().unwrap().parse().unwrap();
    assert_eq!(text, self::text(id));
    id
}

/// Publishes from two threads, and consumes with a handler and with a reader, until it is killed.
fn publish_and_consume(dir: &Path) {
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        report(panic);
        process::exit(1)
    }));
    let round: u64 = env::var(ROUND).unwrap().parse().unwrap();
    let period = Fsync::Every(Duration::from_millis(2));
    say("opening 0 0 0");
    let broker = open_with(
        dir,
        [Fsync::Always, Fsync::Never, period][round as usize % 3],
    );
    let notes = builder(&broker).partitions(2).segment_bytes(100_000);
    let notes = &notes.create().unwrap();
    let handler = earliest(notes).group("handler");
    let handler =
        handler.subscribe(|r| say(&format!("handled {} {} 0", r.partition(), r.offset())));
    handler.unwrap().detach();
    let mut reader = earliest(notes).group("reader").reader().unwrap();
    let publish = |publisher: u64| {
        let mut ids = (2 * round + publisher) * 1_000_000..;
        for size in (1..4).cycle() {
            let ids: Vec<_> = ids.by_ref().take(size).collect();
            let positions = notes.publish_batch(&mut ids.iter().copied().map(text).collect());
            for (id, at) in ids.iter().zip(positions.unwrap()) {
                say(&format!("published {} {} {id}", at.partition, at.offset));
            }
        }
    };
    thread::scope(|scope| {
        scope.spawn(|| publish(0));
        scope.spawn(|| publish(1));
        loop {
            let last = reader.poll(50, LONG).unwrap().pop().unwrap();
            reader.commit().unwrap();
            say(&format!(
                "committed {} {} 0",
                last.partition(),
                last.offset() + 1
            ));
        }
    })
}

/// What the children have reported of one partition, and what has been found in it.
#[derive(Default)]
struct Partition {
    published: BTreeMap<u64, u64>,
    /// The offset after the highest that the handler has had.
    handled: u64,
    committed: u64,
    found: Vec<u64>,
}

fn note(partitions: &mut [Partition; 2], said: &str) {
    let (what, numbers) = said.split_once(' ').unwrap();
    let numbers: Vec<u64> = numbers.split(' ').map(|n| n.parse().unwrap()).collect();
    let (partition, offset) = (&mut partitions[numbers[0] as usize], numbers[1]);
    match what {
        "published" => assert_eq!(partition.published.insert(offset, numbers[2]), None),
        "committed" => partition.committed = offset,
        "handled" => {
            assert!(offset <= partition.handled, "the handler skipped a record");
            partition.handled = partition.handled.max(offset + 1);
        }
        _ => assert_eq!(what, "opening"),
    }
}

/// Looks without repairing, so that the next child has to.
fn check(dir: &Path, partitions: &mut [Partition; 2]) {
    let stored = DiskDir::open(dir).ok();
    let mut topics = stored.iter().flat_map(|dir| dir.topics().unwrap());
    let topic = topics.find(|topic| topic.name == "notes");
    for (number, partition) in partitions.iter_mut().enumerate() {
        if let (Some(stored), Some(_)) = (&stored, &topic) {
            let from = at(number as u32, partition.found.len() as u64);
            let records = stored.read("notes", from, usize::MAX).unwrap();
            partition.found.extend(records.iter().map(|r| id(&r.value)));
        }
        for (offset, id) in std::mem::take(&mut partition.published) {
            assert_eq!(partition.found.get(offset as usize), Some(&id));
        }
        let commit = |name| {
            let mut groups = topic.iter().flat_map(|topic| &topic.groups);
            let group = groups.find(|group| group.name == name);
            group.map_or(0, |group| group.committed[number])
        };
        assert!(commit("handler") <= partition.handled);
        assert!(commit("reader") >= partition.committed);
    }
}

#[test]
fn two_hundred_kills_lose_nothing_that_was_acknowledged() {
    in_child(publish_and_consume);
    within_deadline(|| {
        let dir = tempfile::tempdir().unwrap();
        let mut rng = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
        let mut partitions = <[Partition; 2]>::default();
        for round in 0..200 {
            let mut binary = this_binary();
            binary.env(ROUND, round.to_string());
            let mut child = Child::start(binary, dir.path());
            // One in five is killed while it opens the store.
            let publishes = (round % 5 != 0).then(|| 1 + rng.next_u32() % 20);
            let mut left = publishes.unwrap_or(0);
            loop {
                let said = child.hear().expect("the child failed");
                note(&mut partitions, &said);
                left -= u32::from(said.starts_with("published"));
                if left == 0 {
                    break;
                }
            }
            let moment = Instant::now() + Duration::from_micros(rng.next_u64() % 2_000);
            while Instant::now() < moment {
                thread::yield_now();
            }
            child.kill();
            while let Some(said) = child.hear() {
                note(&mut partitions, &said);
            }
            check(dir.path(), &mut partitions);
        }

        assert_eq!(DiskDir::open(&dir).unwrap().verify().unwrap(), []);
        let broker = Broker::open(&dir).unwrap();
        let clamped = |repair: &Repair| matches!(repair, Repair::Clamped { .. });
        assert!(!broker.repairs().iter().any(clamped));
        let mut reader = earliest(&builder(&broker).open().unwrap())
            .reader()
            .unwrap();
        let total = partitions.iter().map(|it| it.found.len()).sum();
        assert!(total > 1_000 && partitions.iter().all(|it| it.handled * it.committed > 0));
        for record in take(&mut reader, total) {
            let found = &partitions[record.partition() as usize].found;
            assert_eq!(id(record.as_bytes()), found[record.offset() as usize]);
        }
    });
}
