//! Creating, configuring and deleting topics, and deleting groups.

use std::time::{Duration, Instant};

use rdkafka::admin::{
    AdminClient, AdminOptions, AlterConfig, ConfigEntry, ConfigSource, NewTopic, ResourceSpecifier,
    TopicReplication, TopicResult,
};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};

use super::client::{self, DropInBackground};
use super::cluster::{Cluster, FIRST_TIMEOUT, PROPAGATION, RETRY_PAUSE};
use super::diagnostics::Diagnostics;
use super::settings::{TopicConfig, UNCLEAN_ELECTION};
use crate::runtime::sync::thread;
use crate::runtime::wait;
use crate::store::{Result, Retention, Settings, TopicError};

const REPLICATION: u16 = 3;
/// The client refuses a request with a longer timeout.
const LONGEST_REQUEST: Duration = Duration::from_secs(60 * 60);

/// A client for one change. Nothing reads its queue of logs, so it must not live long.
pub(super) struct Admin<'a> {
    cluster: &'a Cluster,
    client: DropInBackground<AdminClient<Diagnostics>>,
    deadline: Instant,
}

impl<'a> Admin<'a> {
    pub(super) fn new(cluster: &'a Cluster, deadline: Instant) -> Result<Self> {
        let client = cluster.client(&cluster.properties.plain())?;
        let client = cluster.threads.drop_in_background(client);
        Ok(Self {
            cluster,
            client,
            deadline,
        })
    }

    /// Creates the topic. Returns `false` if somebody else has just done so.
    pub(super) fn create(&self, name: &str, settings: &Settings) -> Result<bool> {
        let least = settings.replication.or(settings.min_in_sync).unwrap_or(1);
        let most = settings.replication.unwrap_or(REPLICATION.max(least));
        // Only the controller knows the cluster's size: metadata leaves out brokers that are down.
        for copies in (least..=most).rev() {
            let send = |config: &TopicConfig| {
                let replication = TopicReplication::Fixed(copies.into());
                let topic = NewTopic::new(name, settings.partitions.cast_signed(), replication);
                let topic = config.0.iter().fold(topic, |topic, (k, v)| topic.set(k, v));
                self.change(&format!("create {name:?}"), |options| {
                    self.client.create_topics([&topic], options)
                })
            };
            let batch_bytes = self.cluster.properties.batch_bytes;
            let mut config = TopicConfig::new(settings, copies, batch_bytes);
            let mut outcome = send(&config)?;
            if outcome == Code::PolicyViolation {
                // Hosted clusters forbid setting it at all, and by default it is off already.
                config.0.remove(UNCLEAN_ELECTION);
                outcome = send(&config)?;
                if outcome == Code::NoError {
                    tracing::warn!(target: "typebus", topic = name, "the cluster's policy refuses `{UNCLEAN_ELECTION}=false`, so the topic has the cluster's own value");
                }
            }
            match outcome {
                Code::NoError => return Ok(true),
                Code::TopicAlreadyExists => return Ok(false),
                Code::InvalidReplicationFactor => {}
                // rdkafka drops the broker's own explanation, so show what it was asked.
                code => {
                    let (partitions, config) = (settings.partitions, config.list());
                    let action = format!(
                        "create {name:?} with {partitions} partitions, {copies} copies and {config}"
                    );
                    return Err(client::refusal(&action, code));
                }
            }
        }
        let key = settings
            .replication
            .map_or("min_in_sync", |_| "replication");
        let problem = format!("the cluster has fewer than {least} brokers");
        Err(TopicError::invalid(key, problem))
    }

    /// The topic's whole config, with what it takes from the cluster's.
    pub(super) fn config(&self, name: &str) -> Result<TopicConfig> {
        let entries = self.config_entries(name)?.into_iter();
        let pairs = entries.filter_map(|entry| Some((entry.name, entry.value?)));
        Ok(TopicConfig(pairs.collect()))
    }

    fn config_entries(&self, name: &str) -> Result<Vec<ConfigEntry>> {
        let (action, topic) = (
            format!("read the settings of {name:?}"),
            ResourceSpecifier::Topic(name),
        );
        let give_up = self.deadline.min(Instant::now() + FIRST_TIMEOUT);
        loop {
            let describe = |options: &_| self.client.describe_configs([&topic], options);
            let mut answer = self.request(&action, describe, Ok)?;
            // rdkafka drops the error, and leaves the list empty.
            match answer.pop().and_then(Result::ok) {
                Some(found) if !found.entries.is_empty() => return Ok(found.entries),
                // This broker may be the last to hear of a new topic.
                _ if Instant::now() < give_up => thread::sleep(RETRY_PAUSE),
                _ => return Err(unexplained(&action, "DescribeConfigs")),
            }
        }
    }

    pub(super) fn set_retention(&self, name: &str, retention: Retention) -> Result<()> {
        let action = format!("change the retention of {name:?}");
        // The request replaces all of the topic's own settings, so the others are sent again.
        let mut config = TopicConfig::default();
        for entry in self.config_entries(name)? {
            match (entry.source, entry.value) {
                (ConfigSource::DynamicTopic, Some(value)) => {
                    drop(config.0.insert(entry.name, value))
                }
                (ConfigSource::DynamicTopic, None) => {
                    let hidden = format!("`update` on a topic whose {:?} is hidden", entry.name);
                    return Err(client::unsupported(hidden));
                }
                _ => {}
            }
        }
        config.set_retention(retention);
        let change = AlterConfig::new(ResourceSpecifier::Topic(name));
        let change = config
            .0
            .iter()
            .fold(change, |change, (k, v)| change.set(k, v));
        self.request(
            &action,
            |options| self.client.alter_configs([&change], options),
            Ok,
        )?;

        // rdkafka drops this error too, so only reading the settings back tells.
        let give_up = self.deadline.min(Instant::now() + PROPAGATION);
        while !self.config(name)?.has_retention(retention) {
            if Instant::now() >= give_up {
                return Err(unexplained(&action, "AlterConfigs"));
            }
            thread::sleep(RETRY_PAUSE);
        }
        Ok(())
    }

    pub(super) fn delete(&self, name: &str) -> Result<()> {
        let action = format!("delete {name:?}");
        match self.change(&action, |options| {
            self.client.delete_topics(&[name], options)
        })? {
            Code::NoError => Ok(()),
            code if client::is_unknown_topic(code) => Err(TopicError::unknown_topic(name)),
            code => Err(client::refusal(&action, code)),
        }
    }

    pub(super) fn delete_group(&self, group: &str) -> Result<()> {
        let action = format!("delete group {group:?}");
        match self.change(&action, |options| {
            self.client.delete_groups(&[group], options)
        })? {
            Code::NoError | Code::GroupIdNotFound => Ok(()),
            Code::NonEmptyGroup => Err(TopicError::GroupActive {
                group: group.into(),
            }),
            code => Err(client::refusal(&action, code)),
        }
    }

    /// Sends a request about one thing until the cluster accepts or refuses it.
    fn change<F>(&self, action: &str, send: impl Fn(&AdminOptions) -> F) -> Result<Code>
    where
        F: Future<Output = KafkaResult<Vec<TopicResult>>>,
    {
        self.request(action, send, |mut results| match results.pop() {
            Some(Err((_, code))) if is_passing(code) => Err(KafkaError::AdminOp(code)),
            Some(Err((_, code))) => Ok(code),
            _ => Ok(Code::NoError),
        })
    }

    /// Sends a request until `read` accepts its answer.
    fn request<A, T, F: Future<Output = KafkaResult<A>>>(
        &self,
        action: &str,
        send: impl Fn(&AdminOptions) -> F,
        read: impl Fn(A) -> KafkaResult<T>,
    ) -> Result<T> {
        // A change that is slow is not asked for twice, so each try has all the time that is left.
        self.cluster.ask(action, self.deadline, |least| {
            let left = self.deadline.saturating_duration_since(Instant::now());
            let left = Some(left.max(least).min(LONGEST_REQUEST));
            let options = AdminOptions::new()
                .request_timeout(left)
                .operation_timeout(left);
            let answer = wait::block_on(wait::until(Some(self.deadline), send(&options)));
            read(answer.ok_or(KafkaError::AdminOp(Code::OperationTimedOut))??)
        })
    }
}

fn unexplained(action: &str, right: &str) -> TopicError {
    TopicError::other(format!(
        "Kafka did not {action}: check the user's authorization for `{right}` on the topic, \
         that it still exists, and the cluster's policy"
    ))
}

fn is_passing(code: Code) -> bool {
    matches!(
        code,
        Code::RequestTimedOut
            | Code::OperationTimedOut
            | Code::BrokerTransportFailure
            | Code::NotController
            | Code::NotCoordinator
            | Code::CoordinatorNotAvailable
            | Code::CoordinatorLoadInProgress
            | Code::ThrottlingQuotaExceeded
    )
}
