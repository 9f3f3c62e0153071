//! What the bus does to a queue when it publishes the general way, cancels, flushes or shuts down.
//!
//! The bus calls these through a trait object, which only `Queue::new` makes. So a program that
//! makes no queue does not link them, and `.ci/instructions` checks that.

use std::sync::Arc;

use smallvec::SmallVec;

use super::list::ListReader;
use super::log::Log;
use super::record::{Batch, Header};
use super::{
    AfterUnlock, Destination, Epoch, Item, Job, NoRoom, NotAdmitted, Queue, Reader, Recipients,
    Reservation, RoomRequest, Store,
};
use crate::event::Kind;
use crate::runtime::wait::{self, Latch};
use crate::worker::{Count, Ending, OrderKey, WorkerStatus};

pub(crate) trait Operations {
    /// Locks the queues of `destinations`, if each has a place or can do without. This and `commit`
    /// may be called on any of them.
    fn reserve<'a>(
        &self,
        reservation: &mut Reservation<'a>,
        destinations: &'a [Destination<'a>],
        kind: &Kind,
        key: Option<&OrderKey>,
        request: &RoomRequest,
    ) -> Result<(), NotAdmitted<'a>>;

    /// Queues the item in all that `reserve` has locked, for a thread in `epoch`, and unlocks.
    /// Returns the deliveries made, dropped ones included.
    fn commit(
        &self,
        reservation: &mut Reservation<'_>,
        item: Item,
        key: Option<&OrderKey>,
        epoch: u64,
    ) -> usize;

    /// `RoomRequest::wait`, on this thread. `this` is the queue itself.
    fn block_for_room(
        &self,
        this: &Arc<Queue>,
        request: &mut RoomRequest,
        draining: &Latch,
    ) -> Result<(), NoRoom>;

    /// Gives up a waiting publisher's turn or its place, so that the next gets it.
    fn leave_wait_list(&self, ticket: u64);

    /// See `Tail::header`. The queue is a log.
    fn header(&self, kind: &'static Kind, is_pointer: bool, named: Recipients) -> Arc<Header>;

    /// The reader, or all of them, gets no later event. It may be called again.
    fn close(&self, reader: Option<&Arc<Reader>>);

    /// Drops what a closed reader, or each of them, has not taken, and counts it.
    fn discard(&self, reader: Option<&Arc<Reader>>);

    /// Has the queue hold `epoch`, which a flush has just ended, until its events so far are finished.
    fn mark(&self, epoch: &Arc<Epoch>);

    /// Queues an item that names its recipient, whatever the policy, unless `limit` are waiting.
    /// In a log it goes to that reader alone, ahead of the records.
    fn push_extra(
        &self,
        reader: Option<&Arc<Reader>>,
        item: Item,
        key: Option<&OrderKey>,
        limit: usize,
    ) -> Result<AfterUnlock, (Item, NotAdmitted<'_>)>;

    /// Unfinished events that do not name their recipients, for the reader or the list's handler.
    fn unfinished(&self, reader: Option<&Arc<Reader>>) -> u64;

    /// On a shard, each handler list that has unfinished records, and how many. Events that came as
    /// items are not among them: their recipients count those.
    fn unfinished_by_list(&self) -> Vec<(Recipients, u64)>;

    /// The reader's worker, or all the queue's.
    fn statuses(&self, reader: Option<&Arc<Reader>>) -> Vec<Arc<WorkerStatus>>;
}

impl Operations for Queue {
    fn reserve<'a>(
        &self,
        reservation: &mut Reservation<'a>,
        destinations: &'a [Destination<'a>],
        kind: &Kind,
        key: Option<&OrderKey>,
        request: &RoomRequest,
    ) -> Result<(), NotAdmitted<'a>> {
        reservation.reserve(destinations, kind, key, request)
    }

    fn commit(
        &self,
        reservation: &mut Reservation<'_>,
        item: Item,
        key: Option<&OrderKey>,
        epoch: u64,
    ) -> usize {
        reservation.commit(item, key, epoch)
    }

    fn block_for_room(
        &self,
        this: &Arc<Queue>,
        request: &mut RoomRequest,
        draining: &Latch,
    ) -> Result<(), NoRoom> {
        wait::block_on(request.wait(this, draining))
    }

    fn leave_wait_list(&self, ticket: u64) {
        Queue::leave_wait_list(self, ticket);
    }

    fn header(&self, kind: &'static Kind, is_pointer: bool, named: Recipients) -> Arc<Header> {
        let Store::Log(log) = &mut self.state.lock().store else {
            unreachable!("the caller has asked `Writers::is_possible`");
        };
        log.tail.header(kind, is_pointer, named)
    }

    fn close(&self, reader: Option<&Arc<Reader>>) {
        self.locked(|state, after| {
            match &mut state.store {
                Store::Log(log) => {
                    for reader in chosen(log, reader) {
                        log.close(&reader, after);
                    }
                }
                Store::List(list) => {
                    list.is_open = false;
                    after.rest().epochs.extend(list.epoch.take());
                    if list.len() == 0 {
                        after
                            .rest()
                            .handlers
                            .push(std::mem::take(&mut list.handler));
                    }
                    list.wake(after);
                }
            }
            self.grant_room(state, after);
        });
    }

    fn discard(&self, reader: Option<&Arc<Reader>>) {
        let (mut backlogs, mut items, mut handler) = (Vec::new(), Vec::new(), Recipients::None);
        match &mut self.state.lock().store {
            Store::Log(log) => {
                let readers = chosen(log, reader).into_iter();
                backlogs.extend(readers.filter_map(|reader| reader.state.lock().take_backlog()));
            }
            Store::List(list) if list.is_open => {}
            Store::List(list) => {
                items.extend(std::iter::from_fn(|| list.pop_oldest()));
                handler = std::mem::take(&mut list.handler);
            }
        }
        self.shared.inside(|| {
            for item in items {
                end_unhandled(item, &handler, &Ending::Aborted);
            }
            for backlog in &mut backlogs {
                for item in backlog.extra_items.drain(..) {
                    end_unhandled(item, &backlog.handler, &Ending::Aborted);
                }
                let (mut batch, mut cursor) = (Batch::new(), backlog.cursor.take());
                while cursor
                    .as_mut()
                    .is_some_and(|c| c.take(&mut batch, usize::MAX) > 0)
                {
                    discard_batch(&mut batch, &backlog.handler);
                }
            }
            self.locked(|state, after| match &mut state.store {
                Store::Log(log) => drop(log.tail.sweep(&mut after.rest().headers)),
                Store::List(list) => list.wake(after),
            });
        });
    }

    fn mark(&self, epoch: &Arc<Epoch>) {
        self.locked(|state, after| match &mut state.store {
            Store::Log(log) => log.mark(epoch),
            Store::List(list) => {
                after.rest().epochs.extend(list.epoch.take());
                if list.in_flight > 0 {
                    // A batch that lingers must go now.
                    list.wake(after);
                }
            }
        });
    }

    fn push_extra(
        &self,
        reader: Option<&Arc<Reader>>,
        mut item: Item,
        key: Option<&OrderKey>,
        limit: usize,
    ) -> Result<AfterUnlock, (Item, NotAdmitted<'_>)> {
        let epoch = self.shared.thread().epoch();
        let (mut after, mut state) = (AfterUnlock::default(), self.state.lock());
        match &mut state.store {
            Store::Log(log) => {
                let Some(reader) = chosen(log, reader).pop() else {
                    return Err((item, NotAdmitted::Stale));
                };
                let mut reader_state = reader.state.lock();
                if reader_state.is_closed() {
                    return Err((item, NotAdmitted::Stale));
                } else if reader_state.extra_items.len() >= limit {
                    return Err((item, NotAdmitted::AtLimit));
                }
                item.epoch = self.epochs().map(|epochs| epochs.hold(epoch));
                item.recipients.count_addressed(true);
                reader_state.extra_items.push_back(item);
                log.call(&reader, &mut after);
            }
            Store::List(list) if !list.is_open => return Err((item, NotAdmitted::Stale)),
            Store::List(list) if list.len() >= limit => return Err((item, NotAdmitted::AtLimit)),
            Store::List(list) => {
                item.epoch = self.epochs().map(|epochs| list.hold(epoch, epochs));
                if self.settings.is_shard {
                    item.recipients.count_addressed(true);
                } else {
                    // The list has the same handler, so this drops none.
                    item.recipients = Recipients::None;
                }
                list.push(item, key, &mut after);
            }
        }
        self.shared.thread().add(Count::Accepted, 1);
        Ok(after)
    }

    fn unfinished(&self, reader: Option<&Arc<Reader>>) -> u64 {
        match (&self.state.lock().store, reader) {
            _ if self.settings.is_shard => 0,
            (Store::Log(log), Some(reader)) => log.unfinished(reader),
            (Store::Log(_), None) => 0,
            (Store::List(list), _) => list.len() as u64 + u64::from(list.in_flight),
        }
    }

    fn unfinished_by_list(&self) -> Vec<(Recipients, u64)> {
        let Store::Log(log) = &self.state.lock().store else {
            return Vec::new();
        };
        let counts = log
            .tail
            .headers()
            .map(|header| (header, header.unfinished()));
        let counts = counts.filter(|(_, count)| *count > 0);
        counts
            .map(|(header, count)| (header.recipients().clone(), count))
            .collect()
    }

    fn statuses(&self, reader: Option<&Arc<Reader>>) -> Vec<Arc<WorkerStatus>> {
        match &self.state.lock().store {
            Store::Log(log) => chosen(log, reader)
                .iter()
                .map(|r| r.status.clone())
                .collect(),
            Store::List(list) => match &list.reader {
                ListReader::Worker(status) => vec![status.clone()],
                ListReader::Receiver(_) => Vec::new(),
            },
        }
    }
}

fn chosen(log: &Log, reader: Option<&Arc<Reader>>) -> SmallVec<[Arc<Reader>; 1]> {
    match reader {
        Some(reader) => [reader.clone()].into(),
        None => log.readers().cloned().collect(),
    }
}

/// Ends the deliveries of an item that has left its queue unhandled. `handler` is the queue's own.
fn end_unhandled(mut item: Item, handler: &Recipients, ending: &Ending) {
    item.recipients.count_addressed(false);
    if item.recipients.is_empty() {
        item.recipients = handler.clone();
    }
    Job::new(item, 0).end(ending);
}

pub(super) fn discard_batch(batch: &mut Batch, handler: &Recipients) {
    while let Some(record) = batch.first() {
        let (item, is_addressed) = (record.to_item(), record.contents().2.is_some());
        if !is_addressed {
            // A header's recipients were never counted as addressed, so this undoes what follows.
            item.recipients.count_addressed(true);
        }
        end_unhandled(item, handler, &Ending::Aborted);
        batch.pop(false);
    }
}
