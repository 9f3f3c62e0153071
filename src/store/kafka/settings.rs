//! A topic's settings, to and from Kafka's topic config.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::time::Duration;

use super::client;
use crate::store::{Result, Retention, Settings};

const RETENTION_BYTES: &str = "retention.bytes";
const RETENTION_MS: &str = "retention.ms";
const SEGMENT_BYTES: &str = "segment.bytes";
const SEGMENT_MS: &str = "segment.ms";
const MIN_IN_SYNC: &str = "min.insync.replicas";
pub(super) const UNCLEAN_ELECTION: &str = "unclean.leader.election.enable";

const DEFAULT_MIN_IN_SYNC: u16 = 2;

#[derive(Default)]
pub(super) struct TopicConfig(pub(super) BTreeMap<String, String>);

impl TopicConfig {
    /// For a new topic with this many `copies`, which must accept batches of `batch_bytes`.
    pub(super) fn new(settings: &Settings, copies: u16, batch_bytes: usize) -> Self {
        let mut config = Self::default();
        config.set("cleanup.policy", "delete");
        config.set(UNCLEAN_ELECTION, false);
        config.set(
            MIN_IN_SYNC,
            settings
                .min_in_sync
                .unwrap_or(DEFAULT_MIN_IN_SYNC.min(copies)),
        );
        config.set("max.message.bytes", batch_bytes);
        if let Some(bytes) = settings.segment_bytes {
            config.set(SEGMENT_BYTES, segment_bytes(bytes, batch_bytes));
        }
        if let Some(retention) = settings.retention {
            config.set_retention(retention);
        }
        config
    }

    fn set(&mut self, name: &str, value: impl ToString) {
        self.0.insert(name.to_owned(), value.to_string());
    }

    /// `None` too for -1, which is Kafka's word for no limit.
    fn number<T: FromStr>(&self, name: &str) -> Option<T> {
        self.0.get(name)?.parse().ok()
    }

    fn retention(&self) -> Retention {
        Retention {
            bytes: self.number(RETENTION_BYTES),
            age: self.number(RETENTION_MS).map(Duration::from_millis),
            ..Retention::default()
        }
    }

    pub(super) fn has_retention(&self, retention: Retention) -> bool {
        let mut rounded = Self::default();
        rounded.set_retention(retention);
        self.retention() == rounded.retention()
    }

    pub(super) fn set_retention(&mut self, Retention { bytes, age, .. }: Retention) {
        // A `segment.ms` that does not follow from the old retention is an operator's, and stays.
        if self.number(SEGMENT_MS) == segment_millis(self.retention().age) {
            match segment_millis(age) {
                Some(millis) => self.set(SEGMENT_MS, millis),
                None => drop(self.0.remove(SEGMENT_MS)),
            }
        }
        let limit = |n: Option<u128>| n.and_then(|n| i64::try_from(n).ok()).unwrap_or(-1);
        self.set(RETENTION_BYTES, limit(bytes.map(u128::from)));
        self.set(RETENTION_MS, limit(age.map(|age| age.as_millis())));
    }

    /// The settings that this config stands for. One that `asked` rounds to is given as asked.
    pub(super) fn settings(&self, asked: &Settings, copies: u16, batch_bytes: usize) -> Settings {
        let (retention, segment) = (asked.retention, self.number(SEGMENT_BYTES));
        let same_segment = |&bytes: &u64| Some(segment_bytes(bytes, batch_bytes)) == segment;
        let retention = retention.filter(|&retention| self.has_retention(retention));
        Settings {
            retention: retention.or(Some(self.retention())),
            segment_bytes: asked.segment_bytes.filter(same_segment).or(segment),
            replication: Some(copies),
            min_in_sync: self.number(MIN_IN_SYNC),
            ..asked.clone()
        }
    }

    /// As `name=value` pairs, for an error.
    pub(super) fn list(&self) -> String {
        let pairs = self.0.iter().map(|(name, value)| format!("{name}={value}"));
        pairs.collect::<Vec<_>>().join(", ")
    }
}

/// A segment must hold the largest batch.
fn segment_bytes(asked: u64, batch_bytes: usize) -> u64 {
    asked.clamp(batch_bytes as u64, i32::MAX as u64)
}

/// Only whole segments go, and by default a quiet partition keeps one open for a week.
fn segment_millis(age: Option<Duration>) -> Option<u128> {
    let age = age.filter(|age| age.as_secs() < 7 * 24 * 60 * 60)?;
    Some(age.max(Duration::from_secs(60)).as_millis())
}

pub(super) fn check_supported(retention: Retention) -> Result<()> {
    let what = match (retention.records, retention.until_read) {
        (None, None) => return Ok(()),
        (Some(_), _) => "retention by count: use `retain_bytes` or `retain_for`",
        (_, Some(_)) => "retention until read: use `retain_bytes` or `retain_for`",
    };
    Err(client::unsupported(what))
}
