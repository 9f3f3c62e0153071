//! A broker on a remote store that stops answering, or cannot commit.

mod store_calls;

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Condvar, Mutex};
use std::task::Waker;
use std::thread;
use std::time::{Duration, Instant};

use crate::store::{
    ByteLog, ByteStore, Headers, Join, Log, Polled, Position, RawEntry, RawRecord, Result, Session,
    Settings, Sink, Timestamp, TopicError,
};
use crate::topic::{Broker, BrokerConfig, Start, Topic};

const LONG: Duration = Duration::from_secs(10);
const BRIEF: Duration = Duration::from_millis(20);

#[derive(Default)]
struct Network {
    down: Mutex<bool>,
    changed: Condvar,
    /// A call has met the outage.
    stalled: AtomicBool,
    /// A call has waited out all of `LONG`.
    timed_out: AtomicBool,
}

/// Each of its topics holds one record, and refuses every commit.
#[derive(Clone, Default)]
struct Remote(Arc<Network>);

impl Remote {
    fn set_down(&self, down: bool) {
        *self.0.down.lock().unwrap() = down;
        self.0.changed.notify_all();
    }

    fn call(&self) {
        let down = self.0.down.lock().unwrap();
        self.0.stalled.fetch_or(*down, SeqCst);
        let waited = self.0.changed.wait_timeout_while(down, LONG, |down| *down);
        let timed_out = waited.unwrap().1.timed_out();
        self.0.timed_out.fetch_or(timed_out, SeqCst);
    }
}

impl ByteStore for Remote {
    fn open(&self, _: &str, _: Option<&Settings>) -> Result<Arc<dyn ByteLog>> {
        self.call();
        Ok(Arc::new(self.clone()))
    }
    fn topics(&self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }
    fn delete(&self, _: &str) -> Result<()> {
        self.call();
        Ok(())
    }
    fn close(&self, _: Instant) -> Result<()> {
        Ok(())
    }
    fn rescan(&self) -> Option<Duration> {
        Some(LONG)
    }
}

impl Log for Remote {
    fn partitions(&self) -> u32 {
        1
    }
    fn bounds(&self) -> Result<Vec<Range<u64>>> {
        self.call();
        Ok(std::iter::once(0..1).collect())
    }
    fn offsets_at(&self, _: Timestamp) -> Result<Vec<u64>> {
        Ok(vec![0])
    }
    fn groups(&self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }
    fn committed(&self, _: &str) -> Result<Vec<Option<u64>>> {
        Ok(vec![None])
    }
    fn reset(&self, _: &str, _: &[u64]) -> Result<()> {
        Ok(())
    }
    fn delete_group(&self, _: &str) -> Result<()> {
        Ok(())
    }
}

impl ByteLog for Remote {
    fn append(&self, _: &mut [RawEntry<'_>], _: Timestamp, _: u64) -> Result<()> {
        Err(TopicError::other("read only"))
    }
    fn join(self: Arc<Self>, join: Join<'_>) -> Result<Box<dyn Session<dyn Sink>>> {
        Ok(Box::new(Place(join.start[0])))
    }
}

struct Place(u64);

impl Session<dyn Sink> for Place {
    fn poll(&mut self, out: &mut (dyn Sink + 'static), _: usize, _: &Waker) -> Result<Polled> {
        if std::mem::replace(&mut self.0, 1) == 1 {
            return Ok(Polled::Idle);
        }
        out.record(RawRecord {
            position: Position {
                partition: 0,
                offset: 0,
            },
            time: Timestamp(0),
            key: None,
            headers: Headers::new(),
            value: Some(b"hello"),
        });
        Ok(Polled::Records)
    }
    fn revoked(&self) -> bool {
        false
    }
    fn release(&mut self) -> Result<Vec<u32>> {
        Ok(Vec::new())
    }
    fn mark(&mut self, _: &[Position]) -> Result<()> {
        Ok(())
    }
    fn commit(&mut self, _: &[Position]) -> Result<()> {
        Err(TopicError::other("no commits here"))
    }
    fn seek(&mut self, _: Position) -> Result<()> {
        Ok(())
    }
    fn set_paused(&mut self, _: u32, _: bool) {}
    fn assignment(&self) -> Vec<u32> {
        vec![0]
    }
    fn unread(&mut self, ends: &[u64]) -> u64 {
        ends[0] - self.0
    }
}

fn remote() -> (Remote, Broker, Topic<String>) {
    let store = Remote::default();
    let broker = Broker::on(Some(Arc::new(store.clone())), &BrokerConfig::default());
    let topic = broker.topic::<String>("news").raw().open().unwrap();
    (store, broker, topic)
}

#[test]
fn cancelling_does_not_wait_out_a_silent_store_and_ends_once_it_answers() {
    let (store, _broker, topic) = remote();
    let subscription = topic.subscribe(|_| ()).unwrap();
    store.set_down(true);
    assert!(subscription.join(BRIEF).is_err());
    assert!(!store.0.timed_out.load(SeqCst));
    store.set_down(false);
    subscription.join(LONG).unwrap();
}

fn shutdown_keeps_its_deadline_during(call: fn(&Broker)) {
    let (store, broker, _topic) = remote();
    store.set_down(true);
    thread::scope(|scope| {
        let caller = scope.spawn(|| call(&broker));
        while !store.0.stalled.load(SeqCst) && !caller.is_finished() {
            thread::yield_now();
        }
        broker.shutdown(BRIEF).unwrap();
        store.set_down(false);
    });
    assert!(store.0.stalled.load(SeqCst) && !store.0.timed_out.load(SeqCst));
}

#[test]
fn shutdown_does_not_wait_for_a_topic_that_is_being_opened() {
    shutdown_keeps_its_deadline_during(|broker| drop(broker.topic::<String>("b").raw().open()));
}

#[test]
fn shutdown_does_not_wait_for_a_topic_that_is_being_deleted() {
    shutdown_keeps_its_deadline_during(|broker| drop(broker.delete_topic("news")));
}

#[test]
fn a_commit_that_fails_for_good_fails_one_flush_or_shutdown() {
    for wait in [Broker::flush, Broker::shutdown] {
        let (_store, broker, topic) = remote();
        let member = topic.consumer().group("g").start(Start::Earliest);
        let _member = member.subscribe(|_| ()).unwrap();
        let error = wait(&broker, LONG).unwrap_err();
        assert!(
            format!("{error:?}").contains("no commits here"),
            "{error:?}"
        );
        wait(&broker, LONG).unwrap();
    }
}
