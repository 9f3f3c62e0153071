//! An ordered map for ids that rise. A `BTreeMap` would add about 15 KB of code for each type of value.

/// Adding an id costs one step for each higher one. A removal leaves a gap, and the gaps are closed
/// when they outnumber the values.
///
/// Invariant: the ids rise.
pub(crate) struct IdMap<V> {
    slots: Vec<(u64, Option<V>)>,
    len: usize,
}

impl<V> Default for IdMap<V> {
    fn default() -> Self {
        Self::new()
    }
}

impl<V> IdMap<V> {
    pub(crate) const fn new() -> Self {
        Self {
            slots: Vec::new(),
            len: 0,
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Where `id` is, or would go.
    #[inline(never)]
    fn find(&self, id: u64) -> Result<usize, usize> {
        self.slots.binary_search_by_key(&id, |(id, _)| *id)
    }

    pub(crate) fn get(&self, id: u64) -> Option<&V> {
        self.slots.get(self.find(id).ok()?)?.1.as_ref()
    }

    pub(crate) fn get_mut(&mut self, id: u64) -> Option<&mut V> {
        let at = self.find(id).ok()?;
        self.slots.get_mut(at)?.1.as_mut()
    }

    /// The value of `id`, which is `value` unless it has one already.
    pub(crate) fn get_or_insert(&mut self, id: u64, value: V) -> &mut V {
        let at = self.find(id).unwrap_or_else(|at| {
            self.slots.insert(at, (id, None));
            at
        });
        let slot = &mut self.slots[at].1;
        self.len += usize::from(slot.is_none());
        slot.get_or_insert(value)
    }

    pub(crate) fn remove(&mut self, id: u64) -> Option<V> {
        let at = self.find(id).ok()?;
        let removed = self.slots.get_mut(at)?.1.take()?;
        self.len -= 1;
        if self.slots.len() > 2 * self.len {
            self.slots.retain(|(_, value)| value.is_some());
        }
        if self.slots.capacity() > 8 * self.len + MIN_CAPACITY {
            self.slots.shrink_to(2 * self.len);
        }
        Some(removed)
    }

    /// The ids from `lowest` on with their values, in order.
    pub(crate) fn iter_from(&self, lowest: u64) -> impl Iterator<Item = (u64, &V)> {
        let (Ok(at) | Err(at)) = self.find(lowest);
        let slots = self.slots[at..].iter();
        slots.filter_map(|(id, value)| Some((*id, value.as_ref()?)))
    }

    pub(crate) fn values(&self) -> impl Iterator<Item = &V> {
        self.iter_from(0).map(|(_, value)| value)
    }
}

/// Room that an empty map may keep, so that one which fills and empties in turn does not allocate.
const MIN_CAPACITY: usize = 64;

#[cfg(all(test, not(shuttle)))]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn it_agrees_with_a_btree_map_and_keeps_few_gaps() {
        let (mut ours, mut theirs) = (IdMap::new(), BTreeMap::new());
        let mut seed = 1u64;
        for step in 0..20_000u64 {
            seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            let id = (seed >> 33) % 300;
            // Spells of filling and of emptying take turns.
            if (seed >> 20) % 16 < [13, 0][step as usize / 2000 % 2] {
                assert_eq!(
                    ours.get_or_insert(id, step),
                    theirs.entry(id).or_insert(step)
                );
            } else {
                assert_eq!(ours.remove(id), theirs.remove(&id));
            }
            assert_eq!(
                (ours.get(id + 1), ours.len()),
                (theirs.get(&(id + 1)), theirs.len())
            );
            assert_eq!(ours.get_mut(id), theirs.get_mut(&id));
            assert!(
                ours.iter_from(id)
                    .eq(theirs.range(id..).map(|(id, v)| (*id, v)))
            );
            assert!(ours.slots.len() <= 2 * ours.len());
            assert!(ours.slots.capacity() <= 8 * ours.len() + MIN_CAPACITY);
        }
    }
}
