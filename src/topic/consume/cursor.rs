//! One subscription's place in one topic.

use std::sync::Arc;

use super::control::{EndOffsets, Progress};
use super::dead_letters::DeadLetterTopic;
use crate::event::Event;
use crate::runtime::sync::atomic::Ordering::Relaxed;
use crate::store::{Batch, Join, Position, Result, Session};
use crate::topic::Start;
use crate::topic::broker::catalog::Catalog;
use crate::topic::broker::entry::Entry;
use crate::topic::log::TypedLog;

pub(crate) struct TopicCursor<E> {
    pub(crate) session: Box<dyn Session<Batch<E>>>,
    /// Read and not yet handled.
    pub(crate) batch: Batch<E>,
    pub(crate) progress: Progress,
    /// A group has one.
    pub(crate) letters: Option<Arc<DeadLetterTopic<E>>>,
    /// Handled, and not yet marked in the session.
    pub(crate) unmarked: Unmarked,
    /// Whether something has been marked since the last commit.
    uncommitted: bool,
}

/// The next offset in each partition that has moved.
#[derive(Default)]
pub(crate) struct Unmarked(Vec<Position>);

impl Unmarked {
    pub(crate) fn set(&mut self, next: Position) {
        self.0.retain(|at| at.partition != next.partition);
        self.0.push(next);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl<E: Event> TopicCursor<E> {
    pub(crate) fn open(
        catalog: &Arc<Catalog>,
        log: &TypedLog<E>,
        group: Option<&str>,
        start: Start,
    ) -> Result<Self> {
        let start = log.entry.resolve(start)?;
        let letters = group.map(|group| DeadLetterTopic::open(catalog, log, group));
        let letters = letters.transpose()?.map(Arc::new);
        let place = |&offset: &u64| if group.is_some() { 0 } else { offset };
        Ok(Self {
            session: log.join(Join {
                group,
                start: &start,
                pull: false,
            })?,
            batch: Batch::new(),
            progress: Progress {
                topic: log.entry.clone(),
                next_offsets: Arc::new(start.iter().map(place).collect()),
            },
            letters,
            unmarked: Unmarked::default(),
            uncommitted: false,
        })
    }

    pub(crate) fn topic(&self) -> &Arc<Entry> {
        &self.progress.topic
    }

    pub(crate) fn show_passed(&self, next: Position) {
        self.progress.next_offsets[next.partition as usize].fetch_max(next.offset, Relaxed);
    }

    pub(crate) fn mark(&mut self) -> Result<()> {
        if !self.unmarked.is_empty() {
            self.session.mark(&self.unmarked.0)?;
            self.unmarked.0.clear();
            self.uncommitted = true;
        }
        Ok(())
    }

    pub(crate) fn commit(&mut self) -> Result<()> {
        self.mark()?;
        if self.uncommitted {
            self.session.commit(&[])?;
            self.uncommitted = false;
        }
        Ok(())
    }

    /// Gives up the partitions that the group wants, and lists them. Call it only between records.
    pub(crate) fn release(&mut self) -> Result<Vec<u32>> {
        self.mark()?;
        let lost = self.session.release()?;
        self.batch
            .retain(|item| !lost.contains(&item.position().partition));
        Ok(lost)
    }

    /// How many of its records below `ends` have yet to be dealt with.
    pub(crate) fn left(&mut self, ends: &EndOffsets) -> u64 {
        let topic = &self.progress.topic;
        let Some(each) = ends.get(topic) else {
            return 0;
        };
        let in_hand = self.batch.iter().map(|item| {
            let at = item.position();
            let below = ends.at(topic.id, at.partition).saturating_sub(at.offset);
            below.min(item.len() as u64)
        });
        in_hand.sum::<u64>() + self.session.unread(each)
    }
}
