//! The thread that keeps one session in its group, and commits for it.
//!
//! Its client answers every rebalance with an empty list, so it never fetches: the partitions go to
//! the session through the [`Assignment`].

use std::mem;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext};
use rdkafka::error::{KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::types::RDKafkaRespErr;
use rdkafka::{Offset, TopicPartitionList};

use super::assignment::{Assignment, MemberNumber, State};
use super::client;
use super::cluster::{self, NOT_FOUND, RETRY_PAUSE};
use super::diagnostics::{self, Diagnostics, delegate_to_diagnostics};
use super::log::{Generation, KafkaLog};
use crate::runtime::sync::atomic::AtomicU32;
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
/// More commits than this seldom fail in one rebalance.
const QUIET_FAILURES: u32 = 256;

type Client = BaseConsumer<MemberContext>;

/// The session's handle. Dropping it commits the marks and leaves the group.
pub(super) struct Member {
    pub(super) assignment: Arc<Assignment>,
    timeout: Duration,
}

impl Member {
    pub(super) fn join(
        log: &Arc<KafkaLog>,
        generation: Generation,
        group: &str,
        join: Join<'_>,
        assignment: Arc<Assignment>,
    ) -> Result<Self> {
        let (cluster, deadline) = (&log.cluster, log.cluster.deadline());
        let (properties, number) = (&cluster.properties, assignment.progress.number_member());
        let context = MemberContext {
            diagnostics: Diagnostics::new(properties),
            log: log.clone(),
            generation,
            group: group.to_owned(),
            start: OnceLock::new(),
            assignment: assignment.clone(),
            failed_commits: AtomicU32::new(0),
        };
        let config = properties.member(group, &log.name, number.0);
        let client = config.create_with_context(context);
        let mut client: Client = client.map_err(|error| cluster::rejected(properties, &error))?;
        let notified = assignment.clone();
        client.set_nonempty_callback(move || notified.update(|state| state.has_events = true));
        let client = cluster.threads.drop_in_background(client);

        let commits = log.commits(&client, deadline)?;
        let is_new = commits.iter().all(Option::is_none);
        let context = client.context();
        if is_new {
            context.start.get_or_init(|| join.start.to_vec());
        }
        for (partition, commit) in (0..).zip(&commits) {
            let next = commit.unwrap_or(context.start(partition));
            assignment
                .progress
                .update(partition, |known| known.max(next));
        }
        assignment.lock().note_starts(&commits);
        client.subscribe(&[&log.name]).map_err(TopicError::other)?;
        let work = move || run(client.into_inner(), number);
        cluster.threads.spawn("group", work)?;
        let mut member = Self {
            assignment,
            timeout: Duration::ZERO,
        };

        // Only a member can store a start without overwriting what another has just stored. And a
        // reader may seek at once. A handler of a known group can do without the wait.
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

fn run(client: Client, number: MemberNumber) {
    let context = client.context().clone();
    let assignment = &*context.assignment;
    while !assignment.lock().leaving {
        context.serve(&client);
        if mem::take(&mut assignment.lock().check_starts) {
            context.check_starts();
        }
        let wanted = |state: &mut State| mem::take(&mut state.has_events) || state.leaving;
        context.commit_until(&client, Instant::now() + POLL_INTERVAL, wanted);
    }
    context.prepare_to_leave(&client);
    drop((client, number));
    assignment.progress.note_change();
    assignment.update(|state| state.left = true);
}

struct MemberContext {
    diagnostics: Diagnostics,
    log: Arc<KafkaLog>,
    generation: Generation,
    group: String,
    /// Set if the group was new.
    start: OnceLock<Vec<u64>>,
    assignment: Arc<Assignment>,
    /// How many commits in a row have failed.
    failed_commits: AtomicU32,
}

impl MemberContext {
    fn diagnostics(&self) -> &Diagnostics {
        &self.diagnostics
    }

    fn fail(&self, error: TopicError) {
        self.assignment
            .update(|state| _ = state.failure.get_or_insert(error));
        self.assignment.waker.wake();
    }

    /// Takes the client's events. A rebalance runs inside this.
    fn serve(&self, client: &Client) {
        while let Some(event) = diagnostics::next_event(client, &self.diagnostics) {
            if let Err(error) = event
                && let Some(failure) = self.lasting("keep a member in", client::code(&error))
            {
                self.fail(failure);
            }
        }
    }

    /// The failure that `code` stands for, unless trying again may help.
    fn lasting(&self, verb: &str, code: Code) -> Option<TopicError> {
        if client::is_refusal(code) {
            let action = format!("Kafka refused to {verb} group {:?}: {code}", self.group);
            return Some(TopicError::other(self.diagnostics.explain(action)));
        }
        if client::is_unknown_topic(code)
            && let Err(gone @ TopicError::UnknownTopic { .. }) = self.log.refresh(None)
        {
            return Some(gone);
        }
        self.log.check_current(self.generation).err()
    }

    /// Commits, and waits for a moment when the coordinator will get the request to leave. One that
    /// is missed holds up the whole group for `session.timeout.ms`.
    fn prepare_to_leave(&self, client: &Client) {
        let deadline = self.log.cluster.deadline();
        let worth_trying =
            || self.log.check_current(self.generation).is_ok() && self.may_retry(deadline);
        // Before its first assignment the client may not know its own id.
        while !(self.commit(client) && self.assignment.lock().joined) && worth_trying() {
            self.serve(client);
        }
        // The request to leave gives up after 5 s behind a request to join.
        self.round_trip(client, deadline);
        self.serve(client);
        // A member with no partition does not leave by closing. It does by unsubscribing, once a
        // rebalance under way has ended, and nothing shows that but its requests going quiet.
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
        if let Some(failure) = self.lasting("commit for", code) {
            self.fail(failure);
        } else {
            // Usually a rebalance, after which the same commit goes through.
            let failures = self.failed_commits.fetch_add(1, Relaxed) + 1;
            if failures >= QUIET_FAILURES && failures.is_power_of_two() {
                tracing::warn!(target: "typebus", topic, group = self.group, %code, failures, "could not commit; trying again");
            }
            let action = format!("commit for group {:?} in {topic:?}", self.group);
            let error = cluster.unavailable(&action, code);
            self.assignment.lock().commit_error = Some(error);
        }
    }

    fn send(&self, client: &Client, next: &[Position]) -> KafkaResult<()> {
        if next.is_empty() {
            return Ok(());
        }
        // Kafka takes a commit by the topic's name. In a new topic it would pass unread records.
        self.log.describe_unless_recent(4 * POLL_INTERVAL)?;
        self.log.check_current(self.generation).or(Err(NOT_FOUND))?;
        client.commit(&client::positions(&self.log.name, next), CommitMode::Sync)?;
        self.failed_commits.store(0, Relaxed);
        Ok(())
    }

    /// Where a partition with no commit starts. The start that the user chose is for the
    /// partitions that a new group finds. Any other was added later, and is read whole.
    fn start(&self, partition: u32) -> u64 {
        let start = self.start.get().and_then(|all| all.get(partition as usize));
        start.copied().unwrap_or(0)
    }

    /// Tells a waiting flush which partitions other members have started.
    fn check_starts(&self) {
        // The member's own client may be waiting for a rebalance to end.
        let (client, deadline) = (
            self.log.offset_client(&self.group),
            Instant::now() + 4 * POLL_INTERVAL,
        );
        if let Ok(commits) = client.and_then(|client| self.log.commits(&client, deadline)) {
            self.assignment.lock().note_starts(&commits);
        }
    }

    /// The group's commits, with an element for each of `partitions`, which may be new to us.
    fn commits_in(&self, client: &Client, partitions: &[u32]) -> Result<Option<Vec<Option<u64>>>> {
        let reaches = |count: usize| partitions.iter().all(|&p| (p as usize) < count);
        if !reaches(self.log.partitions() as usize) {
            let _tried_again = self.log.describe(4 * POLL_INTERVAL);
        }
        self.log.check_current(self.generation)?;
        let (log, deadline) = (&self.log, Instant::now() + 4 * POLL_INTERVAL);
        let fetch = |timeout| log.fetch_commits(client, timeout);
        match log
            .cluster
            .ask_about(&log.name, "read a group's offsets in", deadline, fetch)
        {
            Err(TopicError::Unavailable { .. }) => Ok(None),
            commits => Ok(Some(commits?).filter(|commits| reaches(commits.len()))),
        }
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
            match self.commits_in(client, partitions) {
                Ok(Some(commits)) => break commits,
                Ok(None) => thread::sleep(RETRY_PAUSE),
                Err(error) => return self.fail(error),
            }
        };
        let place = |&partition: &u32| {
            let offset = commits[partition as usize].unwrap_or(self.start(partition));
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
        let (partitions, nothing): (Vec<_>, _) = (named.collect(), TopicPartitionList::new());
        let answered = if kind == RDKafkaRespErr::RD_KAFKA_RESP_ERR__ASSIGN_PARTITIONS {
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
