//! What a client reports besides records: its logs, its errors, and the ids of its topics.
//!
//! A topic that is deleted and made again has a new id. librdkafka then reads on at the old offsets,
//! and rdkafka has no call that returns an id. The one sign is a line in the client's `topic` debug
//! log, which is queued ahead of the new topic's records. So the ids are read from there.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, Instant};

use rdkafka::ClientContext;
use rdkafka::config::RDKafkaLogLevel as Level;
use rdkafka::consumer::{BaseConsumer, ConsumerContext};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::message::BorrowedMessage;

use super::client;
use super::properties::{Properties, Secrets};
use crate::runtime::sync::Mutex;
use crate::runtime::sync::atomic::Ordering::Relaxed;
use crate::runtime::sync::atomic::{AtomicU64, AtomicUsize};

/// A hash of the id that Kafka gave a topic. Before version 2.8 it gives none.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct TopicId(u64);

impl TopicId {
    #[inline]
    pub(super) fn is_known(self) -> bool {
        self.0 != 0
    }

    /// Whether both ids are known, and differ.
    #[inline]
    pub(super) fn contradicts(self, other: Self) -> bool {
        self != other && self.is_known() && other.is_known()
    }
}

/// Passes on one client's logs, and keeps its last error.
pub(super) struct Diagnostics {
    secrets: Secrets,
    /// The user has asked for the client's debug logs.
    verbose: bool,
    last_error: Mutex<Option<ClientError>>,
    topic_ids: Mutex<HashMap<String, TopicId>>,
    last_topic_id: AtomicU64,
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

    pub(super) fn new(properties: &Properties) -> Self {
        Self {
            secrets: properties.secrets.clone(),
            verbose: properties.is_verbose(),
            last_error: Mutex::default(),
            topic_ids: Mutex::default(),
            last_topic_id: AtomicU64::new(0),
            events: AtomicUsize::new(0),
        }
    }

    pub(super) fn last_error(&self) -> Option<ClientError> {
        let error = self.last_error.lock().clone();
        error.filter(|error| error.at.elapsed() < Self::REMEMBER)
    }

    /// `what`, followed by the last error.
    pub(super) fn explain(&self, what: String) -> String {
        match self.last_error() {
            Some(error) => format!("{what}; the client last said {:?}", error.reason),
            None => what,
        }
    }

    pub(super) fn count_event(&self) {
        self.events.fetch_add(1, Relaxed);
    }

    /// As of the client's last poll.
    pub(super) fn topic_id(&self, topic: &str) -> TopicId {
        self.topic_ids
            .lock()
            .get(topic)
            .copied()
            .unwrap_or_default()
    }

    /// As `topic_id` with no lock, for a client that uses one topic.
    #[inline]
    pub(super) fn last_topic_id(&self) -> TopicId {
        TopicId(self.last_topic_id.load(Relaxed))
    }

    /// Reads `Topic NAME changed id from OLD to NEW`, which is also logged for a topic's first id.
    fn note_topic_id(&self, message: &str) -> Option<()> {
        let (before, ids) = message.split_once(" changed id from ")?;
        let (topic, id) = (before.rsplit_once("Topic ")?.1, ids.split_once(" to ")?.1);
        let mut hasher = DefaultHasher::new();
        id.hash(&mut hasher);
        let id = hasher.finish();
        self.last_topic_id.store(id, Relaxed);
        self.topic_ids.lock().insert(topic.to_owned(), TopicId(id));
        Some(())
    }
}

impl ClientContext for Diagnostics {
    fn log(&self, level: Level, facility: &str, message: &str) {
        self.count_event();
        if facility == "METADATA" {
            self.note_topic_id(message);
        }
        let text = || self.secrets.hide(message);
        match level {
            // One table of properties serves producers and consumers.
            _ if facility == "CONFWARN" && message.contains("will be ignored by this") => {}
            Level::Notice | Level::Info | Level::Debug if !self.verbose => {}
            Level::Notice | Level::Info | Level::Debug => {
                tracing::debug!(target: "typebus", facility, text = text(), "Kafka client");
            }
            _ => tracing::warn!(target: "typebus", facility, text = text(), "Kafka client"),
        }
    }

    fn stats_raw(&self, json: &[u8]) {
        self.count_event();
        let json = String::from_utf8_lossy(json);
        tracing::debug!(target: "typebus", json = &*json, "Kafka client statistics");
    }

    fn error(&self, error: KafkaError, reason: &str) {
        let code = client::code(&error);
        // Neither says why anything failed.
        if matches!(code, Code::PartitionEOF | Code::AllBrokersDown) {
            return;
        }
        let (reason, at) = (self.secrets.hide(reason), Instant::now());
        // The client logs a failed connection itself. It retries the rest without a word.
        let is_logged = matches!(
            code,
            Code::BrokerTransportFailure | Code::Resolve | Code::Authentication | Code::SSL
        );
        if !is_logged && self.last_error().is_none_or(|last| last.code != code) {
            tracing::warn!(target: "typebus", %code, text = reason, "Kafka client");
        }
        *self.last_error.lock() = Some(ClientError { code, reason, at });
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
