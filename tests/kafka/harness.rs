//! The cluster that `tests/kafka/cluster run` has started, and other people's ways to reach it.

use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Condvar, Mutex};
use std::time::{Duration, Instant};
use std::{env, process, thread};

use futures_lite::future::block_on;
use rdkafka::admin::{AdminClient, AdminOptions, NewPartitions, ResourceSpecifier};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::{ClientConfig, Offset, TopicPartitionList};
use serde::{Deserialize, Serialize};
use typebus::{Broker, BrokerConfig, Event, Key, Reader, Record, Start, Topic};

use crate::suite::traces;
use crate::support::LONG;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Order {
    pub customer: String,
    pub number: u64,
}

impl Event for Order {
    fn key(&self) -> Option<Key<'_>> {
        Some(self.customer.as_str().into())
    }
}

/// Order `number`, of one of 50 customers.
pub fn order(number: u64) -> Order {
    let customer = format!("customer-{}", number % 50);
    Order { customer, number }
}

/// How many tests use the cluster, and whether one of them has it to itself.
static USERS: Mutex<(u32, bool)> = Mutex::new((0, false));
static FREED: Condvar = Condvar::new();

/// One test's use of the cluster, under names that no other test has.
pub struct Cluster {
    prefix: String,
    killed: Mutex<Vec<i32>>,
}

impl Cluster {
    pub fn shared() -> Self {
        Self::enter(false)
    }

    /// For a test that kills brokers. They are started again when it ends.
    pub fn exclusive() -> Self {
        Self::enter(true)
    }

    fn enter(alone: bool) -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        traces::log();
        let taken = |&mut (count, exclusive): &mut _| exclusive || (alone && count > 0);
        let mut users = FREED.wait_while(USERS.lock().unwrap(), taken).unwrap();
        *users = (users.0 + 1, alone);
        let test = NEXT.fetch_add(1, Ordering::Relaxed);
        Self {
            prefix: format!("t{}-{test}-", process::id()),
            killed: Mutex::default(),
        }
    }

    pub fn name(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub fn broker(&self) -> Broker {
        self.broker_with("")
    }

    pub fn broker_with(&self, toml: &str) -> Broker {
        Broker::from_config(config(&bootstrap(), toml)).unwrap()
    }

    pub fn orders(&self, broker: &Broker, partitions: u32) -> Topic<Order> {
        let topic = broker.topic(self.name("orders")).partitions(partitions);
        topic.json().create().unwrap()
    }

    pub fn kill(&self, node: i32) {
        self.killed.lock().unwrap().push(node);
        script(&["kill", &node.to_string()], "");
    }

    pub fn restart(&self) {
        let killed = std::mem::take(&mut *self.killed.lock().unwrap());
        let nodes: Vec<_> = killed.iter().map(i32::to_string).collect();
        if !nodes.is_empty() {
            let nodes = nodes.iter().map(String::as_str);
            script(&["start"].into_iter().chain(nodes).collect::<Vec<_>>(), "");
            // Otherwise the next test could kill the only broker that has a partition's end.
            ask_until("every copy is in sync again", all_in_sync);
            commit_at_every_coordinator();
        }
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        // On a thread, so that a failure to restart does not keep the other tests waiting.
        let restarted = thread::scope(|scope| scope.spawn(|| self.restart()).join());
        let mut users = USERS.lock().unwrap();
        *users = (users.0 - 1, false);
        drop(users);
        FREED.notify_all();
        assert!(restarted.is_ok() || thread::panicking());
    }
}

pub const OFFSETS_TOPIC: &str = "__consumer_offsets";

fn all_in_sync() -> bool {
    let (admin, timeout) = (admin(), Duration::from_secs(5));
    let metadata = admin.inner().fetch_metadata(Some(OFFSETS_TOPIC), timeout);
    metadata.is_ok_and(|metadata| {
        let mut partitions = metadata.topics()[0].partitions().iter();
        partitions.all(|partition| partition.isr().len() == partition.replicas().len())
    })
}

/// Does what other groups do all the time on a cluster in use. On an idle one, a coordinator that
/// has taken over can leave questions about offsets unanswered.
pub fn commit_at_every_coordinator() {
    let mut list = TopicPartitionList::new();
    list.add_partition_offset(OFFSETS_TOPIC, 0, Offset::Offset(0))
        .unwrap();
    // Their hashes are consecutive, so there is one in each of the topic's three partitions.
    for group in ["other-0", "other-1", "other-2"] {
        let client: BaseConsumer = bare().set("group.id", group).create().unwrap();
        ask_until("a coordinator takes a commit", || {
            client.commit(&list, CommitMode::Sync).is_ok()
        });
    }
}

pub fn variable(name: &str) -> String {
    let hint = "run these tests through `tests/kafka/cluster run`";
    env::var(name).unwrap_or_else(|_| panic!("{name} is not set: {hint}"))
}

pub fn bootstrap() -> String {
    variable("KAFKA_BOOTSTRAP")
}

pub fn config(servers: &str, toml: &str) -> BrokerConfig {
    toml::from_str(&format!(
        "store = 'kafka'\nbootstrap_servers = '{servers}'\n{toml}"
    ))
    .unwrap()
}

/// A config for the listeners with TLS and SCRAM.
pub fn login(user: &str, password: &str, more: &str) -> BrokerConfig {
    let properties = format!(
        "[properties]
        'security.protocol' = 'sasl_ssl'
        'sasl.mechanism' = 'SCRAM-SHA-256'
        'sasl.username' = '{user}'
        'sasl.password' = '{password}'
        {more}"
    );
    config(&variable("KAFKA_SECURE_BOOTSTRAP"), &properties)
}

pub fn trusting() -> String {
    format!("'ssl.ca.location' = '{}'", variable("KAFKA_CA"))
}

/// What all tests have logged so far.
pub fn logs() -> String {
    traces::log().get().concat()
}

/// Whether a warning has been logged that holds all these words.
pub fn warned(words: &[&str]) -> bool {
    let has_all = |line: &str| words.iter().all(|word| line.contains(word));
    logs()
        .lines()
        .any(|line| line.contains("WARN") && has_all(line))
}

fn script(arguments: &[&str], input: &str) -> String {
    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/kafka/cluster"));
    command
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    child
        .stdin
        .take()
        .unwrap()
        .write_all(input.as_bytes())
        .unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{arguments:?}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// Runs one of Kafka's own command-line tools, and returns what it prints.
pub fn tool(class: &str, arguments: &str, input: &str) -> String {
    let line = format!(
        "tool {class} --bootstrap-server {} {arguments}",
        bootstrap()
    );
    script(&line.split_whitespace().collect::<Vec<_>>(), input)
}

/// The settings of a client that is not ours.
pub fn bare() -> ClientConfig {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", bootstrap());
    config
}

pub fn admin() -> AdminClient<DefaultClientContext> {
    bare().create().unwrap()
}

/// The leader of partition 0, and its number of replicas.
pub fn placement(topic: &str) -> (i32, usize) {
    let metadata = admin().inner().fetch_metadata(Some(topic), LONG).unwrap();
    let partitions = metadata.topics()[0].partitions();
    let first = partitions
        .iter()
        .find(|partition| partition.id() == 0)
        .unwrap();
    (first.leader(), first.replicas().len())
}

pub fn settings<const N: usize>(topic: &str, names: [&str; N]) -> [String; N] {
    let (admin, topic) = (admin(), ResourceSpecifier::Topic(topic));
    let described = block_on(admin.describe_configs([&topic], &AdminOptions::new()));
    let described = described.unwrap().remove(0).unwrap();
    names.map(|name| described.get(name).unwrap().value.clone().unwrap())
}

pub fn add_partitions(topic: &str, total: usize) {
    let (admin, grown) = (admin(), NewPartitions::new(topic, total));
    let added = block_on(admin.create_partitions([&grown], &AdminOptions::new()));
    added.unwrap().remove(0).unwrap();
    ask_until("the partitions are served", || {
        let ends = |partition| {
            admin
                .inner()
                .fetch_watermarks(topic, partition, Duration::from_secs(1))
        };
        // The client would answer from its cache, which has the old count.
        admin.inner().fetch_metadata(Some(topic), LONG).is_ok()
            && (0..total as i32).all(|partition| ends(partition).is_ok())
    });
}

/// Does at once what retention does in its own time.
pub fn remove_below(topic: &str, partition: i32, offset: i64) {
    let (admin, mut list) = (admin(), TopicPartitionList::new());
    list.add_partition_offset(topic, partition, Offset::Offset(offset))
        .unwrap();
    let removed = block_on(admin.delete_records(&list, &AdminOptions::new())).unwrap();
    removed.elements()[0].error().unwrap();
}

#[track_caller]
pub fn take<E: Event>(reader: &mut Reader<E>, count: usize) -> Vec<Record<E>> {
    let (mut records, start) = (Vec::new(), Instant::now());
    while records.len() < count {
        assert!(start.elapsed() < LONG, "got {} of {count}", records.len());
        records.extend(reader.poll(count - records.len(), LONG).unwrap());
    }
    records
}

pub fn from_start<E: Event>(topic: &Topic<E>) -> Reader<E> {
    topic.consumer().start(Start::Earliest).reader().unwrap()
}

/// Waits for a state that only the cluster can be asked about, without flooding it with questions.
#[track_caller]
pub fn ask_until(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < LONG, "never happened: {what}");
        thread::sleep(Duration::from_millis(50));
    }
}
