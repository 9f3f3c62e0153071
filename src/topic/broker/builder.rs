use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::catalog::{Request, Typing};
use crate::config;
use crate::event::Event;
use crate::store::{Result, Retention, Settings, TopicError, UntilRead, WhenFull};
use crate::topic::codec::{codec_methods, measure};
use crate::topic::log::Backend;
use crate::topic::publish::partitioner::Partitioner;
use crate::topic::{Broker, Codec, Topic};

impl Broker {
    /// Describes a topic, to create or open. A name is 1 to 249 of `A-Z a-z 0-9 . _ -`.
    pub fn topic<E: Event>(&self, name: impl Into<String>) -> TopicBuilder<E> {
        TopicBuilder {
            broker: self.clone(),
            name: name.into(),
            partitions: None,
            settings: Settings::default(),
            weights: None,
            codec: None,
            checks: true,
        }
    }
}

/// Describes a topic, then [creates](Self::create), [opens](Self::open) or
/// [updates](Self::update) it.
///
/// Segments and replication are fixed when the topic is made, and only `update` changes its
/// retention. Retention removes a whole segment at a time, from each partition by itself. By default
/// memory keeps the newest 1,000,000 records, and disk 7 days; any `retain_` call replaces that.
///
/// ```
/// use typebus::Broker;
///
/// let broker = Broker::in_memory();
/// let lines = broker.topic::<String>("lines").partitions(4).retain_records(10_000).raw().create()?;
/// assert_eq!(lines.partitions(), 4);
/// # anyhow::Ok(())
/// ```
#[must_use = "call `create`, `open` or `update`"]
pub struct TopicBuilder<E> {
    broker: Broker,
    name: String,
    partitions: Option<u32>,
    settings: Settings,
    weights: Option<Vec<u32>>,
    codec: Option<Arc<dyn Codec<E>>>,
    checks: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Action {
    Create,
    Open,
    Update,
}

codec_methods!(TopicBuilder);

impl<E: Event> TopicBuilder<E> {
    /// The number of partitions, 1 (the default) to 10,000. Only Kafka's own tools can add more.
    pub fn partitions(mut self, count: u32) -> Self {
        self.partitions = Some(count);
        self
    }

    /// How many keyless records in a row this handle sends to each partition. The default is 1 each.
    pub fn weights(mut self, weights: impl IntoIterator<Item = u32>) -> Self {
        let most = Settings::MAX_PARTITIONS as usize + 1;
        self.weights = Some(weights.into_iter().take(most).collect());
        self
    }

    /// Whether this handle checks that each event reads back equal before it is stored. The default
    /// is `true`.
    ///
    /// JSON and postcard decode the event again and compare what the two serialize. Turning that off
    /// makes a publish faster, but an event that the format cannot hold is then stored changed or
    /// undecodable.
    pub fn check_on_publish(mut self, check: bool) -> Self {
        self.checks = check;
        self
    }

    /// Keeps the newest `count` records. Not on Kafka.
    pub fn retain_records(mut self, count: u64) -> Self {
        self.retention().records = Some(count);
        self
    }

    /// Keeps the newest `bytes`.
    ///
    /// Memory counts a `String` or `Vec<u8>` by its length. Any other event that may own memory is
    /// counted by its encoding, so without a codec this setting is refused.
    pub fn retain_bytes(mut self, bytes: u64) -> Self {
        self.retention().bytes = Some(bytes);
        self
    }

    /// Keeps records until they are `age` old.
    pub fn retain_for(mut self, age: Duration) -> Self {
        self.retention().age = Some(age);
        self
    }

    /// Keeps a record until every group has committed it and every live consumer without a group
    /// has read it. While there is no reader at all, records are kept for the first. A partition
    /// takes at most `cap` unread records. Not on Kafka.
    ///
    /// Records that every reader started after wait for one that starts earlier, until `cap` more
    /// have been published. Then they are removed, with a warning.
    pub fn retain_until_read(mut self, cap: u64, when_full: WhenFull) -> Self {
        self.retention().until_read = Some(UntilRead { cap, when_full });
        self
    }

    /// Removes no record, whatever was asked before.
    pub fn retain_forever(mut self) -> Self {
        *self.retention() = Retention::default();
        self
    }

    /// The most records in a segment. Memory never puts more than 1,024 in one; Kafka ignores it.
    pub fn segment_records(mut self, count: u64) -> Self {
        self.settings.segment_records = Some(count);
        self
    }

    /// The size at which a segment ends.
    pub fn segment_bytes(mut self, bytes: u64) -> Self {
        self.settings.segment_bytes = Some(bytes);
        self
    }

    /// How many copies Kafka keeps. The other stores keep one.
    pub fn replication(mut self, copies: u16) -> Self {
        self.settings.replication = Some(copies);
        self
    }

    /// How many of Kafka's copies must have a record before it is acknowledged.
    pub fn min_in_sync(mut self, copies: u16) -> Self {
        self.settings.min_in_sync = Some(copies);
        self
    }

    /// Makes the topic, or opens it if it exists with this partition count.
    ///
    /// A topic that exists keeps its stored settings. If this builder names others, a warning shows
    /// both.
    ///
    /// # Errors
    /// An invalid name or setting, another partition count or event type, a missing codec, a broker
    /// that is shut down, or a failure of the store.
    pub fn create(mut self) -> Result<Topic<E>> {
        self.settings.partitions = *self.partitions.get_or_insert(1);
        check(&self.settings)?;
        Partitioner::new(self.weights.as_deref(), self.settings.partitions)?;
        let topic = self.finish(Action::Create)?;
        warn_if_other(&topic, self.settings);
        Ok(topic)
    }

    /// Opens a topic that exists, with the partition count that it has.
    ///
    /// # Errors
    /// [`TopicError::UnknownTopic`], or as for [`create`](Self::create).
    pub fn open(self) -> Result<Topic<E>> {
        self.finish(Action::Open)
    }

    /// Opens a topic that exists, and replaces its retention with this builder's, durably and for
    /// every handle. Records that the new retention does not keep are removed, a whole segment at a time.
    ///
    /// With no `retain_` call it changes nothing. The topic keeps its other settings, as with
    /// [`create`](Self::create).
    ///
    /// ```
    /// let broker = typebus::Broker::in_memory();
    /// broker.topic::<String>("audit").retain_records(1_000).create()?;
    /// broker.topic::<String>("audit").retain_forever().update()?;
    /// # anyhow::Ok(())
    /// ```
    ///
    /// # Errors
    /// [`TopicError::UnknownTopic`], a retention that the store does not support, or as for `create`.
    pub fn update(mut self) -> Result<Topic<E>> {
        check(&self.settings)?;
        let topic = self.finish(Action::Update)?;
        if let Some(retention) = self.settings.retention.take() {
            topic.log.entry.log.set_retention(retention)?;
        }
        warn_if_other(&topic, self.settings);
        Ok(topic)
    }

    fn finish(&self, action: Action) -> Result<Topic<E>> {
        let catalog = self.broker.catalog();
        catalog.state.check_open()?;
        let has_byte_limit = self.settings.retention.is_some_and(|it| it.bytes.is_some());
        let must_measure = action != Action::Open && has_byte_limit && catalog.store.is_none();
        let measure = must_measure
            .then(|| measure(self.codec.as_ref()))
            .transpose()?;
        let request = Request {
            codec: self.codec.as_ref(),
            create: (action == Action::Create).then_some(&self.settings),
            partitions: self.partitions,
            typing: Typing::Claim,
        };
        if self.partitions.is_some() {
            catalog.refresh(&self.name, request.create)?;
        }
        let mut log = catalog.open(&self.name, request)?;
        match (&mut log.backend, measure) {
            (Backend::Bytes(coded), _) => coded.checks = self.checks,
            (Backend::Memory(log), Some(measure)) => log.measure_with(measure),
            (Backend::Memory(_), None) => {}
        }
        let partitioner = Partitioner::new(self.weights.as_deref(), log.entry.partitions())?;
        Ok(Topic::new(self.broker.clone(), log, partitioner))
    }

    fn retention(&mut self) -> &mut Retention {
        self.settings.retention.get_or_insert_default()
    }
}

/// Warns if the topic does not have the settings that were `asked` for.
fn warn_if_other<E: Event>(topic: &Topic<E>, mut asked: Settings) {
    // With nothing chosen there is nothing to compare, which spares Kafka a request.
    if asked.is_met_by(&Settings::default()) {
        return;
    }
    asked.partitions = topic.partitions();
    let (stored, topic) = (topic.log.entry.log.settings(&asked), topic.name());
    match stored {
        Ok(stored) if asked.is_met_by(&stored) => {}
        Ok(stored) => {
            tracing::warn!(target: "typebus", topic, %stored, %asked, "the topic exists and keeps its stored settings; `update` changes its retention");
        }
        Err(error) => {
            let error = error.to_string();
            tracing::warn!(target: "typebus", topic, %asked, ?error, "the topic's stored settings could not be read, and may differ");
        }
    }
}

fn check(settings: &Settings) -> Result<()> {
    config::check(
        "partitions",
        settings.partitions,
        1,
        Settings::MAX_PARTITIONS,
    )?;
    let kept = settings.retention.unwrap_or_default();
    let amounts = [
        ("retain_records", kept.records),
        ("retain_bytes", kept.bytes),
        ("retain_for", kept.age.map(|age| u64::from(!age.is_zero()))),
        ("retain_until_read", kept.until_read.map(|limit| limit.cap)),
        ("segment_records", settings.segment_records),
        ("segment_bytes", settings.segment_bytes),
        ("replication", settings.replication.map(u64::from)),
        ("min_in_sync", settings.min_in_sync.map(u64::from)),
    ];
    if let Some((setting, _)) = amounts.into_iter().find(|(_, amount)| *amount == Some(0)) {
        return Err(TopicError::invalid(setting, "it must be more than zero"));
    }
    match (settings.min_in_sync, settings.replication) {
        (Some(needed), Some(copies)) if needed > copies => Err(TopicError::invalid(
            "min_in_sync",
            "it cannot exceed `replication`",
        )),
        _ => Ok(()),
    }
}

impl<E> fmt::Debug for TopicBuilder<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TopicBuilder")
            .field("name", &self.name)
            .field("partitions", &self.partitions)
            .finish_non_exhaustive()
    }
}
