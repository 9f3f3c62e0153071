//! A bus handler of any type and shape, behind one call.

use std::any::type_name;
use std::cmp::Reverse;
use std::mem;
use std::num::NonZeroU64;
use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use anyhow::anyhow;
use tracing::Span;

use super::{EventRef, Item, Queue, Queues};
use crate::event::{DeadEvent, Downcast, Event, View};
use crate::runtime::cold_path;
use crate::runtime::unwind;
use crate::worker::{
    Activity, CallResult, Cause, Delivery, Ending, Layers, Permit, RedeliverError, Subscriber,
    Undelivered,
};

/// Highest priority first, then the order of subscribing.
pub(crate) type Rank = (Reverse<i32>, u64);

/// What a handler needs of its bus.
pub(crate) trait HandlerOwner: Send + Sync {
    fn redeliver(
        &self,
        subscriber: u64,
        event: EventRef,
        layers: Option<&Arc<Layers>>,
    ) -> Result<(), RedeliverError>;

    /// The subscriber's handler has been dropped.
    fn release(&self, subscriber: u64);
}

/// A subscriber with its handler, which is released when the last list or event lets go of it.
pub(crate) struct ErasedHandler {
    /// The subscriber's id, or 0 once it has been aborted. The hot loops need both, and load one word.
    pub(crate) live_id: AtomicU64,
    pub(crate) subscriber: Arc<Subscriber>,
    pub(crate) function: Box<dyn Function>,
    pub(crate) priority: i32,
    /// Whether it takes its events as `Arc`s.
    pub(crate) needs_arc: bool,
    pub(crate) hears_dead_events: bool,
    /// Set on bridge subscriptions. Events from the same topic carry this tag and are skipped.
    pub(crate) tag: Option<NonZeroU64>,
    /// `None` if it runs inline.
    pub(crate) queues: Option<Queues>,
    pub(crate) owner: Weak<dyn HandlerOwner>,
}

/// A user's closure, with the cast to the type that it takes.
pub(crate) trait Function: Send + Sync {
    /// There is no `item` if the event is still on the publisher's stack, or is in a queue's own memory.
    fn call(&self, event: View<'_>, item: Option<&Item>) -> CallResult;

    /// `call` with no item, which is the usual case.
    fn call_bare(&self, event: View<'_>) -> CallResult {
        self.call(event, None)
    }

    /// One method serves both kinds, since each adds code for every handler of a program.
    fn extras(&self) -> Extras<'_> {
        Extras::None
    }
}

/// What a `Function` can do besides a call.
pub(crate) enum Extras<'a> {
    None,
    Filter(&'a Filtered),
    Batch(&'a dyn BatchFunction),
}

pub(crate) trait BatchFunction {
    /// Whether the event can be part of a batch.
    fn check(&self, item: &Item) -> anyhow::Result<()>;

    /// One attempt.
    fn call_batch(&self, items: &mut dyn Iterator<Item = &Item>) -> CallResult;
}

/// A `Function` that gives `handler` the event as an `E`.
pub(crate) fn typed<E: Event + ?Sized>(
    handler: impl Fn(&E, Option<&Item>) -> CallResult + Send + Sync + 'static,
) -> Box<dyn Function> {
    let downcast = Downcast::new();
    Box::new(Typed { downcast, handler })
}

struct Typed<E: ?Sized, F> {
    downcast: Downcast<E>,
    handler: F,
}

impl<E: Event + ?Sized, F: Fn(&E, Option<&Item>) -> CallResult + Send + Sync> Function
    for Typed<E, F>
{
    fn call_bare(&self, event: View<'_>) -> CallResult {
        match self.downcast.known(event) {
            Some(event) => (self.handler)(event, None),
            None => self.call(event, None),
        }
    }

    #[inline(never)]
    fn call(&self, event: View<'_>, item: Option<&Item>) -> CallResult {
        let known = self.downcast.known(event);
        match known.map_or_else(|| cast_slowly(&self.downcast, event, item), Ok) {
            Ok(event) => (self.handler)(event, item),
            Err(result) => result,
        }
    }
}

/// The event as an `E`, where `downcast` does not know it, or else the result of the call.
#[inline(always)]
fn cast_slowly<'a, E: Event + ?Sized>(
    downcast: &Downcast<E>,
    event: View<'a>,
    item: Option<&'a Item>,
) -> Result<&'a E, CallResult> {
    downcast.learn(event);
    match unwind::catch(|| cast::<E>(event, item)) {
        Ok(Some(event)) => Ok(event),
        other => Err(failed_cast(other.err())),
    }
}

#[cold]
fn failed_cast(panic: Option<anyhow::Error>) -> CallResult {
    panic.map_or(CallResult::Skipped, |panic| {
        CallResult::Refused(explain(panic))
    })
}

fn explain(panic: anyhow::Error) -> anyhow::Error {
    panic.context("a filter or a supertype's cast failed")
}

/// The event as an `E`. It may call a supertype's cast, which is user code.
#[inline(always)]
pub(crate) fn cast<'a, E: Event + ?Sized>(
    event: View<'a>,
    item: Option<&'a Item>,
) -> Option<&'a E> {
    event.get(item.and_then(|item| item.event.arc()))
}

/// The event as an `Arc<E>`, for an async handler, a batch or a receiver.
#[inline]
pub(crate) fn share<E: Event + ?Sized>(item: Option<&Item>) -> anyhow::Result<Arc<E>> {
    unwind::catch(|| item?.event.share())?.ok_or_else(|| cannot_share(type_name::<E>()))
}

#[cold]
fn cannot_share(name: &str) -> anyhow::Error {
    anyhow!("an `Arc<{name}>` needs a supertype cast that returns the event itself: `|e| e`")
}

pub(crate) type Filter = Box<dyn Fn(View<'_>, Option<&Item>) -> bool + Send + Sync>;

/// A function that is called only with the events that `filter` keeps.
pub(crate) struct Filtered {
    pub(crate) filter: Filter,
    pub(crate) inner: Box<dyn Function>,
}

impl Function for Filtered {
    fn call(&self, event: View<'_>, item: Option<&Item>) -> CallResult {
        match unwind::catch(|| (self.filter)(event, item)) {
            Ok(true) => self.inner.call(event, item),
            other => failed_cast(other.err()),
        }
    }

    fn extras(&self) -> Extras<'_> {
        Extras::Filter(self)
    }
}

/// Whether the function's filters, if it has any, keep the event.
fn keeps(function: &dyn Function, item: &Item) -> anyhow::Result<bool> {
    match function.extras() {
        Extras::None => Ok(true),
        Extras::Batch(batch) => batch.check(item).map(|()| true),
        Extras::Filter(Filtered { filter, inner }) => {
            let kept = unwind::catch(|| filter(item.event.view(), Some(item)));
            Ok(kept.map_err(explain)? && keeps(&**inner, item)?)
        }
    }
}

fn call_batch(function: &dyn Function, items: &mut dyn Iterator<Item = &Item>) -> CallResult {
    match function.extras() {
        Extras::None => CallResult::Aborted,
        Extras::Batch(batch) => batch.call_batch(items),
        Extras::Filter(filtered) => call_batch(&*filtered.inner, items),
    }
}

impl Drop for Filtered {
    fn drop(&mut self) {
        // Apart from the handler, since two destructors that panic together abort the process.
        unwind::discard(mem::replace(&mut self.filter, Box::new(|_, _| false)));
    }
}

/// The function of a subscriber that has no handler, such as a receiver.
impl Function for () {
    fn call(&self, _: View<'_>, _: Option<&Item>) -> CallResult {
        CallResult::Aborted
    }
}

impl ErasedHandler {
    #[inline]
    pub(crate) fn id(&self) -> u64 {
        self.subscriber.id
    }

    #[inline]
    pub(crate) fn rank(&self) -> Rank {
        (Reverse(self.priority), self.id())
    }

    /// Its queue, if it has one that is not a shard.
    #[inline]
    pub(crate) fn only_queue(&self) -> Option<&Arc<Queue>> {
        self.queues
            .as_deref()?
            .first()
            .filter(|queue| !queue.settings.is_shard)
    }

    #[inline(always)]
    pub(crate) fn call(
        &self,
        event: View<'_>,
        item: Option<&Item>,
        activity: &Activity,
    ) -> CallResult {
        match self.live_id.load(Relaxed) {
            0 => {
                cold_path();
                CallResult::Aborted
            }
            id => {
                activity.call(id);
                match item {
                    None => self.function.call_bare(event),
                    item => self.function.call(event, item),
                }
            }
        }
    }

    /// Whether `screen` lets every item with no context pass.
    #[inline]
    pub(crate) fn takes_all(&self) -> bool {
        self.live_id.load(Relaxed) != 0 && matches!(self.function.extras(), Extras::None)
    }

    /// How the delivery ends, if the handler is not to get this event.
    #[inline]
    pub(crate) fn screen(&self, item: &Item) -> Option<Ending> {
        if self.subscriber.aborted.is_open() {
            return Some(Ending::Aborted);
        }
        let is_echo = item.context.as_ref().is_some_and(|context| {
            (self.hears_dead_events && context.cause.has(Cause::DEAD_EVENT))
                || (self.tag.is_some() && context.turns_back(self.tag))
        });
        match if is_echo {
            Ok(false)
        } else {
            keeps(&*self.function, item)
        } {
            Ok(true) => None,
            Ok(false) => Some(Ending::Skipped),
            Err(error) => Some(Ending::refused(error)),
        }
    }

    /// Sees a delivery through, from its `first` attempt if that has been made, perhaps in `span`.
    /// Returns whether the handler has consumed the event.
    pub(super) async fn deliver(
        &self,
        item: &Item,
        first: Option<CallResult>,
        span: Option<Box<Span>>,
        permit: &mut Permit,
    ) -> bool {
        self.subscriber.shared.thread().set_cause(self.cause(item));
        if first.is_none()
            && let Some(ending) = self.screen(item)
        {
            self.end(item, ending);
            return false;
        }
        let function = match self.function.extras() {
            Extras::Filter(filtered) => &filtered.inner,
            _ => &self.function,
        };
        let call = || function.call(item.event.view(), Some(item));
        let delivery = pin!(async {
            let delivery = self.delivery(item, 1, permit);
            let ending = self.subscriber.attempt(delivery, first, call).await;
            let is_consumed = matches!(ending, Ending::Consumed);
            self.end(item, ending);
            is_consumed
        });
        let name = item.event.view().kind().name();
        self.subscriber
            .in_span(item.span(), span, name, delivery)
            .await
    }

    /// Makes the attempts for a batch of items that have passed `screen`, in the first one's context.
    pub(super) async fn deliver_batch<'a>(
        &self,
        items: impl ExactSizeIterator<Item = &'a Item> + Clone + Send + Sync,
        ended: impl FnOnce() + Send,
    ) {
        let Some(first) = items.clone().next() else {
            return;
        };
        let causes = items.clone().map(|item| self.cause(item));
        let cause = causes.fold(Cause::NONE, Cause::and);
        self.subscriber.shared.thread().set_cause(cause);
        let delivery = pin!(async {
            let mut permit = Permit::default();
            let delivery = self.delivery(first, items.len() as u64, &mut permit);
            let call = || call_batch(&*self.function, &mut items.clone());
            let ending = self.subscriber.attempt(delivery, None, call).await;
            items
                .clone()
                .for_each(|item| self.end(item, ending.clone()));
            ended();
        });
        let name = first.event.view().kind().name();
        self.subscriber
            .in_span(first.span(), None, name, delivery)
            .await;
    }

    fn delivery<'a>(&self, item: &'a Item, events: u64, permit: &'a mut Permit) -> Delivery<'a> {
        Delivery {
            layers: item
                .layers()
                .map(|layers| (&**layers, item.event.view().event())),
            tracker: item.tracker(),
            events,
            permit,
            interrupt: None,
        }
    }

    /// What the handler's own publishes inherit.
    fn cause(&self, item: &Item) -> Cause {
        let inherited = item.context.as_ref().map(|context| context.cause);
        let own = self.hears_dead_events.then_some(Cause::DEAD_EVENT);
        inherited.unwrap_or_default().and(own.unwrap_or_default())
    }

    #[inline]
    pub(crate) fn end(&self, item: &Item, ending: Ending) {
        let tracker = item.tracker();
        let keep = || KeptEvent {
            event: item.event.clone(),
            layers: item.layers().cloned(),
            as_dead_event: self.hears_dead_events,
            subscriber: self.id(),
            owner: self.owner.clone(),
        };
        if matches!(ending, Ending::Failed { .. }) {
            let thread = self.subscriber.shared.thread();
            return thread.because(self.cause(item), || {
                self.subscriber.end(ending, tracker, keep)
            });
        }
        self.subscriber.end(ending, tracker, keep);
    }
}

impl Drop for ErasedHandler {
    fn drop(&mut self) {
        let function = mem::replace(&mut self.function, Box::new(()));
        self.subscriber.shared.discard([function]);
        self.subscriber.shared.discard(self.queues.take());
        self.subscriber.release();
        if let Some(owner) = self.owner.upgrade() {
            owner.release(self.id());
        }
    }
}

/// The event of a dead letter. It keeps neither the publisher's span nor a receipt.
struct KeptEvent {
    event: EventRef,
    layers: Option<Arc<Layers>>,
    as_dead_event: bool,
    subscriber: u64,
    owner: Weak<dyn HandlerOwner>,
}

impl Undelivered for KeptEvent {
    fn event(&self) -> &dyn Event {
        match self.event.arc() {
            Some(dead) if self.as_dead_event => self
                .event
                .view()
                .get::<DeadEvent>(Some(dead))
                .unwrap_or(dead),
            _ => self.event.view().event(),
        }
    }

    fn redeliver(&self) -> Result<(), RedeliverError> {
        let owner = self.owner.upgrade().ok_or(RedeliverError::Closed)?;
        owner.redeliver(self.subscriber, self.event.clone(), self.layers.as_ref())
    }
}
