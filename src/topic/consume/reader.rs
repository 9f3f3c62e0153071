//! The pull side of a topic.

use std::collections::BTreeMap;
use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Poll, Waker};
use std::time::Duration;

use super::dead_letters::DeadLetterTopic;
use crate::event::Event;
use crate::runtime::wait::{self, Listener};
use crate::store::{
    Batch, Fetched, Join, Polled, Position, Record, Result, Session, TopicError, Undecodable,
};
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
    session: Box<dyn Session<Batch<E>>>,
    group: Option<String>,
    /// Read from the store and not yet returned.
    fetched: Batch<E>,
    /// A gap that was found behind some records, to be reported after them.
    gap: Option<(u32, std::ops::Range<u64>)>,
    /// Where the next `commit` puts each partition.
    uncommitted: BTreeMap<u32, u64>,
    /// A partition that was lost with uncommitted records.
    fenced: Option<u32>,
    topic: Topic<E>,
}

impl<E: Event> Reader<E> {
    pub(crate) fn new(topic: Topic<E>, group: Option<String>, start: Start) -> Result<Self> {
        let entry = &topic.log.entry;
        let session = topic.log.join(Join {
            group: group.as_deref(),
            start: &entry.resolve(start)?,
            pull: true,
        })?;
        Ok(Self {
            session,
            group,
            fetched: Batch::new(),
            gap: None,
            uncommitted: BTreeMap::new(),
            fenced: None,
            topic,
        })
    }

    /// Waits up to `timeout` for a record, and returns up to `max`, in order within each partition.
    /// On a timeout it returns none.
    ///
    /// In a group, a record that does not decode goes to the group's dead-letter topic.
    ///
    /// # Errors
    /// [`Gap`](TopicError::Gap) if retention overtook this reader, and with no group
    /// [`Decode`](TopicError::Decode): each is reported once, and the next poll goes on after it.
    /// [`Closed`](TopicError::Closed) once the broker is shut down and nothing is left to read. Or a
    /// failure of the store, which skips nothing.
    pub fn poll(&mut self, max: usize, timeout: Duration) -> Result<Vec<Record<E>>> {
        if max == 0 {
            return Ok(Vec::new());
        }
        let state = self.topic.log.state.clone();
        let mut closing = None;
        let polled = poll_fn(|cx| {
            // Read first, so that what was published before the close is still found.
            let closed = state.is_closed();
            let mut records = Vec::new();
            let filled = self.fill(&mut records, max, cx.waker());
            if !records.is_empty() {
                // Whatever went wrong is still there for the next poll to find.
                return Poll::Ready(Ok(records));
            }
            filled?;
            if closed {
                return Poll::Ready(Err(TopicError::Closed));
            }
            let changed = closing.insert(Listener::new(&state.changed));
            if Pin::new(changed).poll(cx).is_ready() || state.is_closed() {
                cx.waker().wake_by_ref();
            }
            Poll::Pending
        });
        wait::block_on(wait::until(wait::deadline(timeout), polled)).unwrap_or(Ok(Vec::new()))
    }

    /// Stores the group's place after everything polled so far, and waits until the store has it.
    /// With no group it does nothing.
    ///
    /// # Errors
    /// [`Fenced`](TopicError::Fenced) if a partition went to another member first: that member
    /// reads those records again, and the other partitions are committed. Or a failure of the store.
    pub fn commit(&mut self) -> Result<()> {
        if self.group.is_none() {
            return Ok(());
        }
        let position = |(&partition, &offset)| Position { partition, offset };
        let next: Vec<_> = self.uncommitted.iter().map(position).collect();
        let committed = self.session.commit(&next);
        if matches!(committed, Ok(()) | Err(TopicError::Fenced { .. })) {
            self.uncommitted.clear();
            if let Some(partition) = self.fenced.take() {
                return Err(TopicError::Fenced { partition });
            }
        }
        committed
    }

    /// Moves one partition, so that its next record is the one at `to`. A `commit` stores the move.
    ///
    /// # Errors
    /// A partition that does not exist or that another member has, an offset past the end, or a
    /// failure of the store.
    pub fn seek(&mut self, to: Position) -> Result<()> {
        self.topic.log.entry.resolve(Start::At(to))?;
        self.release()?;
        self.session.seek(to)?;
        self.forget(to.partition);
        self.uncommitted.insert(to.partition, to.offset);
        Ok(())
    }

    /// The partitions that it reads now, ascending.
    pub fn assignment(&self) -> Vec<u32> {
        self.session.assignment()
    }

    fn fill(&mut self, records: &mut Vec<Record<E>>, max: usize, waker: &Waker) -> Result<()> {
        while records.len() < max {
            if self.session.revoked() {
                // What is about to be returned must be handled before its partition moves.
                if !records.is_empty() {
                    break;
                }
                self.release()?;
            }
            if self.gap.is_some() && !records.is_empty() {
                break;
            }
            if let Some((partition, missed)) = self.gap.take() {
                self.uncommitted.insert(partition, missed.end);
                return Err(TopicError::Gap { partition, missed });
            }
            let room = max - records.len();
            match self.fetched.pop_front() {
                Some(Fetched::Run(run)) => {
                    let (taken, rest) = run.split(room);
                    records.extend(taken.into_records());
                    if let Some(rest) = rest {
                        self.fetched.push_front(Fetched::Run(rest));
                    }
                    self.pass(records.last().map(Record::position));
                }
                Some(Fetched::Undecodable(bad)) if !records.is_empty() => {
                    self.fetched.push_front(Fetched::Undecodable(bad));
                    break;
                }
                Some(Fetched::Undecodable(bad)) => self.set_aside(bad)?,
                None => match self.session.poll(&mut self.fetched, room, waker)? {
                    Polled::Records => {}
                    Polled::Gap { partition, missed } => self.gap = Some((partition, missed)),
                    Polled::Idle if self.session.revoked() => {}
                    Polled::Idle => break,
                },
            }
        }
        Ok(())
    }

    fn set_aside(&mut self, bad: Box<Undecodable>) -> Result<()> {
        let position = bad.position;
        let Some(group) = &self.group else {
            let reason = bad.reason;
            return Err(TopicError::Decode { position, reason });
        };
        let letters = DeadLetterTopic::open(self.topic.broker.catalog(), &self.topic.log, group);
        if let Err(error) = letters.and_then(|letters| letters.append_undecodable(&bad)) {
            self.fetched.push_front(Fetched::Undecodable(bad));
            return Err(error);
        }
        let (topic, reason) = (self.topic.name(), &bad.reason);
        tracing::warn!(target: "typebus", topic, group, %position, ?reason, "a record that does not decode is a dead letter");
        self.pass(Some(position));
        Ok(())
    }

    fn pass(&mut self, record: Option<Position>) {
        self.uncommitted
            .extend(record.map(|at| (at.partition, at.offset + 1)));
    }

    fn release(&mut self) -> Result<()> {
        if self.session.revoked() {
            for partition in self.session.release()? {
                self.forget(partition);
                if self.uncommitted.remove(&partition).is_some() {
                    self.fenced = Some(partition);
                }
            }
        }
        Ok(())
    }

    fn forget(&mut self, partition: u32) {
        self.fetched
            .retain(|item| item.position().partition != partition);
        self.gap.take_if(|(found_in, _)| *found_in == partition);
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
