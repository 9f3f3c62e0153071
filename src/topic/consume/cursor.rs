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
    pub(crate) letters: Option<DeadLetterTopic<E>>,
    /// Handled, and not yet marked in the session.
    unmarked: Vec<Position>,
    /// Whether something has been marked since the last commit.
    uncommitted: bool,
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
        let letters = letters.transpose()?;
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
            unmarked: Vec::new(),
            uncommitted: false,
        })
    }

    pub(crate) fn topic(&self) -> &Arc<Entry> {
        &self.progress.topic
    }

    /// Everything in the partition below `offset` has been dealt with.
    pub(crate) fn passed(&mut self, partition: u32, offset: u64) {
        self.progress.next_offsets[partition as usize].fetch_max(offset, Relaxed);
        self.unmarked.retain(|at| at.partition != partition);
        self.unmarked.push(Position { partition, offset });
    }

    pub(crate) fn mark(&mut self) -> Result<()> {
        if !self.unmarked.is_empty() {
            self.session.mark(&self.unmarked)?;
            self.unmarked.clear();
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

    /// Gives up the partitions that the group wants. Call it only between records.
    pub(crate) fn release(&mut self) -> Result<()> {
        if self.session.revoked() {
            self.mark()?;
            let lost = self.session.release()?;
            self.batch
                .retain(|item| !lost.contains(&item.position().partition));
        }
        Ok(())
    }

    /// Whether it has dealt with all its records below `ends`.
    pub(crate) fn has_reached(&mut self, ends: &EndOffsets) -> bool {
        let Some(ends) = ends.get(&self.progress.topic) else {
            return true;
        };
        let mut waiting = self.batch.iter().map(|item| item.position());
        waiting.all(|at| {
            ends.get(at.partition as usize)
                .is_none_or(|&end| at.offset >= end)
        }) && self.session.unread(ends) == 0
    }
}
