//! Topics on Apache Kafka, as plain records in plain topics.
//!
//! A store has one producer, and one client for metadata and offsets. Each session has a client that
//! only fetches. A member of a group has a second client, on a thread of its own, that only keeps
//! the membership and commits: so a slow handler never misses a poll, and a rebalance stops none of
//! the partitions that stay.
//!
//! The client runs callbacks under its own locks, and they take ours. So it is never called under
//! a lock of ours.

mod admin;
mod assignment;
mod client;
mod cluster;
mod fetcher;
mod log;
mod member;
mod producer;
mod properties;
mod session;

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};

use self::admin::Admin;
use self::cluster::Cluster;
use self::log::KafkaLog;
pub(crate) use self::properties::KafkaOptions;
use self::properties::Properties;
use super::{ByteLog, ByteStore, Result, Settings, TopicError};
use crate::runtime::sync::Mutex;

/// How often patterns look for topics that other processes have made.
const RESCAN: Duration = Duration::from_secs(2);

pub(crate) struct KafkaStore {
    cluster: Arc<Cluster>,
    logs: Mutex<HashMap<String, Weak<KafkaLog>>>,
}

impl KafkaStore {
    pub(crate) fn connect(options: &KafkaOptions<'_>) -> Result<Self> {
        Ok(Self {
            cluster: Arc::new(Cluster::connect(Properties::new(options)?)?),
            logs: Mutex::default(),
        })
    }

    /// Creates the topic, and waits until the leader of every partition serves it.
    fn create(&self, name: &str, settings: &Settings, deadline: Instant) -> Result<u32> {
        let cluster = &*self.cluster;
        Admin::new(cluster, deadline)?.create(name, settings)?;
        let partitions = cluster.ask(&format!("find the new {name:?}"), deadline, |timeout| {
            let found = cluster.partitions(name, timeout)?;
            found.ok_or(KafkaError::MetadataFetch(Code::UnknownTopicOrPartition))
        })?;
        cluster.bounds(name, partitions, deadline)?;
        Ok(partitions)
    }
}

impl ByteStore for KafkaStore {
    fn open(&self, name: &str, create: Option<&Settings>) -> Result<Arc<dyn ByteLog>> {
        create.map_or(Ok(()), check_supported)?;
        let (cluster, deadline) = (&self.cluster, self.cluster.deadline());
        let look = |timeout| cluster.partitions(name, timeout);
        let partitions = match (
            cluster.ask(&format!("open {name:?}"), deadline, look)?,
            create,
        ) {
            (Some(partitions), _) => partitions,
            (None, Some(settings)) => self.create(name, settings, deadline)?,
            (None, None) => return Err(TopicError::unknown_topic(name)),
        };
        let left = deadline.saturating_duration_since(Instant::now());
        cluster
            .producer()
            .prepare(name, left.min(cluster::FIRST_TIMEOUT));
        let log = Arc::new(KafkaLog::new(cluster.clone(), name, partitions));
        self.logs.lock().insert(name.into(), Arc::downgrade(&log));
        Ok(log)
    }

    fn topics(&self) -> Result<Vec<String>> {
        let topics = self.cluster.topics(self.cluster.deadline())?;
        Ok(topics.into_iter().map(|(name, _)| name).collect())
    }

    fn delete(&self, name: &str) -> Result<()> {
        let (cluster, deadline) = (&*self.cluster, self.cluster.deadline());
        Admin::new(cluster, deadline)?.delete(name)?;
        self.logs.lock().remove(name);
        // The brokers hear of it a moment after the controller.
        cluster.ask(
            &format!("see {name:?} go"),
            deadline,
            |timeout| match cluster.partitions(name, timeout)? {
                Some(_) => Err(KafkaError::MetadataFetch(Code::TopicAlreadyExists)),
                None => Ok(()),
            },
        )
    }

    fn close(&self, deadline: Instant) -> Result<()> {
        // An append waits for its acknowledgement, so only marks can be outstanding.
        let logs: Vec<_> = self
            .logs
            .lock()
            .values()
            .filter_map(Weak::upgrade)
            .collect();
        logs.iter().try_for_each(|log| log.store_marks(deadline))
    }

    fn rescan(&self) -> Option<Duration> {
        Some(RESCAN)
    }
}

fn check_supported(settings: &Settings) -> Result<()> {
    let retention = settings.retention.unwrap_or_default();
    let what = match (retention.records, retention.until_read) {
        (None, None) => return Ok(()),
        (Some(_), _) => "retention by count: use `retain_bytes` or `retain_for`",
        (_, Some(_)) => "retention until read: use `retain_bytes` or `retain_for`",
    };
    Err(client::unsupported(what))
}
