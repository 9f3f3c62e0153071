//! What operators and their systems do to a store: updates, renames, archives and limits.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;
use std::{fs, io};

use typebus::{Broker, BrokerConfig, DiskDir, TopicError, WhenFull};

use crate::child::{Child, in_child, say, this_binary};
use crate::files::*;
use crate::suite::{assert_fails, earliest, take};
use crate::support::within_deadline;

#[test]
fn an_update_outlives_the_process() {
    let dir = tempfile::tempdir().unwrap();
    thirty_notes(&dir);
    let broker = Broker::open(&dir).unwrap();
    builder(&broker).retain_records(40).update().unwrap();
    drop(broker);
    let (_broker, notes) = notes(&dir);
    write(&notes, 30..60);
    assert_eq!(offsets(&notes), 20..60);
    assert_eq!(DiskDir::open(&dir).unwrap().verify().unwrap(), []);
}

#[test]
fn jobs_that_a_tap_started_after_still_wait_after_reopening() {
    let dir = tempfile::tempdir().unwrap();
    let jobs = builder(&Broker::open(&dir).unwrap()).retain_until_read(100, WhenFull::Reject);
    let jobs = jobs.create().unwrap();
    jobs.publish_batch(&mut numbers(0..100)).unwrap();
    drop(jobs.consumer().group("tap").reader().unwrap());
    drop(jobs);

    let (_broker, jobs) = notes(&dir);
    let mut tap = jobs.consumer().group("tap").reader().unwrap();
    write(&jobs, [100]);
    take(&mut tap, 1);
    tap.commit().unwrap();
    assert_eq!(texts(&jobs), numbers(0..101));
}

#[test]
fn processes_that_each_read_a_little_reach_every_partition() {
    let dir = tempfile::tempdir().unwrap();
    let open = || builder(&Broker::open(&dir).unwrap()).partitions(4).create();
    open().unwrap().publish_batch(&mut numbers(0..800)).unwrap();
    for _ in 0..12 {
        let mut reader = earliest(&open().unwrap()).group("g").reader().unwrap();
        take(&mut reader, 10);
        reader.commit().unwrap();
    }
    let lag = open().unwrap().lag("g").unwrap();
    assert!(lag.iter().all(|lag| lag.committed > 0), "{lag:?}");
}

#[cfg(unix)]
#[test]
fn a_store_follows_its_renamed_directory_and_leaves_the_old_path_alone() {
    let home = tempfile::tempdir().unwrap();
    let (old, new) = (home.path().join("events"), home.path().join("archive"));
    let first = Broker::open(&old).unwrap();
    let moved = builder(&first).segment_records(1).create().unwrap();
    first.topic::<String>("other").raw().create().unwrap();
    fs::rename(&old, &new).unwrap();
    let (second, fresh) = notes(&old);
    second.topic::<String>("other").raw().create().unwrap();
    write(&fresh, ["second"]);
    let before = snapshot(&old);

    write(&moved, ["first", "and more"]);
    moved.reset_group("g", typebus::Start::Latest).unwrap();
    builder(&first).retain_forever().update().unwrap();
    first.delete_topic("other").unwrap();
    drop((first, moved));
    assert_eq!(snapshot(&old), before);
    assert_eq!(texts(&fresh), ["second"]);
    assert_eq!(texts(&notes(&new).1), ["first", "and more"]);
}

#[cfg(unix)]
#[test]
fn removing_the_lock_file_lets_no_second_broker_in() {
    let dir = tempfile::tempdir().unwrap();
    let _owner = Broker::open(&dir).unwrap();
    fs::remove_file(dir.path().join("typebus.lock")).unwrap();
    assert_fails!(Broker::open(&dir), TopicError::Locked { .. });
}

#[cfg(unix)]
#[test]
fn a_store_in_which_no_file_may_grow_reopens_and_can_be_emptied() {
    in_child(|dir| {
        // This one begins a segment.
        assert_fails!(notes(dir).1.publish("30".into()), TopicError::Io { .. });
        let (broker, notes) = notes(dir);
        assert_eq!(texts(&notes), numbers(0..30));
        broker.delete_topic("notes").unwrap();
    });
    within_deadline(|| {
        let dir = tempfile::tempdir().unwrap();
        thirty_notes(&dir);
        let limited = crate::child::this_binary_after("trap '' XFSZ; ulimit -f 0");
        Child::start(limited, dir.path()).finish();
        assert_eq!(Broker::open(&dir).unwrap().topics().unwrap(), [""; 0]);
    });
}

#[test]
fn the_files_that_macos_adds_to_an_archive_are_ignored() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("._.DS_Store"), "attributes").unwrap();
    thirty_notes(&dir);
    for name in ["._notes.topic", "notes.topic/._0.group", "notes.topic/._0"] {
        fs::write(dir.path().join(name), "attributes").unwrap();
    }
    let alike = Broker::open(&dir).unwrap().topic::<String>("._real");
    alike.raw().create().unwrap();
    let (broker, notes) = notes(&dir);
    assert_eq!(broker.topics().unwrap(), ["._real", "notes"]);
    assert_eq!(texts(&notes), numbers(0..30));
    assert_eq!(DiskDir::open(&dir).unwrap().verify().unwrap(), []);
}

#[cfg(unix)]
#[test]
fn running_out_of_descriptors_is_a_passing_failure() {
    in_child(|dir| {
        let (_broker, notes) = notes(dir);
        let mut reader = earliest(&notes).reader().unwrap();
        reader.seek(crate::suite::at(0, 10)).unwrap();
        let all: Vec<_> = std::iter::from_fn(|| fs::File::open(dir).ok()).collect();
        assert_fails!(
            reader.poll(1, Duration::ZERO),
            TopicError::Unavailable { .. }
        );
        drop(all);
        assert_eq!(*take(&mut reader, 20)[0], "10");
    });
    within_deadline(|| {
        let dir = tempfile::tempdir().unwrap();
        thirty_notes(&dir);
        let limited = crate::child::this_binary_after("ulimit -n 64");
        Child::start(limited, dir.path()).finish();
    });
}

#[cfg(unix)]
#[test]
fn a_subscription_outlasts_a_lack_of_descriptors_and_reports_it() {
    use crate::support::{LONG, Seen};

    in_child(|dir| {
        let ((broker, notes), told) = (notes(dir), Seen::new());
        let noted = told.clone();
        broker.on_error(move |letter| noted.push(format!("{:#}", letter.error())));
        let all: Vec<_> = std::iter::from_fn(|| fs::File::open(dir).ok()).collect();
        let _sub = earliest(&notes).subscribe(|_| ()).unwrap();
        assert!(told.wait_for(1)[0].contains("trying again"));
        assert!(broker.flush(crate::suite::BRIEF).is_err());
        drop(all);
        broker.flush(LONG).unwrap();
        assert_eq!((broker.stats().delivered, broker.stats().failed), (30, 0));
    });
    within_deadline(|| {
        let dir = tempfile::tempdir().unwrap();
        thirty_notes(&dir);
        let limited = crate::child::this_binary_after("ulimit -n 64");
        Child::start(limited, dir.path()).finish();
    });
}

#[test]
fn retention_by_age_in_memory_works_with_no_thread_to_be_had() {
    in_child(|_| {
        assert!(std::thread::Builder::new().spawn(|| ()).is_err());
        let lasting = builder(&Broker::in_memory()).retain_for(Duration::from_secs(3600));
        write(&lasting.create().unwrap(), 0..100);
        let notes = builder(&Broker::in_memory()).retain_for(Duration::from_millis(50));
        let notes = notes.create().unwrap();
        crate::support::eventually("a publish removes old records", || {
            write(&notes, ["a"]);
            offsets(&notes).start > 0
        });
    });
    within_deadline(|| {
        let mut binary = this_binary();
        // No stack can be this large, and with one test thread the harness starts none.
        binary.env("RUST_MIN_STACK", (usize::MAX / 4).to_string());
        binary.env("RUST_TEST_THREADS", "1");
        Child::start(binary, "unused").finish();
    });
}

struct ToParent;

impl io::Write for ToParent {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        say(String::from_utf8_lossy(line).trim());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The lines that `work` logs, in a process of its own since the collector is global.
fn logged_by(work: impl FnOnce(&std::path::Path)) -> Vec<String> {
    in_child(|dir| {
        tracing_subscriber::fmt().with_writer(|| ToParent).init();
        work(dir);
    });
    let dir = tempfile::tempdir().unwrap();
    Child::start(this_binary(), dir.path()).finish()
}

#[test]
fn a_consumer_says_once_that_its_stuck_partitions_have_used_up_its_read_ahead() {
    const HOUR: Duration = Duration::from_secs(3600);
    let lines = logged_by(|_| {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_time().start_paused(true).build().unwrap();
        runtime.block_on(async {
            let broker = Broker::from_config(toml::from_str("clock = 'tokio'").unwrap()).unwrap();
            for (name, partitions) in [("few", 2), ("many", 40)] {
                let topic = broker.topic::<String>(name).partitions(partitions);
                let topic = topic.create().unwrap();
                for n in 0..3000 * partitions {
                    topic.publish_to(n % partitions, String::new()).unwrap();
                }
                let consumer = topic.consumer().name(name).start(typebus::Start::Earliest);
                let stuck = consumer.concurrency(4).backoff(HOUR);
                // One retry succeeds, so the consumer reads on and uses up its read-ahead a second time.
                let calls = AtomicU32::new(0);
                let stuck = stuck.subscribe_async(move |_| {
                    let succeeds = calls.fetch_add(1, Relaxed) == partitions;
                    async move {
                        anyhow::ensure!(succeeds, "stuck");
                        Ok(())
                    }
                });
                // The clock is paused, so this passes at once.
                tokio::time::sleep(2 * HOUR).await;
                stuck.unwrap().abort();
            }
        });
    });
    let is_warning = |line: &&String| line.contains("WARN") && line.contains("all partitions wait");
    let warnings = Vec::from_iter(lines.iter().filter(is_warning));
    assert!(
        matches!(warnings[..], [only] if only.contains("many")),
        "{lines:?}"
    );
}

#[test]
fn create_warns_with_both_settings_only_when_they_differ() {
    let mut lines = logged_by(|dir| {
        for broker in [Broker::in_memory(), Broker::open(dir).unwrap()] {
            let kept = || {
                builder(&broker)
                    .retain_records(10)
                    .retain_for(Duration::MAX)
            };
            kept().create().unwrap();
            kept().replication(3).create().unwrap();
            builder(&broker).create().unwrap();
            builder(&broker).retain_forever().create().unwrap();
            builder(&broker).retain_forever().update().unwrap();
            builder(&broker).retain_forever().create().unwrap();
        }
    });
    lines.retain(|line| line.contains("WARN"));
    assert_eq!(lines.len(), 2, "{lines:?}");
    for line in lines {
        let (stored, asked) = line.split_once("asked=").unwrap();
        assert!(stored.contains("\"notes\"") && stored.contains("retain_records(10)"));
        assert!(asked.contains("retain_forever()"), "{line}");
    }
}

#[test]
fn the_chosen_store_is_logged() {
    #[derive(serde::Deserialize)]
    struct App {
        #[serde(flatten)]
        broker: BrokerConfig,
    }
    let lines = logged_by(|dir| {
        let app: App = toml::from_str("Store = 'disk'\npath = 'data'").unwrap();
        Broker::from_config(app.broker).unwrap();
        Broker::open(dir).unwrap();
    });
    assert!(lines[0].contains("store=Memory"), "{lines:?}");
    assert!(lines[1].contains("WARN") && lines[1].contains("set `store`"));
    assert!(lines[2].contains("store=Disk") && lines[2].contains("path="));
}

#[test]
fn removing_records_that_every_reader_started_after_is_a_warning() {
    let lines = logged_by(|_| {
        let jobs = builder(&Broker::in_memory()).retain_until_read(5, WhenFull::Reject);
        let jobs = jobs.create().unwrap();
        write(&jobs, 0..3);
        let mut tap = jobs.consumer().reader().unwrap();
        for n in 3..20 {
            write(&jobs, [n]);
            take(&mut tap, 1);
        }
    });
    assert!(matches!(&lines[..], [line] if line.contains("WARN") && line.contains("missed=0..3")));
}
