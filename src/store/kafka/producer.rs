//! Appending: hand every record to the client, then wait for all their delivery reports.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use rdkafka::Message;
use rdkafka::error::{KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::message::{DeliveryResult, Header, OwnedHeaders};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer as _, ProducerContext};

use super::client::{self, Diagnostics, delegate_to_diagnostics};
use super::properties::Properties;
use crate::runtime::sync::{Condvar, Mutex};
use crate::store::{Headers, RawEntry, Result, Timestamp, TopicError};

/// How long to leave a full queue before offering the record again. The client gives no signal.
const FULL_QUEUE_PAUSE: Duration = Duration::from_millis(2);

type Client = BaseProducer<DeliveryContext>;

pub(super) struct Producer {
    client: ArcSwap<Client>,
    properties: Arc<Properties>,
}

impl Producer {
    pub(super) fn new(properties: Arc<Properties>) -> KafkaResult<Self> {
        let client = ArcSwap::from_pointee(connect(&properties)?);
        Ok(Self { client, properties })
    }

    /// Passes on delivery reports for `time`.
    pub(super) fn serve(&self, time: Duration) {
        let client = self.client.load_full();
        client.poll(time);
        // A client that has lost track of its sequence numbers refuses everything for ever.
        if let Some((_, reason)) = client.client().fatal_error()
            && let Ok(fresh) = connect(&self.properties)
        {
            tracing::warn!(target: "typebus", reason, "the Kafka producer failed, and is replaced");
            self.client.store(Arc::new(fresh));
        }
    }

    /// Has the client learn the topic's leaders now, and forget an earlier topic of that name.
    pub(super) fn prepare(&self, topic: &str, timeout: Duration) {
        let client = self.client.load_full();
        let _only_saves_time = client.client().fetch_metadata(Some(topic), timeout);
    }

    pub(super) fn append(
        &self,
        topic: &str,
        entries: &mut [RawEntry<'_>],
        time: Timestamp,
    ) -> Result<()> {
        let deadline = Instant::now() + self.properties.timeout;
        let client = self.client.load_full();
        let reports = Arc::new(Reports::expecting(entries.len()));
        let (mut sent, mut unsent_because) = (0, None);
        for (index, entry) in entries.iter().enumerate() {
            let record = BaseRecord {
                topic,
                partition: Some(entry.partition.cast_signed()),
                payload: entry.value,
                key: entry.key,
                timestamp: Some(client::millis(time)),
                headers: headers(entry.headers),
                delivery_opaque: Box::new((reports.clone(), index)),
            };
            unsent_because = send(&client, record, deadline).err();
            if unsent_because.is_some() {
                break;
            }
            sent += 1;
        }

        let outcomes = reports.wait(entries.len() - sent, deadline);
        let (mut unknown, mut refused) = (None, unsent_because);
        for (entry, outcome) in entries.iter_mut().zip(&outcomes[..sent]) {
            match *outcome {
                Ok(offset) => entry.offset = Some(offset),
                Err(code) if was_not_written(code) => refused = Some(code),
                Err(code) => unknown = Some(code),
            }
        }
        let explain = |code| {
            let Properties {
                servers, timeout, ..
            } = &*self.properties;
            client.context().0.explain(match code {
                Code::MessageTimedOut => {
                    format!("Kafka at {servers:?} did not acknowledge it within {timeout:?}")
                }
                _ => format!("Kafka at {servers:?}: {code}"),
            })
        };
        match (unknown, refused) {
            (None, None) => Ok(()),
            (Some(code), _) => Err(TopicError::Indeterminate {
                reason: explain(code),
            }),
            (_, Some(code @ (Code::QueueFull | Code::Fatal))) => Err(TopicError::Unavailable {
                reason: explain(code),
            }),
            (_, Some(code)) if client::is_unknown_topic(code) => {
                Err(TopicError::unknown_topic(topic))
            }
            (_, Some(code)) => Err(client::refusal(&format!("append to {topic:?}"), code)),
        }
    }
}

fn connect(properties: &Properties) -> KafkaResult<Client> {
    let context = DeliveryContext(Diagnostics::new(&properties.secrets));
    properties.producer().create_with_context(context)
}

fn send(
    client: &Client,
    mut record: BaseRecord<'_, [u8], [u8], ReportSlot>,
    deadline: Instant,
) -> Result<(), Code> {
    loop {
        let Err((error, back)) = client.send(record) else {
            return Ok(());
        };
        let code = client::code(&error);
        if code != Code::QueueFull || Instant::now() >= deadline {
            return Err(code);
        }
        client.poll(FULL_QUEUE_PAUSE);
        record = back;
    }
}

fn headers(headers: &Headers) -> Option<OwnedHeaders> {
    let add = |all: OwnedHeaders, (key, value)| {
        let value = Some::<&[u8]>(value);
        all.insert(Header { key, value })
    };
    let empty = || OwnedHeaders::new_with_capacity(headers.len());
    (!headers.is_empty()).then(|| headers.iter().fold(empty(), add))
}

/// Whether a report with this error proves that the record is not in the log. A timeout does not:
/// only the answer may have been lost.
fn was_not_written(code: Code) -> bool {
    client::is_unknown_topic(code)
        || matches!(
            code,
            Code::MessageSizeTooLarge
                | Code::MessageBatchTooLarge
                | Code::InvalidRecord
                | Code::InvalidTimestamp
                | Code::InvalidTopic
                | Code::TopicAuthorizationFailed
                | Code::ClusterAuthorizationFailed
        )
}

/// Travels with a record: the append that it belongs to, and its place there.
type ReportSlot = Box<(Arc<Reports>, usize)>;

/// The delivery reports of one append.
struct Reports {
    state: Mutex<Outcomes>,
    complete: Condvar,
}

struct Outcomes {
    each: Vec<Result<u64, Code>>,
    missing: usize,
}

impl Reports {
    fn expecting(missing: usize) -> Self {
        let each = vec![Err(Code::MessageTimedOut); missing];
        Self {
            state: Mutex::new(Outcomes { each, missing }),
            complete: Condvar::default(),
        }
    }

    fn report(&self, index: usize, outcome: Result<u64, Code>) {
        let mut state = self.state.lock();
        // After the deadline the outcomes are gone.
        if let Some(slot) = state.each.get_mut(index) {
            *slot = outcome;
        }
        state.missing -= 1;
        if state.missing == 0 {
            drop(state);
            self.complete.notify_one();
        }
    }

    fn wait(&self, unsent: usize, deadline: Instant) -> Vec<Result<u64, Code>> {
        let mut state = self.state.lock();
        state.missing -= unsent;
        while state.missing > 0 && Instant::now() < deadline {
            state = self.complete.wait(state, Some(deadline));
        }
        std::mem::take(&mut state.each)
    }
}

struct DeliveryContext(Diagnostics);

impl DeliveryContext {
    fn diagnostics(&self) -> &Diagnostics {
        &self.0
    }
}

delegate_to_diagnostics!(DeliveryContext);

impl ProducerContext for DeliveryContext {
    type DeliveryOpaque = ReportSlot;

    fn delivery(&self, result: &DeliveryResult<'_>, slot: ReportSlot) {
        let outcome = match result {
            // A retry that the broker knows for a duplicate may come back with no offset.
            Ok(record) => u64::try_from(record.offset()).map_err(|_| Code::DuplicateSequenceNumber),
            Err((error, _)) => Err(client::code(error)),
        };
        slot.0.report(slot.1, outcome);
    }
}
