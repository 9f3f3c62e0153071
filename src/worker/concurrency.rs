//! Handling several keys at a time: the worker starts a task for each job, and limits their calls.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::Poll;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinSet;

use super::{Shared, Source, Stamp, WorkerStatus};
use crate::config::{self, ConfigError};

#[derive(Clone)]
pub(crate) struct Concurrency {
    /// How many calls may be under way.
    pub(crate) calls: usize,
    /// How many jobs may be begun and unfinished, those in a backoff included.
    pub(crate) jobs: usize,
    /// The id of the subscriber, to show as running, or 0.
    pub(crate) subscriber: u64,
}

/// A job's right to call the handler. A worker that makes one call at a time needs none.
#[derive(Default)]
pub(crate) struct Permit(Option<OwnedSemaphorePermit>);

impl Permit {
    /// Lets another key run during `pause`.
    pub(super) async fn released_during(&mut self, pause: impl Future<Output = ()>) {
        let calls = self.0.take().map(|permit| permit.semaphore().clone());
        pause.await;
        if let Some(calls) = calls {
            *self = Box::pin(Self::acquire(calls)).await;
        }
    }

    async fn acquire(calls: Arc<Semaphore>) -> Self {
        Self(calls.acquire_owned().await.ok())
    }
}

impl Concurrency {
    const MAX_CALLS: usize = 4096;

    /// A handler that `is_serial` takes batches or has `&mut self`.
    pub(crate) fn check(calls: usize, is_serial: bool) -> Result<(), ConfigError> {
        if is_serial {
            let problem =
                "`subscribe_batch_async` and `subscribe_listener` make one call at a time";
            return Err(ConfigError::new("concurrency", problem));
        }
        config::check("concurrency", calls, 1, Self::MAX_CALLS)
    }

    pub(super) async fn run<S: Source>(
        self,
        source: &mut S,
        shared: &Arc<Shared>,
        status: &WorkerStatus,
    ) {
        let calls = Arc::new(Semaphore::new(self.calls));
        let mut next_permit = pin!(None);
        let mut tasks = JoinSet::new();
        // When each unfinished job began, by its number.
        let (mut began, mut numbers) = (BTreeMap::new(), 0u64..);
        poll_fn(|cx| {
            while let Poll::Ready(Some(joined)) = tasks.poll_join_next(cx) {
                // A task is lost only with its runtime, which takes this worker too.
                let Ok((number, job)) = joined else {
                    return Poll::Ready(());
                };
                began.remove(&number);
                source.finish(job);
            }
            source.tend(cx);
            while tasks.len() < self.jobs {
                if next_permit.is_none() {
                    next_permit.set(Some(Permit::acquire(calls.clone())));
                }
                let acquire: Pin<&mut _> = next_permit.as_mut().as_pin_mut().expect("it is set");
                let Poll::Ready(mut permit) = acquire.poll(cx) else {
                    break;
                };
                next_permit.set(None);
                // With no job to be had, the permit goes back at once: a retry may need it.
                let mut job = match source.poll_next(cx, false) {
                    Poll::Ready(Some(job)) => job,
                    Poll::Ready(None) if tasks.is_empty() => return Poll::Ready(()),
                    _ => break,
                };
                let number = numbers.next().expect("it does not run out");
                began.insert(number, Stamp::now());
                let (shared, actors) = (shared.clone(), [status.actor, source.actor(&job)]);
                let task = async move {
                    {
                        let mut delivery = pin!(S::deliver(&mut job, &mut permit));
                        let delivery = pin!(poll_fn(|cx| {
                            let _roles = actors.map(|actor| actor.play());
                            delivery.as_mut().poll(cx)
                        }));
                        shared.run(delivery).await;
                    }
                    (number, job)
                };
                tasks.spawn(task);
            }
            let oldest = began.first_key_value().map(|(_, &since)| since);
            status.activity.show(self.subscriber, oldest);
            // The set wakes this worker only if it was polled since it last was empty.
            match tasks.poll_join_next(cx) {
                Poll::Ready(Some(Err(_))) => return Poll::Ready(()),
                Poll::Ready(Some(Ok((number, job)))) => {
                    began.remove(&number);
                    source.finish(job);
                    cx.waker().wake_by_ref();
                }
                _ => {}
            }
            Poll::Pending
        })
        .await;
    }
}
