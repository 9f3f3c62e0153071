//! One Kafka topic, and its groups as seen from outside.

use std::collections::HashMap;
use std::iter;
use std::ops::Range;
use std::sync::{Arc, Weak, mpsc};
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::{Offset, TopicPartitionList};

use super::admin::Admin;
use super::assignment::{Assignment, GroupProgress, SessionWaker};
use super::client::{self, DropInBackground};
use super::cluster::{Cluster, Description, FIRST_TIMEOUT, NOT_FOUND, PROPAGATION, RETRY_PAUSE};
use super::diagnostics::{Diagnostics, TopicId};
use super::group_list::groups_of;
use super::opening::{Created, Trust, find_or_create};
use super::settings::check_supported;
use crate::runtime::sync::Mutex;
use crate::runtime::sync::atomic::Ordering::{Relaxed, SeqCst};
use crate::runtime::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use crate::store::{Log, Position, RawEntry, Result, Retention, Settings, Timestamp, TopicError};

/// Deleting a topic and making it again takes longer than this.
const RECENT: Duration = Duration::from_millis(20);

/// A topic's name on the cluster. If another process deletes the topic and makes it again, the log
/// goes on with the new one, and the sessions of the old one end.
pub(super) struct KafkaLog {
    pub(super) cluster: Arc<Cluster>,
    pub(super) name: String,
    known: Mutex<Known>,
    /// A copy of the count in `known`, for each publish to read.
    partitions: AtomicU32,
    /// How often the topic has been made again. Written under `known`.
    generation: AtomicU64,
    /// This process has deleted the topic.
    deleted: AtomicBool,
    /// There has been an append since `describe_if_in_use` last looked.
    appended: AtomicBool,
    /// What we have just made the topic with, which saves asking for its settings.
    created_with: Mutex<Option<Settings>>,
    sessions: Mutex<Sessions>,
}

/// What the brokers have said of the topic.
struct Known {
    current: Description,
    confirmed_at: Instant,
    /// What `current` replaced, and when. A broker that lags may still say this.
    previous: Option<(Description, Instant)>,
}

/// One of the topics that have had a log's name. A session's offsets mean nothing in another.
#[derive(Clone, Copy)]
pub(super) struct Generation {
    number: u64,
    pub(super) id: TopicId,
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
    pub(super) fn open(
        cluster: Arc<Cluster>,
        name: &str,
        create: Option<&Settings>,
    ) -> Result<Self> {
        let deadline = cluster.deadline();
        let (current, created) =
            find_or_create(&cluster, name, create, Trust::AnyBroker, deadline)?;
        let log = Self {
            cluster,
            name: name.to_owned(),
            known: Mutex::new(Known {
                current,
                confirmed_at: Instant::now(),
                previous: None,
            }),
            partitions: AtomicU32::new(current.partitions),
            generation: AtomicU64::new(0),
            deleted: AtomicBool::new(false),
            appended: AtomicBool::new(false),
            created_with: Mutex::default(),
            sessions: Mutex::default(),
        };
        log.finish_creating(created, deadline)?;
        Ok(log)
    }

    /// Waits until the leader of every partition of a new topic serves it.
    fn finish_creating(&self, created: Created<'_>, deadline: Instant) -> Result<()> {
        match created {
            Created::Earlier => return Ok(()),
            Created::ByAnother => {}
            Created::ByUs(settings) => *self.created_with.lock() = Some(settings.clone()),
        }
        self.bounds_by(deadline).map(drop)
    }

    pub(super) fn check_live(&self) -> Result<()> {
        match self.deleted.load(SeqCst) {
            true => Err(TopicError::unknown_topic(&self.name)),
            false => Ok(()),
        }
    }

    pub(super) fn generation(&self) -> Generation {
        let known = self.known.lock();
        let (number, id) = (self.generation.load(SeqCst), known.current.id);
        Generation { number, id }
    }

    /// Fails if the topic is known to have been deleted since `generation`.
    pub(super) fn check_current(&self, generation: Generation) -> Result<()> {
        match self.generation.load(SeqCst) == generation.number {
            true => self.check_live(),
            false => Err(TopicError::unknown_topic(&self.name)),
        }
    }

    /// Asks a broker about the topic, and returns its number of partitions.
    pub(super) fn describe(&self, timeout: Duration) -> KafkaResult<u32> {
        let found = self.cluster.describe(&self.name, timeout)?;
        Ok(self.observe(found.ok_or(NOT_FOUND)?))
    }

    pub(super) fn describe_unless_recent(&self, timeout: Duration) -> KafkaResult<()> {
        let is_recent = self.known.lock().confirmed_at.elapsed() < RECENT;
        if is_recent {
            Ok(())
        } else {
            self.describe(timeout).map(drop)
        }
    }

    pub(super) fn describe_if_in_use(&self) {
        let is_read = self
            .sessions
            .lock()
            .wakers
            .iter()
            .any(|w| w.strong_count() > 0);
        if self.appended.swap(false, Relaxed) || is_read {
            // Those who use the topic meet the same error, and report it.
            let _ = self.describe(self.cluster.properties.timeout.min(4 * FIRST_TIMEOUT));
        }
    }

    /// Takes in what a broker has said, tells the sessions of a change, and returns the count.
    fn observe(&self, found: Description) -> u32 {
        let (mut known, now) = (self.known.lock(), Instant::now());
        let old = known.current;
        let is_stale = |(previous, at)| previous == found && now < at + PROPAGATION;
        known.confirmed_at = now;
        if found == old || known.previous.is_some_and(is_stale) {
            return old.partitions;
        }
        (known.current, known.previous) = (found, Some((old, now)));
        // A topic never loses partitions.
        let replaced = found.id.contradicts(old.id) || found.partitions < old.partitions;
        self.generation.fetch_add(replaced.into(), SeqCst);
        self.partitions.store(found.partitions, SeqCst);
        drop(known);

        let (topic, partitions) = (&*self.name, found.partitions);
        if replaced {
            tracing::warn!(target: "typebus", topic, "the topic was deleted and made again");
            self.sessions.lock().groups.clear();
            self.cluster.producer.reset();
        } else if partitions > old.partitions {
            tracing::warn!(target: "typebus", topic, partitions, "the topic has gained partitions, so keys move");
        }
        self.wake_sessions();
        partitions
    }

    fn wake_sessions(&self) {
        let wakers = upgrade_all(&self.sessions.lock().wakers);
        wakers.iter().for_each(|waker| waker.wake());
    }

    /// The offsets at `first` and then at `second`, in every partition that the topic has now.
    fn offsets(
        &self,
        first: Offset,
        second: Offset,
        deadline: Instant,
    ) -> Result<Vec<[Option<u64>; 2]>> {
        self.check_live()?;
        let (cluster, name) = (&self.cluster, &self.name);
        cluster.ask_about(name, "find offsets in", deadline, |timeout| {
            let partitions = self.describe(timeout)?;
            let first = cluster.offsets(name, partitions, first, timeout)?;
            let second = cluster.offsets(name, partitions, second, timeout)?;
            Ok(first.into_iter().zip(second).map(Into::into).collect())
        })
    }

    fn bounds_by(&self, deadline: Instant) -> Result<Vec<Range<u64>>> {
        let pairs = self.offsets(Offset::Beginning, Offset::End, deadline)?;
        let range = |[start, end]: [Option<u64>; 2]| Some(start?..end.max(start)?);
        Ok(pairs.into_iter().filter_map(range).collect())
    }

    pub(super) fn publish(&self, entries: &mut [RawEntry<'_>], time: Timestamp) -> Result<()> {
        self.check_live()?;
        self.appended.store(true, Relaxed);
        let cluster = &*self.cluster;
        cluster.producer.append(cluster, &self.name, entries, time)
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
        let groups = &mut sessions.groups;
        groups.retain(|_, progress| progress.strong_count() > 0);
        let progress = groups
            .get(group)
            .and_then(Weak::upgrade)
            .unwrap_or_default();
        groups.insert(group.into(), Arc::downgrade(&progress));
        register(
            &mut sessions.assignments,
            Assignment::new(progress, pull, waker),
        )
    }

    /// The client ties offsets to a group, so each group needs a client of its own.
    pub(super) fn offset_client(&self, group: &str) -> Result<OffsetClient> {
        self.check_live()?;
        let client = self
            .cluster
            .client(&self.cluster.properties.offsets(group))?;
        Ok(self.cluster.threads.drop_in_background(Arc::new(client)))
    }

    /// What the client's group has committed in this topic. It takes the client's events, so the
    /// client must not have subscribed.
    pub(super) fn commits<C: ConsumerContext>(
        &self,
        client: &BaseConsumer<C>,
        deadline: Instant,
    ) -> Result<Vec<Option<u64>>> {
        let (cluster, name) = (&self.cluster, &self.name);
        cluster.ask_about(name, "read a group's offsets in", deadline, |timeout| {
            self.fetch_commits(client, timeout).map_err(|error| {
                // Without rights on the group the call only times out, and an event says why.
                let mut events = iter::from_fn(|| client.poll(RETRY_PAUSE)?.err());
                let refusal = events.find(|event| client::is_refusal(client::code(event)));
                refusal.unwrap_or(error)
            })
        })
    }

    /// One try at `commits`, for any client.
    pub(super) fn fetch_commits<C: ConsumerContext>(
        &self,
        client: &BaseConsumer<C>,
        timeout: Duration,
    ) -> KafkaResult<Vec<Option<u64>>> {
        let partitions = self.partitions();
        let all = client::every_partition(&self.name, partitions, Offset::Invalid);
        client::offsets_in(&client.committed_offsets(all, timeout)?, partitions)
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
        self.partitions.load(SeqCst)
    }

    fn can_gain_partitions(&self) -> bool {
        true
    }

    fn refresh(&self, create: Option<&Settings>) -> Result<()> {
        self.check_live()?;
        let (cluster, name, deadline) = (&*self.cluster, &*self.name, self.cluster.deadline());
        if create.is_none() {
            let describe = |timeout| self.describe(timeout).map(drop);
            return cluster.ask_about(name, "describe", deadline, describe);
        }
        let (found, created) = find_or_create(cluster, name, create, Trust::Controller, deadline)?;
        self.observe(found);
        self.finish_creating(created, deadline)
    }

    fn bounds(&self) -> Result<Vec<Range<u64>>> {
        self.bounds_by(self.cluster.deadline())
    }

    fn offsets_at(&self, time: Timestamp) -> Result<Vec<u64>> {
        // The ends first, so that a record which arrives in between is not skipped.
        let time = Offset::Offset(client::millis(time));
        let pairs = self.offsets(Offset::End, time, self.cluster.deadline())?;
        Ok(pairs
            .into_iter()
            .filter_map(|[end, found]| found.or(end))
            .collect())
    }

    fn groups(&self) -> Result<Vec<String>> {
        self.check_live()?;
        groups_of(self)
    }

    fn committed(&self, group: &str) -> Result<Vec<Option<u64>>> {
        let deadline = self.cluster.deadline();
        self.refresh(None)?;
        let client = self.offset_client(group)?;
        self.commits(&client, deadline)
    }

    fn settings(&self, asked: &Settings) -> Result<Settings> {
        if let Some(same) = self.created_with.lock().take().filter(|made| made == asked) {
            return Ok(same);
        }
        let (cluster, deadline) = (&*self.cluster, self.cluster.deadline());
        let config = Admin::new(cluster, deadline)?.config(&self.name)?;
        let copies = cluster.replication(&self.name, deadline)?;
        Ok(config.settings(asked, copies, cluster.properties.batch_bytes))
    }

    fn set_retention(&self, retention: Retention) -> Result<()> {
        check_supported(retention)?;
        let deadline = self.cluster.deadline();
        self.refresh(None)?;
        Admin::new(&self.cluster, deadline)?.set_retention(&self.name, retention)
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
        self.wake_sessions();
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
