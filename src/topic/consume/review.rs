//! What a [`Runner`] does beside handing out records: it calls the store, answers flushes, gives up
//! partitions, and ends.
//!
//! A partition is given up, and a subscription ends, only once the worker has handed back every job.
//! Calls under way finish first. A backoff, or a feed's wait for room, is cut short, and its record
//! stays unhandled.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use super::control::{ConsumerControl, EndOffsets, FlushRequest};
use super::cursors::{Cursors, Found, NO_TOPIC};
use super::job::{Call, Fate, Job};
use super::policy::Gap;
use super::runner::{Runner, SMALL_READ, Stage};
use super::window::PartitionId;
use crate::bus::Verdict;
use crate::event::Event;
use crate::runtime::wait::Listener;
use crate::store::{Result, TopicError};
use crate::topic::broker::unfinished::Fails;
use crate::worker::{CallResult, Control, Count};

/// What a call to the store has done.
pub(super) enum Reply {
    Done,
    Found(Found),
    Committed,
    Released,
    Closed(Closed),
}

/// What came of leaving the topics.
pub(super) struct Closed {
    failed_commits: Vec<TopicError>,
    backlog: u64,
}

impl Closed {
    fn of<E: Event>(cursors: &mut Cursors<E>, control: &ConsumerControl, count: bool) -> Self {
        Self {
            failed_commits: cursors.close(),
            backlog: if count { control.queued() } else { 0 },
        }
    }
}

impl<E: Event, C: Call<E>> Runner<E, C> {
    /// Ready when nothing but records is left to do, and the cursors are at hand.
    pub(super) fn poll_review(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        loop {
            if let Some(call) = &mut self.store_call {
                let reply = ready!(call.as_mut().poll(cx));
                self.store_call = None;
                self.hear(reply);
            } else if self.stage == Stage::Closed || !self.review(cx) {
                return Poll::Ready(());
            }
        }
    }

    /// Says whether there is something to review. If not, the task is woken when there is.
    pub(super) fn poll_news(&mut self, cx: &mut Context<'_>) -> bool {
        // A read that hands out nothing can still move a session past offsets with no record.
        self.check_in = 0;
        if self.stage == Stage::Reading && self.answer_requests() {
            return true;
        }
        let (cursors, is_ending) = (self.cursors.get(), self.stage >= Stage::Ending);
        if (self.news.iter_mut()).any(|news| Pin::new(news).poll(cx).is_ready()) {
            self.news = [Listener::new(self.control.changed.clone()), cursors.woken()];
            return true;
        }
        let relay = self.relay.as_mut();
        relay.is_some_and(|relay| relay.poll_flush(cx) || relay.poll_first(cx, &self.control))
            || (!is_ending && cursors.poll_discovery(cx))
    }

    /// Every call that may wait for the store goes through here. Follow it with `poll_review`.
    pub(super) fn call_store(
        &mut self,
        call: impl FnOnce(&mut Cursors<E>) -> Result<Reply> + Send + 'static,
    ) {
        match self.callee.failures().blocking() {
            Some(broker) => self.store_call = Some(Box::pin(self.cursors.lend(broker, call))),
            None => {
                let reply = call(self.cursors.get());
                self.hear(reply);
            }
        }
    }

    /// Starts to mark the progress that has been made, and says whether there was any.
    pub(super) fn mark(&mut self) -> bool {
        let is_due = self.stage < Stage::Ending && self.cursors.get().has_unmarked();
        if is_due {
            self.call_store(|cursors| cursors.mark().map(|()| Reply::Done));
        }
        is_due
    }

    pub(super) fn enter(&mut self, stage: Stage) {
        self.stage = self.stage.max(stage);
        self.control.set_recalling(true);
    }

    fn must_end_now(&self) -> bool {
        self.control.subscriber.aborted.is_open() || self.control.halted.is_open()
    }

    /// Whether it is a member that was cancelled with dead letters on their way back to it.
    pub(super) fn owes_redeliveries(&self) -> bool {
        let is_cancelled = self.stop.is_some() && self.counted == 0 && !self.must_end_now();
        is_cancelled && self.callee.failures().has_redeliveries()
    }

    /// Does what has been asked of it. Returns true if it should be called again.
    fn review(&mut self, cx: &mut Context<'_>) -> bool {
        let generation = self.control.changed.generation();
        if self.seen != generation {
            (self.seen, self.check_in) = (generation, 0);
            self.stop = self.control.take_requests(&mut self.flushes);
            self.cursors.get().look_again();
        }
        if let Some(relay) = &mut self.relay {
            relay.poll_flush(cx);
            self.take_receipts();
        }
        self.pass_finished();
        let is_member = self.control.group.is_some();
        if self.must_end_now() || (is_member && self.stop.is_some()) {
            self.enter(Stage::Ending);
        }
        if self.stage < Stage::Ending && self.cursors.get().is_discovery_due() {
            self.call_store(|cursors| cursors.discover().map(|()| Reply::Done));
            return true;
        }
        if self.stage == Stage::Reading && is_member && self.cursors.get().is_revoked() {
            self.enter(Stage::Releasing);
        }
        if self.stage == Stage::Reading {
            return self.answer_requests();
        } else if self.lent > 0 || self.awaits_handlers() || self.owes_redeliveries() {
            return false;
        }
        match self.stage {
            Stage::Releasing => self.call_store(|all| all.release().map(|()| Reply::Released)),
            _ => self.close(),
        }
        true
    }

    fn pass_finished(&mut self) {
        let cursors = self.cursors.get();
        for (topic, next) in self.window.take_passed() {
            match self.callee.commits_first {
                // The commit may be further on already.
                true => cursors.show_passed(topic, next),
                false => cursors.passed(topic, next),
            }
        }
        for ((topic, partition), is_paused) in self.window.take_pause_changes() {
            let topic = cursors.set_paused(topic, partition, is_paused);
            if is_paused && !std::mem::replace(&mut self.has_logged_pause, true) {
                let subscriber = &self.control.subscriber.name;
                tracing::warn!(target: "typebus", ?subscriber, topic, partition, "a partition has been read as far ahead of a slow record as it may; later cases are not logged");
            }
        }
    }

    /// Ends the deliveries that a feed's bus has finished with.
    fn take_receipts(&mut self) {
        while let Some((mut job, verdict)) = self.relay.as_mut().and_then(|r| r.pop(&self.control))
        {
            match verdict {
                Verdict::Handled => {
                    self.control.subscriber.count(Count::Delivered, 1);
                    self.conclude(job);
                }
                // The bus has made its attempts, and another publish would reach every handler again.
                Verdict::Failed(error) => {
                    (job.first, job.fate) = (Some(CallResult::Refused(error)), Fate::Unhandled);
                    self.waiting.push(job);
                }
                Verdict::Abandoned => {
                    let (relay, at) = (self.relay.as_mut(), job.position());
                    relay
                        .into_iter()
                        .for_each(|relay| relay.retain(&self.control, |_| false));
                    let reason = format!("its bus lost a handler before it had the record at {at}");
                    let failures = self.callee.failures();
                    failures.notify("a subscription ended", TopicError::other(reason));
                    self.enter(Stage::Ending);
                }
            }
        }
    }

    /// Whether it is a feed whose bus's handlers may still have some of its records.
    fn awaits_handlers(&mut self) -> bool {
        let relay = self.relay.as_mut().filter(|relay| relay.len() > 0);
        !self.control.subscriber.aborted.is_open()
            && relay.is_some_and(|relay| !relay.has_flushed(relay.published()))
    }

    /// How many records below `ends` have yet to be dealt with: at least 1 while it cannot tell.
    ///
    /// A feed notes in `published` how many it had published when it got to `ends`.
    fn left(&mut self, ends: &EndOffsets, published: &mut Option<u64>) -> u64 {
        let unread = self.cursors.get().left(ends);
        let is_redelivered = self.callee.failures().has_redeliveries();
        let left = unread + u64::from(is_redelivered);
        let Some(relay) = &mut self.relay else {
            return left + self.redeliveries as u64 + self.window.left(ends);
        };
        // What only a receiver or an inbox still has stays uncommitted, and is not waited for.
        match left + self.lent as u64 + u64::from(!self.waiting.is_empty()) {
            0 => u64::from(!relay.has_flushed(*published.get_or_insert(relay.published()))),
            left => left,
        }
    }

    /// Answers each flush that it has caught up with, and ends if it has reached its stop. Says
    /// whether it did either.
    fn answer_requests(&mut self) -> bool {
        if self.check_in == 0 && (!self.flushes.is_empty() || self.stop.is_some()) {
            // A look has a cost, so it is not repeated before it can succeed. The
            // bound is for offsets that hold no record, and for partitions that go to another member.
            self.check_in = self.cursors.get().cost_of_left() / 16;
            for mut flush in std::mem::take(&mut self.flushes) {
                let ends = flush.ends.upgrade();
                match ends.map_or(0, |ends| self.left(&ends, &mut flush.published)) {
                    0 => self.caught_up.push(flush),
                    left => {
                        self.check_in = self.check_in.min(left);
                        self.flushes.push(flush);
                    }
                }
            }
            match self.stop.clone().map(|ends| self.left(&ends, &mut None)) {
                Some(0) => self.enter(Stage::Ending),
                left => self.check_in = self.check_in.min(left.unwrap_or(u64::MAX)),
            }
        }
        if self.caught_up.is_empty() {
            return self.stage != Stage::Reading;
        }
        self.call_store(|cursors| cursors.commit().map(|()| Reply::Committed));
        true
    }

    fn hear(&mut self, reply: Result<Reply>) {
        match reply {
            Ok(Reply::Done | Reply::Found(Found::Nothing)) => {}
            Ok(Reply::Found(Found::Revoked)) => self.enter(Stage::Releasing),
            Ok(Reply::Found(Found::Records(count))) => self.was_small_read = count < SMALL_READ,
            Ok(Reply::Found(Found::Gap(topic, partition, mut missed))) => {
                let slot = self.window.add((topic.id, partition), missed.end);
                self.window.finish(slot);
                self.check_in = 0;
                if let Some(stop) = &self.stop {
                    missed.end = missed.end.min(stop.at(topic.id, partition));
                }
                if !missed.is_empty() {
                    self.callee.failures().gap(&Gap {
                        topic: &topic.name,
                        partition,
                        missed,
                    });
                }
            }
            Ok(Reply::Committed) => self.caught_up.clear(),
            Ok(Reply::Released) => {
                let lost = self.cursors.get().take_lost();
                self.forget(|partition| lost.contains(&partition));
                if self.stage == Stage::Releasing {
                    self.stage = Stage::Reading;
                    self.control.set_recalling(false);
                }
            }
            Ok(Reply::Closed(closed)) => self.closed = Some(closed),
            Err(_) if self.stage == Stage::Closed => {}
            Err(error) => self.recover(error),
        }
    }

    /// Drops what it has read from partitions that are no longer its own.
    fn forget(&mut self, is_lost: impl Fn(PartitionId) -> bool) {
        let is_kept = |job: &Job<E, C>| job.slot().is_none_or(|slot| !is_lost(slot.partition));
        let shared = &self.control.subscriber.shared;
        shared.discard(self.waiting.retain(is_kept));
        if let Some(relay) = &mut self.relay {
            relay.retain(&self.control, is_kept);
        }
        self.window.forget(&is_lost);
        self.check_in = 0;
    }

    /// Waits out a failure of the store that may pass, and reports one that lasts.
    fn recover(&mut self, error: TopicError) {
        if let Some(job) = self.committing.take() {
            self.lent -= 1;
            self.waiting.put_back(job);
        }
        let (topic, failures) = (
            self.cursors.get().take_failed_topic(),
            self.callee.failures(),
        );
        match error {
            TopicError::Unavailable { .. } | TopicError::Fenced { .. } => {
                if self.backoff.is_news() {
                    failures.notify("could not read or commit; trying again", error);
                }
                // Discovery keeps its own time, and the other topics are read meanwhile.
                if topic != Some(NO_TOPIC) {
                    let pause = self.backoff.pause(&self.control);
                    self.store_call = Some(Box::pin(async {
                        pause.await;
                        Ok(Reply::Done)
                    }));
                }
                return;
            }
            TopicError::UnknownTopic { topic: name } if topic.is_some() => {
                self.cursors.get().forget(topic.unwrap_or(NO_TOPIC));
                let subscriber = &self.control.subscriber.name;
                tracing::info!(target: "typebus", ?subscriber, topic = name, "a topic of a pattern was deleted");
            }
            TopicError::UnknownTopic { .. } => failures.notify("a subscription ended", error),
            error => failures.store_failed(error, topic.is_none()),
        }
        let broker = failures.broker.clone();
        let Some(topic) = topic else {
            return self.enter(Stage::Ending);
        };
        self.forget(|(lost, _)| lost == topic);
        self.call_store(move |cursors| {
            let _leaving = broker.follow_ups.begin(1);
            // The failure has been reported, and the group keeps whatever this cannot commit.
            let _ = cursors.remove(topic);
            Ok(Reply::Done)
        });
    }

    fn close(&mut self) {
        self.stage = Stage::Closed;
        let (control, broker) = (self.control.clone(), self.callee.failures().broker.clone());
        self.call_store(move |cursors| {
            let _leaving = control.group.as_ref().map(|_| broker.follow_ups.begin(1));
            let closed = Closed::of(cursors, &control, control.group.is_none());
            Ok(Reply::Closed(closed))
        });
    }

    /// Counts what it has read and will not see through. Returns how many records beyond the
    /// commits have been counted.
    fn drop_unfinished(&mut self) -> u64 {
        let (subscriber, unhandled) = (&self.control.subscriber, self.waiting.retain(|_| false));
        let redeliveries = unhandled.iter().filter(|job| job.origin.is_none());
        subscriber.count(Count::Dropped, redeliveries.count() as u64);
        subscriber.shared.discard(unhandled);
        // With no group to get them again, the records that a receiver still has are its own.
        let relay = self.relay.take().filter(|_| self.control.group.is_none());
        let relayed = relay.map_or(0, |relay| relay.len() as u64);
        subscriber.count(Count::Delivered, relayed);
        self.counted + self.window.finished() + relayed
    }
}

/// A dispatcher may drop a worker at any point, so the end is reported here.
impl<E: Event, C: Call<E>> Drop for Runner<E, C> {
    fn drop(&mut self) {
        let (control, callee) = (self.control.clone(), self.callee.clone());
        let (failures, is_member) = (callee.failures(), control.group.is_some());
        // Its partitions go to members that a flush may have seen catch up already.
        let _leaving = is_member.then(|| failures.broker.follow_ups.begin(1));
        let is_member_leaving = is_member && control.is_cancelled();
        let has_ended = self.stage >= Stage::Ending;
        let was_dropped = !(has_ended || self.must_end_now() || is_member_leaving);
        self.pass_finished();
        let counted = self.drop_unfinished();
        // A worker that is dropped cannot await, and its process may be about to exit.
        let closed = (self.closed.take())
            .unwrap_or_else(|| Closed::of(self.cursors.get(), &control, was_dropped || !is_member));
        self.flushes.append(&mut self.caught_up);
        control.take_requests(&mut self.flushes);
        let is_awaited = self.flushes.iter().any(FlushRequest::is_live);
        for error in closed.failed_commits {
            if !matches!(
                error,
                TopicError::UnknownTopic { .. } | TopicError::Fenced { .. }
            ) {
                failures.commit_failed(error, is_awaited);
            }
        }
        if !is_member {
            // A remote store may have yet to say where the backlog ends.
            let backlog = closed.backlog.max(self.window.len() as u64);
            let lost = backlog.saturating_sub(counted);
            control.subscriber.count(Count::Dropped, lost);
        }
        if was_dropped {
            let reason = TopicError::other("its runtime or dispatcher dropped the subscription");
            match closed.backlog {
                0 => failures.notify("a subscription ended", reason),
                _ => failures.ended_early(reason),
            }
        } else if is_awaited && control.halted.is_open() {
            let unfinished = &failures.broker.unfinished;
            unfinished.add(None, Fails::Flush, TopicError::Closed);
        }
        failures.close();
        self.flushes.extend(control.end());
    }
}
