//! [`Topic`], and managing its groups. `publish` and `consumer` add the rest of its methods.

use std::fmt;
use std::ops::Range;

use crate::event::Event;
use crate::store::{Headers, Result};
use crate::topic::log::TypedLog;
use crate::topic::publish::partitioner::Partitioner;
use crate::topic::{Broker, Start, names};

/// A named, partitioned log of events of one type.
///
/// It keeps one copy of each event until retention removes it, and each consumer has a cursor of
/// its own, so a slow or absent one only lags. Clones are cheap, and keep the [`Broker`] alive.
///
/// ```
/// use std::time::Duration;
/// use typebus::{Broker, Start};
///
/// let broker = Broker::in_memory();
/// let news = broker.topic::<String>("news").create()?;
/// news.publish("first".to_owned())?;
///
/// let mut reader = news.consumer().start(Start::Earliest).reader()?;
/// let records = reader.poll(10, Duration::from_secs(1))?;
/// assert_eq!((records[0].offset(), records[0].as_str()), (0, "first"));
/// # anyhow::Ok(())
/// ```
pub struct Topic<E> {
    pub(crate) log: TypedLog<E>,
    pub(crate) partitioner: Partitioner,
    pub(crate) headers: Headers,
    pub(crate) broker: Broker,
}

/// How far a group is behind in one partition.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Lag {
    /// The partition.
    pub partition: u32,
    /// Where the group resumes.
    pub committed: u64,
    /// The offset that the next record will get.
    pub end: u64,
    /// How many of the offsets still kept the group has yet to commit.
    pub records: u64,
}

impl<E: Event> Topic<E> {
    pub(crate) fn new(broker: Broker, log: TypedLog<E>, partitioner: Partitioner) -> Self {
        Self {
            log,
            partitioner,
            headers: Headers::new(),
            broker,
        }
    }

    /// The topic's name.
    pub fn name(&self) -> &str {
        &self.log.entry.name
    }

    /// How many partitions it has. On Kafka an operator can add more.
    pub fn partitions(&self) -> u32 {
        self.log.entry.partitions()
    }

    /// A handle that adds this header, such as the publisher's name, to all that it publishes.
    #[must_use]
    pub fn with_header(&self, name: impl Into<String>, value: impl Into<Vec<u8>>) -> Self {
        let headers = self.headers.clone().with(name, value);
        Self {
            headers,
            ..self.clone()
        }
    }

    /// For each partition, from the oldest offset kept to the one that the next record will get.
    ///
    /// # Errors
    /// If the topic has been deleted, or the store fails.
    pub fn offsets(&self) -> Result<Vec<Range<u64>>> {
        self.log.entry.log.bounds()
    }

    /// The groups that have offsets in this topic, sorted.
    ///
    /// # Errors
    /// If the topic has been deleted, or the store fails.
    pub fn groups(&self) -> Result<Vec<String>> {
        let mut groups = self.log.entry.log.groups()?;
        groups.sort();
        Ok(groups)
    }

    /// How far the group's commits are behind, for each partition.
    ///
    /// # Errors
    /// [`UnknownGroup`](crate::TopicError::UnknownGroup), or a failure of the store.
    pub fn lag(&self, group: &str) -> Result<Vec<Lag>> {
        self.log.entry.lag(group)
    }

    /// Sets where the group resumes, making it if it is new. [`Start::At`] moves one partition of
    /// a group that exists, and leaves the others.
    ///
    /// # Errors
    /// [`GroupActive`](crate::TopicError::GroupActive) while it has members, an invalid name or
    /// position, or a failure of the store.
    pub fn reset_group(&self, group: &str, to: Start) -> Result<()> {
        names::check(group)?;
        self.log.state.check_open()?;
        let entry = &self.log.entry;
        let mut offsets = entry.resolve(to)?;
        if let Start::At(moved) = to {
            let commits = entry.log.committed(group)?;
            let exists = commits.iter().any(Option::is_some);
            for ((partition, offset), commit) in (0..).zip(&mut offsets).zip(commits) {
                if exists && partition != moved.partition {
                    // With no commit, the partition was added after the group began.
                    *offset = commit.unwrap_or(0);
                }
            }
        }
        entry.log.reset(group, &offsets)
    }

    /// Forgets the group's offsets. Its dead-letter topic stays.
    ///
    /// # Errors
    /// [`GroupActive`](crate::TopicError::GroupActive) while it has members,
    /// [`UnknownGroup`](crate::TopicError::UnknownGroup), or a failure of the store.
    pub fn delete_group(&self, group: &str) -> Result<()> {
        self.log.state.check_open()?;
        self.log.entry.committed(group)?;
        self.log.entry.log.delete_group(group)?;
        self.log.entry.joined_groups.lock().remove(group);
        self.broker.catalog().delete_start_markers(group)
    }
}

impl<E> Clone for Topic<E> {
    fn clone(&self) -> Self {
        Self {
            log: self.log.clone(),
            partitioner: self.partitioner.clone(),
            headers: self.headers.clone(),
            broker: self.broker.clone(),
        }
    }
}

impl<E> fmt::Debug for Topic<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Topic")
            .field("name", &self.log.entry.name)
            .field("partitions", &self.log.entry.partitions())
            .finish_non_exhaustive()
    }
}
