//! A group's dead-letter topic.

use std::io::{self, ErrorKind};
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
const OMITTED: &str = "dlq.value_omitted";
const ALL: [&str; 7] = [TOPIC, GROUP, PARTITION, OFFSET, ATTEMPTS, ERROR, OMITTED];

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
    /// The record was too large for the dead-letter topic, so the letter's value is empty. Read the
    /// original at `position`. If its key and headers were too large as well, they are left out too.
    pub value_omitted: bool,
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
            value_omitted: text(OMITTED).is_some(),
        })
    }
}

/// The headers to republish a record with. It is an error if it is a letter that lacks its value.
pub(crate) fn headers_to_republish<E>(record: &Record<E>) -> Result<Headers> {
    match record.origin().filter(|origin| origin.value_omitted) {
        None => Ok(original_headers(record.headers())),
        Some(Origin {
            topic, position, ..
        }) => Err(TopicError::other(format!(
            "this dead letter has no value to republish: its record is in {topic:?} at {position}"
        ))),
    }
}

/// The kind that Kafka's store gives to a refusal.
fn refused_as(kind: ErrorKind, error: &TopicError) -> bool {
    let TopicError::Other(cause) = error else {
        return false;
    };
    cause.downcast_ref::<io::Error>().map(io::Error::kind) == Some(kind)
}

fn is_too_large(appended: &Result<()>) -> bool {
    appended.as_ref().is_err_and(|error| {
        matches!(error, TopicError::TooLarge { .. }) || refused_as(ErrorKind::FileTooLarge, error)
    })
}

/// The headers that the record had before it was a dead letter.
fn original_headers(headers: &Headers) -> Headers {
    let original = headers.iter().filter(|(name, _)| !ALL.contains(name));
    original.collect()
}

fn settings(catalog: &Catalog) -> Settings {
    Settings {
        // A dead letter may be the last copy, so a store that can keep it does.
        retention: catalog.store.as_ref().map(|_| Retention::default()),
        ..Settings::default()
    }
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
                // A user's rights seldom cover every topic and group that the name could be split into.
                Err(error) if refused_as(ErrorKind::PermissionDenied, &error) => continue,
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
        match letters.log() {
            // A user who may only read can still consume, for as long as no record fails.
            Err(error) if refused_as(ErrorKind::PermissionDenied, &error) => {
                tracing::warn!(target: "typebus", topic = letters.name, %error, "a group cannot use its dead-letter topic, so it will not get past a record that fails");
            }
            opened => drop(opened?),
        }
        Ok(letters)
    }

    /// Looked up for each letter, so that deleting the topic only empties it.
    fn log(&self) -> Result<TypedLog<E>> {
        let catalog = self.catalog.upgrade().ok_or(TopicError::Closed)?;
        let request = Request {
            codec: self.codec.as_ref(),
            create: Some(&settings(&catalog)),
            // Every letter goes to the first, however many an operator has added.
            partitions: None,
            typing: Typing::Loose,
        };
        catalog.open(&self.name, request)
    }

    pub(crate) fn append(&self, record: &Record<E>, attempts: u32, error: &str) -> Result<()> {
        let headers = self.headers(record.headers(), record.position(), attempts, error);
        self.append_or_refer(record.key(), &headers, || match record.encoded() {
            Some(value) => self.append_encoded(record.key(), &headers, value),
            None => self.log()?.append(&mut [Outgoing {
                partition: 0,
                key: record.key().map(|key| Key::from(key).into_owned()),
                headers: headers.clone(),
                value: Some(record.share()),
                offset: None,
            }]),
        })
    }

    pub(crate) fn append_undecodable(&self, bad: &Undecodable) -> Result<()> {
        let headers = self.headers(&bad.headers, bad.position, 0, &bad.reason);
        let (key, value) = (bad.key.as_deref(), bad.value.as_deref());
        self.append_or_refer(key, &headers, || self.append_encoded(key, &headers, value))
    }

    /// Appends the `whole` letter, or if that is too large, one that says where the record is.
    /// Another producer's record can be any size, if it compresses well.
    fn append_or_refer(
        &self,
        key: Option<&[u8]>,
        headers: &Headers,
        whole: impl Fn() -> Result<()>,
    ) -> Result<()> {
        let appended = self.recreating(whole);
        if !is_too_large(&appended) || self.codec.is_none() {
            return appended;
        }
        // Empty, since a null value could decode as an event that nobody published.
        let refer =
            |key, headers: &_| self.recreating(|| self.append_encoded(key, headers, Some(&[])));
        let headers = headers.clone().with(OMITTED, "true");
        let appended = refer(key, &headers);
        if !is_too_large(&appended) {
            return appended;
        }
        let ours = headers.iter().filter(|(name, _)| ALL.contains(name));
        refer(None, &ours.collect())
    }

    /// Calls `append`, and again after making the topic if another process has deleted it.
    fn recreating(&self, append: impl Fn() -> Result<()>) -> Result<()> {
        match append() {
            Err(TopicError::UnknownTopic { .. }) => {
                let catalog = self.catalog.upgrade().ok_or(TopicError::Closed)?;
                catalog.refresh(&self.name, Some(&settings(&catalog)))?;
                append()
            }
            appended => appended,
        }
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
