//! What a file or a directory may hold after a power cut.

use std::collections::{BTreeMap, BTreeSet};

use super::Rng;
use crate::store::disk::format;

const SECTOR: usize = format::SECTOR as usize;

/// How much of what was not synced a power cut keeps.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Keep {
    Nothing,
    /// Any length that a file had or passed through, each sector as it was at any time, and any of
    /// the changes to a directory.
    Torn,
}

#[derive(Clone, Default)]
pub(super) struct Content {
    pub(super) cached: Vec<u8>,
    durable: Vec<u8>,
    /// What the cache held after each write since the last fsync.
    history: Vec<Vec<u8>>,
    /// Sectors that a failed fsync gave up on. As on Linux, only writing them again saves them.
    forgotten: BTreeSet<usize>,
}

fn sector(bytes: &[u8], number: usize) -> [u8; SECTOR] {
    let mut sector = [0; SECTOR];
    let held = bytes.chunks(SECTOR).nth(number).unwrap_or_default();
    sector[..held.len()].copy_from_slice(held);
    sector
}

impl Content {
    pub(super) fn synced(bytes: &[u8]) -> Self {
        Self {
            cached: bytes.to_vec(),
            durable: bytes.to_vec(),
            ..Self::default()
        }
    }

    pub(super) fn write(&mut self, bytes: &[u8], at: usize) {
        let end = at + bytes.len();
        if self.cached.len() < end {
            self.set_len(end);
        }
        self.cached[at..end].copy_from_slice(bytes);
        let touched = at / SECTOR..end.div_ceil(SECTOR);
        self.forgotten.retain(|number| !touched.contains(number));
        self.history.push(self.writable());
    }

    /// As a write that fails part way. One over existing bytes can stop only between sectors.
    pub(super) fn write_some(&mut self, bytes: &[u8], at: usize, rng: &mut Rng) {
        let mut end = at + rng.below(bytes.len() + 1);
        if end < self.cached.len() {
            end -= end % SECTOR;
        }
        if end > at {
            self.write(&bytes[..end - at], at);
        }
    }

    pub(super) fn set_len(&mut self, len: usize) {
        self.cached.truncate(len);
        self.cached
            .extend_from_slice(&vec![0; len - self.cached.len()]);
        self.history.push(self.writable());
    }

    /// What the device would hold if the cache were written out now.
    fn writable(&self) -> Vec<u8> {
        let mut bytes = self.cached.clone();
        for &number in &self.forgotten {
            if let Some(stale) = bytes.chunks_mut(SECTOR).nth(number) {
                stale.copy_from_slice(&sector(&self.durable, number)[..stale.len()]);
            }
        }
        bytes
    }

    pub(super) fn sync(&mut self) {
        self.durable = self.writable();
        self.history.clear();
    }

    pub(super) fn fail_sync(&mut self) {
        let differs =
            |&number: &usize| sector(&self.cached, number) != sector(&self.durable, number);
        let sectors = 0..self.cached.len().div_ceil(SECTOR);
        self.forgotten.extend(sectors.filter(differs));
    }

    pub(super) fn lose_power(&mut self, keep: Keep, rng: &mut Rng) {
        let mut bytes = self.durable.clone();
        if matches!(keep, Keep::Torn) && !self.history.is_empty() {
            self.history.push(bytes.clone());
            if rng.below(3) == 0 {
                // By chance alone, many sectors would never all be of one moment.
                self.history = vec![rng.pick(&self.history).clone()];
            }
            let lens = [(); 2].map(|()| rng.pick(&self.history).len());
            let between = lens[0].min(lens[1]) + rng.below(lens[0].abs_diff(lens[1]) + 1);
            let longest = self.history.iter().map(Vec::len).max().unwrap_or(0);
            let len = *rng.pick(&[lens[0], between, longest]);
            bytes.clear();
            for number in 0..len.div_ceil(SECTOR) {
                bytes.extend_from_slice(&sector(rng.pick::<Vec<u8>>(&self.history), number));
            }
            bytes.truncate(len);
        }
        *self = Self::synced(&bytes);
    }
}

/// Names, each given a node or taken away, all in one atomic step.
type Change = Vec<(String, Option<usize>)>;

#[derive(Clone, Default)]
pub(super) struct Names {
    pub(super) cached: BTreeMap<String, usize>,
    durable: BTreeMap<String, usize>,
    pending: Vec<Change>,
}

fn apply(names: &mut BTreeMap<String, usize>, change: &Change) {
    for (name, node) in change {
        match node {
            Some(node) => names.insert(name.clone(), *node),
            None => names.remove(name),
        };
    }
}

impl Names {
    pub(super) fn change(&mut self, change: Change) {
        apply(&mut self.cached, &change);
        self.pending.push(change);
    }

    pub(super) fn sync(&mut self) {
        self.durable = self.cached.clone();
        self.pending.clear();
    }

    pub(super) fn lose_power(&mut self, keep: Keep, rng: &mut Rng) {
        for change in self.pending.drain(..) {
            if matches!(keep, Keep::Torn) && rng.below(2) == 0 {
                apply(&mut self.durable, &change);
            }
        }
        self.cached = self.durable.clone();
    }
}
