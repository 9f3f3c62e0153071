//! The thread that keeps one session in its group, and commits for it.
//!
//! Its client answers every rebalance with an empty list, so it never fetches: the partitions go to
//! the session through the [`Seat`].

use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext};
use rdkafka::error::{KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::types::RDKafkaRespErr;
use rdkafka::{Offset, TopicPartitionList};

use super::client::{self, Listener, heard_by_listener};
use super::cluster::{self, RETRY_PAUSE};
use super::log::KafkaLog;
use super::seat::{Seat, State};
use crate::runtime::sync::atomic::Ordering::Relaxed;
use crate::runtime::sync::thread;
use crate::store::{Join, Log, Position, Result, TopicError};

/// The longest time between polls, well inside any sane `max.poll.interval.ms`.
const KEEP_ALIVE: Duration = Duration::from_millis(500);
/// How often a flush that waits for the group to settle is told to look again.
const WATCH: Duration = Duration::from_millis(20);
/// How long a drop waits for the group to hear of it. The thread goes on trying.
const GOODBYE: Duration = Duration::from_secs(3);
/// To join, for the leader's metadata, to sync, and then to leave.
const REBALANCE_REQUESTS: usize = 4;

type Client = BaseConsumer<Keeper>;

/// The session's handle. Dropping it commits the marks and leaves the group.
pub(super) struct Member {
    pub(super) seat: Arc<Seat>,
    timeout: Duration,
}

impl Member {
    pub(super) fn join(
        log: &Arc<KafkaLog>,
        group: &str,
        join: Join<'_>,
        seat: Arc<Seat>,
    ) -> Result<Self> {
        let (cluster, deadline) = (&log.cluster, log.cluster.deadline());
        let properties = &*cluster.properties;
        let keeper = Keeper {
            listener: Listener::new(&properties.secrets),
            log: log.clone(),
            group: group.to_owned(),
            start: join.start.to_vec(),
            seat: seat.clone(),
        };
        let client = properties.member(group).create_with_context(keeper);
        let mut client: Client = client.map_err(|error| cluster::rejected(properties, &error))?;
        let stirred = seat.clone();
        client.set_nonempty_callback(move || stirred.update(|state| state.stirred = true));
        let client = cluster.threads.closing_aside(client);

        let commits = log.commits(&client, deadline)?;
        for ((partition, commit), start) in (0..).zip(&commits).zip(join.start) {
            seat.roster
                .place(partition)
                .fetch_max(commit.unwrap_or(*start), Relaxed);
        }
        client.subscribe(&[&log.name]).map_err(TopicError::other)?;
        cluster
            .threads
            .spawn("group", move || keep(client.into_inner()))?;
        let mut member = Self {
            seat,
            timeout: Duration::ZERO,
        };

        // Only a member can store a start without overwriting what another has just stored. And a
        // reader may seek at once. A handler of a known group can do without the wait.
        let is_new = commits.contains(&None);
        if is_new || join.pull {
            let over = |state: &State| state.joined || state.failure.is_some();
            let state = member.seat.wait_until(deadline, over);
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
        self.seat.update(|state| state.leaving = true);
        // If this fails, the thread says so when it gives up.
        let _ = self.seat.store_marks(Instant::now() + self.timeout);
        let deadline = Instant::now() + self.timeout.min(GOODBYE);
        drop(self.seat.wait_until(deadline, |state| state.left));
    }
}

fn keep(client: Client) {
    let keeper = client.context().clone();
    let seat = &*keeper.seat;
    while !seat.lock().leaving {
        keeper.serve(&client);
        let wanted = |state: &mut State| mem::take(&mut state.stirred) || state.leaving;
        keeper.commit_until(&client, Instant::now() + KEEP_ALIVE, wanted);
    }
    keeper.prepare_to_leave(&client);
    drop(client);
    seat.roster.stir();
    seat.update(|state| state.left = true);
}

struct Keeper {
    listener: Listener,
    log: Arc<KafkaLog>,
    group: String,
    /// For the partitions in which the group has no commit.
    start: Vec<u64>,
    seat: Arc<Seat>,
}

impl Keeper {
    fn listener(&self) -> &Listener {
        &self.listener
    }

    fn refusal(&self, verb: &str, code: Code) -> TopicError {
        let action = format!("Kafka refused to {verb} group {:?}: {code}", self.group);
        TopicError::other(self.listener.explain(action))
    }

    fn fail(&self, error: TopicError) {
        self.seat
            .update(|state| _ = state.failure.get_or_insert(error));
        self.seat.bell.ring();
    }

    /// Takes the client's events. A rebalance runs inside this.
    fn serve(&self, client: &Client) {
        while let Some(event) = client::next_event(client, &self.listener) {
            let code = event.err().as_ref().map(client::code);
            if let Some(code) = code.filter(|&code| client::is_refusal(code)) {
                self.fail(self.refusal("keep a member in", code));
            }
        }
    }

    /// Commits, and waits for a moment when the coordinator will hear the goodbye. One that is
    /// missed holds up the whole group for `session.timeout.ms`.
    fn prepare_to_leave(&self, client: &Client) {
        let deadline = self.log.cluster.deadline();
        let hopeful = || self.log.check_live().is_ok() && self.may_retry(deadline);
        // Before its first assignment the client may not know its own id.
        while !(self.commit(client) && self.seat.lock().joined) && hopeful() {
            self.serve(client);
        }
        // The goodbye gives up after 5 s behind a request to join.
        self.round_trip(client, deadline);
        self.serve(client);
        // Closing says no goodbye for a member with no partition. Unsubscribing does, but only once
        // a rebalance under way has ended, and nothing shows that but its requests going quiet.
        if self.seat.assignment().is_empty() {
            client.unsubscribe();
            for _ in 0..REBALANCE_REQUESTS {
                if hopeful() {
                    self.round_trip(client, deadline);
                    self.serve(client);
                }
            }
        }
        self.seat.roster.stir();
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
        let hopeful = self.seat.lock().failure.is_none() && Instant::now() < deadline;
        if hopeful {
            thread::sleep(RETRY_PAUSE);
        }
        hopeful
    }

    /// Commits marks as they fall due, until `done` or `until`. Says whether it was `done`.
    fn commit_until(
        &self,
        client: &Client,
        until: Instant,
        mut done: impl FnMut(&mut State) -> bool,
    ) -> bool {
        let (seat, interval) = (&*self.seat, self.log.cluster.properties.commit_interval);
        let mut look_at = Instant::now() + WATCH;
        let mut state = seat.lock();
        while !done(&mut state) {
            let now = Instant::now();
            let patience = if state.urgent {
                Duration::ZERO
            } else {
                interval
            };
            let marked_at = state.marked_at.filter(|_| state.failure.is_none());
            let commit_at = marked_at.map(|marked_at| marked_at + patience);
            if now >= until {
                return false;
            } else if commit_at.is_some_and(|due| due <= now) {
                drop(state);
                if !self.commit(client) {
                    thread::sleep(RETRY_PAUSE);
                }
                state = seat.lock();
            } else if state.watched && look_at <= now {
                (state.watched, look_at) = (false, now + WATCH);
                drop(state);
                seat.bell.ring();
                state = seat.lock();
            } else {
                let times = [commit_at, state.watched.then_some(look_at)];
                state = seat.wait(state, times.into_iter().flatten().fold(until, Instant::min));
            }
        }
        true
    }

    /// Tries once to commit the marks, and says whether it did.
    fn commit(&self, client: &Client) -> bool {
        let marks = self.seat.lock().marks();
        let Err(error) = self.send(client, &marks) else {
            if !marks.is_empty() {
                self.seat.update(|state| state.committed(&marks));
            }
            return true;
        };
        self.note_setback(client::code(&error));
        false
    }

    fn note_setback(&self, code: Code) {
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
            let setback = cluster.unavailable(&action, code);
            self.seat.lock().setback = Some(setback);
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
            return self.seat.grant(&[]);
        }
        let commits = loop {
            if self.seat.lock().leaving {
                return self.seat.grant(&[]);
            }
            match self.log.commits(client, Instant::now() + 4 * KEEP_ALIVE) {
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
            self.note_setback(code);
            if !self.may_retry(deadline) {
                let action = format!("store the start of group {:?}", self.group);
                let error = self.log.cluster.unavailable(&action, code);
                // Not `Unavailable`, which would be tried again for ever.
                return self.fail(TopicError::other(error));
            }
        }
        self.seat.grant(&from);
    }

    /// Waits for the session to finish its record, and commits what it has marked.
    fn give_back(&self, client: &Client, partitions: &[u32]) {
        let (seat, gone) = (&*self.seat, client.assignment_lost());
        seat.roster.stir();
        seat.want(partitions, gone);
        let vacated = |state: &mut State| seat.is_vacated(state);
        while !self.commit_until(client, Instant::now() + KEEP_ALIVE, vacated) {}

        // Only a coordinator that is moving is worth holding up the whole group for.
        let deadline = Instant::now() + 4 * KEEP_ALIVE;
        while !gone && !self.commit(client) && self.may_retry(deadline) {}
        if seat.update(|state| state.drop_marks(partitions)) {
            let (topic, group) = (&*self.log.name, &*self.group);
            tracing::warn!(target: "typebus",
                topic,
                group,
                "partitions moved before their last commit, so records will repeat"
            );
        }
        seat.roster.stir();
    }
}

heard_by_listener!(Keeper);

impl ConsumerContext for Keeper {
    fn rebalance(&self, client: &Client, kind: RDKafkaRespErr, list: &mut TopicPartitionList) {
        self.listener.count_event();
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
        self.listener.count_event();
    }
}
