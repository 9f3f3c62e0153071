//! Handlers that take many events in one call.

use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use super::{Form, SubscriptionBuilder};
use crate::bus::SubscribeError;
use crate::event::{Event, View};
use crate::queue::{self, BatchFunction, Extras, Function, Item};
use crate::worker::{self, Batches, CallResult, Outcome, Subscription};

impl<E: Event + ?Sized> SubscriptionBuilder<E> {
    /// Subscribes a function to batches of up to `size` events (1 to 1,048,576), in order.
    ///
    /// A batch takes all that is waiting. It goes when it is full, or `linger` (up to a year) after its
    /// first event, or at once on a flush, a cancel or a shutdown. It is retried whole, and after the
    /// last attempt each of its events is a dead letter.
    ///
    /// It has a queue and a worker of its own. On a `sync` bus, that worker is a thread.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// let bus = typebus::EventBus::new();
    /// let _writer = bus.on::<String>().subscribe_batch(500, Duration::from_millis(20), |lines| {
    ///     println!("writing {} lines", lines.len());
    /// })?;
    /// # anyhow::Ok(())
    /// ```
    ///
    /// # Errors
    /// See [`SubscriptionBuilder`].
    pub fn subscribe_batch<O: Outcome>(
        self,
        size: usize,
        linger: Duration,
        mut handler: impl FnMut(&[Arc<E>]) -> O + Send + 'static,
    ) -> Result<Subscription, SubscribeError> {
        let handler =
            worker::exclusive(move |events: &[Arc<E>]| CallResult::call(|| handler(events)));
        let call = move |events: Vec<Arc<E>>| handler(&events);
        let function = Box::new(Batched(call, PhantomData));
        self.options
            .subscribe(Form::Batch(Batches::new(size, linger)), function)
    }

    /// As [`subscribe_batch`](Self::subscribe_batch), for an async handler, which runs where
    /// [`subscribe_async`](Self::subscribe_async) says.
    ///
    /// # Errors
    /// As `subscribe_async`. It refuses `concurrency`.
    #[cfg(feature = "tokio")]
    pub fn subscribe_batch_async<F: Future<Output: Outcome> + Send + 'static>(
        self,
        size: usize,
        linger: Duration,
        handler: impl Fn(Vec<Arc<E>>) -> F + Send + Sync + 'static,
    ) -> Result<Subscription, SubscribeError> {
        let call = move |events| CallResult::start(|| handler(events));
        let function = Box::new(Batched(call, PhantomData));
        self.options
            .subscribe(Form::AsyncBatch(Batches::new(size, linger)), function)
    }
}

struct Batched<E: ?Sized, F>(F, PhantomData<fn(&E)>);

impl<E: Event + ?Sized, F: Fn(Vec<Arc<E>>) -> CallResult + Send + Sync> Function for Batched<E, F> {
    fn call(&self, _: View<'_>, item: Option<&Item>) -> CallResult {
        self.call_batch(&mut item.into_iter())
    }

    fn extras(&self) -> Extras<'_> {
        Extras::Batch(self)
    }
}

impl<E: Event + ?Sized, F: Fn(Vec<Arc<E>>) -> CallResult> BatchFunction for Batched<E, F> {
    /// An event that cannot be an `Arc<E>` fails alone, and not with its batch.
    fn check(&self, item: &Item) -> anyhow::Result<()> {
        queue::share::<E>(Some(item)).map(drop)
    }

    fn call_batch(&self, items: &mut dyn Iterator<Item = &Item>) -> CallResult {
        let events: anyhow::Result<_> = items.map(|item| queue::share(Some(item))).collect();
        events.map_or_else(CallResult::Refused, &self.0)
    }
}
