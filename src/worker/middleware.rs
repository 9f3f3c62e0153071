//! Code that runs around every publish and every handler.

use std::sync::Arc;
use std::time::Duration;

use crate::event::Event;
use crate::runtime::unwind;

/// Runs before each publish and around each handler of a bus. It carries a value from one to the other.
///
/// ```
/// use std::cell::Cell;
/// use typebus::{Event, EventBus, Middleware, dispatch::PerHandler};
///
/// thread_local!(static TENANT: Cell<u32> = const { Cell::new(0) });
///
/// struct Tenant;
/// impl Middleware for Tenant {
///     type Context = u32;
///
///     fn before_publish(&self, _: &dyn Event) -> anyhow::Result<u32> {
///         anyhow::ensure!(TENANT.get() != 0, "no tenant is set");
///         Ok(TENANT.get())
///     }
///
///     fn around<R>(&self, tenant: &u32, call: impl FnOnce() -> R) -> R {
///         let outer = TENANT.replace(*tenant);
///         let result = call();
///         TENANT.set(outer);
///         result
///     }
/// }
///
/// let bus = EventBus::builder().dispatcher(PerHandler).middleware(Tenant).build()?;
/// let _log = bus.subscribe::<String>(|line| println!("tenant {}: {line}", TENANT.get()));
/// assert!(bus.publish(String::from("refused")).is_err());
/// TENANT.set(7);
/// bus.publish(String::from("handled as tenant 7"))?;
/// # anyhow::Ok(())
/// ```
///
/// A panic in any of its methods costs no worker. A redelivery, and the replay of a retained event,
/// run in the context of the first publish.
pub trait Middleware: Send + Sync + 'static {
    /// What travels from the publisher to the handlers.
    type Context: Send + Sync + 'static;

    /// Runs once for each publish, on the publisher's thread.
    ///
    /// # Errors
    /// An error or a panic refuses the event for everyone, as
    /// [`Vetoed`](crate::PublishErrorKind::Vetoed), and is the refusal's `source`.
    fn before_publish(&self, event: &dyn Event) -> anyhow::Result<Self::Context>;

    /// Wraps each call of a handler, and each poll of an async one. A batch has its first event's context.
    ///
    /// `call` never panics. If this method panics before it has made the call, the attempt fails.
    fn around<R>(&self, context: &Self::Context, call: impl FnOnce() -> R) -> R {
        let _ = context;
        call()
    }

    /// Runs after each attempt of a handler that succeeded or failed, on that handler's thread.
    fn after_attempt(&self, context: &Self::Context, attempt: &Attempt<'_>) {
        let _ = (context, attempt);
    }
}

/// One try of one handler at one event, for [`Middleware::after_attempt`].
#[derive(Debug)]
pub struct Attempt<'a> {
    event: &'a dyn Event,
    subscriber: &'a str,
    number: u32,
    elapsed: Duration,
    error: Option<&'a anyhow::Error>,
}

impl<'a> Attempt<'a> {
    pub(super) fn new(
        event: &'a dyn Event,
        subscriber: &'a str,
        number: u32,
        elapsed: Duration,
        error: Option<&'a anyhow::Error>,
    ) -> Self {
        Self {
            event,
            subscriber,
            number,
            elapsed,
            error,
        }
    }

    /// The event, or the first of a batch.
    pub fn event(&self) -> &'a dyn Event {
        self.event
    }

    /// The subscriber's name.
    pub fn subscriber(&self) -> &'a str {
        self.subscriber
    }

    /// Which attempt this was, from 1.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// How long it took, without any backoff before it.
    pub fn elapsed(&self) -> Duration {
        self.elapsed
    }

    /// Why it failed, if it did.
    pub fn error(&self) -> Option<&'a anyhow::Error> {
        self.error
    }
}

/// A middleware of any type.
pub(crate) trait ErasedMiddleware: Send + Sync {
    fn begin(self: Arc<Self>, event: &dyn Event) -> anyhow::Result<Box<dyn Layer>>;
}

impl<M: Middleware> ErasedMiddleware for M {
    fn begin(self: Arc<Self>, event: &dyn Event) -> anyhow::Result<Box<dyn Layer>> {
        let context = self.before_publish(event)?;
        Ok(Box::new((self, context)))
    }
}

/// A middleware with its context for one event.
pub(crate) trait Layer: Send + Sync {
    fn around(&self, call: &mut dyn FnMut());
    fn after_attempt(&self, attempt: &Attempt<'_>);
}

impl<M: Middleware> Layer for (Arc<M>, M::Context) {
    fn around(&self, call: &mut dyn FnMut()) {
        self.0.around(&self.1, call);
    }

    fn after_attempt(&self, attempt: &Attempt<'_>) {
        self.0.after_attempt(&self.1, attempt);
    }
}

/// The layers of one event, outermost first.
pub(crate) struct Layers(Vec<Box<dyn Layer>>);

impl Layers {
    /// Asks each middleware in turn, until one refuses the event.
    pub(crate) fn begin(
        middleware: &[Arc<dyn ErasedMiddleware>],
        event: &dyn Event,
    ) -> anyhow::Result<Self> {
        let mut layers = Self(Vec::with_capacity(middleware.len()));
        for middleware in middleware {
            let layer = unwind::catch(|| middleware.clone().begin(event))??;
            layers.0.push(layer);
        }
        Ok(layers)
    }

    /// Makes `call` inside the layers, if there are any. Fails if one panics before the call.
    #[inline]
    pub(super) fn around<R>(
        layers: Option<&Self>,
        call: &mut impl FnMut() -> R,
    ) -> anyhow::Result<R> {
        let Some(Self(layers)) = layers else {
            return Ok(call());
        };
        let mut result = None;
        let panic = unwind::catch(|| nest(layers, &mut || result = Some(call()))).err();
        match (result, panic) {
            (Some(result), None) => Ok(result),
            // The handler has run, so another attempt would repeat its effects.
            (Some(result), Some(panic)) => {
                unwind::log("a middleware", &panic);
                Ok(result)
            }
            (None, panic) => Err(panic
                .expect("`around` can only return what the call did")
                .context("a middleware failed")),
        }
    }

    /// Innermost first, as the calls return.
    pub(super) fn after_attempt(&self, attempt: &Attempt<'_>) {
        for layer in self.0.iter().rev() {
            unwind::contain("a middleware", || layer.after_attempt(attempt));
        }
    }
}

fn nest(layers: &[Box<dyn Layer>], call: &mut dyn FnMut()) {
    match layers {
        [] => call(),
        [outer, inner @ ..] => outer.around(&mut || nest(inner, call)),
    }
}

impl Drop for Layers {
    fn drop(&mut self) {
        self.0.drain(..).for_each(unwind::discard);
    }
}
