//! Which thread calls the store, and what follows when a read fails.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, mpsc};
use std::task::Waker;
use std::thread::{self, ThreadId};
use std::time::Instant;

use super::LONG;
use crate::store::{
    ByteLog, ByteStore, Headers, Join, Log, Polled, Position, RawEntry, RawRecord, Result, Session,
    Settings, Sink, Timestamp, TopicError,
};
use crate::topic::{Broker, BrokerConfig, Start};

const RECORDS: u64 = 3;

/// Each of its topics holds three records.
#[derive(Clone, Default)]
struct Store {
    /// Each call that may block, with its thread.
    calls: Arc<Mutex<Vec<(&'static str, ThreadId)>>>,
    /// What the next reads of each topic fail with.
    failures: Arc<Mutex<HashMap<String, Vec<TopicError>>>>,
    appends_begun: Arc<AtomicU64>,
}

impl Store {
    fn note(&self, call: &'static str) {
        let mut calls = self.calls.lock().unwrap();
        calls.push((call, thread::current().id()));
    }

    fn failing(topic: &str, errors: Vec<TopicError>) -> (Self, Broker) {
        let store = Self::default();
        store.failures.lock().unwrap().insert(topic.into(), errors);
        let broker = Broker::on(Some(Arc::new(store.clone())), &BrokerConfig::default());
        (store, broker)
    }
}

impl ByteStore for Store {
    fn open(&self, name: &str, _: Option<&Settings>) -> Result<Arc<dyn ByteLog>> {
        Ok(Arc::new(Topic(self.clone(), name.into())))
    }
    fn topics(&self) -> Result<Vec<String>> {
        Ok(vec!["a".into(), "b".into()])
    }
    fn delete(&self, _: &str) -> Result<()> {
        Ok(())
    }
    fn close(&self, _: Instant) -> Result<()> {
        self.note("close");
        Ok(())
    }
}

struct Topic(Store, String);

impl Log for Topic {
    fn partitions(&self) -> u32 {
        1
    }
    fn bounds(&self) -> Result<Vec<Range<u64>>> {
        Ok(std::iter::once(0..RECORDS).collect())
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

impl ByteLog for Topic {
    fn append(&self, entries: &mut [RawEntry<'_>], _: Timestamp, _: u64) -> Result<()> {
        self.0.appends_begun.fetch_add(1, SeqCst);
        self.0.note("append");
        entries.iter_mut().for_each(|entry| entry.offset = Some(0));
        Ok(())
    }
    fn join(self: Arc<Self>, join: Join<'_>) -> Result<Box<dyn Session<dyn Sink>>> {
        Ok(Box::new(Cursor(self, join.start[0])))
    }
}

struct Cursor(Arc<Topic>, u64);

impl Session<dyn Sink> for Cursor {
    fn poll(&mut self, out: &mut (dyn Sink + 'static), _: usize, _: &Waker) -> Result<Polled> {
        let (Topic(store, name), offset) = (&*self.0, self.1);
        store.note("read");
        let mut failures = store.failures.lock().unwrap();
        failures
            .get_mut(name)
            .and_then(Vec::pop)
            .map_or(Ok(()), Err)?;
        if offset == RECORDS {
            return Ok(Polled::Idle);
        }
        self.1 += 1;
        out.record(RawRecord {
            position: Position {
                partition: 0,
                offset,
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
        self.0.0.note("mark");
        Ok(())
    }
    fn commit(&mut self, _: &[Position]) -> Result<()> {
        self.0.0.note("commit");
        Ok(())
    }
    fn seek(&mut self, _: Position) -> Result<()> {
        Ok(())
    }
    fn set_paused(&mut self, _: u32, _: bool) {}
    fn assignment(&self) -> Vec<u32> {
        vec![0]
    }
    fn unread(&mut self, ends: &[u64]) -> u64 {
        ends[0] - self.1
    }
}

impl Drop for Cursor {
    fn drop(&mut self) {
        self.0.0.note("leave");
    }
}

impl Store {
    #[track_caller]
    fn assert_made_elsewhere(&self, expected: &[&str]) {
        let (calls, here) = (self.calls.lock().unwrap().clone(), thread::current().id());
        let mut made: Vec<_> = calls.iter().map(|(call, _)| *call).collect();
        made.sort();
        made.dedup();
        assert_eq!(made, expected);
        assert_eq!(calls.iter().find(|(_, thread)| *thread == here), None);
    }
}

#[cfg(feature = "tokio")]
#[tokio::test]
async fn an_async_member_never_calls_the_store_on_its_runtimes_thread() {
    let (store, broker) = Store::failing("a", Vec::new());
    let topic = broker.topic::<String>("a").raw().open().unwrap();
    let member = topic.consumer().group("g").start(Start::Earliest);
    let _member = member.subscribe_async(|_| async { anyhow::bail!("no") });
    broker.shutdown_async(LONG).await.unwrap();
    store.assert_made_elsewhere(&["append", "close", "commit", "leave", "mark", "read"]);
}

#[cfg(feature = "disk")]
#[test]
fn async_calls_never_call_the_store_on_their_own_thread() {
    let (store, broker) = Store::failing("a", Vec::new());
    let topic = broker.topic::<String>("a").raw().open().unwrap();
    let reader = topic.consumer().group("g").start(Start::Earliest).reader();
    let mut reader = reader.unwrap();
    futures_lite::future::block_on(async {
        topic.publish_async("one".into()).await?;
        topic.publish_batch_async(&mut vec!["two".into()]).await?;
        assert_eq!(reader.poll_async(5, LONG).await?.len(), 3);
        reader.commit_async().await?;
        broker.stop_async(LONG).await
    })
    .unwrap();
    store.assert_made_elsewhere(&["append", "close", "commit", "read"]);
}

#[cfg(all(feature = "disk", feature = "tokio"))]
#[test]
fn a_call_that_a_closing_runtime_drops_still_reaches_the_store() {
    let (store, broker) = Store::failing("a", Vec::new());
    let topic = broker.topic::<String>("a").raw().open().unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread().build();
    let closed = runtime.unwrap().handle().clone();
    let _entered = closed.enter();
    futures_lite::future::block_on(topic.publish_async("one".into())).unwrap();
    store.assert_made_elsewhere(&["append"]);
}

#[cfg(feature = "disk")]
#[test]
fn a_write_goes_on_when_its_batch_is_dropped_and_its_events_do_not_come_back() {
    let (store, broker) = Store::failing("a", Vec::new());
    let topic = broker.topic::<String>("a").raw().open().unwrap();
    let (mut batch, append_waits) = (vec!["one".into()], store.calls.lock().unwrap());
    let (mut publish, start) = (
        Box::pin(topic.publish_batch_async(&mut batch)),
        std::time::Instant::now(),
    );
    while store.appends_begun.load(SeqCst) == 0 && start.elapsed() < LONG {
        let mut cx = std::task::Context::from_waker(Waker::noop());
        assert!(publish.as_mut().poll(&mut cx).is_pending());
        thread::yield_now();
    }
    drop(publish);
    drop(append_waits);
    while store.calls.lock().unwrap().is_empty() && start.elapsed() < LONG {
        thread::yield_now();
    }
    assert!(batch.is_empty());
    store.assert_made_elsewhere(&["append"]);
}

fn counter() -> (Arc<AtomicU64>, impl Fn(&crate::Record<String>)) {
    let count = Arc::<AtomicU64>::default();
    (count.clone(), move |_| _ = count.fetch_add(1, SeqCst))
}

#[test]
fn a_read_that_may_pass_is_reported_once_and_tried_again() {
    let reason = "too many open files".to_owned();
    let (_store, broker) = Store::failing("a", vec![TopicError::Unavailable { reason }; 3]);
    let ((tell, told), (handled, handler)) = (mpsc::channel(), counter());
    broker.on_error(move |letter| tell.send(format!("{:#}", letter.error())).unwrap());
    let topic = broker.topic::<String>("a").raw().open().unwrap();
    let _sub = topic.consumer().start(Start::Earliest).subscribe(handler);
    broker.flush(LONG).unwrap();
    assert_eq!((handled.load(SeqCst), broker.stats().failed), (RECORDS, 0));
    let told: Vec<_> = told.try_iter().collect();
    assert!(matches!(&told[..], [one] if one.contains("too many open files")));
}

#[test]
fn a_read_that_fails_for_good_fails_the_flush() {
    let (_store, broker) = Store::failing("a", vec![TopicError::other("bad sector")]);
    let topic = broker.topic::<String>("a").raw().open().unwrap();
    let _sub = topic.consumer().start(Start::Earliest).subscribe(|_| ());
    assert_eq!(broker.flush(LONG).unwrap_err().to_string(), "bad sector");
}

#[test]
fn a_pattern_goes_on_without_a_topic_that_cannot_be_read() {
    let (_store, broker) = Store::failing("b", vec![TopicError::other("bad sector")]);
    let (pattern, (handled, handler)) = (broker.matching::<String>("*").raw(), counter());
    let _sub = pattern.consumer().start(Start::Earliest).subscribe(handler);
    assert_eq!(broker.flush(LONG).unwrap_err().to_string(), "bad sector");
    assert_eq!(handled.load(SeqCst), RECORDS);
}
