//! An event in the form that can go anywhere, and the job of delivering it when that may have to wait.

use std::pin::pin;
use std::sync::Arc;

use tracing::Span;

use super::{Caller, Epoch, EventRef, Recipients, Stopped};
use crate::worker::{CallResult, Ending, EventContext, Layers, Permit, Tracker};

/// An event with all that may travel beside it.
///
/// Fields drop in order: a receipt and a flush also wait for the event's destructor.
#[derive(Clone)]
pub(crate) struct Item {
    pub(crate) event: EventRef,
    pub(crate) context: Option<Arc<EventContext>>,
    /// Empty in a queue whose readers have their own handlers.
    pub(crate) recipients: Recipients,
    /// Set where no queue tells a flush of it.
    pub(crate) epoch: Option<Arc<Epoch>>,
}

impl Item {
    #[inline(always)]
    pub(crate) fn new(
        event: EventRef,
        context: Option<Arc<EventContext>>,
        recipients: Recipients,
    ) -> Self {
        Self {
            event,
            context,
            recipients,
            epoch: None,
        }
    }

    pub(crate) fn layers(&self) -> Option<&Arc<Layers>> {
        self.context.as_ref()?.layers.as_ref()
    }

    #[inline]
    pub(crate) fn tracker(&self) -> Option<&Tracker> {
        self.context.as_ref()?.tracker.as_deref()
    }

    pub(super) fn span(&self) -> Option<&Span> {
        self.context.as_ref()?.span.as_ref()
    }
}

/// The deliveries of one item. Those that are left when it is dropped are counted as dropped.
pub(crate) struct Job {
    pub(crate) item: Item,
    /// How many of the recipients are done with.
    done: usize,
    /// The first attempt of the next recipient, if that has been made.
    first: Option<CallResult>,
    /// The span of that delivery, if the attempt was made in one.
    pub(crate) span: Option<Box<Span>>,
    /// The flush epoch that the handlers' follow-up events inherit, or 0.
    pub(crate) epoch: u64,
}

impl Job {
    #[inline]
    pub(crate) fn new(item: Item, epoch: u64) -> Self {
        Self {
            item,
            done: 0,
            first: None,
            span: None,
            epoch,
        }
    }

    /// A job that goes on where a `Caller` has stopped.
    pub(crate) fn resume(item: Item, epoch: u64, (done, result): Stopped) -> Self {
        let mut job = Self::new(item, epoch);
        (job.done, job.first) = (done, Some(result));
        job
    }

    /// Makes the deliveries that need only a call. Returns true if that was all of them.
    #[inline]
    pub(crate) fn call_ready(&mut self, caller: Caller<'_>) -> bool {
        let item = &self.item;
        if item.context.is_some() || self.first.is_some() {
            return item.recipients.is_empty();
        }
        (self.done, self.first) =
            match caller.call_each(&item.recipients, item.event.view(), Some(item)) {
                Some((done, result)) => (done, Some(result)),
                None => (item.recipients.len(), None),
            };
        self.first.is_none()
    }

    /// Sees every delivery through. `calling` is told the id of each subscriber in turn.
    pub(crate) async fn run(&mut self, calling: impl Fn(u64) + Send + Sync, permit: &mut Permit) {
        let Self {
            item,
            done,
            first,
            span,
            epoch,
        } = self;
        let Some(shared) = item.recipients.first().map(|any| &any.subscriber.shared) else {
            return;
        };
        let deliveries = pin!(async {
            shared.thread().set_epoch(*epoch);
            let mut is_consumed = false;
            for handler in item.recipients.iter().skip(*done) {
                if is_consumed {
                    handler.end(item, Ending::Skipped);
                } else {
                    calling(handler.id());
                    is_consumed = handler
                        .deliver(item, first.take(), span.take(), permit)
                        .await;
                }
                *done += 1;
            }
        });
        shared.run(deliveries).await;
    }

    /// Delivers jobs that are all for one batch handler, with one call in each attempt.
    pub(super) async fn run_batch<J: AsMut<Self> + Send>(jobs: &mut [J]) {
        let jobs = jobs.iter_mut().map(AsMut::as_mut);
        let parts = jobs.map(|job| (&job.item, (&mut job.done, job.epoch)));
        let (items, progress): (Vec<_>, Vec<_>) = parts.unzip();
        let Some(Recipients::One(handler)) = items.first().map(|item| &item.recipients) else {
            return;
        };
        let oldest = progress.iter().map(|(_, epoch)| *epoch).min();
        let deliveries = pin!(async {
            let thread = handler.subscriber.shared.thread();
            thread.set_epoch(oldest.unwrap_or(0));
            let ended = || progress.into_iter().for_each(|(done, _)| *done = 1);
            handler.deliver_batch(items.iter().copied(), ended).await;
        });
        handler.subscriber.shared.run(deliveries).await;
    }

    /// Ends every delivery that is left in this way, with no call.
    pub(crate) fn end(&mut self, ending: &Ending) {
        for handler in self.item.recipients.iter().skip(self.done) {
            handler.end(&self.item, ending.clone());
        }
        self.done = self.item.recipients.len();
    }
}

impl Drop for Job {
    #[inline]
    fn drop(&mut self) {
        if self.done < self.item.recipients.len() {
            self.end(&Ending::Aborted);
        }
    }
}
