//! Calling a handler, and calling it again, until a delivery has succeeded or failed for good.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::Poll;

use super::call::Running;
use super::{Attempt, CallResult, Count, Ending, Layers, Permit, Subscriber, Tracker};
use crate::event::Event;
use crate::runtime::time::Instant;
use crate::runtime::{unwind, wait};

/// What one run of attempts is for.
pub(crate) struct Delivery<'a> {
    /// The middleware that surrounds each call, and the event to show it.
    pub(crate) layers: Option<(&'a Layers, &'a dyn Event)>,
    /// Where a responder's reply goes.
    pub(crate) tracker: Option<&'a Tracker>,
    /// How many events each call is given.
    pub(crate) events: u64,
    pub(crate) permit: &'a mut Permit,
    /// If this is ready during a backoff, the delivery ends as `Aborted`.
    pub(crate) interrupt: Option<Pin<&'a mut (dyn Future<Output = ()> + Send + 'a)>>,
}

#[derive(PartialEq, Eq)]
enum Backoff {
    Over,
    Interrupted,
    /// There is no further attempt, or nobody left to wait for it.
    GivenUp,
}

impl Subscriber {
    /// Makes attempts until one settles the delivery. `first` is the first, if that has been made.
    ///
    /// The caller passes the result to [`end`](Self::end).
    pub(crate) async fn attempt(
        &self,
        mut delivery: Delivery<'_>,
        mut first: Option<CallResult>,
        mut call: impl FnMut() -> CallResult,
    ) -> Ending {
        let layers = delivery.layers.map(|(layers, _)| layers);
        let mut attempts = 0;
        loop {
            attempts += 1;
            let began = layers.map(|_| Instant::now());
            let mut result = match first.take() {
                Some(result) => result,
                None if self.aborted.is_open() => CallResult::Aborted,
                None => Layers::around(layers, &mut call).unwrap_or_else(CallResult::Failed),
            };
            if let CallResult::Running(future) = result {
                result = self.finish(future, layers, delivery.tracker).await;
            }
            let observe = |error| {
                if let (Some((layers, event)), Some(began)) = (delivery.layers, began) {
                    let attempt = Attempt::new(event, &self.name, attempts, began.elapsed(), error);
                    layers.after_attempt(&attempt);
                }
            };
            let (error, may_retry) = match result {
                CallResult::Done | CallResult::Consumed => {
                    observe(None);
                    return match result {
                        CallResult::Done => Ending::Delivered,
                        _ => Ending::Consumed,
                    };
                }
                CallResult::Skipped => return Ending::Skipped,
                CallResult::Aborted | CallResult::Running(_) => return Ending::Aborted,
                CallResult::Failed(error) => (error, true),
                CallResult::Refused(error) => (error, false),
            };
            observe(Some(&error));
            let retries = may_retry && self.retry().allows_another(attempts, &error);
            let backoff = match retries {
                true => self.back_off(attempts, &mut delivery).await,
                false => Backoff::GivenUp,
            };
            if backoff == Backoff::GivenUp {
                let error = Arc::new(error);
                return Ending::Failed { error, attempts };
            }
            unwind::discard(error);
            if backoff == Backoff::Interrupted || self.aborted.is_open() {
                return Ending::Aborted;
            }
            self.count(Count::Retried, delivery.events);
        }
    }

    async fn back_off(&self, failures: u32, delivery: &mut Delivery<'_>) -> Backoff {
        let retry = self.retry();
        let pause = retry.clock.sleep(Some(retry.pause(failures)));
        let tracker = delivery.tracker;
        let is_unwanted = || tracker.is_some_and(|tracker| tracker.has_given_up_on(self.id));
        let pause = delivery.permit.released_during(pause);
        let mut pause = pin!(wait::unless(self.aborted.opened(), pause));
        poll_fn(|cx| {
            if is_unwanted() {
                Poll::Ready(Backoff::GivenUp)
            } else if pause.as_mut().poll(cx).is_ready() {
                Poll::Ready(Backoff::Over)
            } else if self.shared.thread().is_hurried() {
                Poll::Ready(Backoff::GivenUp)
            } else {
                let interrupt = delivery.interrupt.as_mut().map(|it| it.as_mut().poll(cx));
                interrupt.map_or(Poll::Pending, |polled| {
                    polled.map(|()| Backoff::Interrupted)
                })
            }
        })
        .await
    }

    /// Polls an async call to its end, its timeout or an abort.
    async fn finish(
        &self,
        mut future: Running,
        layers: Option<&Layers>,
        tracker: Option<&Tracker>,
    ) -> CallResult {
        let polled = poll_fn(|cx| {
            let poll = Layers::around(layers, &mut || future.poll(cx, tracker));
            poll.unwrap_or_else(|panic| Poll::Ready(CallResult::Failed(panic)))
        });
        let retry = self.retry();
        let timed = wait::unless(retry.clock.sleep(retry.timeout), polled);
        match wait::unless(self.aborted.opened(), timed).await {
            Some(Some(ended)) => ended,
            Some(None) => {
                let limit = retry.timeout.unwrap_or_default();
                let text = format!("timed out after {limit:?}");
                CallResult::Failed(std::io::Error::new(std::io::ErrorKind::TimedOut, text).into())
            }
            None => CallResult::Aborted,
        }
    }
}
