//! Appending: hand every record to the client, then wait for all their delivery reports.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rdkafka::Message;
use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::message::{DeliveryResult, Header, OwnedHeaders};
use rdkafka::producer::{BaseRecord, Producer as _, ProducerContext, ThreadedProducer};

use super::client::{self, DropInBackground};
use super::cluster::{self, Cluster, FIRST_TIMEOUT};
use super::diagnostics::{Diagnostics, delegate_to_diagnostics};
use super::properties::Properties;
use crate::runtime::sync::{Condvar, Mutex, thread};
use crate::store::{Headers, RawEntry, Result, Timestamp, TopicError};

/// How long to leave a full queue before offering the record again. The client gives no signal.
const FULL_QUEUE_PAUSE: Duration = Duration::from_millis(2);

type Client = ThreadedProducer<DeliveryContext>;

/// It has no client until the first append, since Kafka refuses one to a user who may only read.
#[derive(Default)]
pub(super) struct Producer(Mutex<Option<Arc<DropInBackground<Client>>>>);

impl Producer {
    /// Has the next append start a new client, after a topic was deleted. The old one would ignore
    /// the leaders of a new topic with that name, since their epochs start again from 0.
    pub(super) fn reset(&self) {
        let _old = self.0.lock().take();
    }

    fn client(&self, cluster: &Cluster) -> Result<Arc<DropInBackground<Client>>> {
        let mut current = self.0.lock();
        if let Some(client) = &*current {
            // A client that has lost track of its sequence numbers refuses everything for ever.
            let Some((_, reason)) = client.client().fatal_error() else {
                return Ok(client.clone());
            };
            tracing::warn!(target: "typebus", reason, "the Kafka producer failed, and is replaced");
        }
        let properties = &cluster.properties;
        let client = properties.producer().create_with_context(DeliveryContext {
            diagnostics: Diagnostics::new(properties),
            partitions: Mutex::default(),
        });
        let client = client.map_err(|error| cluster::rejected(properties, &error))?;
        let client = Arc::new(cluster.threads.drop_in_background(client));
        Ok(current.insert(client).clone())
    }

    pub(super) fn append(
        &self,
        cluster: &Cluster,
        topic: &str,
        entries: &mut [RawEntry<'_>],
        time: Timestamp,
    ) -> Result<()> {
        entries
            .iter()
            .try_for_each(|entry| check_names(entry.headers))?;
        let (deadline, client) = (cluster.deadline(), self.client(cluster)?);
        let needed = entries.iter().map(|entry| entry.partition + 1).max();
        learn_partitions(cluster, &client, topic, needed.unwrap_or(0), deadline)?;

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
        let Some(code) = unknown.or(refused) else {
            return Ok(());
        };
        let action = format!("append to {topic:?}");
        let Properties {
            servers, timeout, ..
        } = &cluster.properties;
        let reason = client.context().diagnostics.explain(match code {
            Code::MessageTimedOut => {
                format!("Kafka at {servers:?} did not acknowledge it within {timeout:?}")
            }
            _ => format!("Kafka at {servers:?}: {code}"),
        });
        let fatal = client.client().fatal_error().map(|(code, _)| code);
        Err(match (fatal, code) {
            // It was refused the id without which it sends nothing.
            (Some(code @ Code::ClusterAuthorizationFailed), _) => client::refusal(&action, code),
            _ if unknown.is_some() => TopicError::Indeterminate { reason },
            (_, Code::QueueFull | Code::Fatal) => TopicError::Unavailable { reason },
            _ if client::is_unknown_topic(code) => {
                client.context().partitions.lock().remove(topic);
                TopicError::unknown_topic(topic)
            }
            _ => client::refusal(&action, code),
        })
    }
}

/// The client writes such a name whole, and reads it back only as far as the NUL.
fn check_names(headers: &Headers) -> Result<()> {
    match headers.iter().any(|(name, _)| name.contains('\0')) {
        true => Err(client::unsupported("a NUL character in a header's name")),
        false => Ok(()),
    }
}

/// Has the client ask about the topic now, unless it knows of the `needed` partitions. Left to
/// itself it takes up to a second to find a topic, and minutes to find added partitions.
fn learn_partitions(
    cluster: &Cluster,
    client: &Client,
    topic: &str,
    needed: u32,
    deadline: Instant,
) -> Result<()> {
    let counts = &client.context().partitions;
    let known = counts.lock().get(topic).copied();
    if known >= Some(needed) {
        return Ok(());
    }
    let ask = || {
        let timeout = FIRST_TIMEOUT.min(cluster.properties.timeout / 2);
        client::partitions(client.client(), topic, timeout).ok()?
    };
    let count = match known.or_else(ask) {
        // The records wait in the client until it has an answer.
        None => return Ok(()),
        Some(count) if count >= needed => count,
        Some(_) => cluster.await_partitions(client.client(), topic, needed, deadline)?,
    };
    counts.lock().insert(topic.to_owned(), count);
    Ok(())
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
        thread::sleep(FULL_QUEUE_PAUSE);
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

struct DeliveryContext {
    diagnostics: Diagnostics,
    /// How many partitions the client knows each topic to have.
    partitions: Mutex<HashMap<String, u32>>,
}

impl DeliveryContext {
    fn diagnostics(&self) -> &Diagnostics {
        &self.diagnostics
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
