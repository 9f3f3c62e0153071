//! A broker with its steady subscribers, and a round of work on it.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use typebus::dispatch::Pool;
use typebus::{
    Broker, BrokerConfig, Fsync, Position, StoreKind, Subscription, Topic, TopicError,
    TopicPublishError, WhenFull,
};

use crate::alarm::PATIENCE;
use crate::dice::Dice;
use crate::events::{Entry, Mood, STREAMS, Stamped, TICKS};
use crate::ledger::{Counts, Ledger, Marks, singly};
use crate::readers::read;
use crate::tally::{CASCADES, FLUSHES, SHUTDOWNS, SUBSCRIPTIONS};
use crate::visitor::Visitor;
use crate::witness::{Moody, Witness, keep};

const PARTITIONS: usize = 4;
const FAN_OUT: usize = 6;

/// What outlasts a broker: its directory, if it has one, and what should be in there.
#[derive(Default)]
pub struct Store {
    path: Option<PathBuf>,
    ledger: Arc<Ledger>,
    /// Where the readers' group has committed.
    read: Marks,
    dead_letters: u64,
}

impl Store {
    pub fn new(path: Option<PathBuf>) -> Self {
        Self {
            path,
            ..Self::default()
        }
    }
}

pub struct BrokerRig {
    broker: Broker,
    entries: Topic<Entry>,
    letters: Topic<Entry>,
    /// The subscribers with no group.
    steady: Vec<Arc<Witness>>,
    echoes: Arc<Witness>,
    /// The handler of every member of the group, which between them get each record once.
    group: Arc<Moody>,
    members: Vec<Subscription>,
    /// The deliveries to visitors that have left.
    visitors: Counts,
    published_before: u64,
    audited: Counts,
}

impl BrokerRig {
    pub fn open(store: &Store) -> Result<Self> {
        let mut config = BrokerConfig::default();
        (config.timeout, config.shutdown_timeout) = (PATIENCE, PATIENCE);
        if store.path.is_some() {
            (config.store, config.path) = (StoreKind::Disk, store.path.clone());
            config.fsync = Fsync::Every(Duration::from_millis(100));
        }
        let broker = Broker::from_config(config)?;
        assert!(broker.repairs().is_empty(), "{:?}", broker.repairs());
        let topic = |name: &str| broker.topic::<Entry>(name).postcard();
        // Publishers wait for the slowest reader, so the store stays small and nobody may miss a record.
        let lossless = |name| topic(name).retain_until_read(2048, WhenFull::Block);
        let entries = lossless("entries").partitions(PARTITIONS as u32);
        let entries = entries.segment_records(1024).create()?;
        let echoes = lossless("echoes").create()?;
        let letters = topic("entries.workers.dlq").retain_records(2);
        let marks = store.ledger.marks();
        let mut rig = Self {
            entries,
            letters: letters.segment_records(2).create()?,
            broker,
            steady: (0..FAN_OUT).map(|_| Witness::exact(marks)).collect(),
            echoes: Witness::exact(marks),
            group: Moody::new(marks),
            members: Vec::new(),
            visitors: Counts::default(),
            published_before: marks.iter().sum(),
            audited: Counts::default(),
        };
        rig.subscribe(&echoes, &store.ledger)?;
        rig.members.push(member(&rig.entries, &rig.group));
        Ok(rig)
    }

    fn subscribe(&self, echoes: &Topic<Entry>, ledger: &Arc<Ledger>) -> Result<()> {
        let pool = Pool::new(2);
        for witness in &self.steady[1..] {
            let (witness, ends) = (witness.clone(), self.entries.offsets()?);
            let offsets: Vec<AtomicU64> = ends.iter().map(|kept| kept.end.into()).collect();
            let consumer = self.entries.consumer().dispatcher(pool.clone());
            let subscription = consumer.subscribe(move |record| {
                let due = offsets[record.partition() as usize].swap(record.offset() + 1, Relaxed);
                assert_eq!(record.offset(), due, "the order of a partition");
                witness.see(record.stamp());
            });
            keep(subscription?);
        }
        let witness = self.echoes.clone();
        let subscription = echoes.subscribe(move |record| witness.see(record.stamp()));
        keep(subscription?);

        let (witness, echoes, ledger) = (self.steady[0].clone(), echoes.clone(), ledger.clone());
        let subscription = self.entries.subscribe(move |record| {
            witness.see(record.stamp());
            if record.stamp().mood == Mood::Cascade {
                let publish = |echo| echoes.publish(echo).map(|_| true).expect("an echo");
                ledger.offer(record.stamp().stream + TICKS.end, publish);
                CASCADES.add();
            }
        });
        keep(subscription?);
        Ok(())
    }

    pub fn round(&mut self, store: &mut Store, dice: &mut Dice, shut_down: bool) -> Result<u64> {
        let (entries, ledger, done) = (&self.entries, &*store.ledger, AtomicBool::new(false));
        let guest = Visitor::of_topic(entries, ledger)?;
        let (mut passing, mut bills) = (None::<Visitor>, Vec::new());
        let publish = |dice: &mut Dice, burst: &mut Vec<Entry>| {
            let brief = Duration::from_micros(200);
            match dice.below(24) {
                0 => singly(burst, |entry| entries.publish(entry).map(|_| true).unwrap()),
                1 => singly(burst, |entry| had_room(entries.try_publish(entry))),
                2 => singly(burst, |entry| {
                    had_room(entries.publish_timeout(entry, brief))
                }),
                _ => entries.publish_batch(burst).expect("a batch").len(),
            }
        };
        // A group with no member holds up the publishers, so it always gets one back.
        let meanwhile = |dice: &mut Dice| match dice.below(8) {
            0 => {
                let marks = ledger.marks();
                self.broker.flush(PATIENCE).expect("a flush under traffic");
                FLUSHES.add();
                for witness in self.steady.iter().chain([&self.group.witness]) {
                    witness.assert_reached(&marks, TICKS);
                }
            }
            1 if self.members.len() <= PARTITIONS => {
                self.members.push(member(entries, &self.group))
            }
            2 => {
                let leaving = self.members.swap_remove(dice.below(self.members.len()));
                if dice.one_in(2) {
                    leaving.join(PATIENCE).expect("a member's join");
                }
                drop(leaving);
                if self.members.is_empty() {
                    self.members.push(member(entries, &self.group));
                }
            }
            3 | 4 => match passing.take() {
                Some(visitor) => bills.push(visitor.leave(ledger, false, dice)),
                None => passing = Some(Visitor::of_topic(entries, ledger).expect("a visitor")),
            },
            _ => {}
        };
        // Makes the group before the first publish.
        drop(entries.consumer().group("readers").reader()?);
        let mut readers_dice = dice.fork();
        thread::scope(|scope| {
            scope.spawn(|| read(entries, &mut store.read, &done, &mut readers_dice).unwrap());
            ledger.traffic(dice, true, publish, meanwhile);
            done.store(true, Relaxed);
        });
        bills.extend(passing.map(|visitor| visitor.leave(ledger, false, dice)));
        bills.push(guest.leave(ledger, true, dice));
        // The same number of threads at every pause.
        self.members.truncate(1);

        if shut_down {
            self.broker.shutdown(PATIENCE)?;
            SHUTDOWNS.add();
        } else {
            self.broker.flush(PATIENCE)?;
            FLUSHES.add();
        }
        bills.into_iter().for_each(|bill| bill(&mut self.visitors));
        self.audit(store)
    }

    /// Returns the deliveries since the last audit.
    fn audit(&mut self, store: &mut Store) -> Result<u64> {
        let (marks, echoed) = (store.ledger.marks(), TICKS.end..STREAMS);
        for witness in self.steady.iter().chain([&self.group.witness]) {
            assert_eq!(witness.marks()[TICKS], marks[TICKS], "every record, once");
        }
        assert_eq!(self.echoes.marks()[echoed.clone()], marks[echoed], "echoes");
        let stored: u64 = self.entries.offsets()?.iter().map(|kept| kept.end).sum();
        assert_eq!(stored, store.ledger.total(TICKS), "records stored");
        for (group, due) in [("workers", stored), ("readers", store.read.iter().sum())] {
            let committed = self.entries.lag(group)?.into_iter().map(|at| at.committed);
            assert_eq!(committed.sum::<u64>(), due, "the commits of {group}");
        }

        let mut counts = self.visitors;
        counts.published = store.ledger.total(0..STREAMS) - self.published_before;
        let handlers = self.steady.iter().chain([&self.echoes]);
        counts.delivered += handlers.map(|witness| witness.seen()).sum::<u64>();
        self.group.count(&mut counts);
        // A dead letter is published too, to its own topic.
        counts.published += counts.failed;
        counts.assert_matches(self.broker.stats());

        let before = std::mem::replace(&mut self.audited, counts);
        store.dead_letters += counts.failed - before.failed;
        let letters = self.letters.offsets()?[0].end;
        assert_eq!(letters, store.dead_letters, "the dead-letter topic");
        self.broker.dead_letters().drain();
        Ok(counts.delivered - before.delivered)
    }
}

impl Drop for BrokerRig {
    /// A handler holds a topic, so dropping the other handles would not close the broker.
    fn drop(&mut self) {
        self.broker.shutdown(PATIENCE).expect("a shutdown");
    }
}

fn member(entries: &Topic<Entry>, group: &Arc<Moody>) -> Subscription {
    let (consumer, group) = (entries.consumer().group("workers"), group.clone());
    let subscription = consumer
        .attempts(2)
        .subscribe(move |record| group.handle(record.stamp()));
    SUBSCRIPTIONS.add();
    subscription.expect("a member")
}

fn had_room(result: Result<Position, TopicPublishError<Entry>>) -> bool {
    match result {
        Ok(_) => true,
        Err(refused) => match refused.error() {
            TopicError::Full { .. } | TopicError::PublishTimeout { .. } => false,
            error => panic!("a publish failed: {error}"),
        },
    }
}
