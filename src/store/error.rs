use std::error::Error;
use std::fmt;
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
#[derive(Debug, Clone)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's text names its fields")]
pub enum TopicError {
    /// `name` cannot name a topic, group or pattern, for this `reason`.
    #[non_exhaustive]
    InvalidName { name: String, reason: String },
    /// A setting of the broker, a topic or a consumer cannot be used.
    Config(ConfigError),
    /// The `store` cannot do `what` was asked.
    #[non_exhaustive]
    Unsupported { store: &'static str, what: String },
    /// The `topic` was never created, or has been deleted.
    #[non_exhaustive]
    UnknownTopic { topic: String },
    /// The `group` has no offsets in the `topic`.
    #[non_exhaustive]
    UnknownGroup { topic: String, group: String },
    /// The `topic` `holds` one event type in this process, and another was `asked` for.
    #[non_exhaustive]
    WrongType {
        topic: String,
        holds: &'static str,
        asked: &'static str,
    },
    /// The `topic` `has` one number of partitions, and another was `asked` for.
    #[non_exhaustive]
    PartitionCount { topic: String, has: u32, asked: u32 },
    /// `partition` is not one of the topic's `partitions`.
    #[non_exhaustive]
    PartitionOutOfRange { partition: u32, partitions: u32 },
    /// `position` lies past its partition's `end`.
    #[non_exhaustive]
    OffsetOutOfRange { position: Position, end: u64 },
    /// The store keeps bytes, and the `topic` was given no codec.
    #[non_exhaustive]
    MissingCodec { topic: String },
    /// The codec could not encode the event, or it would not have read back equal.
    #[non_exhaustive]
    Encode { reason: String },
    /// The record at `position` does not decode. The next poll goes on after it.
    #[non_exhaustive]
    Decode { position: Position, reason: String },
    /// The record's key, headers and value come to `size` bytes, over the `limit`.
    #[non_exhaustive]
    TooLarge { size: usize, limit: usize },
    /// The `partition` holds as many unread records as it may, and the publish does not wait.
    #[non_exhaustive]
    Full { partition: u32 },
    /// The `partition` stayed full for as long as the publish could wait.
    #[non_exhaustive]
    PublishTimeout { partition: u32 },
    /// Retention removed the offsets `missed` from the `partition` before they were read. The next
    /// poll goes on at the oldest record kept.
    #[non_exhaustive]
    Gap { partition: u32, missed: Range<u64> },
    /// The `partition` went to another member, so what was polled from it is not committed.
    #[non_exhaustive]
    Fenced { partition: u32 },
    /// Another member of the group reads the `partition`.
    #[non_exhaustive]
    NotAssigned { partition: u32 },
    /// The `group` has members, so its offsets cannot be changed from outside.
    #[non_exhaustive]
    GroupActive { group: String },
    /// The broker has been shut down.
    Closed,
    /// An async handler has no runtime to run on.
    NoRuntime,
    /// A `flush` or `shutdown` did not see every handler catch up.
    Wait(WaitError),
    /// The store did not answer in time or was short of something, such as file descriptors, for
    /// this `reason`. Nothing was written, and the call may work if it is tried again.
    #[non_exhaustive]
    Unavailable { reason: String },
    /// The record may or may not have been written, for this `reason`.
    #[non_exhaustive]
    Indeterminate { reason: String },
    /// The `file` is damaged at this `byte`, for this `reason`.
    #[non_exhaustive]
    Damaged {
        file: PathBuf,
        byte: u64,
        reason: String,
    },
    /// Another broker owns the directory at `path`.
    #[non_exhaustive]
    Locked { path: PathBuf },
    /// The `path` is not a store's directory, for this `reason`. It was left as it was.
    #[non_exhaustive]
    NotAStore { path: PathBuf, reason: String },
    /// The directory at `path` cannot be written to. It was left as it was.
    #[non_exhaustive]
    ReadOnly { path: PathBuf },
    /// The `file` has a format `version` above the one that this release has `supported`.
    #[non_exhaustive]
    NewerFormat {
        file: PathBuf,
        version: u32,
        supported: u32,
    },
    /// The partition kept in `path` cannot tell what reached the device, for this `reason`. It can
    /// still be read.
    #[non_exhaustive]
    NeedsReopen { path: PathBuf, reason: String },
    /// The operating system refused to `action` the file or directory at `path`.
    #[non_exhaustive]
    Io {
        action: &'static str,
        path: PathBuf,
        error: Arc<io::Error>,
    },
    /// Any other failure of the store or the system.
    Other(Arc<dyn Error + Send + Sync>),
}

impl fmt::Display for TopicError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::InvalidName { name, reason } => {
                write!(f, "the name {name:?} is refused: {reason}")
            }
            Self::Config(error) => error.fmt(f),
            Self::Unsupported { store, what } => {
                write!(f, "the {store} store does not support {what}")
            }
            Self::UnknownTopic { topic } => write!(
                f,
                "there is no topic {topic:?}: it was never created, or has been deleted"
            ),
            Self::UnknownGroup { topic, group } => {
                write!(f, "topic {topic:?} has no group {group:?}")
            }
            Self::WrongType {
                topic,
                holds,
                asked,
            } => write!(f, "topic {topic:?} holds `{holds}`, not `{asked}`"),
            Self::PartitionCount { topic, has, asked } => {
                write!(f, "topic {topic:?} has {has} partitions, not {asked}")
            }
            Self::PartitionOutOfRange {
                partition,
                partitions,
            } => write!(
                f,
                "there is no partition {partition}: the topic has {partitions}, numbered from 0"
            ),
            Self::OffsetOutOfRange { position, end } => {
                write!(f, "{position} is past the partition's end, {end}")
            }
            Self::MissingCodec { topic } => write!(
                f,
                "topic {topic:?} needs a codec: add `.json()`, `.postcard()` or `.codec(..)`"
            ),
            Self::Encode { reason } => write!(f, "the event could not be encoded: {reason}"),
            Self::Decode { position, reason } => {
                write!(f, "the record at {position} does not decode: {reason}")
            }
            Self::TooLarge { size, limit } => write!(
                f,
                "the record is {size} bytes, over the limit of {limit} (`max_record_bytes`)"
            ),
            Self::Full { partition } => write!(
                f,
                "partition {partition} is full of records that a reader has yet to read"
            ),
            Self::PublishTimeout { partition } => write!(
                f,
                "partition {partition} stayed full until the timeout: a reader has yet to read it"
            ),
            Self::Gap { partition, missed } => write!(
                f,
                "offsets {missed:?} of partition {partition} went unread, to retention or salvage"
            ),
            Self::Fenced { partition } => write!(
                f,
                "the commit is refused: partition {partition} went to another member of the group"
            ),
            Self::NotAssigned { partition } => write!(
                f,
                "partition {partition} is not assigned to this member of the group"
            ),
            Self::GroupActive { group } => write!(
                f,
                "group {group:?} has members: end them before changing its offsets"
            ),
            Self::Closed => f.write_str("the broker is shut down"),
            Self::NoRuntime => f.write_str(crate::worker::NO_RUNTIME),
            Self::Wait(error) => error.fmt(f),
            Self::Unavailable { reason } => write!(f, "the store is unavailable: {reason}"),
            Self::Indeterminate { reason } => {
                write!(f, "the record may or may not have been written: {reason}")
            }
            Self::Damaged { file, byte, reason } => {
                write!(f, "{file:?} is damaged at byte {byte}: {reason}")
            }
            Self::Locked { path } => write!(f, "{path:?} is in use by another broker"),
            Self::NotAStore { path, reason } => {
                write!(f, "{path:?} is not a typebus store: {reason}")
            }
            Self::ReadOnly { path } => write!(
                f,
                "{path:?} is read-only: a broker must write to it, but `DiskDir` can read it"
            ),
            Self::NewerFormat {
                file,
                version,
                supported,
            } => write!(
                f,
                "{file:?} has format version {version}, newer than {supported}: upgrade typebus"
            ),
            Self::NeedsReopen { path, reason } => write!(
                f,
                "{path:?} takes no writes until the store is reopened: {reason}"
            ),
            Self::Io {
                action,
                path,
                error,
            } => write!(f, "could not {action} {path:?}: {error}"),
            Self::Other(error) => error.fmt(f),
        }
    }
}

impl Error for TopicError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        match self {
            Self::Config(error) => error.source(),
            Self::Wait(error) => error.source(),
            Self::Other(error) => error.source(),
            _ => None,
        }
    }
}

impl From<ConfigError> for TopicError {
    fn from(error: ConfigError) -> Self {
        Self::Config(error)
    }
}

impl From<WaitError> for TopicError {
    fn from(error: WaitError) -> Self {
        Self::Wait(error)
    }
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
