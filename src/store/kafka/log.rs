//! One Kafka topic, and its groups as seen from outside.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Weak, mpsc};
use std::time::Instant;

use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::{Offset, TopicPartitionList};

use super::admin::Admin;
use super::client::{self, ClosedAside, Listener};
use super::cluster::Cluster;
use super::seat::{Bell, Roster, Seat};
use crate::runtime::sync::Mutex;
use crate::runtime::sync::atomic::AtomicBool;
use crate::runtime::sync::atomic::Ordering::SeqCst;
use crate::store::{Log, Position, Result, Timestamp, TopicError};

pub(super) struct KafkaLog {
    pub(super) cluster: Arc<Cluster>,
    pub(super) name: String,
    partitions: u32,
    /// This process has deleted the topic.
    retired: AtomicBool,
    readers: Mutex<Readers>,
}

/// This process's sessions.
#[derive(Default)]
struct Readers {
    bells: Vec<Weak<Bell>>,
    seats: Vec<Weak<Seat>>,
    rosters: HashMap<String, Weak<Roster>>,
}

type OffsetClient = ClosedAside<Arc<BaseConsumer<Listener>>>;

impl KafkaLog {
    pub(super) fn new(cluster: Arc<Cluster>, name: &str, partitions: u32) -> Self {
        Self {
            cluster,
            name: name.to_owned(),
            partitions,
            retired: AtomicBool::new(false),
            readers: Mutex::default(),
        }
    }

    pub(super) fn check_live(&self) -> Result<()> {
        match self.retired.load(SeqCst) {
            true => Err(TopicError::unknown_topic(&self.name)),
            false => Ok(()),
        }
    }

    pub(super) fn store_marks(&self, deadline: Instant) -> Result<()> {
        let seats = living(&self.readers.lock().seats);
        seats.iter().try_for_each(|seat| seat.store_marks(deadline))
    }

    pub(super) fn new_bell(&self) -> Arc<Bell> {
        enrol(&mut self.readers.lock().bells, Bell::default())
    }

    pub(super) fn new_seat(&self, group: &str, pull: bool, bell: Arc<Bell>) -> Arc<Seat> {
        let mut readers = self.readers.lock();
        readers
            .rosters
            .retain(|_, roster| roster.strong_count() > 0);
        let roster = readers.rosters.get(group).and_then(Weak::upgrade);
        let roster = roster.unwrap_or_else(|| Arc::new(Roster::new(self.partitions)));
        readers
            .rosters
            .insert(group.into(), Arc::downgrade(&roster));
        enrol(&mut readers.seats, Seat::new(roster, pull, bell))
    }

    /// The client ties offsets to a group, so each group needs a client of its own.
    fn offset_client(&self, group: &str) -> Result<OffsetClient> {
        self.check_live()?;
        let client = self
            .cluster
            .client(&self.cluster.properties.offsets(group))?;
        Ok(self.cluster.threads.closing_aside(Arc::new(client)))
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
        cluster.ask_about(name, "read a group's offsets in", deadline, |patience| {
            let all = client::every_partition(name, self.partitions, Offset::Invalid);
            client::offsets_in(&client.committed_offsets(all, patience)?, self.partitions)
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
        let read = |patience| client.committed_offsets(others.clone(), patience);
        let commits = self.cluster.ask("read a group's offsets", deadline, read)?;
        let mut commits = commits.elements().into_iter();
        let used = commits.find(|commit| matches!(commit.offset(), Offset::Offset(_)));
        Ok(used.map(|commit| commit.topic().to_owned()))
    }
}

fn enrol<T>(list: &mut Vec<Weak<T>>, newcomer: T) -> Arc<T> {
    let newcomer = Arc::new(newcomer);
    list.retain(|known| known.strong_count() > 0);
    list.push(Arc::downgrade(&newcomer));
    newcomer
}

fn living<T>(list: &[Weak<T>]) -> Vec<Arc<T>> {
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
        let list = |patience| self.cluster.probe().fetch_group_list(None, patience);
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
        self.retired.store(true, SeqCst);
        let bells = living(&self.readers.lock().bells);
        bells.iter().for_each(|bell| bell.ring());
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
