//! Groups whose members are slow, in other processes, or killed.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;
use std::{env, thread};

use typebus::{Broker, Position, Start, TopicError};

use crate::harness::{Cluster, Order, ask_until, bootstrap, config, order, take};
use crate::support::{LONG, Latch, Seen};

const IMPATIENT: &str = "[properties]\n'session.timeout.ms' = 4000\n'max.poll.interval.ms' = 4000";

#[test]
fn a_handler_that_is_slow_or_retrying_keeps_its_membership() {
    let cluster = Cluster::shared();
    let (broker, group) = (cluster.broker_with(IMPATIENT), cluster.name("billing"));
    let orders = cluster.orders(&broker, 1);
    let (seen, longer_than_allowed) = (Seen::new(), Duration::from_secs(6));
    let sink = seen.clone();
    let member = orders.consumer().group(&group).backoff(longer_than_allowed);
    let handler = member.subscribe(move |r| {
        sink.push(r.number);
        match sink.get().len() {
            1 => thread::sleep(longer_than_allowed),
            2 => anyhow::bail!("not yet"),
            _ => {}
        }
        Ok(())
    });
    let _billing = handler.unwrap();
    let before = member_ids(&group);
    assert_eq!(before.len(), 1);

    orders
        .publish_batch(&mut (0..3).map(order).collect())
        .unwrap();
    broker.flush(LONG).unwrap();
    assert_eq!(seen.get(), [0, 1, 1, 2]);
    assert_eq!(member_ids(&group), before);
}

fn member_ids(group: &str) -> Vec<String> {
    use rdkafka::consumer::{BaseConsumer, Consumer};
    let client: BaseConsumer = crate::harness::bare().create().unwrap();
    let list = client.fetch_group_list(Some(group), LONG).unwrap();
    let members = list.groups().iter().flat_map(|group| group.members());
    members.map(|member| member.id().to_owned()).collect()
}

/// Members in brokers of their own, as in separate processes, come and go while records flow.
fn partitions_move_with_no_loss_or_repeat(properties: &str) {
    let cluster = Cluster::shared();
    let orders = cluster.orders(&cluster.broker(), 6);
    let seen = Seen::new();
    let join = |id: u32| {
        let (broker, sink) = (cluster.broker_with(properties), seen.clone());
        let member = cluster
            .orders(&broker, 6)
            .consumer()
            .group(cluster.name("billing"));
        (
            member
                .subscribe(move |r| sink.push((id, r.position())))
                .unwrap(),
            broker,
        )
    };
    let mut published = Vec::new();
    let mut publish_until_owners_are = |ids: &[u32]| {
        ask_until("the group settled", || {
            published.extend((0..6).map(|p| orders.publish_to(p, order(0)).unwrap()));
            let owners = seen.get().into_iter().map(|(id, at)| (at.partition, id));
            let owners: BTreeMap<_, _> = owners.collect();
            let share = |id| owners.values().filter(|owner| *owner == id).count();
            ids.iter().all(|id| share(id) == 6 / ids.len())
        });
    };

    let first = join(1);
    publish_until_owners_are(&[1]);
    let _second = join(2);
    publish_until_owners_are(&[1, 2]);
    let _third = join(3);
    publish_until_owners_are(&[1, 2, 3]);
    drop(first);
    publish_until_owners_are(&[2, 3]);

    let mut handled: Vec<_> = seen
        .wait_for(published.len())
        .into_iter()
        .map(|(_, at)| at)
        .collect();
    // Stable, so the order within a partition is that of handling.
    handled.sort_by_key(|at| at.partition);
    published.sort();
    assert_eq!(handled, published);
}

#[test]
fn partitions_move_cleanly_under_the_classic_protocol() {
    partitions_move_with_no_loss_or_repeat("");
}

#[test]
fn partitions_move_cleanly_under_the_consumer_protocol() {
    partitions_move_with_no_loss_or_repeat("[properties]\n'group.protocol' = 'consumer'");
}

#[test]
fn a_partition_moves_only_after_the_current_record() {
    let cluster = Cluster::shared();
    let (broker, group) = (cluster.broker(), cluster.name("billing"));
    let (orders, seen, stalled) = (cluster.orders(&broker, 2), Seen::new(), Latch::new());
    let (sink, gate) = (seen.clone(), stalled.clone());
    let old = orders.consumer().group(&group).subscribe(move |r| {
        sink.push(r.number);
        gate.wait();
    });
    let _old = old.unwrap();
    let published = orders
        .publish_batch(&mut (0..100).map(order).collect())
        .unwrap();
    seen.wait_for(1);

    let mut new = orders.consumer().group(&group).reader().unwrap();
    assert!(new.poll(1, Duration::from_secs(3)).unwrap().is_empty());
    stalled.open();
    let first = take(&mut new, 1).remove(0);
    assert_eq!(new.assignment(), [first.partition()]);
    broker.flush(LONG).unwrap();

    let handled = seen.get();
    let mut all: Vec<_> = handled.iter().copied().chain([first.number]).collect();
    all.extend(
        take(&mut new, published.len() - all.len())
            .iter()
            .map(|r| r.number),
    );
    all.sort_unstable();
    assert!(all.into_iter().eq(0..100));
}

#[test]
fn a_reader_keeps_a_partition_until_it_commits_what_it_polled() {
    let cluster = Cluster::shared();
    let orders = cluster.orders(&cluster.broker(), 2);
    let join = || {
        orders
            .consumer()
            .group(cluster.name("billing"))
            .reader()
            .unwrap()
    };
    let publish = |number| (0..2).for_each(|p| _ = orders.publish_to(p, order(number)).unwrap());
    let mut old = join();
    publish(0);
    take(&mut old, 2);

    let mut new = join();
    assert!(new.poll(1, Duration::from_secs(3)).unwrap().is_empty());
    old.commit().unwrap();
    ask_until("a partition moved", || new.assignment().len() == 1);
    publish(1);
    let (kept, moved) = (take(&mut old, 1).remove(0), take(&mut new, 1).remove(0));
    assert_eq!((kept.number, moved.number), (1, 1));
    assert_ne!(kept.partition(), moved.partition());
}

#[test]
fn a_member_with_no_partition_leaves_no_ghost_to_hold_up_the_group() {
    let cluster = Cluster::shared();
    let (orders, group) = (
        cluster.orders(&cluster.broker(), 1),
        cluster.name("billing"),
    );
    let _busy = orders.consumer().group(&group).reader().unwrap();
    let alone = member_ids(&group);
    // A reader waits until it has joined. A handler is cancelled while it is still joining.
    drop(orders.consumer().group(&group).reader().unwrap());
    let hasty = orders.consumer().group(&group).subscribe(|_| {}).unwrap();
    hasty.join(LONG).unwrap();
    // A ghost would stay for the session's 45 s, and so would any rebalance.
    ask_until("both have left", || member_ids(&group) == alone);
    drop(orders.consumer().group(&group).reader().unwrap());
    ask_until("the third has left", || member_ids(&group) == alone);
}

#[test]
fn flush_does_not_wait_for_a_member_in_another_process() {
    let cluster = Cluster::shared();
    let (here, there, group) = (cluster.broker(), cluster.broker(), cluster.name("billing"));
    let mut idle = cluster
        .orders(&there, 2)
        .consumer()
        .group(&group)
        .reader()
        .unwrap();
    let (orders, seen) = (cluster.orders(&here, 2), Seen::new());
    let sink = seen.clone();
    let _ours = orders
        .consumer()
        .group(&group)
        .subscribe(move |r| sink.push(r.partition()))
        .unwrap();
    ask_until("a partition moved", || idle.assignment().len() == 1);

    for partition in 0..2 {
        orders.publish_to(partition, order(0)).unwrap();
    }
    here.flush(LONG).unwrap();
    assert_eq!(seen.get(), [1 - take(&mut idle, 1)[0].partition()]);
}

#[test]
fn one_group_reads_two_topics_and_is_not_deleted_from_both_by_mistake() {
    let cluster = Cluster::shared();
    let (broker, group) = (cluster.broker(), cluster.name("billing"));
    let topics = ["a", "b"].map(|name| {
        broker
            .topic::<Order>(cluster.name(name))
            .json()
            .create()
            .unwrap()
    });
    let mut readers = topics
        .each_ref()
        .map(|t| t.consumer().group(&group).reader().unwrap());
    for ((topic, reader), number) in topics.iter().zip(&mut readers).zip(0..) {
        topic.publish(order(number)).unwrap();
        assert_eq!(take(reader, 1)[0].number, number);
        reader.commit().unwrap();
    }
    drop(readers);

    assert!(matches!(
        topics[0].delete_group(&group),
        Err(TopicError::Unsupported { .. })
    ));
    assert!(
        topics
            .iter()
            .all(|topic| topic.lag(&group).unwrap()[0].committed == 1)
    );
}

/// The record at which the first process to get it stops, to be killed.
const FATAL: u64 = u64::MAX;

/// Prints the position of every record that it handles, until its parent goes.
fn consume_as_child(topic: &str) {
    let broker = Broker::from_config(config(&bootstrap(), IMPATIENT)).unwrap();
    let (orders, claim) = (
        broker.topic::<Order>(topic).json().open().unwrap(),
        env::var("CLAIM").unwrap(),
    );
    let member = orders.consumer().group(topic).start(Start::Earliest);
    let _member = member.subscribe(move |r| {
        let stops = r.number == FATAL && File::create_new(&claim).is_ok();
        println!("\nhandled {} {} {stops}", r.partition(), r.offset());
        if stops {
            Latch::new().wait();
        }
    });
    io::stdin().lines().for_each(drop);
}

struct Consumer(Child);

impl Drop for Consumer {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

#[test]
fn when_one_of_two_processes_is_killed_nothing_is_lost_and_only_the_uncommitted_repeats() {
    if let Ok(topic) = env::var("CONSUME") {
        return consume_as_child(&topic);
    }
    let (cluster, folder) = (Cluster::shared(), tempfile::tempdir().unwrap());
    let orders = cluster.orders(&cluster.broker(), 6);
    let (group, seen) = (orders.name(), Seen::new());
    let (stopping, stopped) = mpsc::channel();
    let mut children = [0, 1].map(|id| {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["when_one_of_two_processes_is_killed", "--nocapture"]);
        command
            .env("CONSUME", group)
            .env("CLAIM", folder.path().join("claim"));
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let (sink, stopping) = (seen.clone(), stopping.clone());
        thread::spawn(move || {
            for line in lines.map_while(Result::ok) {
                if let ["handled", partition, offset, stops] =
                    line.split(' ').collect::<Vec<_>>()[..]
                {
                    let (partition, offset) = (partition.parse().unwrap(), offset.parse().unwrap());
                    sink.push((id, Position { partition, offset }));
                    if stops == "true" {
                        stopping.send(id).unwrap();
                    }
                }
            }
        });
        Some(Consumer(child))
    });

    let mut published = BTreeSet::new();
    let mut publish = |mut batch| published.extend(orders.publish_batch(&mut batch).unwrap());
    ask_until("both processes work", || {
        publish((0..50).map(order).collect());
        let ids: BTreeSet<_> = seen.get().into_iter().map(|(id, _)| id).collect();
        ids.len() == 2
    });
    publish((0..2000).map(order).collect());
    ask_until("all is committed", || {
        orders
            .lag(group)
            .unwrap()
            .iter()
            .all(|lag| lag.records == 0)
    });
    publish((0..500).chain([FATAL]).chain(0..500).map(order).collect());

    let victim = stopped.recv_timeout(LONG).unwrap();
    children[victim] = None;
    let commits = orders.lag(group).unwrap();
    publish((0..1000).map(order).collect());
    let handled = || seen.get().into_iter().map(|(_, at)| at);
    ask_until("the other has handled the rest", || {
        handled().collect::<BTreeSet<_>>() == published
    });

    let mut once = BTreeSet::new();
    let repeats: Vec<_> = handled().filter(|at| !once.insert(*at)).collect();
    let last_words = seen
        .get()
        .into_iter()
        .rfind(|(id, _)| *id == victim)
        .unwrap()
        .1;
    assert!(
        repeats.contains(&last_words),
        "the record in hand is delivered again"
    );
    for at in repeats {
        assert!(
            at.offset >= commits[at.partition as usize].committed,
            "{at} was committed"
        );
        assert!(
            seen.get().contains(&(victim, at)),
            "{at} was not the killed process's"
        );
    }
}

#[test]
fn after_a_concurrent_consumer_is_killed_its_group_resumes_at_the_unfinished_record() {
    const STUCK: u64 = 3000;
    if let Ok(topic) = env::var("CONSUME") {
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let broker = Broker::from_config(config(&bootstrap(), IMPATIENT)).unwrap();
        let orders = broker.topic::<Order>(&topic).json().open().unwrap();
        let (member, _entered) = (orders.consumer().group(&topic), runtime.enter());
        let member = member.start(Start::Earliest).concurrency(8);
        let _member = member.subscribe_async(|record| async move {
            if record.offset() == STUCK {
                std::future::pending::<()>().await;
            }
            println!("\nhandled {}", record.offset());
        });
        return io::stdin().lines().for_each(drop);
    }
    let cluster = Cluster::shared();
    let orders = cluster.orders(&cluster.broker(), 1);
    let (group, seen) = (orders.name(), Seen::new());
    let message = |n: u64| typebus::Message::new(order(n)).key(n);
    orders
        .publish_messages(&mut (0..10_000).map(message).collect())
        .unwrap();
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["after_a_concurrent_consumer_is_killed", "--nocapture"]);
    command.env("CONSUME", group).stdin(Stdio::piped());
    let mut child = Consumer(command.stdout(Stdio::piped()).spawn().unwrap());
    let (lines, sink) = (
        BufReader::new(child.0.stdout.take().unwrap()).lines(),
        seen.clone(),
    );
    let listener = thread::spawn(move || {
        let offset = |line: String| line.strip_prefix("handled ")?.parse::<u64>().ok();
        lines
            .map_while(Result::ok)
            .filter_map(offset)
            .for_each(|at| sink.push(at));
    });
    seen.wait_for(STUCK as usize + 1023);
    ask_until("the commit", || {
        orders.lag(group).unwrap()[0].committed == STUCK
    });
    drop(child);
    listener.join().unwrap();

    let handled = BTreeSet::from_iter(seen.get());
    assert!(handled.range(..=STUCK).copied().eq(0..STUCK));
    assert!(handled.len() == seen.get().len() && handled.last() < Some(&(STUCK + 2048)));
    let mut next = orders.consumer().group(group).reader().unwrap();
    assert_eq!(take(&mut next, 1)[0].offset(), STUCK);
}
