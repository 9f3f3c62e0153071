//! What every client shares: how its errors are read, its lists of offsets, and how it is closed.

use std::io::{self, ErrorKind};
use std::ops::Deref;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::metadata::MetadataTopic;
use rdkafka::{ClientContext, Offset, TopicPartitionList};

use crate::runtime::sync::{Condvar, Mutex, thread};
use crate::store::{Position, Result, Timestamp, TopicError};

/// Asks a broker how many partitions the topic has, if it exists. The client keeps what it learns.
pub(super) fn partitions<C: ClientContext>(
    client: &rdkafka::client::Client<C>,
    topic: &str,
    timeout: Duration,
) -> KafkaResult<Option<u32>> {
    let metadata = client.fetch_metadata(Some(topic), timeout)?;
    let found = metadata.topics().first();
    let count = found.map_or(0, |topic| topic.partitions().len() as u32);
    match found.and_then(MetadataTopic::error).map(Code::from) {
        Some(code) if is_unknown_topic(code) => Ok(None),
        None if count > 0 => Ok(Some(count)),
        code => Err(KafkaError::MetadataFetch(
            code.unwrap_or(Code::LeaderNotAvailable),
        )),
    }
}

pub(super) fn code(error: &KafkaError) -> Code {
    match error {
        KafkaError::AdminOp(code) => *code,
        KafkaError::AdminOpCreation(_) => Code::InvalidArgument,
        other => other.rdkafka_error_code().unwrap_or(Code::Fail),
    }
}

pub(super) fn is_unknown_topic(code: Code) -> bool {
    matches!(
        code,
        Code::UnknownTopic | Code::UnknownPartition | Code::UnknownTopicOrPartition
    )
}

/// Whether asking again would only get the same answer.
pub(super) fn is_refusal(code: Code) -> bool {
    matches!(
        code,
        Code::TopicAuthorizationFailed
            | Code::GroupAuthorizationFailed
            | Code::ClusterAuthorizationFailed
            | Code::InvalidArgument
            | Code::InvalidTopic
            | Code::InvalidGroupId
            | Code::InvalidSessionTimeout
            | Code::InconsistentGroupProtocol
            | Code::GroupMaxSizeReached
            | Code::FencedInstanceId
            | Code::PolicyViolation
            | Code::TopicDeletionDisabled
            | Code::UnsupportedVersion
            | Code::UnsupportedFeature
            | Code::Fatal
    )
}

/// An [`io::Error`], whose kind tells a missing right or a record that is too large from the rest.
pub(super) fn refusal(action: &str, code: Code) -> TopicError {
    let kind = match code {
        Code::TopicAuthorizationFailed
        | Code::GroupAuthorizationFailed
        | Code::ClusterAuthorizationFailed => ErrorKind::PermissionDenied,
        Code::MessageSizeTooLarge | Code::MessageBatchTooLarge => ErrorKind::FileTooLarge,
        _ => ErrorKind::Other,
    };
    TopicError::other(io::Error::new(
        kind,
        format!("Kafka refused to {action}: {code}"),
    ))
}

pub(super) fn unsupported(what: impl Into<String>) -> TopicError {
    let (store, what) = ("Kafka", what.into());
    TopicError::Unsupported { store, what }
}

/// Kafka keeps time in milliseconds.
pub(super) const NANOS_PER_MILLI: u64 = 1_000_000;

pub(super) fn millis(time: Timestamp) -> i64 {
    (time.0 / NANOS_PER_MILLI).cast_signed()
}

/// The same offset, which may be a time or a symbol, for each of a topic's partitions.
pub(super) fn every_partition(topic: &str, partitions: u32, at: Offset) -> TopicPartitionList {
    list(topic, (0..partitions).map(|partition| (partition, at)))
}

pub(super) fn positions(topic: &str, all: &[Position]) -> TopicPartitionList {
    let offset = |at: &Position| Offset::Offset(at.offset.try_into().unwrap_or(i64::MAX));
    list(topic, all.iter().map(|at| (at.partition, offset(at))))
}

fn list(topic: &str, all: impl Iterator<Item = (u32, Offset)>) -> TopicPartitionList {
    let mut list = TopicPartitionList::new();
    for (partition, offset) in all {
        let mut element = list.add_partition(topic, partition.cast_signed());
        element.set_offset(offset).expect("it is not negative");
    }
    list
}

/// The offset that `list` has for each partition, in order.
pub(super) fn offsets_in(list: &TopicPartitionList, of: u32) -> KafkaResult<Vec<Option<u64>>> {
    let mut offsets = vec![None; of as usize];
    for element in list.elements() {
        element.error()?;
        let slot = offsets.get_mut(element.partition() as usize);
        if let (Some(slot), Offset::Offset(offset)) = (slot, element.offset()) {
            *slot = offset.try_into().ok();
        }
    }
    Ok(offsets)
}

/// Counts our threads, so that they can be waited for, and given up on.
#[derive(Clone, Default)]
pub(super) struct Threads(Arc<(Mutex<usize>, Condvar)>);

impl Threads {
    pub(super) fn spawn(&self, name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
        struct Running(Threads);
        impl Drop for Running {
            fn drop(&mut self) {
                let (count, fell) = &*self.0.0;
                *count.lock() -= 1;
                fell.notify_all();
            }
        }

        *self.0.0.lock() += 1;
        let running = Running(self.clone());
        let thread = thread::Builder::new().name(format!("typebus-{name}"));
        let spawned = thread.spawn(move || {
            let _running = running;
            work();
        });
        spawned.map(drop).map_err(|error| TopicError::Unavailable {
            reason: format!("could not start a thread: {error}"),
        })
    }

    pub(super) fn wait(&self, deadline: Instant) {
        let (count, fell) = &*self.0;
        let mut count = count.lock();
        while *count > 0 && Instant::now() < deadline {
            count = fell.wait(count, Some(deadline));
        }
    }

    pub(super) fn drop_in_background<T: Send + 'static>(&self, client: T) -> DropInBackground<T> {
        DropInBackground(Some(client), self.clone())
    }
}

/// Drops a client on a thread of its own, since that has no deadline when the cluster is down.
pub(super) struct DropInBackground<T: Send + 'static>(Option<T>, Threads);

impl<T: Send + 'static> DropInBackground<T> {
    /// For a thread that may wait for the client itself.
    pub(super) fn into_inner(mut self) -> T {
        self.0.take().expect("it is taken once")
    }
}

impl<T: Send + 'static> Deref for DropInBackground<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.0.as_ref().expect("it is taken only at the end")
    }
}

impl<T: Send + 'static> Drop for DropInBackground<T> {
    fn drop(&mut self) {
        if let Some(client) = self.0.take() {
            // If no thread can start, the closure and the client are dropped here after all.
            let _ = self.1.spawn("close", move || drop(client));
        }
    }
}
