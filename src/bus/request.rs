//! Events that get an answer.

use std::any::type_name;
use std::fmt;
use std::future::poll_fn;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Poll, ready};
use std::time::Duration;

use super::core::Core;
use super::publish::{Publish, Purpose, Refusal};
use super::routing::{Role, Selection};
use super::subscribe::Form;
use super::{PublishErrorKind, SubscribeError, SubscriptionBuilder};
use crate::event::Event;
use crate::queue::{Item, WaitMode};
use crate::runtime::wait::{self, graph};
use crate::worker::{
    Answer, CallOutput, CallResult, OrderKey, REMINDER_DELAY, RequestContext, Subscription,
    ThreadState, Tracker,
};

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
    /// The responder needs the calling thread, or waits for the handler that asks: with `concurrency`,
    /// in the call for this key or in all its calls. It was not published.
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
            let tracker = item.and_then(Item::tracker);
            CallResult::call(|| Answer(id, responder(request)).finish(tracker))
        })
    }

    /// As [`respond`](Self::respond), for an async function, which runs where
    /// [`subscribe_async`](Self::subscribe_async) says. Even with `concurrency`, requests that have
    /// no [key](crate::Event::key) are answered one at a time.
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
                    let answer = responder(request);
                    async move { Answer(id, answer.await) }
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

/// The caller's side of a tracker. Once it is dropped, a responder's failure is a dead letter.
struct Requester<'a, R: Request>(&'a Tracker, PhantomData<fn() -> R>);

impl<'a, R: Request> Requester<'a, R> {
    fn new(tracker: &'a Tracker) -> Self {
        Self(tracker, PhantomData)
    }

    /// Stops waiting, and takes the answer. Unless the request `is_settled`, the time has run out.
    #[inline]
    fn reply(self, is_settled: bool) -> Result<R::Reply, RequestError> {
        match ManuallyDrop::new(self).0.leave() {
            Some(answer) => answer.map_err(RequestError::Failed),
            None if is_settled => Err(RequestError::Dropped),
            None => Err(RequestError::Timeout),
        }
    }
}

impl<R: Request> Drop for Requester<'_, R> {
    fn drop(&mut self) {
        self.0.leave::<R::Reply>();
    }
}

/// A timeout of at least this length starts to count at the next reminder, and so may be 1% longer.
const LONG_TIMEOUT: Duration = REMINDER_DELAY.saturating_mul(100);

/// Waits for the answer to a request that has just been published on the fast path.
pub(super) async fn answer<R: Request>(
    context: RequestContext,
    timeout: Duration,
) -> Result<R::Reply, RequestError> {
    let tracker = context.tracker();
    let (caller, mut timer, mut is_reminded) = (Requester::<R>::new(tracker), None, false);
    // A reminder cannot be cancelled, so it saves work only if later requests share it.
    let may_remind = context.is_reused && timeout >= LONG_TIMEOUT;
    let mut hold = graph::PumpHold::default();
    let is_settled = poll_fn(|cx| {
        let is_first = !is_reminded && timer.is_none();
        let reminds = is_first && may_remind && wait::needs_alarm(cx);
        match hold.note(tracker.poll_settled(cx, reminds)) {
            Poll::Ready(()) => Poll::Ready(true),
            Poll::Pending if reminds => {
                is_reminded = true;
                Poll::Pending
            }
            Poll::Pending => {
                let timer = timer.get_or_insert_with(|| match is_reminded {
                    true => wait::sleep_until(tracker.timeout_start().checked_add(timeout)),
                    false => wait::sleep(timeout),
                });
                Pin::new(timer).poll(cx).map(|()| false)
            }
        }
    });
    let is_settled = is_settled.await;
    let reply = caller.reply(is_settled);
    if reply.is_ok() {
        context.recycle();
    }
    reply
}

/// How deeply requests to inline responders may nest on one thread's stack.
const MAX_DEPTH: u8 = 64;

struct ForReply<'a> {
    tracker: &'a Arc<Tracker>,
    blocks: bool,
}

impl Purpose for ForReply<'_> {
    fn tracker(&self) -> &Arc<Tracker> {
        self.tracker
    }

    fn is_request(&self) -> bool {
        true
    }

    /// Refuses a request that nobody would answer, and otherwise tells its tracker who will.
    fn check(
        &self,
        selection: &Selection<'_>,
        key: Option<&OrderKey>,
        thread: &ThreadState,
    ) -> Result<(), Refusal> {
        let (responder, queue) = selection.responder.ok_or(Refusal::NoResponder)?;
        let earlier = self.tracker.state.lock().waiting.take();
        drop(earlier);
        let waiting = match queue {
            None if thread.request_depth.load(Relaxed) >= MAX_DEPTH => Err(graph::Circle),
            None => Ok(None),
            Some(queue) if self.blocks && queue.needs_current_thread() => Err(graph::Circle),
            Some(queue) => {
                graph::try_wait_for_reply(self.blocks, || (queue.actors(key), queue.call_limit()))
            }
        };
        let waiting = waiting.map_err(|_| Refusal::WouldDeadlock)?;
        self.tracker.expect_answer_from(responder.id());
        let mut state = self.tracker.state.lock();
        state.inline_responder = queue.is_none().then(|| responder.id());
        state.waiting = waiting;
        Ok(())
    }
}

impl Core {
    /// Makes a request the general way.
    pub(super) async fn request<R: Request>(
        &self,
        request: R,
        timeout: Duration,
        mode: WaitMode,
    ) -> Result<R::Reply, RequestError> {
        let (tracker, deadline) = (Arc::<Tracker>::default(), wait::deadline(timeout));
        tracker.state.lock().deadline = deadline;
        let mut timer = wait::sleep_until(deadline);
        let mut purpose = ForReply {
            tracker: &tracker,
            blocks: mode != WaitMode::Async,
        };
        let mut publish = Publish::new(mode, Some(&mut purpose));
        let published = wait::unless(&mut timer, self.publish_for(request, &mut publish)).await;
        drop(publish);
        let published = published.ok_or(RequestError::Timeout)?;
        let mut inline = published.map_err(|(_, refusal)| refused(type_name::<R>(), refusal))?;
        // Declared after `inline`, so that the caller has gone by the time that is dropped.
        let caller = Requester::<R>::new(&tracker);
        let mut hold = graph::PumpHold::default();
        let settled = poll_fn(|cx| {
            if let Some(deliveries) = &mut inline {
                ready!(deliveries.as_mut().poll(cx));
                inline = None;
            }
            hold.note(tracker.poll_settled(cx, false))
        });
        let is_settled = wait::unless(timer, settled).await.is_some();
        let reply = caller.reply(is_settled && !tracker.has_timed_out());
        // An inline responder now gives up its retries, but other inline handlers keep theirs.
        if let Some(deliveries) = inline {
            deliveries.await;
        }
        reply
    }
}

fn refused(request: &str, refusal: Refusal) -> RequestError {
    match refusal {
        Refusal::NoResponder => RequestError::NoResponder,
        Refusal::WouldDeadlock => RequestError::WouldDeadlock,
        Refusal::Vetoed(cause) => {
            let cause = format!("{cause:#}");
            tracing::warn!(target: "typebus", request, ?cause, "a middleware vetoed a request");
            RequestError::Refused(PublishErrorKind::Vetoed)
        }
        Refusal::Because(kind) => RequestError::Refused(kind),
    }
}
