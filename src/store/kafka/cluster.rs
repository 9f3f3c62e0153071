//! The connection to a cluster, and questions that are asked again until it answers.

use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rdkafka::config::FromClientConfigAndContext;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::metadata::MetadataTopic;
use rdkafka::{ClientConfig, Offset};

use super::client::{self, ClosedAside, Listener, Threads};
use super::producer::Producer;
use super::properties::Properties;
use crate::runtime::sync::thread;
use crate::store::{Result, TopicError};

/// How long the first try at a question may take. It doubles, so a slow link gets its answer too.
pub(super) const FIRST_PATIENCE: Duration = Duration::from_millis(500);
pub(super) const RETRY_PAUSE: Duration = Duration::from_millis(25);
/// How long one broker may deny a topic that another has just told us of.
const PROPAGATION: Duration = Duration::from_secs(3);
/// How often the reporting thread looks whether it is still wanted.
const TICK: Duration = Duration::from_millis(100);

pub(super) struct Cluster {
    pub(super) properties: Arc<Properties>,
    pub(super) threads: Threads,
    clients: ClosedAside<Arc<Clients>>,
    /// Last, so that it is dropped after the clients.
    _farewell: Farewell,
}

struct Clients {
    /// Asks for metadata and offsets. It reads no record and joins no group.
    probe: BaseConsumer<Listener>,
    producer: Producer,
}

/// Gives the clients a moment to close, so that an exit does not unload OpenSSL under them.
struct Farewell(Threads);

impl Drop for Farewell {
    fn drop(&mut self) {
        self.0.wait(Instant::now() + Duration::from_millis(500));
    }
}

impl Cluster {
    /// Returns once a broker has answered.
    pub(super) fn connect(properties: Properties) -> Result<Self> {
        let (properties, threads) = (Arc::new(properties), Threads::default());
        let rejected = |error| rejected(&properties, &error);
        let listener = Listener::new(&properties.secrets);
        let clients = Arc::new(Clients {
            producer: Producer::new(properties.clone()).map_err(rejected)?,
            probe: properties
                .plain()
                .create_with_context(listener)
                .map_err(rejected)?,
        });
        let weak = Arc::downgrade(&clients);
        threads.spawn("kafka", move || serve(&weak))?;
        let cluster = Self {
            properties,
            clients: threads.closing_aside(clients),
            _farewell: Farewell(threads.clone()),
            threads,
        };
        cluster.greet()?;
        Ok(cluster)
    }

    fn greet(&self) -> Result<()> {
        self.ask("connect", self.deadline(), |patience| {
            // Any name would do, and one topic costs less than all of them.
            let answer = self
                .probe()
                .fetch_metadata(Some("__consumer_offsets"), patience);
            match self.probe().context().trouble() {
                Some(trouble) if answer.is_err() && is_denial(trouble.code, &trouble.reason) => {
                    let (servers, reason) = (&self.properties.servers, trouble.reason);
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

    pub(super) fn probe(&self) -> &BaseConsumer<Listener> {
        &self.clients.probe
    }

    /// When a call that starts now must end.
    pub(super) fn deadline(&self) -> Instant {
        Instant::now() + self.properties.timeout
    }

    /// A client of its own, for one session or one call.
    pub(super) fn client<T>(&self, config: &ClientConfig) -> Result<T>
    where
        T: FromClientConfigAndContext<Listener>,
    {
        let made = config.create_with_context(Listener::new(&self.properties.secrets));
        made.map_err(|error| rejected(&self.properties, &error))
    }

    /// Repeats `question`, which is told how long it may take, until it is answered or refused.
    pub(super) fn ask<T>(
        &self,
        action: &str,
        deadline: Instant,
        mut question: impl FnMut(Duration) -> KafkaResult<T>,
    ) -> Result<T> {
        let mut patience = FIRST_PATIENCE;
        loop {
            let began = Instant::now();
            let allowed = patience.min(deadline.saturating_duration_since(began));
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
            patience = patience.max(2 * began.elapsed());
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
        let answer = self.ask(&action, deadline, |patience| {
            question(patience).map(Some).or_else(|error| {
                let gone = Instant::now() >= believe_at
                    && Instant::now() + FIRST_PATIENCE <= deadline
                    && self.partitions(topic, FIRST_PATIENCE) == Ok(None);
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
        let reason = self.probe().context().explain(what);
        TopicError::Unavailable { reason }
    }

    /// How many partitions the topic has, if it exists.
    pub(super) fn partitions(&self, topic: &str, patience: Duration) -> KafkaResult<Option<u32>> {
        let metadata = self.probe().fetch_metadata(Some(topic), patience)?;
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
        let all = |patience| self.probe().fetch_metadata(None, patience);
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
        self.ask_about(topic, "find offsets in", deadline, |patience| {
            let wanted = client::every_partition(topic, partitions, at);
            let found = self.probe().offsets_for_times(wanted, patience)?;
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
        while client::next_event(&clients.probe, clients.probe.context()).is_some() {}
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
