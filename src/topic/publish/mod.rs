//! Publishing to a [`Topic`].

mod asynchronous;
pub(super) mod message;
pub(super) mod partitioner;
mod room;
pub(super) mod waitlist;

use std::ops::Range;
use std::slice;
use std::time::Duration;

use tracing::Span;

use self::room::{Caller, HEADROOM, RoomWait};
use crate::event::{Event, Key};
use crate::runtime::wait;
use crate::store::{
    Headers, Outgoing, Position, Record, Result, Stored, Timestamp, TopicError, Value, WhenFull,
};
use crate::topic::consume::dead_letters::headers_to_republish;
use crate::topic::log::Backend;
use crate::topic::{Message, Topic, TopicPublishError};

/// How many records are offered again each time that a full partition has room.
const RETRY_SLICE: usize = 256;

/// How long a publish may wait for room. With `None` it does not wait.
type WaitLimit = Option<Duration>;

const FOREVER: WaitLimit = Some(Duration::MAX);

type Published<E> = Result<Position, TopicPublishError<E>>;

impl<E: Event> Topic<E> {
    /// Appends the event to its key's partition, or with no key to the next in turn, and waits until
    /// the store has it. No subscriber's code runs here.
    ///
    /// Only a topic with [`retain_until_read`](crate::topic::TopicBuilder::retain_until_read) can be full.
    /// Publishers get room in the order in which they began to wait. A topic's handler waits no
    /// longer than the broker's `timeout`, since it may be the reader that it waits for. A thread
    /// that any of the broker's subscriptions needs, such as a runtime's, does not wait. A bus's
    /// handler that the topic's own feed is waiting for passes the cap.
    ///
    /// # Errors
    /// The broker is shut down, the topic is deleted or full, the event cannot be encoded or is too
    /// large, or the store fails. The event is handed back.
    #[inline]
    pub fn publish(&self, event: E) -> Published<E> {
        let is_plain = self.log.entry.waitlists.is_empty() && self.log.current_span().is_none();
        let (Backend::Memory(log), true) = (&self.log.backend, is_plain) else {
            return self.publish_one(Message::new(event), FOREVER);
        };
        // The usual case moves the event once, straight into its slot.
        let mut key = event.key().map(Key::into_owned);
        let partition = self.partitioner.choose(&self.log.entry, key.as_ref());
        let (mut event, state) = (Some(event), &*self.log.state);
        let fill = |offset, time| Stored {
            offset,
            time,
            key: key.take(),
            headers: self.headers.clone(),
            value: Value::Own(event.take().expect("it is stored once")),
        };
        let stored = state.publishing(
            &self.log.entry,
            1,
            #[inline(always)]
            || {
                let stored = log.append_run(
                    partition,
                    1,
                    Timestamp::now(),
                    0,
                    || state.check_open(),
                    fill,
                );
                (usize::from(stored.is_ok()), stored.ok())
            },
        );
        match stored {
            Some(Range { start: offset, .. }) => Ok(Position { partition, offset }),
            None => self.publish_to(partition, event.expect("it was refused")),
        }
    }

    /// As [`publish`](Self::publish), but never waits for room.
    ///
    /// # Errors
    /// As for `publish`.
    pub fn try_publish(&self, event: E) -> Published<E> {
        self.publish_one(Message::new(event), None)
    }

    /// As [`publish`](Self::publish), but waits for room no longer than `timeout`.
    ///
    /// # Errors
    /// [`TopicError::PublishTimeout`], or as for `publish`.
    pub fn publish_timeout(&self, event: E, timeout: Duration) -> Published<E> {
        self.publish_one(Message::new(event), Some(timeout))
    }

    /// As [`publish`](Self::publish), to this partition whatever the key.
    ///
    /// # Errors
    /// [`TopicError::PartitionOutOfRange`], or as for `publish`.
    pub fn publish_to(&self, partition: u32, event: E) -> Published<E> {
        self.publish_message(Message::new(event).partition(partition))
    }

    /// As [`publish`](Self::publish), with the message's key, partition and headers.
    ///
    /// # Errors
    /// [`TopicError::PartitionOutOfRange`], or as for `publish`.
    pub fn publish_message(&self, message: Message<E>) -> Published<E> {
        self.publish_one(message, FOREVER)
    }

    /// Publishes all the events, which on disk and Kafka is far faster than one by one, and returns
    /// their positions in the same order.
    ///
    /// # Errors
    /// As for [`publish`](Self::publish). The events that were not acknowledged are left in
    /// `events`, in order.
    pub fn publish_batch(&self, events: &mut Vec<E>) -> Result<Vec<Position>> {
        let mut entries = self.prepare_batch(events);
        if let Err(error) = self.send(&mut entries, FOREVER) {
            events.extend(entries.into_iter().filter_map(unsent));
            return Err(error);
        }
        Ok(entries.iter().filter_map(position).collect())
    }

    /// As [`publish_batch`](Self::publish_batch), with each message's key, partition and headers.
    ///
    /// # Errors
    /// [`TopicError::PartitionOutOfRange`], or as for `publish_batch`.
    pub fn publish_messages(&self, messages: &mut Vec<Message<E>>) -> Result<Vec<Position>> {
        let route =
            |m: &Message<E>| self.route(&m.event, m.key.clone(), m.partition, m.headers.clone());
        let mut entries: Vec<_> = messages.iter().map(route).collect();
        let mut envelopes = Vec::with_capacity(entries.len());
        for (entry, message) in entries.iter_mut().zip(messages.drain(..)) {
            entry.value = Some(Value::Own(message.event));
            envelopes.push((message.key, message.partition, message.headers));
        }
        if let Err(error) = self.send(&mut entries, FOREVER) {
            for (entry, (key, partition, headers)) in entries.into_iter().zip(envelopes) {
                messages.extend(unsent(entry).map(|event| Message {
                    event,
                    key,
                    partition,
                    headers,
                }));
            }
            return Err(error);
        }
        Ok(entries.iter().filter_map(position).collect())
    }

    /// Publishes a record's key, event and headers again, without its `dlq.` headers. This returns a
    /// dead letter to its topic, where every group will see it.
    ///
    /// # Errors
    /// A dead letter whose [value was omitted](crate::Origin::value_omitted), or as for
    /// [`publish`](Self::publish).
    pub fn republish(&self, record: &Record<E>) -> Result<Position>
    where
        E: Clone,
    {
        let mut message = Message::new(record.event().clone());
        message.key = record.key().map(|key| Key::from(key).into_owned());
        Ok(self.publish_message(message.headers(headers_to_republish(record)?))?)
    }

    /// As `publish`, for a handler of `bus`. Its publisher has been told `Ok`, so where it cannot
    /// wait for room it passes the cap, and fails only beyond the headroom.
    pub(crate) fn publish_from_bus(&self, message: Message<E>, bus: u64) -> Result<()> {
        if !self.waits() {
            return Ok(self.publish_message(message).map(drop)?);
        }
        let mut entry = [self.prepare(message)];
        let deadline = wait::deadline(self.log.state.limit_in_handler(Duration::MAX));
        let mut room = RoomWait::new(&self.log, &entry, Caller::Forwarder(bus), deadline);
        let span = self.log.current_span();
        loop {
            let headroom = match wait::block_on(room.turn()) {
                Err(TopicError::Full { .. }) => HEADROOM,
                waited => waited?,
            };
            match self.try_send(&mut entry, headroom, span.as_ref()) {
                Err(TopicError::Full { partition }) if headroom == 0 => room.refused(partition),
                sent => return sent,
            }
        }
    }

    fn publish_one(&self, message: Message<E>, limit: WaitLimit) -> Published<E> {
        let mut entry = self.prepare(message);
        let sent = self.send(slice::from_mut(&mut entry), limit);
        conclude(entry, sent)
    }

    fn prepare(&self, message: Message<E>) -> Outgoing<E> {
        let mut entry = self.route(
            &message.event,
            message.key,
            message.partition,
            message.headers,
        );
        entry.value = Some(Value::Own(message.event));
        entry
    }

    fn prepare_batch(&self, events: &mut Vec<E>) -> Vec<Outgoing<E>> {
        // Every key is taken before any event is, so that a panic in one loses nothing.
        let route = |event| self.route(event, None, None, Headers::new());
        let mut entries: Vec<_> = events.iter().map(route).collect();
        for (entry, event) in entries.iter_mut().zip(events.drain(..)) {
            entry.value = Some(Value::Own(event));
        }
        entries
    }

    /// An entry for the event, still without it.
    #[inline]
    fn route(
        &self,
        event: &E,
        key: Option<Key<'static>>,
        partition: Option<u32>,
        own: Headers,
    ) -> Outgoing<E> {
        let key = key.or_else(|| event.key().map(Key::into_owned));
        let choose = || self.partitioner.choose(&self.log.entry, key.as_ref());
        Outgoing {
            partition: partition.unwrap_or_else(choose),
            key,
            headers: match (self.headers.is_empty(), own.is_empty()) {
                (true, _) => own,
                (false, true) => self.headers.clone(),
                (false, false) => self.headers.iter().chain(own.iter()).collect(),
            },
            value: None,
            offset: None,
        }
    }

    fn send(&self, entries: &mut [Outgoing<E>], limit: WaitLimit) -> Result<()> {
        let span = self.log.current_span();
        let Some(limit) = limit else {
            return self.try_send(entries, 0, span.as_ref());
        };
        if self.log.entry.waitlists.is_empty() {
            match self.try_send(entries, 0, span.as_ref()) {
                Err(TopicError::Full { .. }) if self.waits() => {}
                sent => return sent,
            }
        }
        self.send_in_turn(entries, limit, span.as_ref())
    }

    /// Appends as far as the first entry whose partition does not exist, without waiting for room.
    fn try_send(
        &self,
        entries: &mut [Outgoing<E>],
        headroom: u64,
        span: Option<&Span>,
    ) -> Result<()> {
        let topic = &self.log.entry;
        let mut count = 0;
        let checked = entries
            .iter()
            .try_for_each(|entry| topic.check_partition(entry.partition).map(|()| count += 1));
        self.log
            .append_over(&mut entries[..count], headroom, span)
            .and(checked)
    }

    fn waits(&self) -> bool {
        self.log.entry.log.when_full() == WhenFull::Block
    }

    /// Each slice takes a new turn, so that a large batch does not keep other publishers waiting.
    #[cold]
    fn send_in_turn(
        &self,
        entries: &mut [Outgoing<E>],
        limit: Duration,
        span: Option<&Span>,
    ) -> Result<()> {
        let deadline = wait::deadline(self.log.state.limit_in_handler(limit));
        for slice in entries.chunks_mut(RETRY_SLICE) {
            let mut room = RoomWait::new(&self.log, slice, Caller::Thread, deadline);
            loop {
                let headroom = wait::block_on(room.turn())?;
                match self.try_send(slice, headroom, span) {
                    Err(TopicError::Full { partition }) if self.waits() && headroom == 0 => {
                        room.refused(partition)
                    }
                    sent => break sent?,
                }
            }
        }
        Ok(())
    }
}

#[inline]
fn position<E>(entry: &Outgoing<E>) -> Option<Position> {
    let (partition, offset) = (entry.partition, entry.offset?);
    Some(Position { partition, offset })
}

fn unsent<E>(entry: Outgoing<E>) -> Option<E> {
    match (entry.offset, entry.value) {
        (None, Some(Value::Own(event))) => Some(event),
        _ => None,
    }
}

#[inline]
fn conclude<E>(entry: Outgoing<E>, sent: Result<()>) -> Published<E> {
    position(&entry).ok_or_else(|| {
        let error = sent.expect_err("an entry with no offset has failed");
        let event = unsent(entry).expect("a store takes only what it acknowledges");
        TopicPublishError(Box::new((error, event)))
    })
}
