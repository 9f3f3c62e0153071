//! Events that get an answer.

use std::any::Any;
use std::fmt;
use std::future::poll_fn;
use std::mem::ManuallyDrop;
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use super::core::Core;
use super::publish::{Publish, Purpose, Refusal};
use super::routing::Role;
use super::subscribe::Form;
use super::{PublishErrorKind, SubscribeError, SubscriptionBuilder};
use crate::event::Event;
use crate::queue::{Item, WaitMode};
use crate::runtime::{unwind, wait};
use crate::worker::{CallResult, Subscription, Tracker};

/// An event that one subscriber, its responder, answers.
///
/// ```
/// use std::time::Duration;
/// use typebus::{Event, EventBus, Request};
///
/// struct GetPrice(&'static str);
/// impl Event for GetPrice {}
/// impl Request for GetPrice {
///     type Reply = u64;
/// }
///
/// let bus = EventBus::new();
/// let _prices = bus.on::<GetPrice>().respond(|question| Ok(question.0.len() as u64))?;
/// assert_eq!(bus.request(GetPrice("apple"), Duration::from_secs(1))?, 5);
/// # anyhow::Ok(())
/// ```
///
/// Taps and ordinary subscribers hear a request as they hear any event. If one is published with
/// `publish`, its responder is called too, and the reply is dropped.
pub trait Request: Event {
    /// What the responder returns.
    type Reply: Send + 'static;
}

/// Why a request got no reply.
#[derive(Debug)]
#[non_exhaustive]
pub enum RequestError {
    /// Nobody responds to its type or its key. It was not published.
    NoResponder,
    /// The responder returned this error, or panicked, in its last attempt.
    Failed(anyhow::Error),
    /// It never reached the responder: a drop policy, a filter, an abort or a shutdown was in the
    /// way, or a newer request replaced it under `latest_per_key`.
    Dropped,
    /// The time ran out. The responder may still get the request.
    Timeout,
    /// The responder needs the calling thread, or waits for the handler that asks. It was not published.
    WouldDeadlock,
    /// It could not be published. A middleware's reason for a veto is logged as a warning.
    Refused(PublishErrorKind),
}

impl fmt::Display for RequestError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoResponder => f.write_str("nobody responds to this request; subscribe with `respond`"),
            Self::Failed(_) => f.write_str("the responder failed"),
            Self::Dropped => f.write_str("the request was dropped before it was answered"),
            Self::Timeout => f.write_str("the request timed out"),
            Self::WouldDeadlock => f.write_str(
                "waiting for the reply would deadlock, as the responder needs this thread or waits for this handler",
            ),
            Self::Refused(kind) => write!(f, "the request was not published: {kind}"),
        }
    }
}

impl std::error::Error for RequestError {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::Failed(error) => Some(&**error),
            Self::Refused(kind @ PublishErrorKind::Closed) => Some(kind),
            _ => None,
        }
    }
}

impl<R: Request> SubscriptionBuilder<R> {
    /// Subscribes the function that answers requests of this type or, with [`key`](Self::key), of
    /// those keys. A key's own responder goes before the type's.
    ///
    /// Its final error or panic goes to the caller. That counts as `failed`, and is a dead letter only
    /// if the caller has gone.
    ///
    /// # Errors
    /// [`SubscribeError::DuplicateResponder`], and see [`SubscriptionBuilder`].
    pub fn respond(
        self,
        responder: impl Fn(&R) -> anyhow::Result<R::Reply> + Send + Sync + 'static,
    ) -> Result<Subscription, SubscribeError> {
        self.start_responder(Form::Fn, move |request, item, id| {
            CallResult::call(|| {
                responder(request).map(|value| reply(item.and_then(Item::tracker), id, value))
            })
        })
    }

    /// As [`respond`](Self::respond), for an async function, which runs where
    /// [`subscribe_async`](Self::subscribe_async) says.
    ///
    /// # Errors
    /// As `respond` and `subscribe_async`.
    #[cfg(feature = "tokio")]
    pub fn respond_async<F: Future<Output = anyhow::Result<R::Reply>> + Send + 'static>(
        self,
        responder: impl Fn(Arc<R>) -> F + Send + Sync + 'static,
    ) -> Result<Subscription, SubscribeError> {
        self.start_responder(Form::Async, move |_, item, id| {
            match crate::queue::share(item) {
                Ok(request) => CallResult::start(|| {
                    let (answer, tracker) =
                        (responder(request), item.and_then(Item::tracker).cloned());
                    async move { answer.await.map(|value| reply(tracker.as_ref(), id, value)) }
                }),
                Err(error) => CallResult::Refused(error),
            }
        })
    }

    /// `call` is also given the subscriber's id.
    fn start_responder(
        mut self,
        form: Form,
        call: impl Fn(&R, Option<&Item>, u64) -> CallResult + Send + Sync + 'static,
    ) -> Result<Subscription, SubscribeError> {
        self.options.role = Role::Responder;
        self.start(form, |control| {
            let id = control.id();
            move |request: &R, item: Option<&Item>| call(request, item, id)
        })
    }
}

fn reply(tracker: Option<&Arc<Tracker>>, responder: u64, value: impl Any + Send) {
    let unwanted = tracker.and_then(|tracker| tracker.answer(responder, Ok(Box::new(value))));
    unwind::discard(unwanted);
}

/// The caller's side of a tracker. Once it is dropped, a responder's failure is a dead letter.
struct Caller<'a>(&'a Tracker);

impl Caller<'_> {
    /// Stops waiting, and takes the answer if there is one.
    fn leave(self) -> Option<anyhow::Result<Box<dyn Any + Send>>> {
        ManuallyDrop::new(self).0.leave()
    }
}

impl Drop for Caller<'_> {
    fn drop(&mut self) {
        self.0.leave();
    }
}

impl Core {
    pub(super) async fn request<R: Request>(
        &self,
        request: R,
        timeout: Duration,
        blocks: bool,
    ) -> Result<R::Reply, RequestError> {
        let (tracker, unsent) = match blocks {
            true => (Arc::default(), Some(request)),
            false => match self.try_request(request).await {
                Ok(tracker) => (tracker, None),
                Err(request) => (Arc::default(), Some(request)),
            },
        };
        // Boxed, so that the future of a request on the fast path stays small.
        let mut publishing = unsent.map(|request| {
            let mode = if blocks {
                WaitMode::Blocking
            } else {
                WaitMode::Async
            };
            let mut publish = Publish::new(mode, Purpose::Request(tracker.clone()));
            Box::pin(async move { self.publish_for(request, &mut publish).await })
        });
        // Declared after the future, so that the caller has gone by the time that is dropped.
        let caller = Caller(&tracker);
        let mut timer = wait::sleep(timeout);
        let ended = poll_fn(|cx| {
            let published = publishing.as_mut().map(|future| future.as_mut().poll(cx));
            match published {
                Some(Poll::Ready(Err((_, refusal)))) => return Poll::Ready(Some(Err(refusal))),
                Some(Poll::Pending) => {}
                Some(Poll::Ready(Ok(()))) | None => {
                    publishing = None;
                    if tracker.poll_settled(cx).is_ready() {
                        return Poll::Ready(Some(Ok(())));
                    }
                }
            }
            Pin::new(&mut timer).poll(cx).map(|()| None)
        });
        let ended = ended.await;
        match (caller.leave(), ended) {
            (Some(Ok(reply)), _) => Ok(*reply
                .downcast()
                .expect("a responder takes only its own type")),
            (Some(Err(error)), _) => Err(RequestError::Failed(error)),
            (None, None) => Err(RequestError::Timeout),
            (None, Some(Ok(()))) => Err(RequestError::Dropped),
            (None, Some(Err(Refusal::NoResponder))) => Err(RequestError::NoResponder),
            (None, Some(Err(Refusal::WouldDeadlock))) => Err(RequestError::WouldDeadlock),
            (None, Some(Err(Refusal::Vetoed(cause)))) => {
                let (request, cause) = (std::any::type_name::<R>(), format!("{cause:#}"));
                tracing::warn!(target: "typebus", request, ?cause, "a middleware vetoed a request");
                Err(RequestError::Refused(PublishErrorKind::Vetoed))
            }
            (None, Some(Err(Refusal::Because(kind)))) => Err(RequestError::Refused(kind)),
        }
    }
}
