//! The spans that a topic's records were published in, kept for this process's handlers.
//!
//! A span stays open while it is here. So it is kept only if the topic has subscriptions, and only
//! until each has taken it, or else within a limit of count and of age.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use tracing::Span;

use crate::runtime::sync::atomic::AtomicBool;
use crate::runtime::sync::atomic::Ordering::SeqCst;
use crate::runtime::sync::{Mutex, next_id};
use crate::runtime::unwind;
use crate::runtime::wait::{Hold, Latch};
use crate::store::{Position, Record, Timestamp};

const MAX_RECORDS: usize = 4096;
/// In milliseconds. It is checked at each publish.
const MAX_AGE: u64 = 60_000;

#[derive(Default)]
pub(crate) struct PublisherSpans {
    is_in_use: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// How many subscriptions each group has. Under `None` are those with no group.
    readers: HashMap<Option<String>, usize>,
    kept: HashMap<Position, Kept>,
    by_age: BTreeMap<(u64, u64), Position>,
    /// Appends under way, by their time and an id. A record can be read before its append returns.
    appending: BTreeMap<(u64, u64), Arc<Latch>>,
}

struct Kept {
    span: Arc<Span>,
    age: (u64, u64),
    readers_left: usize,
}

/// Kafka keeps a record's time only to the millisecond.
fn millis(time: Timestamp) -> u64 {
    time.0 / 1_000_000
}

impl State {
    fn remove(&mut self, at: Position) -> Option<Arc<Span>> {
        let kept = self.kept.remove(&at)?;
        self.by_age.remove(&kept.age);
        Some(kept.span)
    }

    fn keep(&mut self, at: Position, span: &Arc<Span>, now: u64, closed: &mut Vec<Arc<Span>>) {
        let alone = self.readers.get(&None).map_or(0, |count| count - 1);
        let (span, age) = (span.clone(), (now, next_id()));
        closed.extend(self.remove(at));
        if let readers_left @ 1.. = self.readers.len() + alone {
            self.by_age.insert(age, at);
            let kept = Kept {
                span,
                age,
                readers_left,
            };
            self.kept.insert(at, kept);
        }
        while let Some((&(time, _), &oldest)) = self.by_age.first_key_value()
            && (self.kept.len() > MAX_RECORDS || time + MAX_AGE < now)
        {
            closed.extend(self.remove(oldest));
        }
    }
}

impl PublisherSpans {
    /// If so, no record that has been read has a span.
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        !self.is_in_use.load(SeqCst)
    }

    /// `change` is given a list for spans to drop after the lock, since closing one is user code.
    fn update<R>(&self, change: impl FnOnce(&mut State, &mut Vec<Arc<Span>>) -> R) -> R {
        let (mut state, mut closed) = (self.state.lock(), Vec::new());
        let output = change(&mut state, &mut closed);
        let is_in_use = !state.kept.is_empty() || !state.appending.is_empty();
        self.is_in_use.store(is_in_use, SeqCst);
        drop(state);
        closed.into_iter().for_each(unwind::discard);
        output
    }

    pub(crate) fn add_reader(&self, group: Option<String>) {
        *self.state.lock().readers.entry(group).or_default() += 1;
    }

    pub(crate) fn remove_reader(&self, group: Option<String>) {
        self.update(|state, closed| {
            if let Some(count @ 2..) = state.readers.remove(&group) {
                state.readers.insert(group, count - 1);
            } else if state.readers.is_empty() {
                state.by_age.clear();
                closed.extend(state.kept.drain().map(|(_, kept)| kept.span));
            }
        });
    }

    /// Call it before an append whose records are stamped with `time`. `None` if nobody subscribes.
    pub(crate) fn begin(&self, span: &Span, time: Timestamp) -> Option<Appending<'_>> {
        let (id, (_hold, over)) = ((millis(time), next_id()), Hold::new());
        self.update(|state, _| {
            (!state.readers.is_empty()).then(|| state.appending.insert(id, over))
        })?;
        Some(Appending {
            spans: self,
            id,
            span: Arc::new(span.clone()),
            positions: Vec::new(),
            _hold,
        })
    }

    /// The span that `record` was published in. Each subscription or group asks once.
    pub(crate) async fn take<E>(&self, record: &Record<E>) -> Option<Span> {
        let (at, time) = (record.position(), millis(record.timestamp().into()));
        while !self.is_empty() {
            let found = self.update(|state, closed| {
                let Some(kept) = state.kept.get_mut(&at) else {
                    let mut appends = state.appending.range((time, 0)..=(time, u64::MAX));
                    return Err(appends.next().map(|(_, over)| over.clone()));
                };
                let span = kept.span.clone();
                kept.readers_left -= 1;
                if kept.readers_left == 0 {
                    closed.extend(state.remove(at));
                }
                Ok(span)
            });
            match found {
                Ok(span) => return Some(Arc::unwrap_or_clone(span)),
                Err(append) => append?.opened().await,
            }
        }
        None
    }
}

/// An append in a span. When it is dropped, the span is kept for each of its `positions`.
pub(crate) struct Appending<'a> {
    spans: &'a PublisherSpans,
    id: (u64, u64),
    span: Arc<Span>,
    pub(crate) positions: Vec<Position>,
    _hold: Hold,
}

impl Drop for Appending<'_> {
    fn drop(&mut self) {
        self.spans.update(|state, closed| {
            state.appending.remove(&self.id);
            for &at in &self.positions {
                state.keep(at, &self.span, self.id.0, closed);
            }
        });
    }
}
