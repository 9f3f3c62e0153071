//! Topics on Apache Kafka, as plain records in plain topics.
//!
//! A store has one client for metadata and offsets, and from its first publish one producer. Each
//! session has a client that only fetches. A member of a group has a second client, on a thread of
//! its own, that only keeps the membership and commits: so a slow handler never misses a poll, and a
//! rebalance stops none of the partitions that stay.
//!
//! The client runs callbacks under its own locks, and they take ours. So it is never called under
//! a lock that a callback takes.

mod admin;
mod assignment;
mod client;
mod cluster;
mod diagnostics;
mod fetcher;
mod group_list;
mod log;
mod member;
mod opening;
mod producer;
mod properties;
mod session;
mod settings;

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};

use self::admin::Admin;
use self::cluster::Cluster;
use self::log::KafkaLog;
pub(crate) use self::properties::KafkaOptions;
use self::properties::Properties;
use super::{ByteLog, ByteStore, Result, Settings};
use crate::runtime::sync::{Mutex, thread};

/// How often we look for topics and partitions that other processes have made.
const RESCAN: Duration = Duration::from_secs(2);
/// How often the watching thread looks whether it is still wanted.
const TICK: Duration = Duration::from_millis(100);

type Logs = Mutex<HashMap<String, Weak<KafkaLog>>>;

pub(crate) struct KafkaStore {
    cluster: Arc<Cluster>,
    logs: Arc<Logs>,
}

impl KafkaStore {
    pub(crate) fn connect(options: &KafkaOptions<'_>) -> Result<Self> {
        let cluster = Arc::new(Cluster::connect(Properties::new(options)?)?);
        let logs = Arc::<Logs>::default();
        let watched = (Arc::downgrade(&cluster), logs.clone());
        cluster
            .threads
            .spawn("kafka", move || watch(&watched.0, &watched.1))?;
        Ok(Self { cluster, logs })
    }
}

/// For as long as the cluster is in use, passes on the query client's logs and looks for changes to
/// the topics that are in use.
fn watch(cluster: &Weak<Cluster>, logs: &Logs) {
    let mut rescan_at = Instant::now() + RESCAN;
    while let Some(cluster) = cluster.upgrade() {
        cluster.poll_events();
        drop(cluster);
        if Instant::now() >= rescan_at {
            let logs: Vec<_> = logs.lock().values().cloned().collect();
            for log in logs.iter().filter_map(Weak::upgrade) {
                log.describe_if_in_use();
            }
            rescan_at = Instant::now() + RESCAN;
        }
        thread::sleep(TICK);
    }
}

impl ByteStore for KafkaStore {
    fn open(&self, name: &str, create: Option<&Settings>) -> Result<Arc<dyn ByteLog>> {
        let log = Arc::new(KafkaLog::open(self.cluster.clone(), name, create)?);
        self.logs.lock().insert(name.into(), Arc::downgrade(&log));
        Ok(log)
    }

    fn topics(&self) -> Result<Vec<String>> {
        let topics = self.cluster.topics(self.cluster.deadline())?;
        Ok(topics.into_iter().map(|(name, _)| name).collect())
    }

    fn delete(&self, name: &str) -> Result<()> {
        let (cluster, deadline) = (&*self.cluster, self.cluster.deadline());
        let action = format!("delete {name:?}");
        let doomed = cluster.ask(&action, deadline, |timeout| cluster.describe(name, timeout))?;
        Admin::new(cluster, deadline)?.delete(name)?;
        self.logs.lock().remove(name);
        cluster.producer.reset();
        // The brokers hear of it a moment after the controller.
        cluster.ask(
            &format!("see {name:?} go"),
            deadline,
            |timeout| match cluster.describe(name, timeout)? {
                Some(_) => Err(KafkaError::MetadataFetch(Code::TopicAlreadyExists)),
                None => Ok(()),
            },
        )?;
        // That was one broker, and the next question may go to another.
        cluster.note_deleted(doomed.map(|topic| topic.id).unwrap_or_default());
        Ok(())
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
