//! The connection to a cluster, and questions that are asked again until it answers.

use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rdkafka::config::FromClientConfigAndContext;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::metadata::MetadataTopic;
use rdkafka::{ClientConfig, Offset};

use super::client::{self, Diagnostics, DropInBackground, Threads};
use super::producer::Producer;
use super::properties::Properties;
use crate::runtime::sync::thread;
use crate::store::{Result, TopicError};

/// How long the first try at a question may take. It doubles, so a slow link gets its answer too.
pub(super) const FIRST_TIMEOUT: Duration = Duration::from_millis(500);
pub(super) const RETRY_PAUSE: Duration = Duration::from_millis(25);
/// How long one broker may deny a topic that another has just told us of.
const PROPAGATION: Duration = Duration::from_secs(3);
/// How often the reporting thread looks whether it is still wanted.
const TICK: Duration = Duration::from_millis(100);

pub(super) struct Cluster {
    pub(super) properties: Arc<Properties>,
    pub(super) threads: Threads,
    clients: DropInBackground<Arc<Clients>>,
    /// Last, so that it is dropped after the clients.
    _wait_for_close: WaitForClose,
}

struct Clients {
    /// Asks for metadata and offsets. It reads no record and joins no group.
    query_client: BaseConsumer<Diagnostics>,
    producer: Producer,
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
        let (properties, threads) = (Arc::new(properties), Threads::default());
        let rejected = |error| rejected(&properties, &error);
        let diagnostics = Diagnostics::new(&properties.secrets);
        let clients = Arc::new(Clients {
            producer: Producer::new(properties.clone()).map_err(rejected)?,
            query_client: properties
                .plain()
                .create_with_context(diagnostics)
                .map_err(rejected)?,
        });
        let weak = Arc::downgrade(&clients);
        threads.spawn("kafka", move || serve(&weak))?;
        let cluster = Self {
            properties,
            clients: threads.drop_in_background(clients),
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
                .query_client()
                .fetch_metadata(Some("__consumer_offsets"), timeout);
            match self.query_client().context().last_error() {
                Some(last_error)
                    if answer.is_err() && is_denial(last_error.code, &last_error.reason) =>
                {
                    let (servers, reason) = (&self.properties.servers, last_error.reason);
                    let denied = format!("could not log in to Kafka at {servers:?}: {reason:?}");
                    Ok(Err(TopicError::other(denied)))
                }
                _ => answer.map(|_| Ok(())),
            }
        })?
    }

    pub(super) fn producer(&self) -> &Producer {
        &self.clients.producer
    }

    pub(super) fn query_client(&self) -> &BaseConsumer<Diagnostics> {
        &self.clients.query_client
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
        let made = config.create_with_context(Diagnostics::new(&self.properties.secrets));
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
                    && self.partitions(topic, FIRST_TIMEOUT) == Ok(None);
                if gone { Ok(None) } else { Err(error) }
            })
        });
        answer?.ok_or_else(|| TopicError::unknown_topic(topic))
    }

    pub(super) fn unavailable(&self, action: &str, code: Code) -> TopicError {
        let Properties {
            servers, timeout, ..
        } = &*self.properties;
        let what = format!("could not {action} within {timeout:?}, at Kafka {servers:?}: {code}");
        let reason = self.query_client().context().explain(what);
        TopicError::Unavailable { reason }
    }

    /// How many partitions the topic has, if it exists.
    pub(super) fn partitions(&self, topic: &str, timeout: Duration) -> KafkaResult<Option<u32>> {
        let metadata = self.query_client().fetch_metadata(Some(topic), timeout)?;
        let found = metadata.topics().first();
        let count = found.map_or(0, |topic| topic.partitions().len() as u32);
        match found.and_then(MetadataTopic::error).map(Code::from) {
            Some(code) if client::is_unknown_topic(code) => Ok(None),
            None if count > 0 => Ok(Some(count)),
            code => Err(KafkaError::MetadataFetch(
                code.unwrap_or(Code::LeaderNotAvailable),
            )),
        }
    }

    /// Every topic but Kafka's own, with its number of partitions.
    pub(super) fn topics(&self, deadline: Instant) -> Result<Vec<(String, u32)>> {
        let all = |timeout| self.query_client().fetch_metadata(None, timeout);
        let metadata = self.ask("list topics", deadline, all)?;
        let internal = [
            "__consumer_offsets",
            "__transaction_state",
            "__share_group_state",
        ];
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
        deadline: Instant,
    ) -> Result<Vec<Option<u64>>> {
        self.ask_about(topic, "find offsets in", deadline, |timeout| {
            let wanted = client::every_partition(topic, partitions, at);
            let found = self.query_client().offsets_for_times(wanted, timeout)?;
            let offsets = client::offsets_in(&found, partitions)?;
            // Only a time can have no offset. Otherwise the partition had no leader to ask.
            if !matches!(at, Offset::Offset(_)) && offsets.contains(&None) {
                return Err(KafkaError::MetadataFetch(Code::LeaderNotAvailable));
            }
            Ok(offsets)
        })
    }

    pub(super) fn bounds(
        &self,
        topic: &str,
        partitions: u32,
        deadline: Instant,
    ) -> Result<Vec<Range<u64>>> {
        let starts = self.offsets(topic, partitions, Offset::Beginning, deadline)?;
        let ends = self.offsets(topic, partitions, Offset::End, deadline)?;
        let pairs = starts.into_iter().flatten().zip(ends.into_iter().flatten());
        Ok(pairs.map(|(start, end)| start..end.max(start)).collect())
    }
}

/// Passes on delivery reports and logs for as long as the cluster is in use.
fn serve(clients: &Weak<Clients>) {
    while let Some(clients) = clients.upgrade() {
        clients.producer.serve(TICK);
        while client::next_event(&clients.query_client, clients.query_client.context()).is_some() {}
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
