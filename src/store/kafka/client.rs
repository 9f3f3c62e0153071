//! What every client shares: where its logs go, and how it is closed without waiting.

use std::ops::Deref;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rdkafka::ClientContext;
use rdkafka::config::RDKafkaLogLevel as Level;
use rdkafka::consumer::{BaseConsumer, ConsumerContext};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::message::BorrowedMessage;
use rdkafka::{Offset, TopicPartitionList};

use super::properties::Secrets;
use crate::runtime::sync::atomic::AtomicUsize;
use crate::runtime::sync::atomic::Ordering::Relaxed;
use crate::runtime::sync::{Condvar, Mutex, thread};
use crate::store::{Position, Result, Timestamp, TopicError};

/// Passes on one client's logs, and keeps its last error.
pub(super) struct Diagnostics {
    secrets: Secrets,
    last_error: Mutex<Option<ClientError>>,
    /// Counts events, which a poll reports just as it does an empty queue.
    events: AtomicUsize,
}

/// The client's last error, which explains a timeout far better than the timeout does.
#[derive(Clone)]
pub(super) struct ClientError {
    pub(super) code: Code,
    pub(super) reason: String,
    at: Instant,
}

impl Diagnostics {
    /// The client repeats an error about this often while its cause lasts.
    const REMEMBER: Duration = Duration::from_secs(60);

    pub(super) fn new(secrets: &Secrets) -> Self {
        Self {
            secrets: secrets.clone(),
            last_error: Mutex::default(),
            events: AtomicUsize::new(0),
        }
    }

    pub(super) fn last_error(&self) -> Option<ClientError> {
        let last_error = self.last_error.lock().clone();
        last_error.filter(|last_error| last_error.at.elapsed() < Self::REMEMBER)
    }

    /// `what`, followed by the last error.
    pub(super) fn explain(&self, what: String) -> String {
        match self.last_error() {
            Some(last_error) => format!("{what}; the client last said {:?}", last_error.reason),
            None => what,
        }
    }

    pub(super) fn count_event(&self) {
        self.events.fetch_add(1, Relaxed);
    }
}

impl ClientContext for Diagnostics {
    fn log(&self, level: Level, facility: &str, message: &str) {
        self.count_event();
        // One table of properties serves producers and consumers.
        if facility == "CONFWARN" && message.contains("will be ignored by this") {
            return;
        }
        let text = self.secrets.hide(message);
        match level {
            Level::Notice | Level::Info | Level::Debug => {
                tracing::debug!(target: "typebus", facility, text, "Kafka client");
            }
            _ => tracing::warn!(target: "typebus", facility, text, "Kafka client"),
        }
    }

    fn stats_raw(&self, json: &[u8]) {
        self.count_event();
        let json = String::from_utf8_lossy(json);
        tracing::debug!(target: "typebus", json = &*json, "Kafka client statistics");
    }

    fn error(&self, error: KafkaError, reason: &str) {
        let code = code(&error);
        // Neither says why anything failed.
        if !matches!(code, Code::PartitionEOF | Code::AllBrokersDown) {
            let (reason, at) = (self.secrets.hide(reason), Instant::now());
            *self.last_error.lock() = Some(ClientError { code, reason, at });
        }
    }
}

impl ConsumerContext for Diagnostics {}

/// Passes the logs and errors of a client to the `diagnostics` of its context.
macro_rules! delegate_to_diagnostics {
    ($context:ty) => {
        impl rdkafka::ClientContext for $context {
            fn log(&self, level: rdkafka::config::RDKafkaLogLevel, facility: &str, text: &str) {
                self.diagnostics().log(level, facility, text);
            }

            fn stats_raw(&self, json: &[u8]) {
                self.diagnostics().stats_raw(json);
            }

            fn error(&self, error: rdkafka::error::KafkaError, reason: &str) {
                self.diagnostics().error(error, reason);
            }
        }
    };
}
pub(super) use delegate_to_diagnostics;

/// The next record or error. `None` only if the queue is empty, so that its callback will come.
#[inline]
pub(super) fn next_event<'a, C: ConsumerContext>(
    consumer: &'a BaseConsumer<C>,
    diagnostics: &Diagnostics,
) -> Option<KafkaResult<BorrowedMessage<'a>>> {
    loop {
        let before = diagnostics.events.load(Relaxed);
        let event = consumer.poll(Duration::ZERO);
        if event.is_some() || diagnostics.events.load(Relaxed) == before {
            return event;
        }
    }
}

pub(super) fn code(error: &KafkaError) -> Code {
    match error {
        KafkaError::AdminOp(code) => *code,
        other => other.rdkafka_error_code().unwrap_or(Code::Fail),
    }
}

pub(super) fn is_unknown_topic(code: Code) -> bool {
    matches!(
        code,
        Code::UnknownTopic | Code::UnknownPartition | Code::UnknownTopicOrPartition
    )
}

/// Whether asking again would only get the same answer.
pub(super) fn is_refusal(code: Code) -> bool {
    matches!(
        code,
        Code::TopicAuthorizationFailed
            | Code::GroupAuthorizationFailed
            | Code::ClusterAuthorizationFailed
            | Code::InvalidTopic
            | Code::InvalidGroupId
            | Code::InvalidSessionTimeout
            | Code::InconsistentGroupProtocol
            | Code::GroupMaxSizeReached
            | Code::FencedInstanceId
            | Code::PolicyViolation
            | Code::TopicDeletionDisabled
            | Code::UnsupportedVersion
            | Code::UnsupportedFeature
            | Code::Fatal
    )
}

pub(super) fn refusal(action: &str, code: Code) -> TopicError {
    TopicError::other(format!("Kafka refused to {action}: {code}"))
}

pub(super) fn unsupported(what: impl Into<String>) -> TopicError {
    let (store, what) = ("Kafka", what.into());
    TopicError::Unsupported { store, what }
}

/// Kafka keeps time in milliseconds.
pub(super) const NANOS_PER_MILLI: u64 = 1_000_000;

pub(super) fn millis(time: Timestamp) -> i64 {
    (time.0 / NANOS_PER_MILLI).cast_signed()
}

/// The same offset, which may be a time or a symbol, for each of a topic's partitions.
pub(super) fn every_partition(topic: &str, partitions: u32, at: Offset) -> TopicPartitionList {
    list(topic, (0..partitions).map(|partition| (partition, at)))
}

pub(super) fn positions(topic: &str, all: &[Position]) -> TopicPartitionList {
    let offset = |at: &Position| Offset::Offset(at.offset.try_into().unwrap_or(i64::MAX));
    list(topic, all.iter().map(|at| (at.partition, offset(at))))
}

fn list(topic: &str, all: impl Iterator<Item = (u32, Offset)>) -> TopicPartitionList {
    let mut list = TopicPartitionList::new();
    for (partition, offset) in all {
        let mut element = list.add_partition(topic, partition.cast_signed());
        element.set_offset(offset).expect("it is not negative");
    }
    list
}

/// The offset that `list` has for each partition, in order.
pub(super) fn offsets_in(list: &TopicPartitionList, of: u32) -> KafkaResult<Vec<Option<u64>>> {
    let mut offsets = vec![None; of as usize];
    for element in list.elements() {
        element.error()?;
        let slot = offsets.get_mut(element.partition() as usize);
        if let (Some(slot), Offset::Offset(offset)) = (slot, element.offset()) {
            *slot = offset.try_into().ok();
        }
    }
    Ok(offsets)
}

/// Counts our threads, so that they can be waited for, and given up on.
#[derive(Clone, Default)]
pub(super) struct Threads(Arc<(Mutex<usize>, Condvar)>);

impl Threads {
    pub(super) fn spawn(&self, name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
        struct Running(Threads);
        impl Drop for Running {
            fn drop(&mut self) {
                let (count, fell) = &*self.0.0;
                *count.lock() -= 1;
                fell.notify_all();
            }
        }

        *self.0.0.lock() += 1;
        let running = Running(self.clone());
        let thread = thread::Builder::new().name(format!("typebus-{name}"));
        let spawned = thread.spawn(move || {
            let _running = running;
            work();
        });
        spawned.map(drop).map_err(TopicError::other)
    }

    pub(super) fn wait(&self, deadline: Instant) {
        let (count, fell) = &*self.0;
        let mut count = count.lock();
        while *count > 0 && Instant::now() < deadline {
            count = fell.wait(count, Some(deadline));
        }
    }

    pub(super) fn drop_in_background<T: Send + 'static>(&self, client: T) -> DropInBackground<T> {
        DropInBackground(Some(client), self.clone())
    }
}

/// Drops a client on a thread of its own, since that has no deadline when the cluster is down.
pub(super) struct DropInBackground<T: Send + 'static>(Option<T>, Threads);

impl<T: Send + 'static> DropInBackground<T> {
    /// For a thread that may wait for the client itself.
    pub(super) fn into_inner(mut self) -> T {
        self.0.take().expect("it is taken once")
    }
}

impl<T: Send + 'static> Deref for DropInBackground<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.0.as_ref().expect("it is taken only at the end")
    }
}

impl<T: Send + 'static> Drop for DropInBackground<T> {
    fn drop(&mut self) {
        if let Some(client) = self.0.take() {
            // If no thread can start, the closure and the client are dropped here after all.
            let _ = self.1.spawn("close", move || drop(client));
        }
    }
}
