//! The records that a subscription has read ahead of its commit.

use std::collections::{BTreeMap, VecDeque};

use super::control::EndOffsets;
use crate::store::Position;

/// A topic's id, and one of its partitions.
pub(super) type PartitionId = (u64, u32);

/// Records may finish in any order, and a partition's commit follows its oldest unfinished one.
///
/// Under `concurrency`, a partition that has taken its share of the window is *full*, and nothing is read.
/// If it stays full, or keeps filling up while others have records, it is *paused* until half its share
/// is committed, and the others are read again.
#[derive(Default)]
pub(super) struct Window {
    shares: Option<Shares>,
    /// How many partitions are full, and how many are paused.
    full: usize,
    paused: usize,
    last_full: Option<LastFull>,
    /// Whether a wait for a full partition has begun, since this was last taken.
    is_new_wait: bool,
    /// Partitions to pause or to resume, since they were last taken.
    pause_changes: Vec<(PartitionId, bool)>,
    partitions: BTreeMap<PartitionId, Partition>,
    len: usize,
    /// Commits that have moved, by topic, since they were last taken.
    passed: Vec<(u64, Position)>,
}

/// The partition that last stopped the reading, until half its share has been committed.
struct LastFull {
    partition: PartitionId,
    half_share: usize,
    /// Whether another partition has been read since, and so was waiting for this one.
    has_held_up_others: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Shares {
    /// The most records in the window.
    pub(super) total: usize,
    /// The most records of one partition. With `n` partitions paused, it is divided by `n + 1`.
    pub(super) largest: usize,
    /// The most records in one read.
    pub(super) read_size: usize,
}

/// `until` is how few records the partition must have left to be open again.
#[derive(Clone, Copy, Default)]
enum Fullness {
    #[default]
    Open,
    Full {
        until: usize,
    },
    Paused {
        until: usize,
    },
}

#[derive(Default)]
struct Partition {
    fullness: Fullness,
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
        if let Some(last) = &mut self.last_full {
            last.has_held_up_others |= last.partition != partition;
        }
        if let (Some(shares), Fullness::Open) = (self.shares, held.fullness) {
            // Partitions that stall together must leave room too, so none may have more than is left.
            let left = shares.total.saturating_sub(self.len);
            let share = (shares.largest / (self.paused + 1)).min(left);
            let until = share.max(2 * shares.read_size) - shares.read_size;
            if held.records.len() > until {
                held.fullness = Fullness::Full { until };
                self.full += 1;
                let last = self.last_full.replace(LastFull {
                    partition,
                    half_share: until / 2,
                    has_held_up_others: false,
                });
                // A partition that drains a little and fills again would otherwise set the pace for all.
                self.is_new_wait |= !last.is_some_and(|last| last.has_held_up_others);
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
        let (left, fullness) = (held.records.len(), held.fullness);
        self.last_full
            .take_if(|last| last.partition == slot.partition && left <= last.half_share);
        let is_open_again = matches!(fullness, Fullness::Full { until } | Fullness::Paused { until } if left <= until);
        if is_open_again {
            held.fullness = Fullness::Open;
        }
        if held.records.is_empty() {
            self.partitions.remove(&slot.partition);
        }
        if is_open_again {
            self.opened(slot.partition, fullness);
        }
        let (topic, partition) = slot.partition;
        let moved = commit.map(|offset| (topic, Position { partition, offset }));
        self.passed.extend(moved);
    }

    pub(super) fn take_passed(&mut self) -> impl Iterator<Item = (u64, Position)> {
        self.passed.drain(..)
    }

    /// Notes that a partition is no longer read as it `was`.
    fn opened(&mut self, partition: PartitionId, was: Fullness) {
        match was {
            Fullness::Open => {}
            Fullness::Full { .. } => self.full -= 1,
            Fullness::Paused { .. } => {
                self.paused -= 1;
                self.pause_changes.push((partition, false));
            }
        }
    }

    pub(super) fn has_shares(&self) -> bool {
        self.shares.is_some()
    }

    pub(super) fn has_full_partition(&self) -> bool {
        self.full > 0
    }

    pub(super) fn take_is_new_wait(&mut self) -> bool {
        std::mem::take(&mut self.is_new_wait)
    }

    pub(super) fn pause_full_partitions(&mut self) {
        self.last_full = None;
        let half_read = self.shares.map_or(0, |shares| shares.read_size / 2);
        for (&partition, held) in &mut self.partitions {
            if let Fullness::Full { until } = held.fullness {
                held.fullness = Fullness::Paused {
                    until: until / 2 + half_read,
                };
                self.pause_changes.push((partition, true));
            }
        }
        self.paused += std::mem::take(&mut self.full);
    }

    pub(super) fn take_pause_changes(&mut self) -> impl Iterator<Item = (PartitionId, bool)> {
        self.pause_changes.drain(..)
    }

    pub(super) fn forget(&mut self, is_lost: impl Fn(PartitionId) -> bool) {
        let (lost, kept): (BTreeMap<_, _>, _) = std::mem::take(&mut self.partitions)
            .into_iter()
            .partition(|(id, _)| is_lost(*id));
        self.partitions = kept;
        self.last_full.take_if(|last| is_lost(last.partition));
        // A partition may come back to this member, so the session must not keep it paused.
        lost.iter()
            .for_each(|(&id, held)| self.opened(id, held.fullness));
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
