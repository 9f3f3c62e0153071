use std::error::Error;
use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use super::Position;
use crate::config::ConfigError;
use crate::worker::WaitError;

/// Why a call on a broker, topic or reader failed.
///
/// It is also an [`Event`](crate::Event): a [`DeadLetter`](crate::DeadLetter) holds one where there
/// is no event to show, such as for a failure of the store.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's text names its fields")]
pub enum TopicError {
    /// `name` cannot name a topic, group or pattern, for this `reason`.
    #[error("the name {name:?} is refused: {reason}")]
    #[non_exhaustive]
    InvalidName { name: String, reason: String },
    /// A setting of the broker, a topic or a consumer cannot be used.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// The `store` cannot do `what` was asked.
    #[error("the {store} store does not support {what}")]
    #[non_exhaustive]
    Unsupported { store: &'static str, what: String },
    /// The `topic` was never created, or has been deleted.
    #[error("there is no topic {topic:?}: it was never created, or has been deleted")]
    #[non_exhaustive]
    UnknownTopic { topic: String },
    /// The `group` has no offsets in the `topic`.
    #[error("topic {topic:?} has no group {group:?}")]
    #[non_exhaustive]
    UnknownGroup { topic: String, group: String },
    /// The `topic` `holds` one event type in this process, and another was `asked` for.
    #[error("topic {topic:?} holds `{holds}`, not `{asked}`")]
    #[non_exhaustive]
    WrongType {
        topic: String,
        holds: &'static str,
        asked: &'static str,
    },
    /// The `topic` `has` one number of partitions, and another was `asked` for.
    #[error("topic {topic:?} has {has} partitions, not {asked}")]
    #[non_exhaustive]
    PartitionCount { topic: String, has: u32, asked: u32 },
    /// `partition` is not one of the topic's `partitions`.
    #[error("there is no partition {partition}: the topic has {partitions}, numbered from 0")]
    #[non_exhaustive]
    PartitionOutOfRange { partition: u32, partitions: u32 },
    /// `position` lies past its partition's `end`.
    #[error("{position} is past the partition's end, {end}")]
    #[non_exhaustive]
    OffsetOutOfRange { position: Position, end: u64 },
    /// The store keeps bytes, and the `topic` was given no codec.
    #[error("topic {topic:?} needs a codec: add `.json()`, `.postcard()` or `.codec(..)`")]
    #[non_exhaustive]
    MissingCodec { topic: String },
    /// The codec could not encode the event, or it would not have read back equal.
    #[error("the event could not be encoded: {reason}")]
    #[non_exhaustive]
    Encode { reason: String },
    /// The record at `position` does not decode. The next poll goes on after it.
    #[error("the record at {position} does not decode: {reason}")]
    #[non_exhaustive]
    Decode { position: Position, reason: String },
    /// The record's key, headers and value come to `size` bytes, over the `limit`.
    #[error("the record is {size} bytes, over the limit of {limit} (`max_record_bytes`)")]
    #[non_exhaustive]
    TooLarge { size: usize, limit: usize },
    /// The `partition` holds as many unread records as it may, and the publish does not wait.
    #[error("partition {partition} is full of records that a reader has yet to read")]
    #[non_exhaustive]
    Full { partition: u32 },
    /// The `partition` stayed full for as long as the publish could wait.
    #[error("partition {partition} stayed full until the timeout: a reader has yet to read it")]
    #[non_exhaustive]
    PublishTimeout { partition: u32 },
    /// Retention removed the offsets `missed` from the `partition` before they were read. The next
    /// poll goes on at the oldest record kept.
    #[error("offsets {missed:?} of partition {partition} went unread, to retention or salvage")]
    #[non_exhaustive]
    Gap { partition: u32, missed: Range<u64> },
    /// The `partition` went to another member, so what was polled from it is not committed.
    #[error("the commit is refused: partition {partition} went to another member of the group")]
    #[non_exhaustive]
    Fenced { partition: u32 },
    /// Another member of the group reads the `partition`.
    #[error("partition {partition} is not assigned to this member of the group")]
    #[non_exhaustive]
    NotAssigned { partition: u32 },
    /// The `group` has members, so its offsets cannot be changed from outside.
    #[error("group {group:?} has members: end them before changing its offsets")]
    #[non_exhaustive]
    GroupActive { group: String },
    /// The broker has been shut down.
    #[error("the broker is shut down")]
    Closed,
    /// An async handler has no runtime to run on.
    #[error("{}", crate::worker::NO_RUNTIME)]
    NoRuntime,
    /// A `flush` or `shutdown` did not see every handler catch up.
    #[error(transparent)]
    Wait(#[from] WaitError),
    /// The store did not answer in time or was short of something, such as file descriptors, for
    /// this `reason`. Nothing was written, and the call may work if it is tried again.
    #[error("the store is unavailable: {reason}")]
    #[non_exhaustive]
    Unavailable { reason: String },
    /// The record may or may not have been written, for this `reason`.
    #[error("the record may or may not have been written: {reason}")]
    #[non_exhaustive]
    Indeterminate { reason: String },
    /// The `file` is damaged at this `byte`, for this `reason`.
    #[error("{file:?} is damaged at byte {byte}: {reason}")]
    #[non_exhaustive]
    Damaged {
        file: PathBuf,
        byte: u64,
        reason: String,
    },
    /// Another broker owns the directory at `path`.
    #[error("{path:?} is in use by another broker")]
    #[non_exhaustive]
    Locked { path: PathBuf },
    /// The `path` is not a store's directory, for this `reason`. It was left as it was.
    #[error("{path:?} is not a typebus store: {reason}")]
    #[non_exhaustive]
    NotAStore { path: PathBuf, reason: String },
    /// The directory at `path` cannot be written to. It was left as it was.
    #[error("{path:?} is read-only: a broker must write to it, but `DiskDir` can read it")]
    #[non_exhaustive]
    ReadOnly { path: PathBuf },
    /// The `file` has a format `version` above the one that this release has `supported`.
    #[error("{file:?} has format version {version}, newer than {supported}: upgrade typebus")]
    #[non_exhaustive]
    NewerFormat {
        file: PathBuf,
        version: u32,
        supported: u32,
    },
    /// The partition kept in `path` cannot tell what reached the device, for this `reason`. It can
    /// still be read.
    #[error("{path:?} takes no writes until the store is reopened: {reason}")]
    #[non_exhaustive]
    NeedsReopen { path: PathBuf, reason: String },
    /// The operating system refused to `action` the file or directory at `path`.
    #[error("could not {action} {path:?}: {error}")]
    #[non_exhaustive]
    Io {
        action: &'static str,
        path: PathBuf,
        error: Arc<io::Error>,
    },
    /// Any other failure of the store or the system.
    #[error(transparent)]
    Other(Arc<dyn Error + Send + Sync>),
}

impl TopicError {
    pub(crate) fn unknown_topic(topic: &str) -> Self {
        let topic = topic.to_owned();
        Self::UnknownTopic { topic }
    }

    pub(crate) fn invalid(key: &str, problem: impl Into<String>) -> Self {
        ConfigError::new(key, problem).into()
    }

    pub(crate) fn other(error: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        Self::Other(error.into().into())
    }
}
