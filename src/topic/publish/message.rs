//! An event with what a topic stores beside it, and the error that hands it back.

use std::error::Error;
use std::fmt;

use crate::bus::PublishErrorKind;
use crate::event::Key;
use crate::store::{Headers, TopicError};

/// An event with a key, a partition or headers of its own.
///
/// ```
/// use typebus::{Broker, Message};
///
/// let chat = Broker::in_memory().topic::<String>("chat").partitions(4).create()?;
/// let message = Message::new("hello".to_owned()).key("room-7").header("publisher", "ada");
/// chat.publish_message(message)?;
/// # anyhow::Ok(())
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct Message<E> {
    pub(crate) event: E,
    pub(crate) key: Option<Key<'static>>,
    pub(crate) partition: Option<u32>,
    pub(crate) headers: Headers,
}

impl<E> Message<E> {
    /// The event with its own key and no headers.
    #[inline]
    pub fn new(event: E) -> Self {
        Self {
            event,
            key: None,
            partition: None,
            headers: Headers::new(),
        }
    }

    /// Uses this key in place of the event's own.
    pub fn key<'a>(mut self, key: impl Into<Key<'a>>) -> Self {
        self.key = Some(key.into().into_owned());
        self
    }

    /// Goes to this partition, whatever the key.
    pub fn partition(mut self, partition: u32) -> Self {
        self.partition = Some(partition);
        self
    }

    /// Adds a header.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<Vec<u8>>) -> Self {
        self.headers = self.headers.with(name, value);
        self
    }

    /// Replaces the headers.
    pub fn headers(mut self, headers: Headers) -> Self {
        self.headers = headers;
        self
    }

    /// The event.
    pub fn into_event(self) -> E {
        self.event
    }
}

/// A publish to a topic failed. It holds the event and the cause.
///
/// The record was not written, unless the cause is [`TopicError::Indeterminate`].
///
/// `?` turns it into a [`TopicError`] where the function returns one. An `anyhow::Error` keeps it
/// whole, so downcast that to this type.
pub struct TopicPublishError<E>(pub(crate) Box<(TopicError, E)>);

impl<E> TopicPublishError<E> {
    /// Why it failed.
    pub fn error(&self) -> &TopicError {
        &self.0.0
    }

    /// The event that was refused.
    pub fn into_event(self) -> E {
        self.0.1
    }
}

impl<E> From<TopicPublishError<E>> for TopicError {
    fn from(failed: TopicPublishError<E>) -> Self {
        failed.0.0
    }
}

impl<E> fmt::Debug for TopicPublishError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("TopicPublishError")
            .field(self.error())
            .finish()
    }
}

impl<E> fmt::Display for TopicPublishError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error().fmt(f)
    }
}

impl<E> Error for TopicPublishError<E> {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        match self.error() {
            // As for a bus, so that a shutdown can be found in a chain without knowing `E`.
            TopicError::Closed => Some(&PublishErrorKind::Closed),
            error => error.source(),
        }
    }
}
