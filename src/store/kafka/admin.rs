//! Creating and deleting topics, and deleting groups.

use std::time::{Duration, Instant};

use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication, TopicResult};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};

use super::client::{self, Diagnostics, DropInBackground};
use super::cluster::Cluster;
use crate::runtime::wait;
use crate::store::{Result, Retention, Settings, TopicError};

const REPLICATION: u16 = 3;
const MIN_IN_SYNC: u16 = 2;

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

    /// Creates the topic, unless somebody else has just done so.
    pub(super) fn create(&self, name: &str, settings: &Settings) -> Result<()> {
        let action = format!("create {name:?}");
        let least = settings.replication.or(settings.min_in_sync).unwrap_or(1);
        let most = settings.replication.unwrap_or(REPLICATION.max(least));
        // Only the controller knows the cluster's size: metadata leaves out brokers that are down.
        for copies in (least..=most).rev() {
            let config = self.topic_config(settings, copies);
            let replication = TopicReplication::Fixed(copies.into());
            let topic = NewTopic::new(name, settings.partitions.cast_signed(), replication);
            let topic = config.iter().fold(topic, |topic, (k, v)| topic.set(k, v));
            match self.request(&action, |options| {
                self.client.create_topics([&topic], options)
            })? {
                Code::NoError | Code::TopicAlreadyExists => return Ok(()),
                Code::InvalidReplicationFactor => {}
                code => return Err(client::refusal(&action, code)),
            }
        }
        let key = settings
            .replication
            .map_or("min_in_sync", |_| "replication");
        let problem = format!("the cluster has fewer than {least} brokers");
        Err(TopicError::invalid(key, problem))
    }

    fn topic_config(&self, settings: &Settings, copies: u16) -> Vec<(&'static str, String)> {
        let in_sync = settings.min_in_sync.unwrap_or(MIN_IN_SYNC.min(copies));
        let batch_bytes = self.cluster.properties.batch_bytes as u64;
        let mut config = vec![
            ("cleanup.policy", "delete".to_owned()),
            ("unclean.leader.election.enable", "false".to_owned()),
            ("min.insync.replicas", in_sync.to_string()),
            ("max.message.bytes", batch_bytes.to_string()),
        ];
        if let Some(bytes) = settings.segment_bytes {
            // A segment must hold the largest batch.
            let bytes = bytes.clamp(batch_bytes, i32::MAX as u64);
            config.push(("segment.bytes", bytes.to_string()));
        }
        if let Some(Retention { bytes, age, .. }) = settings.retention {
            let limit = |n: Option<u128>| {
                n.and_then(|n| i64::try_from(n).ok())
                    .unwrap_or(-1)
                    .to_string()
            };
            config.push(("retention.bytes", limit(bytes.map(u128::from))));
            config.push(("retention.ms", limit(age.map(|age| age.as_millis()))));
            // Only whole segments go, and by default a quiet partition keeps one open for a week.
            if let Some(age) = age.filter(|age| age.as_secs() < 7 * 24 * 60 * 60) {
                let open_for = age.max(Duration::from_secs(60));
                config.push(("segment.ms", open_for.as_millis().to_string()));
            }
        }
        config
    }

    pub(super) fn delete(&self, name: &str) -> Result<()> {
        let action = format!("delete {name:?}");
        match self.request(&action, |options| {
            self.client.delete_topics(&[name], options)
        })? {
            Code::NoError => Ok(()),
            code if client::is_unknown_topic(code) => Err(TopicError::unknown_topic(name)),
            code => Err(client::refusal(&action, code)),
        }
    }

    pub(super) fn delete_group(&self, group: &str) -> Result<()> {
        let action = format!("delete group {group:?}");
        match self.request(&action, |options| {
            self.client.delete_groups(&[group], options)
        })? {
            Code::NoError | Code::GroupIdNotFound => Ok(()),
            Code::NonEmptyGroup => Err(TopicError::GroupActive {
                group: group.into(),
            }),
            code => Err(client::refusal(&action, code)),
        }
    }

    /// Sends a request about one thing until the cluster gives its outcome.
    fn request<F>(&self, action: &str, send: impl Fn(&AdminOptions) -> F) -> Result<Code>
    where
        F: Future<Output = KafkaResult<Vec<TopicResult>>>,
    {
        // A change that is slow is not asked for twice, so each try has all the time that is left.
        self.cluster.ask(action, self.deadline, |least| {
            let left = self.deadline.saturating_duration_since(Instant::now());
            let left = Some(left.max(least));
            let options = AdminOptions::new()
                .request_timeout(left)
                .operation_timeout(left);
            let answer = wait::block_on(wait::until(Some(self.deadline), send(&options)));
            let outcome = answer
                .ok_or(KafkaError::AdminOp(Code::OperationTimedOut))??
                .pop();
            match outcome
                .and_then(Result::err)
                .map_or(Code::NoError, |(_, code)| code)
            {
                code if is_passing(code) => Err(KafkaError::AdminOp(code)),
                code => Ok(code),
            }
        })
    }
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
