//! A queue that keeps order only among items with the same key.

use std::any::TypeId;
use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap, VecDeque};

use crate::event::{Key, View};

/// What must stay in order.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum OrderKey {
    Key(Key<'static>),
    /// Keyless events of one type.
    Type(TypeId),
    /// Keyless records of one topic, by its id, and one partition.
    Partition(u64, u32),
}

impl OrderKey {
    /// What orders an event on the bus. It calls `Event::key`.
    #[inline]
    pub(crate) fn of(event: View<'_>) -> Self {
        match event.event().key() {
            Some(key) => Self::Key(key.into_owned()),
            None => Self::Type(event.kind().id()),
        }
    }
}

/// Hands out the oldest item whose key is not *busy*. A key is busy from `begin` until `end`.
pub(crate) struct ByKey<T> {
    keys: HashMap<OrderKey, KeyQueue<T>, foldhash::fast::RandomState>,
    /// Keys that have items waiting, by the number of their first: those that are free, and the busy.
    heads: [BTreeMap<u64, OrderKey>; 2],
    pushed: u64,
    len: usize,
}

struct KeyQueue<T> {
    waiting: VecDeque<(u64, T)>,
    is_busy: bool,
}

const FREE: usize = 0;

impl<T> Default for ByKey<T> {
    fn default() -> Self {
        Self {
            keys: HashMap::default(),
            heads: Default::default(),
            pushed: 0,
            len: 0,
        }
    }
}

impl<T> ByKey<T> {
    /// The items that are waiting.
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn has_free(&self) -> bool {
        !self.heads[FREE].is_empty()
    }

    pub(crate) fn push(&mut self, key: &OrderKey, item: T) {
        let queue = self.keys.entry(key.clone()).or_insert_with(|| KeyQueue {
            waiting: VecDeque::with_capacity(1),
            is_busy: false,
        });
        if queue.waiting.is_empty() {
            self.heads[usize::from(queue.is_busy)].insert(self.pushed, key.clone());
        }
        queue.waiting.push_back((self.pushed, item));
        (self.pushed, self.len) = (self.pushed + 1, self.len + 1);
    }

    /// The items that wait under `key`, oldest first.
    pub(crate) fn waiting(&mut self, key: &OrderKey) -> impl DoubleEndedIterator<Item = &mut T> {
        let queue = self.keys.get_mut(key).into_iter();
        queue
            .flat_map(|queue| &mut queue.waiting)
            .map(|(_, item)| item)
    }

    /// Takes the oldest item of a free key, and makes that key busy.
    pub(crate) fn begin(&mut self) -> Option<(OrderKey, T)> {
        let (_, key) = self.heads[FREE].pop_first()?;
        let item = self.pop(key.clone(), true)?;
        Some((key, item))
    }

    pub(crate) fn end(&mut self, key: OrderKey) {
        let Entry::Occupied(mut entry) = self.keys.entry(key) else {
            return;
        };
        entry.get_mut().is_busy = false;
        match entry.get().waiting.front() {
            Some((first, _)) => {
                let moved = self.heads[1 - FREE].remove_entry(first);
                self.heads[FREE].extend(moved);
            }
            None => drop(entry.remove()),
        }
    }

    /// Takes the oldest item, whether its key is busy or not.
    pub(crate) fn pop_oldest(&mut self) -> Option<T> {
        let heads = self.heads.iter_mut().filter_map(BTreeMap::first_entry);
        let key = heads.min_by_key(|head| *head.key())?.remove();
        self.pop(key, false)
    }

    /// Takes the first item of a key that is no longer among the heads.
    fn pop(&mut self, key: OrderKey, begins: bool) -> Option<T> {
        let queue = self.keys.get_mut(&key)?;
        let (_, item) = queue.waiting.pop_front()?;
        self.len -= 1;
        queue.is_busy |= begins;
        match queue.waiting.front() {
            Some(&(next, _)) => drop(self.heads[usize::from(queue.is_busy)].insert(next, key)),
            None if queue.is_busy => {}
            None => drop(self.keys.remove(&key)),
        }
        Some(item)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filled(items: &[(u64, char)]) -> ByKey<char> {
        let mut queue = ByKey::default();
        for &(key, item) in items {
            queue.push(&OrderKey::Key(key.into()), item);
        }
        queue
    }

    #[test]
    fn a_busy_key_is_passed_over_until_it_ends() {
        let mut queue = filled(&[(1, 'a'), (1, 'b'), (2, 'c'), (3, 'd')]);
        let (key, first) = queue.begin().unwrap();
        let second = queue.begin().unwrap().1;
        queue.end(key);
        let rest: String = std::iter::from_fn(|| Some(queue.begin()?.1)).collect();
        assert_eq!((first, second, &*rest, queue.len()), ('a', 'c', "bd", 0));
    }

    #[test]
    fn the_oldest_item_may_be_a_busy_keys_and_no_key_is_left_behind() {
        let mut queue = filled(&[(1, 'a'), (1, 'b'), (2, 'c'), (1, 'd')]);
        let (key, _) = queue.begin().unwrap();
        let all: String = std::iter::from_fn(|| queue.pop_oldest()).collect();
        queue.end(key);
        assert_eq!((&*all, queue.keys.len()), ("bcd", 0));
    }
}
