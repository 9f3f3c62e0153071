//! A topic's log with its event type, on either kind of store. It does not own the broker.

use std::sync::Arc;
use std::time::Duration;

use tracing::Span;

use crate::event::Event;
use crate::runtime::wait::{self, Listener};
use crate::store::memory::MemoryLog;
use crate::store::{Batch, Join, Outgoing, Position, Result, Session, Timestamp};
use crate::topic::broker::entry::Entry;
use crate::topic::broker::state::BrokerState;
use crate::topic::codec::coded::Coded;
use crate::worker::HandlerSpans;

/// How often a waiting publisher sees whether retention has made room.
const LOOK_AGAIN: Duration = Duration::from_millis(100);

pub(crate) struct TypedLog<E> {
    pub(crate) entry: Arc<Entry>,
    pub(crate) state: Arc<BrokerState>,
    pub(crate) backend: Backend<E>,
}

pub(crate) enum Backend<E> {
    Memory(Arc<MemoryLog<E>>),
    Bytes(Coded<E>),
}

impl<E> Clone for TypedLog<E> {
    fn clone(&self) -> Self {
        Self {
            entry: self.entry.clone(),
            state: self.state.clone(),
            backend: match &self.backend {
                Backend::Memory(log) => Backend::Memory(log.clone()),
                Backend::Bytes(coded) => Backend::Bytes(coded.clone()),
            },
        }
    }
}

impl<E: Event> TypedLog<E> {
    /// Appends the entries that have no offset yet, without waiting for room.
    pub(crate) fn append(&self, entries: &mut [Outgoing<E>]) -> Result<()> {
        self.append_over(entries, 0, None)
    }

    /// As `append`, with the cap on unread records raised by `headroom`. `span` is the publisher's.
    pub(crate) fn append_over(
        &self,
        entries: &mut [Outgoing<E>],
        headroom: u64,
        span: Option<&Span>,
    ) -> Result<()> {
        // A full partition refuses before its gate is asked.
        self.state.check_open()?;
        let unsent =
            |entries: &[Outgoing<E>]| entries.iter().filter(|e| e.offset.is_none()).count();
        let offered = unsent(entries);
        self.state.publishing(&self.entry, offered, || {
            let (time, stored) = (Timestamp::now(), entries.len() - offered);
            let appending = span.and_then(|span| self.entry.spans.begin(span, time));
            let appending = appending.map(|appending| {
                let unsent = (0..entries.len()).filter(|&index| entries[index].offset.is_none());
                (appending, unsent.collect::<Vec<_>>())
            });
            let appended = match &self.backend {
                Backend::Memory(log) => log.append(&mut entries[stored..], time, headroom, || {
                    self.state.check_open()
                }),
                Backend::Bytes(coded) => {
                    let admitted = self.state.admit(&self.entry);
                    admitted.and_then(|_under_way| coded.append(entries, time, headroom))
                }
            };
            if let Some((mut appending, offered)) = appending {
                let stored = offered.into_iter().filter_map(|index| {
                    let (partition, offset) = (entries[index].partition, entries[index].offset?);
                    Some(Position { partition, offset })
                });
                appending.positions = stored.collect();
            }
            (offered - unsent(entries), appended)
        })
    }

    /// The span that a publish from this thread must carry to the topic's handlers.
    #[inline]
    pub(crate) fn current_span(&self) -> Option<Span> {
        let capture = || self.state.shared.spans.capture();
        HandlerSpans::may_apply().then(capture).flatten()
    }

    /// Ready when an append that was refused as `Full` is worth trying again.
    pub(crate) async fn room(&self, partition: u32) {
        let closing = Listener::new(&self.state.changed);
        if self.state.check_open().is_ok() {
            let room = self.entry.log.room(partition);
            let look_again = self.entry.log.makes_room_itself().then_some(LOOK_AGAIN);
            let room = wait::until(look_again.and_then(wait::deadline), room);
            wait::unless(closing, room).await;
        }
    }

    /// The broker, if a call to this log may block: what [`Offloaded::call`] takes.
    ///
    /// [`Offloaded::call`]: super::offload::Offloaded::call
    pub(crate) fn blocking(&self) -> Option<&BrokerState> {
        self.codec().map(|_| &*self.state)
    }

    pub(crate) fn join(&self, join: Join<'_>) -> Result<Box<dyn Session<Batch<E>>>> {
        let groups = &self.entry.joined_groups;
        groups.lock().extend(join.group.map(str::to_owned));
        match &self.backend {
            Backend::Memory(log) => log.clone().session(join),
            Backend::Bytes(coded) => coded.join(&self.entry.name, join),
        }
    }

    pub(crate) fn codec(&self) -> Option<&Arc<dyn crate::topic::Codec<E>>> {
        match &self.backend {
            Backend::Memory(_) => None,
            Backend::Bytes(coded) => Some(&coded.codec),
        }
    }
}
