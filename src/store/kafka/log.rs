//! One Kafka topic, and its groups as seen from outside.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Weak, mpsc};
use std::time::Instant;

use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::{Offset, TopicPartitionList};

use super::admin::Admin;
use super::assignment::{Assignment, GroupProgress, SessionWaker};
use super::client::{self, Diagnostics, DropInBackground};
use super::cluster::Cluster;
use crate::runtime::sync::Mutex;
use crate::runtime::sync::atomic::AtomicBool;
use crate::runtime::sync::atomic::Ordering::SeqCst;
use crate::store::{Log, Position, Result, Timestamp, TopicError};

pub(super) struct KafkaLog {
    pub(super) cluster: Arc<Cluster>,
    pub(super) name: String,
    partitions: u32,
    /// This process has deleted the topic.
    deleted: AtomicBool,
    sessions: Mutex<Sessions>,
}

/// This process's sessions.
#[derive(Default)]
struct Sessions {
    wakers: Vec<Weak<SessionWaker>>,
    assignments: Vec<Weak<Assignment>>,
    groups: HashMap<String, Weak<GroupProgress>>,
}

type OffsetClient = DropInBackground<Arc<BaseConsumer<Diagnostics>>>;

impl KafkaLog {
    pub(super) fn new(cluster: Arc<Cluster>, name: &str, partitions: u32) -> Self {
        Self {
            cluster,
            name: name.to_owned(),
            partitions,
            deleted: AtomicBool::new(false),
            sessions: Mutex::default(),
        }
    }

    pub(super) fn check_live(&self) -> Result<()> {
        match self.deleted.load(SeqCst) {
            true => Err(TopicError::unknown_topic(&self.name)),
            false => Ok(()),
        }
    }

    pub(super) fn store_marks(&self, deadline: Instant) -> Result<()> {
        let assignments = upgrade_all(&self.sessions.lock().assignments);
        assignments
            .iter()
            .try_for_each(|assignment| assignment.store_marks(deadline))
    }

    pub(super) fn new_waker(&self) -> Arc<SessionWaker> {
        register(&mut self.sessions.lock().wakers, SessionWaker::default())
    }

    pub(super) fn new_assignment(
        &self,
        group: &str,
        pull: bool,
        waker: Arc<SessionWaker>,
    ) -> Arc<Assignment> {
        let mut sessions = self.sessions.lock();
        sessions
            .groups
            .retain(|_, progress| progress.strong_count() > 0);
        let progress = sessions.groups.get(group).and_then(Weak::upgrade);
        let progress = progress.unwrap_or_else(|| Arc::new(GroupProgress::new(self.partitions)));
        sessions
            .groups
            .insert(group.into(), Arc::downgrade(&progress));
        register(
            &mut sessions.assignments,
            Assignment::new(progress, pull, waker),
        )
    }

    /// The client ties offsets to a group, so each group needs a client of its own.
    fn offset_client(&self, group: &str) -> Result<OffsetClient> {
        self.check_live()?;
        let client = self
            .cluster
            .client(&self.cluster.properties.offsets(group))?;
        Ok(self.cluster.threads.drop_in_background(Arc::new(client)))
    }

    /// What the client's group has committed in this topic.
    pub(super) fn commits<C>(
        &self,
        client: &BaseConsumer<C>,
        deadline: Instant,
    ) -> Result<Vec<Option<u64>>>
    where
        C: ConsumerContext,
    {
        let (cluster, name) = (&self.cluster, &self.name);
        cluster.ask_about(name, "read a group's offsets in", deadline, |timeout| {
            let all = client::every_partition(name, self.partitions, Offset::Invalid);
            client::offsets_in(&client.committed_offsets(all, timeout)?, self.partitions)
        })
    }

    /// Another topic in which the client's group has offsets.
    fn other_topic(&self, client: &OffsetClient, deadline: Instant) -> Result<Option<String>> {
        let mut others = TopicPartitionList::new();
        for (topic, partitions) in self.cluster.topics(deadline)? {
            if topic != self.name && partitions > 0 {
                others.add_partition_range(&topic, 0, partitions.cast_signed() - 1);
            }
        }
        if others.count() == 0 {
            return Ok(None);
        }
        let read = |timeout| client.committed_offsets(others.clone(), timeout);
        let commits = self.cluster.ask("read a group's offsets", deadline, read)?;
        let mut commits = commits.elements().into_iter();
        let used = commits.find(|commit| matches!(commit.offset(), Offset::Offset(_)));
        Ok(used.map(|commit| commit.topic().to_owned()))
    }
}

fn register<T>(list: &mut Vec<Weak<T>>, item: T) -> Arc<T> {
    let item = Arc::new(item);
    list.retain(|known| known.strong_count() > 0);
    list.push(Arc::downgrade(&item));
    item
}

fn upgrade_all<T>(list: &[Weak<T>]) -> Vec<Arc<T>> {
    list.iter().filter_map(Weak::upgrade).collect()
}

impl Log for KafkaLog {
    fn partitions(&self) -> u32 {
        self.partitions
    }

    fn bounds(&self) -> Result<Vec<Range<u64>>> {
        self.check_live()?;
        let deadline = self.cluster.deadline();
        self.cluster.bounds(&self.name, self.partitions, deadline)
    }

    fn offsets_at(&self, time: Timestamp) -> Result<Vec<u64>> {
        self.check_live()?;
        let deadline = self.cluster.deadline();
        let find = |at| {
            self.cluster
                .offsets(&self.name, self.partitions, at, deadline)
        };
        // The ends first, so that a record which arrives in between is not skipped.
        let ends = find(Offset::End)?;
        let found = find(Offset::Offset(client::millis(time)))?;
        let pairs = found.into_iter().zip(ends);
        Ok(pairs.filter_map(|(found, end)| found.or(end)).collect())
    }

    fn groups(&self) -> Result<Vec<String>> {
        let deadline = self.cluster.deadline();
        let list = |timeout| self.cluster.query_client().fetch_group_list(None, timeout);
        let all = self.cluster.ask("list groups", deadline, list)?;
        let mut groups = Vec::new();
        for group in all.groups() {
            let client = self.offset_client(group.name())?;
            let commits = self.commits(&client, deadline)?;
            if commits.iter().any(Option::is_some) {
                groups.push(group.name().to_owned());
            }
        }
        Ok(groups)
    }

    fn committed(&self, group: &str) -> Result<Vec<Option<u64>>> {
        let client = self.offset_client(group)?;
        self.commits(&client, self.cluster.deadline())
    }

    fn reset(&self, group: &str, offsets: &[u64]) -> Result<()> {
        let (client, deadline) = (self.offset_client(group)?, self.cluster.deadline());
        // Finds the coordinator, or fails, so that no commit is left waiting for one.
        self.commits(&client, deadline)?;
        let place = |(partition, &offset)| Position { partition, offset };
        let next: Vec<_> = (0..).zip(offsets).map(place).collect();
        let list = client::positions(&self.name, &next);

        // A commit has no deadline of its own.
        let (done, outcome) = mpsc::channel();
        let committer = Arc::clone(&client);
        let commit = move || drop(done.send(committer.commit(&list, CommitMode::Sync)));
        self.cluster.threads.spawn("commit", commit)?;
        let outcome = outcome.recv_timeout(deadline.saturating_duration_since(Instant::now()));
        let outcome = outcome.unwrap_or(Err(KafkaError::Global(Code::OperationTimedOut)));
        let action = format!("reset group {group:?}");
        outcome.map_err(|error| match client::code(&error) {
            // How a coordinator turns away one who is not among the members.
            Code::UnknownMemberId | Code::IllegalGeneration | Code::RebalanceInProgress => {
                TopicError::GroupActive {
                    group: group.into(),
                }
            }
            code if client::is_refusal(code) => client::refusal(&action, code),
            code => self.cluster.unavailable(&action, code),
        })
    }

    fn retire(&self) {
        self.deleted.store(true, SeqCst);
        let wakers = upgrade_all(&self.sessions.lock().wakers);
        wakers.iter().for_each(|waker| waker.wake());
    }

    fn delete_group(&self, group: &str) -> Result<()> {
        let (client, deadline) = (self.offset_client(group)?, self.cluster.deadline());
        if self.commits(&client, deadline)?.iter().all(Option::is_none) {
            return Ok(());
        }
        // The client can only delete a group from every topic at once.
        match self.other_topic(&client, deadline)? {
            None => Admin::new(&self.cluster, deadline)?.delete_group(group),
            Some(other) => Err(client::unsupported(format!(
                "deleting group {group:?} from one topic while it has offsets in {other:?} too"
            ))),
        }
    }
}
