//! The records that a subscription has read ahead of its commit.

use std::collections::{BTreeMap, VecDeque};

use super::control::EndOffsets;
use crate::store::Position;

/// A topic's id, and one of its partitions.
pub(super) type PartitionId = (u64, u32);

/// Records may finish in any order, and a partition's commit follows its oldest unfinished one.
///
/// Under `concurrency`, a partition that has taken its share of the window is *paused* until half of
/// that is committed, so that one slow record does not keep the other partitions from being read.
#[derive(Default)]
pub(super) struct Window {
    shares: Option<Shares>,
    paused: usize,
    /// Partitions to pause or to resume, since they were last taken.
    pause_changes: Vec<(PartitionId, bool)>,
    partitions: BTreeMap<PartitionId, Partition>,
    len: usize,
    /// Commits that have moved, by topic, since they were last taken.
    passed: Vec<(u64, Position)>,
}

#[derive(Clone, Copy)]
pub(super) struct Shares {
    /// The most records of one partition. With `n` partitions paused, it is divided by `n + 1`.
    pub(super) first: usize,
    /// The most records that may still come from a partition after it has been paused.
    pub(super) read_size: usize,
}

#[derive(Default)]
struct Partition {
    /// If it is paused, how few records it must have left to be read again.
    resumes_at: Option<usize>,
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
    pub(super) fn new(shares: Option<Shares>) -> Self {
        Self {
            shares,
            ..Self::default()
        }
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Adds what lies between the partition's last record and the offset `next`.
    pub(super) fn add(&mut self, partition: PartitionId, next: u64) -> Slot {
        let held = self.partitions.entry(partition).or_default();
        let number = held.first + held.records.len();
        held.records.push_back((next, false));
        self.len += 1;
        if let (Some(Shares { first, read_size }), None) = (self.shares, held.resumes_at) {
            let share = (first / (self.paused + 1)).max(2 * read_size);
            if held.records.len() + read_size > share {
                held.resumes_at = Some(share / 2);
                self.paused += 1;
                self.pause_changes.push((partition, true));
            }
        }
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
        let left = held.records.len();
        if held.resumes_at.take_if(|at| left <= *at).is_some() {
            self.paused -= 1;
            self.pause_changes.push((slot.partition, false));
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

    pub(super) fn take_pause_changes(&mut self) -> impl Iterator<Item = (PartitionId, bool)> {
        self.pause_changes.drain(..)
    }

    pub(super) fn forget(&mut self, is_lost: impl Fn(PartitionId) -> bool) {
        self.partitions.retain(|&id, held| {
            // It may come back to this member.
            if is_lost(id) && held.resumes_at.is_some() {
                self.paused -= 1;
                self.pause_changes.push((id, false));
            }
            !is_lost(id)
        });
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
