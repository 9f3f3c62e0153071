//! A group's dead-letter topic.

use std::sync::{Arc, Weak};

use crate::event::{Event, Key};
use crate::store::{
    Headers, Outgoing, Position, RawEntry, Record, Result, Retention, Settings, Timestamp,
    TopicError, Undecodable,
};
use crate::topic::broker::catalog::{Catalog, Request, Typing};
use crate::topic::log::{Backend, TypedLog};
use crate::topic::{Codec, names};

const TOPIC: &str = "dlq.topic";
const GROUP: &str = "dlq.group";
const PARTITION: &str = "dlq.partition";
const OFFSET: &str = "dlq.offset";
const ATTEMPTS: &str = "dlq.attempts";
const ERROR: &str = "dlq.error";
const ALL: [&str; 6] = [TOPIC, GROUP, PARTITION, OFFSET, ATTEMPTS, ERROR];

/// Leaves room for the other headers within [`Settings::DEAD_LETTER_BYTES`].
const MAX_ERROR_BYTES: usize = Settings::DEAD_LETTER_BYTES / 2;

/// Where a record in a dead-letter topic came from, and why: its `dlq.` headers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Origin<'a> {
    /// The topic that it was read from.
    pub topic: &'a str,
    /// The group that gave up on it.
    pub group: &'a str,
    /// Its place in that topic.
    pub position: Position,
    /// How many times the handler was called: 0 if the record did not decode.
    pub attempts: u32,
    /// The last error, cut at 4 KiB.
    pub error: &'a str,
}

impl<E> Record<E> {
    /// Where it came from and why, if it is a record of a dead-letter topic.
    pub fn origin(&self) -> Option<Origin<'_>> {
        let text = |name| self.headers().get_str(name);
        Some(Origin {
            topic: text(TOPIC)?,
            group: text(GROUP)?,
            position: Position {
                partition: text(PARTITION)?.parse().ok()?,
                offset: text(OFFSET)?.parse().ok()?,
            },
            attempts: text(ATTEMPTS)?.parse().ok()?,
            error: text(ERROR)?,
        })
    }
}

/// The headers that the record had before it was a dead letter.
pub(crate) fn original_headers(headers: &Headers) -> Headers {
    let original = headers.iter().filter(|(name, _)| !ALL.contains(name));
    original.collect()
}

pub(crate) struct DeadLetterTopic<E> {
    catalog: Weak<Catalog>,
    name: String,
    codec: Option<Arc<dyn Codec<E>>>,
    source: String,
    group: String,
}

impl<E: Event> DeadLetterTopic<E> {
    /// Checks that the topic's name is free for this source and group, and returns it.
    fn name(catalog: &Catalog, source: &str, group: &str) -> Result<String> {
        let name = names::dead_letter_topic(source, group)?;
        let others = names::dead_letter_sources(&name).filter(|&(topic, _)| topic != source);
        for (topic, group) in others.filter(|(t, g)| names::check(t).and(names::check(g)).is_ok()) {
            let commits = match catalog.entry(topic).and_then(|e| e.log.committed(group)) {
                Err(TopicError::UnknownTopic { .. }) => continue,
                commits => commits?,
            };
            if commits.iter().any(Option::is_some) {
                let reason = format!("it takes the dead letters of group {group:?} on {topic:?}");
                return Err(names::refused(&name, reason));
            }
        }
        Ok(name)
    }

    pub(crate) fn open(catalog: &Arc<Catalog>, source: &TypedLog<E>, group: &str) -> Result<Self> {
        let letters = Self {
            catalog: Arc::downgrade(catalog),
            name: Self::name(catalog, &source.entry.name, group)?,
            codec: source.codec().cloned(),
            source: source.entry.name.to_string(),
            group: group.to_owned(),
        };
        letters.log()?;
        Ok(letters)
    }

    /// Looked up for each letter, so that deleting the topic only empties it.
    fn log(&self) -> Result<TypedLog<E>> {
        let catalog = self.catalog.upgrade().ok_or(TopicError::Closed)?;
        let settings = Settings {
            // A dead letter may be the last copy, so a store that can keep it does.
            retention: catalog.store.as_ref().map(|_| Retention::default()),
            ..Settings::default()
        };
        let request = Request {
            codec: self.codec.as_ref(),
            create: Some(&settings),
            partitions: Some(1),
            typing: Typing::Loose,
        };
        catalog.open(&self.name, request)
    }

    pub(crate) fn append(&self, record: &Record<E>, attempts: u32, error: &str) -> Result<()> {
        let headers = self.headers(record.headers(), record.position(), attempts, error);
        if let Some(value) = record.encoded() {
            return self.append_encoded(record.key(), &headers, value);
        }
        self.log()?.append(&mut [Outgoing {
            partition: 0,
            key: record.key().map(|key| Key::from(key).into_owned()),
            headers,
            value: Some(record.share()),
            offset: None,
        }])
    }

    pub(crate) fn append_undecodable(&self, bad: &Undecodable) -> Result<()> {
        let headers = self.headers(&bad.headers, bad.position, 0, &bad.reason);
        self.append_encoded(bad.key.as_deref(), &headers, bad.value.as_deref())
    }

    fn append_encoded(
        &self,
        key: Option<&[u8]>,
        headers: &Headers,
        value: Option<&[u8]>,
    ) -> Result<()> {
        let log = self.log()?;
        let Backend::Bytes(coded) = &log.backend else {
            unreachable!("only a store of bytes has encoded values");
        };
        let state = &log.state;
        let _under_way = state.admit(&log.entry)?;
        let entry = RawEntry {
            partition: 0,
            key,
            headers,
            value,
            offset: None,
        };
        state.publishing(&log.entry, 1, || {
            let appended = coded.log.append(&mut [entry], Timestamp::now(), 0);
            (usize::from(appended.is_ok()), appended)
        })
    }

    fn headers(&self, own: &Headers, at: Position, attempts: u32, error: &str) -> Headers {
        let fits = (0..=MAX_ERROR_BYTES).rfind(|&end| error.is_char_boundary(end));
        original_headers(own)
            .with(TOPIC, &*self.source)
            .with(GROUP, &*self.group)
            .with(PARTITION, at.partition.to_string())
            .with(OFFSET, at.offset.to_string())
            .with(ATTEMPTS, attempts.to_string())
            .with(ERROR, &error[..fits.unwrap_or(0)])
    }
}
