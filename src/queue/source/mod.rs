//! A queue as a worker's `Source`: calling handlers on the spot, and making jobs of the rest.

mod latest;
mod take;

use std::mem;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use latest::BatchKeys;
use take::Found;
pub(super) use take::MAX_BATCH;

use super::record::Batch;
use super::{
    Caller, ErasedHandler, Item, Job, Operations, Queue, Reader, Reading, Recipients, Settings,
    Stopped, Store, discard_batch,
};
use crate::event::View;
use crate::runtime::wait::graph::Actor;
use crate::worker::{OrderKey, Permit, Shared, Source, Stamp, ThreadState, WorkerStatus};

/// One worker's end of a queue. If it is dropped early, what it had left is counted as dropped.
pub(crate) struct QueueSource {
    queue: Arc<Queue>,
    pub(crate) status: Arc<WorkerStatus>,
    /// `None` on a list.
    reader: Option<Arc<Reader>>,
    /// Copies from the queue, whose own may share a cache line with the lock that publishers take.
    shared: Arc<Shared>,
    settings: Settings,
    batch: Batch,
    /// Whether the batch's first record has been made a job, which is unfinished.
    first_is_a_job: bool,
    /// Whether the last batch was small, and yet more than a lone event.
    is_streaming: bool,
    /// When a list last got an event while it was empty, as of the last take. `None` if it was full.
    backlog_since: Option<Stamp>,
    /// For batches under `latest_per_key`.
    batch_keys: Option<Box<BatchKeys>>,
    /// A log's worker leaves it in `ReaderState::idle_handler` while it sleeps.
    handler: Recipients,
    /// Called if it is dropped before its queue has ended.
    pub(crate) on_abandon: Option<Box<dyn FnOnce() + Send>>,
}

/// A job, with what its source must know to finish it.
pub(crate) struct QueuedJob {
    job: Job,
    /// Whether its recipients count it as waiting for them.
    is_addressed: bool,
    /// Its key, if that is busy until it is finished.
    key: Option<OrderKey>,
    /// Where to show whom it is calling, unless several jobs run at a time.
    status: Option<Arc<WorkerStatus>>,
}

impl AsMut<Job> for QueuedJob {
    fn as_mut(&mut self) -> &mut Job {
        &mut self.job
    }
}

impl Drop for QueuedJob {
    fn drop(&mut self) {
        if self.is_addressed {
            self.job.item.recipients.count_addressed(false);
        }
    }
}

impl QueueSource {
    /// `reader` is what `Queue::attach` returned.
    pub(crate) fn new(queue: Arc<Queue>, reader: Option<Arc<Reader>>) -> Self {
        let status = queue.statuses(reader.as_ref()).pop();
        Self {
            status: status.expect("the queue is not a receiver's"),
            shared: queue.shared.clone(),
            settings: queue.settings,
            queue,
            reader,
            batch: Batch::new(),
            first_is_a_job: false,
            is_streaming: false,
            backlog_since: None,
            batch_keys: None,
            handler: Recipients::None,
            on_abandon: None,
        }
    }

    /// Calls the batch's handlers for as long as each delivery ends with that call. Returns false if
    /// the turn is over, and a job if a delivery needs more.
    #[inline(never)]
    #[expect(
        clippy::result_large_err,
        reason = "a box would cost each job an allocation"
    )]
    fn call_batch<const SHARES_THREAD: bool>(&mut self, waker: &Waker) -> Result<bool, QueuedJob> {
        let (status, batch, own) = (&*self.status, &mut self.batch, &self.handler);
        let (thread, activity) = (self.shared.thread(), &status.activity);
        let caller = &Caller {
            thread,
            activity,
            waker: Some(waker),
        };
        thread.set_epoch(batch.epoch());
        while batch.len() > 0 {
            let now = activity.begin();
            if SHARES_THREAD && status.turn_is_over(now) {
                return Ok(false);
            }
            // In a burst, the clock is read once for many events.
            let (before, unclocked) = (batch.len(), activity.claim_unclocked(batch.len() - 1));
            let stopped =
                match call_hot::<SHARES_THREAD>(batch, 1 + unclocked, own.only(), caller, status) {
                    Some(None) => return Ok(false),
                    Some(stopped) => stopped,
                    None if batch.len() < before => continue,
                    None => {
                        match call_items::<SHARES_THREAD>(batch, 1 + unclocked, own, caller, status)
                        {
                            ControlFlow::Continue(()) => continue,
                            ControlFlow::Break(stopped) => stopped,
                        }
                    }
                };
            return Err(self.job_from_first_record(stopped));
        }
        Ok(true)
    }

    /// Makes a job of the batch's first record, which stays there until the job is finished.
    #[inline(never)]
    fn job_from_first_record(&mut self, stopped: Option<Stopped>) -> QueuedJob {
        let record = self.batch.first().expect("a delivery has stopped at it");
        let (mut item, epoch) = (record.to_item(), self.batch.epoch());
        let is_addressed = record.contents().2.is_some() && !item.recipients.is_empty();
        if item.recipients.is_empty() {
            item.recipients = self.handler.clone();
        }
        self.first_is_a_job = true;
        QueuedJob {
            job: match stopped {
                Some(stopped) => Job::resume(item, epoch, stopped),
                None => Job::new(item, epoch),
            },
            is_addressed,
            key: None,
            status: Some(self.status.clone()),
        }
    }

    /// Makes a job of an item. Returns it, unless its deliveries could be ended on the spot.
    fn begin(&mut self, mut item: Item, key: Option<OrderKey>, waker: &Waker) -> Option<QueuedJob> {
        let is_addressed = !item.recipients.is_empty();
        if !is_addressed {
            item.recipients = mem::take(&mut self.handler);
        }
        let (thread, status) = (self.shared.thread(), &self.status);
        let epoch = item.epoch.as_ref().map_or(0, |epoch| epoch.id);
        thread.set_epoch(epoch);
        status.begin_events(1);
        let mut job = Job::new(item, epoch);
        let is_over = match self.settings.reading {
            Reading::ByKey => false,
            Reading::Batches => screen(&mut job),
            _ => {
                status.activity.begin();
                job.call_ready(Caller {
                    thread,
                    activity: &status.activity,
                    waker: Some(waker),
                })
            }
        };
        let queued = QueuedJob {
            status: (!is_over && key.is_none()).then(|| status.clone()),
            job,
            is_addressed,
            key,
        };
        if is_over {
            self.finish(queued);
            return None;
        }
        Some(queued)
    }

    fn rest(&self, thread: &ThreadState) {
        thread.set_epoch(0);
        if self.settings.reading != Reading::ByKey {
            self.status.activity.rest();
        }
    }
}

/// Delivers up to `max` records, each with one call. It stops at one that needs more, with its result,
/// or with `None` at the end of the turn.
#[inline(always)]
fn call_hot<const SHARES_THREAD: bool>(
    batch: &mut Batch,
    max: usize,
    own: Option<&ErasedHandler>,
    caller: &Caller<'_>,
    status: &WorkerStatus,
) -> Option<Option<Stopped>> {
    let deliver = |event: View<'_>, handler: &ErasedHandler| {
        if SHARES_THREAD {
            if status.turn_is_over(None) {
                return ControlFlow::Break(None);
            }
            status.begin_events(1);
        }
        let result = handler.call(event, None, &status.activity);
        match caller.count(handler, result) {
            None => ControlFlow::Continue(()),
            Some(result) => ControlFlow::Break(Some((0, result))),
        }
    };
    let passed = || {
        status.finished.add(1);
        status.activity.begin_unclocked();
    };
    // Two copies of the loop, each without the other's steps.
    match own {
        Some(own) => batch.pop_while(max, Some(own), deliver, passed),
        None => batch.pop_while(max, None, deliver, passed),
    }
}

/// Delivers up to `max` records that the hot loop does not take. It stops at one that needs a job: with
/// the result of its handler's call or, if it has a context, before any call.
#[inline(never)]
fn call_items<const SHARES_THREAD: bool>(
    batch: &mut Batch,
    max: usize,
    own: &Recipients,
    caller: &Caller<'_>,
    status: &WorkerStatus,
) -> ControlFlow<Option<Stopped>> {
    for _ in 0..max {
        let Some(record) = batch
            .first()
            .filter(|record| !(record.is_hot() || (SHARES_THREAD && status.turn_is_over(None))))
        else {
            break;
        };
        status.begin_events(1);
        let (event, named, item) = record.contents();
        if let Some(item) = item {
            caller.call_item(named.or(own), item)?;
            named.count_addressed(false);
        } else if let stopped @ Some(_) = caller.call_each(named.or(own), event, None) {
            return ControlFlow::Break(stopped);
        }
        batch.pop(true);
        status.finished.add(1);
        caller.activity.begin_unclocked();
    }
    ControlFlow::Continue(())
}

/// Ends the job of a batch handler that is not to get the event, and says whether it did.
fn screen(job: &mut Job) -> bool {
    let handler = job.item.recipients.first();
    let ending = handler.and_then(|handler| handler.screen(&job.item));
    ending.map(|ending| job.end(&ending)).is_some()
}

impl Source for QueueSource {
    type Job = QueuedJob;

    fn poll_next(&mut self, cx: &mut Context<'_>, is_filling: bool) -> Poll<Option<QueuedJob>> {
        loop {
            let goes_on = match (self.batch.len(), self.status.has_own_thread()) {
                (0, _) => Ok(true),
                (_, true) => self.call_batch::<false>(cx.waker()),
                (_, false) => self.call_batch::<true>(cx.waker()),
            };
            let goes_on = match goes_on {
                Ok(goes_on) => goes_on,
                Err(job) => return Poll::Ready(Some(job)),
            };
            self.rest(self.shared.thread());
            let found = match self.reader {
                _ if !goes_on => Found::TurnOver,
                Some(_) => self.take_from_log(cx.waker()),
                None => self.take_from_list(cx.waker(), is_filling),
            };
            match found {
                Found::Records => {}
                Found::Item(item, key) => {
                    if let Some(job) = self.begin(item, key, cx.waker()) {
                        return Poll::Ready(Some(job));
                    }
                }
                Found::TurnOver => {
                    cx.waker().wake_by_ref();
                    return Poll::Pending;
                }
                Found::Nothing => return Poll::Pending,
                Found::Ended => {
                    self.on_abandon = None;
                    return Poll::Ready(None);
                }
            }
        }
    }

    async fn deliver(queued: &mut QueuedJob, permit: &mut Permit) {
        let calling = |subscriber| _ = queued.status.as_ref().map(|s| s.activity.call(subscriber));
        queued.job.run(calling, permit).await;
    }

    async fn deliver_batch(jobs: &mut [QueuedJob]) {
        let first = jobs
            .first()
            .map(|first| (&first.status, &first.job.item.recipients));
        if let Some((Some(status), Recipients::One(handler))) = first {
            status.activity.begin();
            status.activity.call(handler.id());
        }
        Job::run_batch(jobs).await;
    }

    fn add_to_batch(&mut self, jobs: &mut Vec<QueuedJob>, job: QueuedJob) {
        match self.settings.keeps_latest {
            true => self.add_latest(jobs, job),
            false => jobs.push(job),
        }
    }

    fn age(&self, _: &QueuedJob) -> Duration {
        self.backlog_since.map_or(Duration::ZERO, Stamp::elapsed)
    }

    fn finish(&mut self, mut queued: QueuedJob) {
        // The event's destructor may publish, and a flush waits for that too.
        self.shared.thread().set_epoch(queued.job.epoch);
        let key = queued.key.take();
        match &self.reader {
            Some(_) if mem::take(&mut self.first_is_a_job) => {
                drop(queued);
                self.batch.pop(true);
                self.status.finished.add(1);
            }
            Some(_) => {}
            None => {
                if let Store::List(list) = &mut self.queue.state.lock().store {
                    list.in_flight -= 1;
                    key.into_iter().for_each(|key| list.end_key(key));
                }
            }
        }
    }

    fn is_awaited(&mut self, queued: &QueuedJob) -> bool {
        let epochs = self.queue.epochs();
        epochs.is_some_and(|epochs| queued.job.epoch < epochs.current_id())
    }

    fn actor(&self, queued: &QueuedJob) -> Actor {
        let worker = self.status.actor;
        queued
            .key
            .as_ref()
            .map_or(worker, |key| worker.for_key(key))
    }
}

impl Drop for QueueSource {
    fn drop(&mut self) {
        if let Some(on_abandon) = self.on_abandon.take() {
            on_abandon();
        }
        let (queue, reader) = (&self.queue, self.reader.as_ref());
        queue.close(reader);
        queue.shared.inside(|| {
            if self.first_is_a_job {
                // Its job has accounted for it.
                self.batch.pop(false);
            }
            discard_batch(&mut self.batch, &self.handler);
            self.status.activity.rest();
            queue.discard(reader);
            queue.locked(|state, after| match (&mut state.store, reader) {
                (Store::Log(log), Some(reader)) => log.remove(reader, after),
                (Store::List(list), _) => list.in_flight = 0,
                _ => {}
            });
            self.handler = Recipients::None;
        });
    }
}
