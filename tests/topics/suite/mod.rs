//! What every store must do.
//!
//! A test binary includes this module as `suite`, beside `support`, and defines
//! `fn fixture() -> suite::Fixture` at its root. A store in this process also includes `local.rs`,
//! and a store of bytes `bytes.rs`.
#![allow(dead_code, reason = "each store uses its own part")]

mod batches;
mod bridge;
mod concurrency;
mod ending;
mod failures;
mod feeds;
mod groups;
mod lifecycle;
mod patterns;
mod publishing;
mod reading;
mod restarts;
mod retries;
mod subscribing;
mod tasks;
pub mod traces;

use std::any::Any;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tokio::runtime::Runtime;
use typebus::dispatch::Tokio;
use typebus::{Broker, Consumer, Event, Key, Position, Reader, Record, Start, Topic, TopicBuilder};

use crate::support::{LONG, Seen, within_deadline};

/// One test's broker.
pub struct Fixture {
    pub broker: Broker,
    /// A time limit to wait out, within which the store can still answer a question.
    pub brief: Duration,
    prefix: String,
    kept: Option<Box<dyn Any>>,
}

impl Fixture {
    pub fn new(broker: Broker) -> Self {
        Self {
            broker,
            brief: BRIEF,
            prefix: String::new(),
            kept: None,
        }
    }

    /// Begins every name, so that tests can share a store. It has no dot.
    pub fn prefix(mut self, prefix: impl Into<String>) -> Self {
        self.prefix = prefix.into();
        self
    }

    /// Holds something, such as a directory, until the broker has been dropped.
    pub fn keep(mut self, kept: impl Any) -> Self {
        self.kept = Some(Box::new(kept));
        self
    }

    pub fn name(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub fn builder(&self, name: &str) -> TopicBuilder<Order> {
        self.broker.topic(self.name(name)).json()
    }

    pub fn orders(&self, partitions: u32) -> Topic<Order> {
        let builder = self.builder("orders").partitions(partitions);
        builder.create().unwrap()
    }

    /// A consumer in this group, from the earliest record.
    pub fn member<E: Event>(&self, topic: &Topic<E>, group: &str) -> Consumer<E> {
        earliest(topic).group(self.name(group))
    }

    pub fn dead_letter_topic<E: Event>(&self, topic: &Topic<E>, group: &str) -> String {
        format!("{}.{}.dlq", topic.name(), self.name(group))
    }

    pub fn commits<E: Event>(&self, topic: &Topic<E>, group: &str) -> Vec<u64> {
        let lag = topic.lag(&self.name(group)).unwrap();
        lag.iter().map(|lag| lag.committed).collect()
    }

    /// The id and the error of each order in the dead-letter topic of the group `g`.
    pub fn letters(&self, topic: &Topic<Order>) -> Vec<(u64, String)> {
        let letters = self
            .broker
            .topic::<Order>(self.dead_letter_topic(topic, "g"));
        let letters = letters.json().open().unwrap();
        let count = letters.offsets().unwrap()[0].end as usize;
        let records = take(&mut earliest(&letters).reader().unwrap(), count);
        let read = |letter: &Record<Order>| (letter.id, letter.origin().unwrap().error.to_owned());
        records.iter().map(read).collect()
    }

    #[track_caller]
    pub fn flush(&self) {
        self.broker.flush(LONG).unwrap();
    }
}

/// Runs a test on a fresh fixture.
pub fn run(test: impl FnOnce(&Fixture) + Send + 'static) {
    within_deadline(|| test(&crate::fixture()));
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Order {
    pub id: u64,
    pub customer: Option<String>,
}

impl Event for Order {
    fn key(&self) -> Option<Key<'_>> {
        self.customer.as_ref().map(Key::from)
    }
}

pub fn order(id: u64) -> Order {
    Order { id, customer: None }
}

pub fn keyed(id: u64, customer: &str) -> Order {
    let customer = Some(customer.to_owned());
    Order { id, customer }
}

pub fn at(partition: u32, offset: u64) -> Position {
    Position { partition, offset }
}

pub fn publish(topic: &Topic<Order>, ids: impl IntoIterator<Item = u64>) -> Vec<Position> {
    let mut orders = ids.into_iter().map(order).collect();
    topic.publish_batch(&mut orders).unwrap()
}

pub fn earliest<E: Event>(topic: &Topic<E>) -> Consumer<E> {
    topic.consumer().start(Start::Earliest)
}

/// A handler that notes each order's id.
pub fn note(seen: &Seen<u64>) -> impl Fn(&Record<Order>) + use<> {
    let seen = seen.clone();
    move |record| seen.push(record.id)
}

/// Long enough for a store to hand over what it has, and short enough to wait out.
pub const BRIEF: Duration = Duration::from_millis(20);

/// Exactly the next `count` records.
#[track_caller]
pub fn take<E: Event>(reader: &mut Reader<E>, count: usize) -> Vec<Record<E>> {
    let (start, mut records) = (Instant::now(), Vec::new());
    while records.len() < count {
        assert!(start.elapsed() < LONG, "got {} of {count}", records.len());
        records.extend(reader.poll(count - records.len(), LONG).unwrap());
    }
    records
}

/// A runtime with threads of its own, and a dispatcher that puts handlers on it.
pub fn runtime() -> (Runtime, Tokio) {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    let runtime = builder.worker_threads(2).enable_time().build().unwrap();
    let dispatcher = Tokio::new(runtime.handle().clone());
    (runtime, dispatcher)
}

/// A backoff or a linger that no test waits out.
pub const HOUR: Duration = Duration::from_secs(3600);

pub fn ids(records: &[Record<Order>]) -> Vec<u64> {
    records.iter().map(|record| record.id).collect()
}

pub fn list(ids: impl IntoIterator<Item = u64>) -> Vec<u64> {
    ids.into_iter().collect()
}

pub fn sorted<T: Ord>(mut values: Vec<T>) -> Vec<T> {
    values.sort();
    values
}

/// Asserts that a result is an error that matches the pattern.
macro_rules! assert_fails {
    ($result:expr, $error:pat $(if $guard:expr)?) => {
        match $result.map(drop).map_err(typebus::TopicError::from) {
            Err($error) $(if $guard)? => {}
            other => panic!("expected {}, got {other:?}", stringify!($error)),
        }
    };
}
pub(crate) use assert_fails;
