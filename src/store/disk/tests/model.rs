//! A workload, and a record of what the store has promised in the course of it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use super::{ROOT, append_at, contents, for_ever, open};
use crate::store::disk::handles::Files;
use crate::store::disk::sim::Sim;
use crate::store::disk::{DiskStore, Repair, StoredRecord, verify};
use crate::store::{
    ByteLog, ByteStore, Fsync, Join, Position, Retention, Settings, Timestamp, TopicError,
};

/// How many records the topic `short` keeps.
const KEEP: u64 = 4;

#[derive(Default)]
struct Topic {
    /// Whether it is sure to exist, and whether it is sure not to.
    present: bool,
    absent: bool,
    /// By partition and offset, and with whether it must survive a power cut.
    acknowledged: BTreeMap<(u32, u64), (Vec<u8>, bool)>,
    /// Values that may be there, though nothing was promised.
    in_doubt: BTreeSet<Vec<u8>>,
    /// The highest that the end of partition 0 can ever have been.
    highest: u64,
    /// The commits that the group may have in partition 0, if the process dies and if power fails.
    /// `None` is no group.
    commits: BTreeSet<Option<u64>>,
    durable_commits: BTreeSet<Option<u64>>,
}

impl Topic {
    fn new() -> Self {
        Self {
            absent: true,
            commits: [None].into(),
            durable_commits: [None].into(),
            ..Self::default()
        }
    }

    fn note_commit(&mut self, commit: Option<u64>, acknowledged: bool, durable: bool) {
        if acknowledged {
            self.commits.clear();
        }
        if acknowledged && durable {
            self.durable_commits.clear();
        }
        self.commits.insert(commit);
        self.durable_commits.insert(commit);
    }
}

pub(super) struct Model {
    pub(super) sim: Sim,
    fsync: Fsync,
    topics: BTreeMap<&'static str, Topic>,
    serial: u32,
}

impl Model {
    pub(super) fn new(seed: u64, fsync: Fsync) -> Self {
        let names = ["long", "short", "brief"];
        Self {
            sim: Sim::new(seed),
            fsync,
            topics: names.map(|name| (name, Topic::new())).into(),
            serial: 0,
        }
    }

    /// Does a little of everything, and carries on whatever fails.
    pub(super) fn work(&mut self, power_was_cut: bool) {
        let Ok(store) = open(&self.sim, self.fsync) else {
            return;
        };
        if self.check(&store, power_was_cut).is_err() {
            return;
        }
        let long = Settings {
            partitions: 2,
            segment_bytes: Some(2_500),
            ..for_ever()
        };
        if let Some(log) = self.create(&store, "long", &long) {
            self.publish(&log, "long", 0, &[10]);
            self.publish(&log, "long", 0, &[700, 0, 600]);
            self.commit(&log, "long", true);
            self.publish(&log, "long", 1, &[30]);
            self.publish(&log, "long", 0, &[400]);
            self.publish(&log, "long", 0, &[900, 800, 20]);
            self.commit(&log, "long", false);
            self.close(&store);
            self.publish(&log, "long", 1, &[600]);
            self.publish(&log, "long", 1, &[600]);
            self.publish(&log, "long", 0, &[5]);
            self.commit(&log, "long", true);
        }
        let short = Settings {
            segment_records: Some(2),
            retention: Some(Retention {
                records: Some(KEEP),
                ..Retention::default()
            }),
            ..for_ever()
        };
        if let Some(log) = self.create(&store, "short", &short) {
            self.publish(&log, "short", 0, &[10; 3]);
            self.commit(&log, "short", true);
            self.publish(&log, "short", 0, &[10; 6]);
            let deleted = log.delete_group("g").is_ok();
            self.topic("short").note_commit(None, deleted, true);
        }
        if let Some(log) = self.create(&store, "brief", &for_ever()) {
            // Two frames, and long enough to be indexed.
            self.publish(&log, "brief", 0, &[40_000, 30_000]);
            self.publish(&log, "brief", 0, &[10]);
            self.topic("brief").present = false;
            if store.delete("brief").is_ok() {
                *self.topic("brief") = Topic::new();
            }
        }
    }

    /// With no fault planned: the store opens, keeps its promises, verifies, and takes records.
    pub(super) fn recover(&mut self, power_was_cut: bool) {
        let store = open(&self.sim, self.fsync).unwrap();
        self.check(&store, power_was_cut).unwrap();
        let files = Files::new(self.sim.fs(), false);
        let damage = verify::store(&files, Path::new(ROOT)).unwrap().pop();
        assert_eq!(damage.map(|found| found.damage), None);
        for name in ["long", "short"] {
            if let Ok(log) = store.open(name, None) {
                assert!(self.publish(&log, name, 0, &[50]));
            }
        }
        assert!(self.close(&store));
    }

    /// A power cut releases the store from what it had not synced.
    pub(super) fn forget_unsynced(&mut self) {
        for topic in self.topics.values_mut() {
            let unsynced = topic.acknowledged.values().filter(|(_, durable)| !durable);
            let unsynced = unsynced.map(|(value, _)| value.clone());
            topic.in_doubt.extend(unsynced);
            topic.acknowledged.retain(|_, (_, durable)| *durable);
            topic.commits.extend(&topic.durable_commits);
        }
    }

    fn topic(&mut self, name: &str) -> &mut Topic {
        self.topics.get_mut(name).unwrap()
    }

    fn create(
        &mut self,
        store: &DiskStore,
        name: &str,
        how: &Settings,
    ) -> Option<Arc<dyn ByteLog>> {
        let log = store.open(name, Some(how)).ok();
        let topic = self.topic(name);
        topic.absent = false;
        topic.present |= log.is_some();
        log
    }

    fn publish(&mut self, log: &Arc<dyn ByteLog>, name: &str, to: u32, sizes: &[usize]) -> bool {
        let value = |&size: &usize| {
            self.serial += 1;
            // Every third value is zeros, which is also what a hole looks like.
            let filler = vec![(self.serial % 3) as u8; size];
            [&self.serial.to_be_bytes()[..], &filler].concat()
        };
        let values: Vec<_> = sizes.iter().map(value).collect();
        let (offsets, outcome) = append_at(&**log, to, &values, Timestamp::now());
        let in_doubt = matches!(outcome, Err(TopicError::Indeterminate { .. }));
        let durable = self.fsync == Fsync::Always;
        let topic = self.topic(name);
        for (value, offset) in values.into_iter().zip(offsets) {
            assert!(offset.is_some() || outcome.is_err());
            if let Some(offset) = offset {
                let earlier = topic.acknowledged.insert((to, offset), (value, durable));
                assert!(earlier.is_none(), "offset {offset} was given out twice");
                topic.highest = topic.highest.max(offset + 1);
            } else if in_doubt {
                topic.in_doubt.insert(value);
                topic.highest += 1;
            }
        }
        outcome.is_ok()
    }

    /// Commits the end of partition 0, and waits for that or does not.
    fn commit(&mut self, log: &Arc<dyn ByteLog>, name: &str, wait: bool) {
        let start = vec![0; log.partitions() as usize];
        let is_new = log.committed("g").unwrap()[0].is_none();
        let session = log.clone().join(Join {
            group: Some("g"),
            start: &start,
            pull: true,
        });
        if is_new {
            self.topic(name).note_commit(Some(0), session.is_ok(), true);
        }
        let Ok(mut session) = session else {
            return;
        };
        let _ = session.poll(&mut Vec::<StoredRecord>::new(), 1, Waker::noop());
        let (partition, offset) = (0, log.bounds().unwrap()[0].end);
        let next = [Position { partition, offset }];
        let done = if wait {
            session.commit(&next)
        } else {
            session.mark(&next)
        };
        let durable = wait && self.fsync == Fsync::Always;
        let topic = self.topic(name);
        topic.note_commit(Some(offset), done.is_ok(), durable);
    }

    fn close(&mut self, store: &DiskStore) -> bool {
        let closed = store.close(Instant::now()).is_ok();
        for topic in self.topics.values_mut().filter(|_| closed) {
            topic.acknowledged.values_mut().for_each(|it| it.1 = true);
            if topic.commits.len() == 1 {
                topic.durable_commits = topic.commits.clone();
            }
        }
        closed
    }

    /// Holds a store that was just opened to its promises. What it shows becomes a promise too.
    fn check(&mut self, store: &DiskStore, power_was_cut: bool) -> Result<(), TopicError> {
        for repair in store.repairs() {
            match repair {
                Repair::Trimmed {
                    synced_records_lost,
                    ..
                } => assert_eq!(*synced_records_lost, 0),
                Repair::Clamped { .. } => assert!(power_was_cut && self.fsync != Fsync::Always),
            }
        }
        for (name, topic) in &mut self.topics {
            let Ok(log) = store.open(name, None) else {
                assert!(!topic.present, "topic {name} is gone");
                *topic = Topic::new();
                continue;
            };
            assert!(!topic.absent, "topic {name} is back");
            let (found, bounds) = (contents(&log)?, log.bounds()?);
            let (start, end) = (bounds[0].start, bounds[0].end);
            let kept = bounds.iter().map(|kept| kept.end - kept.start);
            assert_eq!(found.len() as u64, kept.sum::<u64>());
            assert!(start == 0 || (*name == "short" && start + KEEP <= topic.highest));
            for (place, (value, _)) in &topic.acknowledged {
                let holds = found.get(place) == Some(value);
                assert!(holds || place.1 < start, "{name} lost {place:?}");
            }
            for (place, value) in &found {
                let promised = topic.acknowledged.contains_key(place);
                let known = promised || topic.in_doubt.contains(value);
                assert!(known, "{name} has a refused record at {place:?}");
            }
            let in_order = |a: &(&(u32, u64), &Vec<u8>), b: &(&(u32, u64), &Vec<u8>)| {
                a.0.0 != b.0.0 || a.1 < b.1
            };
            assert!(found.iter().is_sorted_by(in_order));

            let commit = log.committed("g")?[0];
            let clamp = |commit: &Option<u64>| commit.map(|offset| offset.min(end));
            let allowed = topic.commits.iter().any(|it| clamp(it) == commit);
            assert!(allowed, "{name}: {commit:?} is not in {:?}", topic.commits);
            let clamped = !topic.commits.contains(&commit);
            topic.note_commit(commit, true, clamped);
            topic.present = true;
            let shown = found.into_iter().map(|(at, value)| (at, (value, true)));
            topic.acknowledged.extend(shown);
        }
        Ok(())
    }
}
