//! The pull side of a topic.

use std::fmt;
use std::time::Duration;

use super::reader_state::ReaderState;
use crate::event::Event;
use crate::runtime::wait::{self, Listener};
use crate::store::{Position, Record, Result, TopicError};
use crate::topic::broker::state::BrokerState;
use crate::topic::offload::Offloaded;
use crate::topic::{Start, Topic};

/// Reads a topic when asked to, and commits only when told to.
///
/// In a group, a partition from which it holds uncommitted records stays with it until its next
/// `commit` or `poll`. Dropping it leaves the group and commits nothing.
///
/// ```
/// use std::time::Duration;
/// use typebus::{Broker, Start};
///
/// let jobs = Broker::in_memory().topic::<String>("jobs").create()?;
/// jobs.publish("resize".to_owned())?;
///
/// let mut reader = jobs.consumer().group("workers").start(Start::Earliest).reader()?;
/// for job in reader.poll(100, Duration::from_secs(1))? {
///     println!("{}: {}", job.offset(), *job);
/// }
/// reader.commit()?;
/// assert_eq!(jobs.lag("workers")?[0].records, 0);
/// # anyhow::Ok(())
/// ```
pub struct Reader<E> {
    // Before `topic`, so that it leaves its group while the broker is still open.
    state: Offloaded<ReaderState<E>>,
    group: Option<String>,
    topic: Topic<E>,
}

impl<E: Event> Reader<E> {
    #[track_caller]
    pub(crate) fn new(topic: Topic<E>, group: Option<String>, start: Start) -> Result<Self> {
        Ok(Self {
            state: Offloaded::new(ReaderState::join(&topic, group.clone(), start)?),
            group,
            topic,
        })
    }

    /// Waits up to `timeout` for a record, and returns up to `max`, in order within each partition.
    /// On a timeout it returns none.
    ///
    /// In a group, a record that does not decode goes to the group's dead-letter topic, and counts
    /// as `failed`.
    ///
    /// # Errors
    /// [`Gap`](TopicError::Gap) if retention overtook this reader, and with no group
    /// [`Decode`](TopicError::Decode): each is reported once, and the next poll goes on after it.
    /// [`Closed`](TopicError::Closed) once the broker is shut down and nothing is left to read. Or a
    /// failure of the store, which skips nothing.
    pub fn poll(&mut self, max: usize, timeout: Duration) -> Result<Vec<Record<E>>> {
        wait::block_on(poll(&mut self.state, &self.topic, None, max, timeout))
    }

    /// As [`poll`](Self::poll), without blocking the task's thread. It needs no particular runtime.
    ///
    /// ```
    /// use std::time::Duration;
    /// use typebus::{Broker, Start};
    ///
    /// let jobs = Broker::in_memory().topic::<String>("jobs").create()?;
    /// let mut reader = jobs.consumer().group("workers").start(Start::Earliest).reader()?;
    /// futures_lite::future::block_on(async {
    ///     jobs.publish_async("resize".to_owned()).await?;
    ///     assert_eq!(reader.poll_async(100, Duration::from_secs(1)).await?.len(), 1);
    ///     reader.commit_async().await
    /// })?;
    /// # anyhow::Ok(())
    /// ```
    ///
    /// # Errors
    /// As for `poll`.
    ///
    /// # Cancel safety
    /// Dropping the future loses nothing. The next poll returns what it had read, and no commit
    /// passes those records before that.
    pub async fn poll_async(&mut self, max: usize, timeout: Duration) -> Result<Vec<Record<E>>> {
        wait::cooperate().await;
        let blocking = self.topic.log.blocking();
        poll(&mut self.state, &self.topic, blocking, max, timeout).await
    }

    /// Stores the group's place after everything polled so far, and waits until the store has it.
    /// With no group it does nothing.
    ///
    /// # Errors
    /// [`Fenced`](TopicError::Fenced) if a partition went to another member first: that member
    /// reads those records again, and the other partitions are committed. Or a failure of the store.
    pub fn commit(&mut self) -> Result<()> {
        let state = self.state.get();
        state.commit()?;
        state.check_fenced()
    }

    /// As [`commit`](Self::commit), without blocking the task's thread.
    ///
    /// # Errors
    /// As for `commit`.
    ///
    /// # Cancel safety
    /// If the future is dropped, the commit may or may not be stored. The next one covers it, and
    /// reports a `Fenced` that it met.
    pub async fn commit_async(&mut self) -> Result<()> {
        wait::cooperate().await;
        let blocking = self.topic.log.blocking().filter(|_| self.group.is_some());
        self.state.call(blocking, ReaderState::commit).await?;
        self.state.get().check_fenced()
    }

    /// Moves one partition, so that its next record is the one at `to`. A `commit` stores the move.
    ///
    /// # Errors
    /// A partition that does not exist or that another member has, an offset past the end, or a
    /// failure of the store.
    pub fn seek(&mut self, to: Position) -> Result<()> {
        self.topic.log.entry.resolve(Start::At(to))?;
        self.state.get().seek(to)
    }

    /// The partitions that it reads now, ascending.
    pub fn assignment(&self) -> Vec<u32> {
        self.state.inspect(ReaderState::assignment)
    }
}

async fn poll<E: Event>(
    state: &mut Offloaded<ReaderState<E>>,
    topic: &Topic<E>,
    blocking: Option<&BrokerState>,
    max: usize,
    timeout: Duration,
) -> Result<Vec<Record<E>>> {
    if max == 0 {
        return Ok(Vec::new());
    }
    let (broker, deadline) = (&topic.log.state, wait::deadline(timeout));
    loop {
        let woken = state.returned().await.woken();
        let closing = Listener::new(&broker.changed);
        // Read first, so that what was published before the close is still found.
        let is_closed = broker.is_closed();
        let fetched = state.call(blocking, move |state| state.fetch(max)).await;
        let records = state.get().take(max)?;
        if !records.is_empty() {
            // Whatever went wrong is still there for the next poll to find.
            return Ok(records);
        }
        fetched?;
        if is_closed {
            return Err(TopicError::Closed);
        }
        let changed = wait::unless(closing, woken);
        if wait::unless(changed, wait::sleep_until(deadline))
            .await
            .is_some()
        {
            return Ok(records);
        }
    }
}

impl<E> Drop for Reader<E> {
    fn drop(&mut self) {
        // The session of an abandoned call must leave its group here, not on the pool.
        self.state.get();
    }
}

impl<E> fmt::Debug for Reader<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reader")
            .field("topic", &self.topic.log.entry.name)
            .field("group", &self.group)
            .finish_non_exhaustive()
    }
}
