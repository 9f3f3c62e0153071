//! Publishing from a task.

use std::time::Duration;

use super::room::{Caller, RoomWait};
use super::{Published, RETRY_SLICE, conclude, position, unsent};
use crate::event::Event;
use crate::runtime::wait;
use crate::store::{Outgoing, Position, Result, TopicError};
use crate::topic::offload::Offloaded;
use crate::topic::{Message, Topic};

impl<E: Event> Topic<E> {
    /// As [`publish`](Self::publish), without blocking the task's thread. It needs no particular
    /// runtime.
    ///
    /// # Errors
    /// As for `publish`.
    ///
    /// # Cancel safety
    /// In memory, dropping the future unfinished publishes nothing. On disk and on Kafka the write
    /// runs on a pool for blocking work, Tokio's if there is one, and once begun it goes on.
    pub async fn publish_async(&self, event: E) -> Published<E> {
        self.publish_message_async(Message::new(event)).await
    }

    /// As [`publish_async`](Self::publish_async), with the message's key, partition and headers.
    ///
    /// # Errors
    /// [`TopicError::PartitionOutOfRange`], or as for [`publish`](Self::publish).
    ///
    /// # Cancel safety
    /// As for `publish_async`.
    pub async fn publish_message_async(&self, message: Message<E>) -> Published<E> {
        wait::cooperate().await;
        let mut entries = Offloaded::new([self.prepare(message)]);
        let sent = self.send_async(&mut entries).await;
        let [entry] = entries.into_inner();
        conclude(entry, sent)
    }

    /// As [`publish_batch`](Self::publish_batch), without blocking the task's thread.
    ///
    /// # Errors
    /// As for `publish_batch`.
    ///
    /// # Cancel safety
    /// Dropping the future leaves in `events`, in order, those that were not published. A write that
    /// is under way on disk or on Kafka goes on with all of them, and nobody hears how it ends. If the
    /// topic can refuse some of them for lack of room, the drop waits for that one write instead.
    pub async fn publish_batch_async(&self, events: &mut Vec<E>) -> Result<Vec<Position>> {
        wait::cooperate().await;
        let mut batch = BorrowedBatch {
            entries: Offloaded::new(self.prepare_batch(events)),
            events,
            may_be_full: self.waits(),
        };
        self.send_async(&mut batch.entries).await?;
        Ok(batch.entries.get().iter().filter_map(position).collect())
    }

    async fn send_async<B>(&self, entries: &mut Offloaded<B>) -> Result<()>
    where
        B: AsMut<[Outgoing<E>]> + Send + 'static,
    {
        let count = entries.get().as_mut().len();
        if self.log.entry.waitlists.is_empty() {
            match self.try_send_async(entries, 0..count, 0).await {
                Err(TopicError::Full { .. }) if self.waits() => {}
                sent => return sent,
            }
        }
        let deadline = wait::deadline(self.log.state.limit_in_handler(Duration::MAX));
        for from in (0..count).step_by(RETRY_SLICE) {
            let slice = from..count.min(from + RETRY_SLICE);
            let waiting = &entries.get().as_mut()[slice.clone()];
            let mut room = RoomWait::new(&self.log, waiting, Caller::Task, deadline);
            loop {
                let headroom = room.turn().await?;
                match self.try_send_async(entries, slice.clone(), headroom).await {
                    Err(TopicError::Full { partition }) if self.waits() && headroom == 0 => {
                        room.refused(partition)
                    }
                    sent => break sent?,
                }
            }
        }
        Ok(())
    }

    async fn try_send_async<B>(
        &self,
        entries: &mut Offloaded<B>,
        slice: std::ops::Range<usize>,
        headroom: u64,
    ) -> Result<()>
    where
        B: AsMut<[Outgoing<E>]> + Send + 'static,
    {
        let span = self.log.current_span();
        let Some(broker) = self.log.blocking() else {
            return self.try_send(&mut entries.get().as_mut()[slice], headroom, span.as_ref());
        };
        let topic = self.clone();
        let send = move |entries: &mut B| {
            topic.try_send(&mut entries.as_mut()[slice], headroom, span.as_ref())
        };
        entries.call(Some(broker), send).await
    }
}

/// Hands the unpublished events back, however the publish ends.
struct BorrowedBatch<'a, E> {
    entries: Offloaded<Vec<Outgoing<E>>>,
    events: &'a mut Vec<E>,
    may_be_full: bool,
}

impl<E> Drop for BorrowedBatch<'_, E> {
    fn drop(&mut self) {
        let entries = match self.may_be_full {
            true => Some(self.entries.get()),
            false => self.entries.try_get(),
        };
        if let Some(entries) = entries {
            self.events.extend(entries.drain(..).filter_map(unsent));
        }
    }
}
