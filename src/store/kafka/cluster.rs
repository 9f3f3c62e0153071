//! The connection to a cluster, and questions that are asked again until it answers.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rdkafka::config::FromClientConfigAndContext;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::metadata::MetadataTopic;
use rdkafka::producer::BaseProducer;
use rdkafka::{ClientConfig, Offset};

use super::client::{self, DropInBackground, Threads};
use super::diagnostics::{self, Diagnostics, TopicId};
use super::producer::Producer;
use super::properties::Properties;
use crate::runtime::sync::{Mutex, thread};
use crate::store::{Result, TopicError};

/// How long the first try at a question may take. It doubles, so a slow link gets its answer too.
pub(super) const FIRST_TIMEOUT: Duration = Duration::from_millis(500);
pub(super) const RETRY_PAUSE: Duration = Duration::from_millis(25);
/// How long one broker may be unaware of a change that another has told us of.
pub(super) const PROPAGATION: Duration = Duration::from_secs(3);
/// Far more than are deleted while one broker lags.
const DELETED_IDS: usize = 1024;
/// Where Kafka keeps its groups. The leader of a group's partition is its coordinator.
pub(super) const OFFSETS_TOPIC: &str = "__consumer_offsets";

/// For a question whose answer lacks a topic or a partition that should be there.
pub(super) const NOT_FOUND: KafkaError = KafkaError::MetadataFetch(Code::UnknownTopicOrPartition);

pub(super) struct Cluster {
    pub(super) properties: Properties,
    pub(super) threads: Threads,
    pub(super) producer: Producer,
    /// Asks for metadata and offsets. It reads no record and joins no group.
    pub(super) query_client: DropInBackground<BaseConsumer<Diagnostics>>,
    /// Held to take `query_client`'s events. No callback takes it.
    polling: Mutex<()>,
    /// The ids of topics that were deleted lately, newest last. A broker that lags still shows them.
    deleted: Mutex<VecDeque<TopicId>>,
    /// Last, so that it is dropped after the clients.
    _wait_for_close: WaitForClose,
}

/// What a broker says of a topic that exists.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Description {
    pub(super) id: TopicId,
    pub(super) partitions: u32,
}

/// Gives the clients a moment to close, so that an exit does not unload OpenSSL under them.
struct WaitForClose(Threads);

impl Drop for WaitForClose {
    fn drop(&mut self) {
        self.0.wait(Instant::now() + Duration::from_millis(500));
    }
}

impl Cluster {
    /// Returns once a broker has answered.
    pub(super) fn connect(properties: Properties) -> Result<Self> {
        let (threads, rejected) = (Threads::default(), |error| rejected(&properties, &error));
        // Only making a producer checks its properties together. With no servers it contacts none.
        let checked = properties.producer().remove("bootstrap.servers").create();
        drop(threads.drop_in_background::<BaseProducer>(checked.map_err(rejected)?));
        let query_client = properties
            .query()
            .create_with_context(Diagnostics::new(&properties));
        let cluster = Self {
            query_client: threads.drop_in_background(query_client.map_err(rejected)?),
            properties,
            producer: Producer::default(),
            polling: Mutex::default(),
            deleted: Mutex::default(),
            _wait_for_close: WaitForClose(threads.clone()),
            threads,
        };
        cluster.check_connection()?;
        Ok(cluster)
    }

    fn check_connection(&self) -> Result<()> {
        self.ask("connect", self.deadline(), |timeout| {
            // Any name would do, and one topic costs less than all of them.
            let answer = self
                .query_client
                .fetch_metadata(Some(OFFSETS_TOPIC), timeout);
            match self.poll_events().last_error() {
                Some(error) if answer.is_err() && is_denial(error.code, &error.reason) => {
                    let (servers, reason) = (&self.properties.servers, error.reason);
                    let denied = format!("could not log in to Kafka at {servers:?}: {reason:?}");
                    Ok(Err(TopicError::other(denied)))
                }
                _ => answer.map(|_| Ok(())),
            }
        })?
    }

    /// Passes on what the query client has logged, and returns its diagnostics, now up to date.
    pub(super) fn poll_events(&self) -> &Diagnostics {
        let (_polling, context) = (self.polling.lock(), self.query_client.context());
        while diagnostics::next_event(&self.query_client, context).is_some() {}
        context
    }

    /// When a call that starts now must end.
    pub(super) fn deadline(&self) -> Instant {
        Instant::now() + self.properties.timeout
    }

    /// A client of its own, for one session or one call.
    pub(super) fn client<T>(&self, config: &ClientConfig) -> Result<T>
    where
        T: FromClientConfigAndContext<Diagnostics>,
    {
        let made = config.create_with_context(Diagnostics::new(&self.properties));
        made.map_err(|error| rejected(&self.properties, &error))
    }

    /// Repeats `question`, which is told how long it may take, until it is answered or refused.
    pub(super) fn ask<T>(
        &self,
        action: &str,
        deadline: Instant,
        mut question: impl FnMut(Duration) -> KafkaResult<T>,
    ) -> Result<T> {
        let mut timeout = FIRST_TIMEOUT;
        loop {
            let began = Instant::now();
            let allowed = timeout.min(deadline.saturating_duration_since(began));
            // To the client, zero can mean for ever.
            let code = match question(allowed.max(Duration::from_millis(1))) {
                Ok(answer) => return Ok(answer),
                Err(error) => client::code(&error),
            };
            if client::is_refusal(code) {
                return Err(client::refusal(action, code));
            }
            if Instant::now() + RETRY_PAUSE >= deadline {
                return Err(self.unavailable(action, code));
            }
            timeout = timeout.max(2 * began.elapsed());
            thread::sleep(RETRY_PAUSE);
        }
    }

    /// Like `ask`, about a topic that existed a moment ago.
    pub(super) fn ask_about<T>(
        &self,
        topic: &str,
        action: &str,
        deadline: Instant,
        mut question: impl FnMut(Duration) -> KafkaResult<T>,
    ) -> Result<T> {
        let believe_at = Instant::now() + PROPAGATION.min(self.properties.timeout / 2);
        let action = format!("{action} {topic:?}");
        let answer = self.ask(&action, deadline, |timeout| {
            question(timeout).map(Some).or_else(|error| {
                let gone = Instant::now() >= believe_at
                    && Instant::now() + FIRST_TIMEOUT <= deadline
                    && self.describe(topic, FIRST_TIMEOUT) == Ok(None);
                if gone { Ok(None) } else { Err(error) }
            })
        });
        answer?.ok_or_else(|| TopicError::unknown_topic(topic))
    }

    /// Has `client` learn that the topic has at least `count` partitions, and returns how many.
    pub(super) fn await_partitions<C: rdkafka::ClientContext>(
        &self,
        client: &rdkafka::client::Client<C>,
        topic: &str,
        count: u32,
        deadline: Instant,
    ) -> Result<u32> {
        self.ask_about(topic, "find the partitions of", deadline, |timeout| {
            let found = client::partitions(client, topic, timeout)?;
            found.filter(|&found| found >= count).ok_or(NOT_FOUND)
        })
    }

    pub(super) fn unavailable(&self, action: &str, code: Code) -> TopicError {
        let Properties {
            servers, timeout, ..
        } = &self.properties;
        let what = format!("could not {action} within {timeout:?}, at Kafka {servers:?}: {code}");
        let reason = self.poll_events().explain(what);
        TopicError::Unavailable { reason }
    }

    /// `None` if the topic does not exist.
    pub(super) fn describe(
        &self,
        topic: &str,
        timeout: Duration,
    ) -> KafkaResult<Option<Description>> {
        let partitions = client::partitions(self.query_client.client(), topic, timeout)?;
        // The client logs the id before it returns the answer.
        let id = self.poll_events().topic_id(topic);
        let partitions = partitions.filter(|_| !self.deleted.lock().contains(&id));
        Ok(partitions.map(|partitions| Description { id, partitions }))
    }

    /// From now on, `describe` takes the topic with this id for missing, whichever broker it asks.
    pub(super) fn note_deleted(&self, id: TopicId) {
        let mut deleted = self.deleted.lock();
        deleted.extend(id.is_known().then_some(id));
        if deleted.len() > DELETED_IDS {
            deleted.pop_front();
        }
    }

    /// How many copies the topic's first partition has.
    pub(super) fn replication(&self, topic: &str, deadline: Instant) -> Result<u16> {
        self.ask_about(topic, "describe", deadline, |timeout| {
            let metadata = self.query_client.fetch_metadata(Some(topic), timeout)?;
            let first = metadata
                .topics()
                .iter()
                .flat_map(MetadataTopic::partitions)
                .next();
            first
                .map(|first| first.replicas().len() as u16)
                .ok_or(NOT_FOUND)
        })
    }

    /// Every topic but Kafka's own, with its number of partitions.
    pub(super) fn topics(&self, deadline: Instant) -> Result<Vec<(String, u32)>> {
        let all = |timeout| self.query_client.fetch_metadata(None, timeout);
        let metadata = self.ask("list topics", deadline, all)?;
        let internal = [OFFSETS_TOPIC, "__transaction_state", "__share_group_state"];
        let topics = metadata.topics().iter();
        let ours = topics.filter(|topic| !internal.contains(&topic.name()));
        let describe =
            |topic: &MetadataTopic| (topic.name().into(), topic.partitions().len() as u32);
        Ok(ours.map(describe).collect())
    }

    /// What each partition has at `at`: its beginning, its end or a time. One request to a broker.
    pub(super) fn offsets(
        &self,
        topic: &str,
        partitions: u32,
        at: Offset,
        timeout: Duration,
    ) -> KafkaResult<Vec<Option<u64>>> {
        let wanted = client::every_partition(topic, partitions, at);
        let found = self.query_client.offsets_for_times(wanted, timeout)?;
        let offsets = client::offsets_in(&found, partitions)?;
        // Only a time can have no offset. Otherwise the partition had no leader to ask.
        if !matches!(at, Offset::Offset(_)) && offsets.contains(&None) {
            return Err(KafkaError::MetadataFetch(Code::LeaderNotAvailable));
        }
        Ok(offsets)
    }
}

/// Whether a broker was reached, and one side would not trust the other.
fn is_denial(code: Code, reason: &str) -> bool {
    // A connection that breaks during the handshake has these codes too, and is worth a retry.
    match code {
        Code::Authentication => !reason.contains("Disconnected"),
        Code::SSL => reason.contains("certificate"),
        _ => false,
    }
}

/// The client would not start with this combination of properties.
pub(super) fn rejected(properties: &Properties, error: &KafkaError) -> TopicError {
    let reason = match error {
        KafkaError::ClientConfig(_, why, ..) | KafkaError::ClientCreation(why) => why.clone(),
        other => other.to_string(),
    };
    TopicError::invalid("properties", properties.secrets.hide(&reason))
}
