//! The thread that keeps one session in its group, and commits for it.
//!
//! Its client answers every rebalance with an empty list, so it never fetches: the partitions go to
//! the session through the [`Assignment`].

use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext};
use rdkafka::error::{KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::types::RDKafkaRespErr;
use rdkafka::{Offset, TopicPartitionList};

use super::assignment::{Assignment, State};
use super::client::{self, Diagnostics, delegate_to_diagnostics};
use super::cluster::{self, RETRY_PAUSE};
use super::log::KafkaLog;
use crate::runtime::sync::atomic::Ordering::Relaxed;
use crate::runtime::sync::thread;
use crate::store::{Join, Log, Position, Result, TopicError};

/// The longest time between polls, well inside any sane `max.poll.interval.ms`.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// How often a flush that waits for the group to settle is told to look again.
const FLUSH_RECHECK: Duration = Duration::from_millis(20);
/// How long a drop waits for the group to hear of it. The thread goes on trying.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(3);
/// To join, for the leader's metadata, to sync, and then to leave.
const REBALANCE_REQUESTS: usize = 4;

type Client = BaseConsumer<MemberContext>;

/// The session's handle. Dropping it commits the marks and leaves the group.
pub(super) struct Member {
    pub(super) assignment: Arc<Assignment>,
    timeout: Duration,
}

impl Member {
    pub(super) fn join(
        log: &Arc<KafkaLog>,
        group: &str,
        join: Join<'_>,
        assignment: Arc<Assignment>,
    ) -> Result<Self> {
        let (cluster, deadline) = (&log.cluster, log.cluster.deadline());
        let properties = &*cluster.properties;
        let context = MemberContext {
            diagnostics: Diagnostics::new(&properties.secrets),
            log: log.clone(),
            group: group.to_owned(),
            start: join.start.to_vec(),
            assignment: assignment.clone(),
        };
        let client = properties.member(group).create_with_context(context);
        let mut client: Client = client.map_err(|error| cluster::rejected(properties, &error))?;
        let notified = assignment.clone();
        client.set_nonempty_callback(move || notified.update(|state| state.has_events = true));
        let client = cluster.threads.drop_in_background(client);

        let commits = log.commits(&client, deadline)?;
        for ((partition, commit), start) in (0..).zip(&commits).zip(join.start) {
            assignment
                .progress
                .place(partition)
                .fetch_max(commit.unwrap_or(*start), Relaxed);
        }
        client.subscribe(&[&log.name]).map_err(TopicError::other)?;
        cluster
            .threads
            .spawn("group", move || run(client.into_inner()))?;
        let mut member = Self {
            assignment,
            timeout: Duration::ZERO,
        };

        // Only a member can store a start without overwriting what another has just stored. And a
        // reader may seek at once. A handler of a known group can do without the wait.
        let is_new = commits.contains(&None);
        if is_new || join.pull {
            let over = |state: &State| state.joined || state.failure.is_some();
            let state = member.assignment.wait_until(deadline, over);
            let (joined, failure) = (state.joined, state.failure.clone());
            drop(state);
            failure.map_or(Ok(()), Err)?;
            if is_new && !joined {
                let action = format!("join group {group:?}");
                return Err(cluster.unavailable(&action, Code::OperationTimedOut));
            }
        }
        member.timeout = properties.timeout;
        Ok(member)
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.assignment.update(|state| state.leaving = true);
        // If this fails, the thread says so when it gives up.
        let _ = self.assignment.store_marks(Instant::now() + self.timeout);
        let deadline = Instant::now() + self.timeout.min(LEAVE_TIMEOUT);
        drop(self.assignment.wait_until(deadline, |state| state.left));
    }
}

fn run(client: Client) {
    let context = client.context().clone();
    let assignment = &*context.assignment;
    while !assignment.lock().leaving {
        context.serve(&client);
        let wanted = |state: &mut State| mem::take(&mut state.has_events) || state.leaving;
        context.commit_until(&client, Instant::now() + POLL_INTERVAL, wanted);
    }
    context.prepare_to_leave(&client);
    drop(client);
    assignment.progress.note_change();
    assignment.update(|state| state.left = true);
}

struct MemberContext {
    diagnostics: Diagnostics,
    log: Arc<KafkaLog>,
    group: String,
    /// For the partitions in which the group has no commit.
    start: Vec<u64>,
    assignment: Arc<Assignment>,
}

impl MemberContext {
    fn diagnostics(&self) -> &Diagnostics {
        &self.diagnostics
    }

    fn refusal(&self, verb: &str, code: Code) -> TopicError {
        let action = format!("Kafka refused to {verb} group {:?}: {code}", self.group);
        TopicError::other(self.diagnostics.explain(action))
    }

    fn fail(&self, error: TopicError) {
        self.assignment
            .update(|state| _ = state.failure.get_or_insert(error));
        self.assignment.waker.wake();
    }

    /// Takes the client's events. A rebalance runs inside this.
    fn serve(&self, client: &Client) {
        while let Some(event) = client::next_event(client, &self.diagnostics) {
            let code = event.err().as_ref().map(client::code);
            if let Some(code) = code.filter(|&code| client::is_refusal(code)) {
                self.fail(self.refusal("keep a member in", code));
            }
        }
    }

    /// Commits, and waits for a moment when the coordinator will get the request to leave. One that
    /// is missed holds up the whole group for `session.timeout.ms`.
    fn prepare_to_leave(&self, client: &Client) {
        let deadline = self.log.cluster.deadline();
        let worth_trying = || self.log.check_live().is_ok() && self.may_retry(deadline);
        // Before its first assignment the client may not know its own id.
        while !(self.commit(client) && self.assignment.lock().joined) && worth_trying() {
            self.serve(client);
        }
        // The request to leave gives up after 5 s behind a request to join.
        self.round_trip(client, deadline);
        self.serve(client);
        // Closing does not leave the group for a member with no partition. Unsubscribing does, but only once
        // a rebalance under way has ended, and nothing shows that but its requests going quiet.
        if self.assignment.held().is_empty() {
            client.unsubscribe();
            for _ in 0..REBALANCE_REQUESTS {
                if worth_trying() {
                    self.round_trip(client, deadline);
                    self.serve(client);
                }
            }
        }
        self.assignment.progress.note_change();
    }

    /// Returns once the coordinator has answered every earlier request.
    fn round_trip(&self, client: &Client, deadline: Instant) {
        if let Some(left) = deadline.checked_duration_since(Instant::now()) {
            let any = client::every_partition(&self.log.name, 1, Offset::Invalid);
            let _ = client.committed_offsets(any, left.max(RETRY_PAUSE));
        }
    }

    /// Pauses before another try, unless there is no point in one.
    fn may_retry(&self, deadline: Instant) -> bool {
        let worth_trying = self.assignment.lock().failure.is_none() && Instant::now() < deadline;
        if worth_trying {
            thread::sleep(RETRY_PAUSE);
        }
        worth_trying
    }

    /// Commits marks as they fall due, until `done` or `until`. Says whether it was `done`.
    fn commit_until(
        &self,
        client: &Client,
        until: Instant,
        mut done: impl FnMut(&mut State) -> bool,
    ) -> bool {
        let (assignment, interval) = (
            &*self.assignment,
            self.log.cluster.properties.commit_interval,
        );
        let mut look_at = Instant::now() + FLUSH_RECHECK;
        let mut state = assignment.lock();
        while !done(&mut state) {
            let now = Instant::now();
            let timeout = if state.urgent {
                Duration::ZERO
            } else {
                interval
            };
            let marked_at = state.marked_at.filter(|_| state.failure.is_none());
            let commit_at = marked_at.map(|marked_at| marked_at + timeout);
            if now >= until {
                return false;
            } else if commit_at.is_some_and(|due| due <= now) {
                drop(state);
                if !self.commit(client) {
                    thread::sleep(RETRY_PAUSE);
                }
                state = assignment.lock();
            } else if state.flush_waiting && look_at <= now {
                (state.flush_waiting, look_at) = (false, now + FLUSH_RECHECK);
                drop(state);
                assignment.waker.wake();
                state = assignment.lock();
            } else {
                let times = [commit_at, state.flush_waiting.then_some(look_at)];
                state =
                    assignment.wait(state, times.into_iter().flatten().fold(until, Instant::min));
            }
        }
        true
    }

    /// Tries once to commit the marks, and says whether it did.
    fn commit(&self, client: &Client) -> bool {
        let marks = self.assignment.lock().marks();
        let Err(error) = self.send(client, &marks) else {
            if !marks.is_empty() {
                self.assignment.update(|state| state.committed(&marks));
            }
            return true;
        };
        self.note_commit_error(client::code(&error));
        false
    }

    fn note_commit_error(&self, code: Code) {
        let (cluster, topic) = (&self.log.cluster, &self.log.name);
        if client::is_refusal(code) {
            self.fail(self.refusal("commit for", code));
        } else if client::is_unknown_topic(code)
            && let Err(gone @ TopicError::UnknownTopic { .. }) = self.log.bounds()
        {
            self.fail(gone);
        } else {
            // Usually a rebalance, after which the same commit goes through.
            let action = format!("commit for group {:?} in {topic:?}", self.group);
            let commit_error = cluster.unavailable(&action, code);
            self.assignment.lock().commit_error = Some(commit_error);
        }
    }

    fn send(&self, client: &Client, next: &[Position]) -> KafkaResult<()> {
        if next.is_empty() {
            return Ok(());
        }
        client.commit(&client::positions(&self.log.name, next), CommitMode::Sync)
    }

    /// Finds where the group resumes in each partition, and stores the start where it has no place.
    fn take(&self, client: &Client, partitions: &[u32]) {
        if partitions.is_empty() {
            return self.assignment.grant(&[]);
        }
        let commits = loop {
            if self.assignment.lock().leaving {
                return self.assignment.grant(&[]);
            }
            match self.log.commits(client, Instant::now() + 4 * POLL_INTERVAL) {
                Ok(commits) => break commits,
                Err(TopicError::Unavailable { .. }) => {}
                Err(error) => return self.fail(error),
            }
        };
        let place = |&partition: &u32| {
            let offset = commits[partition as usize].unwrap_or(self.start[partition as usize]);
            Position { partition, offset }
        };
        let from: Vec<_> = partitions.iter().map(place).collect();
        let is_new = |at: &&Position| commits[at.partition as usize].is_none();
        let starts: Vec<_> = from.iter().filter(is_new).copied().collect();
        let deadline = self.log.cluster.deadline();
        while let Err(error) = self.send(client, &starts) {
            let code = client::code(&error);
            self.note_commit_error(code);
            if !self.may_retry(deadline) {
                let action = format!("store the start of group {:?}", self.group);
                let error = self.log.cluster.unavailable(&action, code);
                // Not `Unavailable`, which would be tried again for ever.
                return self.fail(TopicError::other(error));
            }
        }
        self.assignment.grant(&from);
    }

    /// Waits for the session to finish its record, and commits what it has marked.
    fn give_back(&self, client: &Client, partitions: &[u32]) {
        let (assignment, gone) = (&*self.assignment, client.assignment_lost());
        assignment.progress.note_change();
        assignment.revoke(partitions, gone);
        let released = |state: &mut State| assignment.is_released(state);
        while !self.commit_until(client, Instant::now() + POLL_INTERVAL, released) {}

        // Only a coordinator that is moving is worth holding up the whole group for.
        let deadline = Instant::now() + 4 * POLL_INTERVAL;
        while !gone && !self.commit(client) && self.may_retry(deadline) {}
        if assignment.update(|state| state.drop_marks(partitions)) {
            let (topic, group) = (&*self.log.name, &*self.group);
            tracing::warn!(target: "typebus",
                topic,
                group,
                "partitions moved before their last commit, so records will repeat"
            );
        }
        assignment.progress.note_change();
    }
}

delegate_to_diagnostics!(MemberContext);

impl ConsumerContext for MemberContext {
    fn rebalance(&self, client: &Client, kind: RDKafkaRespErr, list: &mut TopicPartitionList) {
        self.diagnostics.count_event();
        let named = list.elements().into_iter().map(|at| at.partition() as u32);
        let (partitions, added): (Vec<_>, Vec<_>) = named.partition(|p| *p < self.log.partitions());
        let nothing = TopicPartitionList::new();
        let answered = if kind == RDKafkaRespErr::RD_KAFKA_RESP_ERR__ASSIGN_PARTITIONS {
            if !added.is_empty() {
                // Holding them unread would hide their records from the whole group.
                let (topic, has) = (&self.log.name, self.log.partitions());
                let grown =
                    format!("{topic:?} has grown past {has} partitions: open it with a new broker");
                self.fail(TopicError::other(grown));
            }
            self.take(client, &partitions);
            client.incremental_assign(&nothing)
        } else {
            self.give_back(client, &partitions);
            client.incremental_unassign(&nothing)
        };
        if let Err(error) = answered {
            self.fail(TopicError::other(error));
        }
    }

    fn commit_callback(&self, _: KafkaResult<()>, _: &TopicPartitionList) {
        self.diagnostics.count_event();
    }
}
