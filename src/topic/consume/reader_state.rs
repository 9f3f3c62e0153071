//! What a [`Reader`](crate::Reader) has read and returned.
//!
//! A poll has two halves. `fetch` may block on the store, and only adds to a buffer. `take` never
//! blocks, and is the only step that hands out a record. So a poll that is dropped between them
//! loses nothing.

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::Location;
use std::sync::Arc;
use std::task::Waker;

use super::dead_letters::DeadLetterTopic;
use super::failure::report_undecodable;
use crate::event::Event;
use crate::runtime::wait::{Listener, Signal};
use crate::store::{Batch, Fetched, Join, Polled, Position, Record, Result, Session, TopicError};
use crate::topic::broker::catalog::Catalog;
use crate::topic::log::TypedLog;
use crate::topic::{Start, Topic};
use crate::worker::{Identity, Retry, Subscriber};

pub(super) struct ReaderState<E> {
    session: Box<dyn Session<Batch<E>>>,
    /// The session's waker, whichever thread or task polls.
    woken: Arc<Signal>,
    member: Option<Member<E>>,
    /// Read from the store and not yet returned.
    fetched: Batch<E>,
    /// A gap that was found behind `fetched`, to be reported after it.
    gap: Option<(u32, Range<u64>)>,
    /// Where the next `commit` puts each partition.
    uncommitted: BTreeMap<u32, u64>,
    /// A partition that was lost with uncommitted records.
    fenced: Option<u32>,
}

/// What a reader in a group needs for its dead letters.
struct Member<E> {
    group: String,
    catalog: Arc<Catalog>,
    log: TypedLog<E>,
    subscriber: Arc<Subscriber>,
}

impl<E> Drop for Member<E> {
    fn drop(&mut self) {
        self.subscriber.release();
    }
}

impl<E: Event> ReaderState<E> {
    #[track_caller]
    pub(super) fn join(topic: &Topic<E>, group: Option<String>, start: Start) -> Result<Self> {
        let session = topic.log.join(Join {
            group: group.as_deref(),
            start: &topic.log.entry.resolve(start)?,
            pull: true,
        })?;
        let site = Location::caller();
        let member = group.map(|group| {
            let (name, hears) = (Some(group.clone()), topic.name().to_owned().into());
            let identity = Identity { name, hears, site };
            Member {
                group,
                catalog: topic.broker.catalog().clone(),
                log: topic.log.clone(),
                subscriber: Subscriber::new(&topic.log.state.shared, identity, Retry::new(1)),
            }
        });
        Ok(Self {
            session,
            woken: Arc::default(),
            member,
            fetched: Batch::new(),
            gap: None,
            uncommitted: BTreeMap::new(),
            fenced: None,
        })
    }

    /// Ready when a `fetch` that follows this call is out of date.
    pub(super) fn woken(&self) -> Listener<Arc<Signal>> {
        Listener::new(self.woken.clone())
    }

    /// Reads until there are `max` records to take, or something to report, or no more.
    pub(super) fn fetch(&mut self, max: usize) -> Result<()> {
        let waker = Waker::from(self.woken.clone());
        let count = |items: &Batch<E>, from| items.range(from..).map(Fetched::len).sum::<usize>();
        loop {
            self.release()?;
            self.dead_letter_the_front()?;
            let mut held = count(&self.fetched, 0);
            while held < max && self.gap.is_none() && !self.session.revoked() {
                let before = self.fetched.len();
                match self.session.poll(&mut self.fetched, max - held, &waker)? {
                    Polled::Records => held += count(&self.fetched, before),
                    Polled::Gap { partition, missed } => self.gap = Some((partition, missed)),
                    Polled::Idle => break,
                }
            }
            let must_go_on = match self.fetched.front() {
                Some(Fetched::Undecodable(_)) => self.member.is_some(),
                // What is about to be returned must be handled before its partition moves.
                Some(Fetched::Run(_)) => false,
                None => self.gap.is_none() && self.session.revoked(),
            };
            if !must_go_on {
                return Ok(());
            }
        }
    }

    /// Up to `max` records, as far as one that does not decode. With none, the error that is next.
    pub(super) fn take(&mut self, max: usize) -> Result<Vec<Record<E>>> {
        let mut records = Vec::new();
        while records.len() < max {
            match self.fetched.pop_front() {
                Some(Fetched::Run(run)) => {
                    let (taken, rest) = run.split(max - records.len());
                    records.extend(taken.into_records());
                    if let Some(rest) = rest {
                        self.fetched.push_front(Fetched::Run(rest));
                    }
                    self.pass(records.last().map(Record::position));
                }
                Some(Fetched::Undecodable(bad)) if records.is_empty() && self.member.is_none() => {
                    let (position, reason) = (bad.position, bad.reason);
                    return Err(TopicError::Decode { position, reason });
                }
                Some(bad) => {
                    self.fetched.push_front(bad);
                    break;
                }
                None => match self.gap.take_if(|_| records.is_empty()) {
                    Some((partition, missed)) => {
                        self.uncommitted.insert(partition, missed.end);
                        return Err(TopicError::Gap { partition, missed });
                    }
                    None => break,
                },
            }
        }
        Ok(records)
    }

    /// A lost partition is left for `check_fenced`, which a caller that has gone does not reach.
    pub(super) fn commit(&mut self) -> Result<()> {
        if self.member.is_none() {
            return Ok(());
        }
        let position = |(&partition, &offset)| Position { partition, offset };
        let next: Vec<_> = self.uncommitted.iter().map(position).collect();
        match self.session.commit(&next) {
            Err(TopicError::Fenced { partition }) => _ = self.fenced.get_or_insert(partition),
            committed => committed?,
        }
        self.uncommitted.clear();
        Ok(())
    }

    pub(super) fn check_fenced(&mut self) -> Result<()> {
        let fenced = self.fenced.take();
        fenced.map_or(Ok(()), |partition| Err(TopicError::Fenced { partition }))
    }

    pub(super) fn seek(&mut self, to: Position) -> Result<()> {
        self.release()?;
        self.session.seek(to)?;
        self.forget(to.partition);
        self.uncommitted.insert(to.partition, to.offset);
        Ok(())
    }

    pub(super) fn assignment(&self) -> Vec<u32> {
        self.session.assignment()
    }

    fn dead_letter_the_front(&mut self) -> Result<()> {
        while let (Some(member), Some(Fetched::Undecodable(bad))) =
            (&self.member, self.fetched.front())
        {
            DeadLetterTopic::open(&member.catalog, &member.log, &member.group)?
                .append_undecodable(bad)?;
            report_undecodable(&member.subscriber, None, &member.log.entry.name, bad);
            self.pass(Some(bad.position));
            self.fetched.pop_front();
        }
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
