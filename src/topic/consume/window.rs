//! The records that a subscription has read ahead of its commit.

use std::collections::{BTreeMap, VecDeque};

use super::control::EndOffsets;
use crate::store::Position;

/// A topic's id, and one of its partitions.
pub(super) type PartitionId = (u64, u32);

/// Records may finish in any order, and a partition's commit follows its oldest unfinished one.
#[derive(Default)]
pub(super) struct Window {
    partitions: BTreeMap<PartitionId, Partition>,
    len: usize,
    /// Commits that have moved, by topic, since they were last taken.
    passed: Vec<(u64, Position)>,
}

#[derive(Default)]
struct Partition {
    /// The number of the first of `records`.
    first: usize,
    /// The offset after each record, and whether the record is finished. The first never is.
    records: VecDeque<(u64, bool)>,
}

/// One record's place in the window.
#[derive(Clone, Copy)]
pub(super) struct Slot {
    pub(super) partition: PartitionId,
    number: usize,
}

impl Window {
    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Adds what lies between the partition's last record and the offset `next`.
    pub(super) fn add(&mut self, partition: PartitionId, next: u64) -> Slot {
        let held = self.partitions.entry(partition).or_default();
        let number = held.first + held.records.len();
        held.records.push_back((next, false));
        self.len += 1;
        Slot { partition, number }
    }

    pub(super) fn finish(&mut self, slot: Slot) {
        let Some(held) = self.partitions.get_mut(&slot.partition) else {
            return;
        };
        if let Some((_, is_finished)) = held.records.get_mut(slot.number.wrapping_sub(held.first)) {
            *is_finished = true;
        }
        let mut commit = None;
        while let Some(&(next, true)) = held.records.front() {
            held.records.pop_front();
            (held.first, self.len, commit) = (held.first + 1, self.len - 1, Some(next));
        }
        if held.records.is_empty() {
            self.partitions.remove(&slot.partition);
        }
        let (topic, partition) = slot.partition;
        let moved = commit.map(|offset| (topic, Position { partition, offset }));
        self.passed.extend(moved);
    }

    pub(super) fn take_passed(&mut self) -> impl Iterator<Item = (u64, Position)> {
        self.passed.drain(..)
    }

    pub(super) fn forget(&mut self, is_lost: impl Fn(PartitionId) -> bool) {
        self.partitions.retain(|&id, _| !is_lost(id));
        self.len = self.partitions.values().map(|p| p.records.len()).sum();
    }

    /// How many records below `ends` the commits have yet to pass.
    pub(super) fn left(&self, ends: &EndOffsets) -> u64 {
        let below = |(&(topic, partition), held): (&PartitionId, &Partition)| {
            let end = ends.at(topic, partition);
            held.records.partition_point(|&(next, _)| next <= end) as u64
        };
        self.partitions.iter().map(below).sum()
    }

    /// How many records are finished, behind one that is not.
    pub(super) fn finished(&self) -> u64 {
        let all = self.partitions.values().flat_map(|held| &held.records);
        all.filter(|(_, is_finished)| *is_finished).count() as u64
    }
}
