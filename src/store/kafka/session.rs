//! One reader's place in a Kafka topic: a fetcher, and in a group a member that steers it.

use std::sync::Arc;
use std::task::Waker;

use super::assignment::SessionWaker;
use super::fetcher::Fetcher;
use super::log::{Generation, KafkaLog};
use super::member::Member;
use crate::store::{
    ByteLog, Join, Log, Polled, Position, RawEntry, Result, Session, Sink, Timestamp, TopicError,
};

impl ByteLog for KafkaLog {
    fn append(&self, entries: &mut [RawEntry<'_>], time: Timestamp, _: u64) -> Result<()> {
        self.publish(entries, time)
    }

    fn join(self: Arc<Self>, join: Join<'_>) -> Result<Box<dyn Session<dyn Sink>>> {
        self.check_live()?;
        Ok(Box::new(KafkaSession::start(self, join)?))
    }
}

struct KafkaSession {
    fetcher: Fetcher,
    member: Option<Member>,
    waker: Arc<SessionWaker>,
    log: Arc<KafkaLog>,
    generation: Generation,
}

impl KafkaSession {
    fn start(log: Arc<KafkaLog>, join: Join<'_>) -> Result<Self> {
        let (waker, generation) = (log.new_waker(), log.generation());
        let mut fetcher = Fetcher::new(log.clone(), generation, join.group, waker.clone())?;
        let member = if let Some(group) = join.group {
            let assignment = log.new_assignment(group, join.pull, waker.clone());
            Some(Member::join(&log, generation, group, join, assignment)?)
        } else {
            let place = |(partition, &offset)| Position { partition, offset };
            fetcher.start(&(0..).zip(join.start).map(place).collect::<Vec<_>>())?;
            None
        };
        Ok(Self {
            fetcher,
            member,
            waker,
            log,
            generation,
        })
    }

    /// Takes each mark past the transaction markers that follow it.
    fn extended(&self, next: &[Position]) -> Vec<Position> {
        let extend = |&at: &Position| match self.fetcher.cursor(at.partition) {
            Some(cursor) if cursor.after_record == at.offset => Position {
                offset: cursor.next,
                ..at
            },
            _ => at,
        };
        next.iter().map(extend).collect()
    }
}

impl Session<dyn Sink> for KafkaSession {
    fn poll(
        &mut self,
        out: &mut (dyn Sink + 'static),
        max: usize,
        waker: &Waker,
    ) -> Result<Polled> {
        self.waker.register(waker);
        self.log.check_current(self.generation)?;
        let Some(Member { assignment, .. }) = &self.member else {
            self.fetcher.moved().for_each(drop);
            self.fetcher.start_added()?;
            return self.fetcher.poll(out, max);
        };
        let Some(granted) = assignment.adopt(true)? else {
            return Ok(Polled::Idle);
        };
        let started = self.fetcher.start(&granted);
        let polled = started.and_then(|()| self.fetcher.poll(out, max));
        assignment.polled(
            self.fetcher
                .moved()
                .map(|(partition, at)| (partition, at.after_record, at.next)),
        );
        polled
    }

    #[inline]
    fn revoked(&self) -> bool {
        self.member
            .as_ref()
            .is_some_and(|member| member.assignment.revoked())
    }

    fn release(&mut self) -> Result<Vec<u32>> {
        let lost = self
            .member
            .as_ref()
            .map(|member| member.assignment.release());
        self.fetcher.stop(lost.iter().flatten().copied())?;
        Ok(lost.unwrap_or_default())
    }

    fn mark(&mut self, next: &[Position]) -> Result<()> {
        self.log.check_current(self.generation)?;
        if let Some(member) = &self.member {
            member.assignment.mark(&self.extended(next));
        }
        Ok(())
    }

    fn commit(&mut self, next: &[Position]) -> Result<()> {
        self.log.check_current(self.generation)?;
        match &self.member {
            Some(member) => member
                .assignment
                .commit(&self.extended(next), self.log.cluster.deadline()),
            None => Ok(()),
        }
    }

    fn seek(&mut self, to: Position) -> Result<()> {
        self.log.check_current(self.generation)?;
        if let Some(member) = &self.member {
            self.fetcher
                .start(&member.assignment.adopt(false)?.unwrap_or_default())?;
        } else {
            self.fetcher.start_added()?;
        }
        let partition = to.partition;
        if self.fetcher.cursor(partition).is_none() || !self.assignment().contains(&partition) {
            return Err(TopicError::NotAssigned { partition });
        }
        self.fetcher.start(&[to])
    }

    fn set_paused(&mut self, partition: u32, is_paused: bool) {
        self.fetcher.set_paused(partition, is_paused);
    }

    fn assignment(&self) -> Vec<u32> {
        match &self.member {
            Some(member) => member.assignment.held(),
            None => (0..self.log.partitions()).collect(),
        }
    }

    fn unread(&mut self, ends: &[u64]) -> u64 {
        let read = |partition, end| self.fetcher.unread(partition, end);
        match &self.member {
            Some(member) => member.assignment.unread(ends, read),
            None => (0..)
                .zip(ends)
                // A partition that has no cursor yet was added, and will be read whole.
                .map(|(partition, &end)| read(partition, end).unwrap_or(end))
                .sum(),
        }
    }
}

impl Drop for KafkaSession {
    fn drop(&mut self) {
        self.waker.clear();
    }
}
