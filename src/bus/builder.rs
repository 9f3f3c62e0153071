use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::core::Core;
use super::observe::{Alert, Watch};
use super::subscribe::Options;
use super::{BusConfig, EventBus};
use crate::config::ConfigError;
use crate::dispatch::{Dispatcher, WaitStrategy};
use crate::queue::Overflow;
use crate::worker::{Clock, DeadLetter, ErasedMiddleware, ErrorHook, HandlerSpans, Middleware};

/// Each is a level of the stack under every handler.
const MAX_MIDDLEWARE: usize = 64;

impl EventBus {
    /// A bus that runs handlers on the publisher's thread, and starts none of its own.
    pub fn new() -> Self {
        // Not by its name in the config, which would link every other dispatcher too.
        let (config, dispatcher) = (
            BusConfig::with_one_worker(),
            Arc::new(crate::dispatch::Inline),
        );
        Self::owning(Core::new(
            config,
            dispatcher,
            Options::start_inline,
            None,
            Vec::new(),
        ))
    }

    /// Begins a bus with other settings.
    pub fn builder() -> BusBuilder {
        BusBuilder::default()
    }

    /// A bus with the dispatcher and settings of `config`.
    ///
    /// # Errors
    /// If a setting is out of range.
    pub fn from_config(config: BusConfig) -> Result<Self, ConfigError> {
        Self::builder().config(config).build()
    }
}

impl Default for EventBus {
    fn default() -> Self {
        Self::new()
    }
}

/// Sets up an [`EventBus`]. [`BusConfig`] gives each setting's default and limits.
///
/// ```
/// use typebus::{EventBus, dispatch::PerHandler};
///
/// let bus = EventBus::builder()
///     .dispatcher(PerHandler)
///     .attempts(3)
///     .on_error(|letter| eprintln!("{} failed: {:#}", letter.subscriber(), letter.error()))
///     .build()?;
/// # Ok::<(), anyhow::Error>(())
/// ```
#[derive(Default)]
#[must_use = "call `.build()`"]
pub struct BusBuilder {
    config: BusConfig,
    dispatcher: Option<Arc<dyn Dispatcher>>,
    on_error: Option<ErrorHook>,
    middleware: Vec<Arc<dyn ErasedMiddleware>>,
    watch: Watch,
}

macro_rules! setters {
    ($($key:ident: $type:ty),+ $(,)?) => {$(
        #[doc = concat!("Sets [`BusConfig::", stringify!($key), "`].")]
        pub fn $key(mut self, $key: $type) -> Self {
            self.config.$key = $key.into();
            self
        }
    )+};
}

impl BusBuilder {
    /// Replaces every setting that [`BusConfig`] has, so call it before the single setters.
    pub fn config(mut self, config: BusConfig) -> Self {
        self.config = config;
        self
    }

    /// Uses this dispatcher, whichever one the config names.
    pub fn dispatcher(mut self, dispatcher: impl Dispatcher) -> Self {
        self.dispatcher = Some(Arc::new(dispatcher));
        self
    }

    setters! {
        workers: usize,
        capacity: usize,
        overflow: Overflow,
        wait: WaitStrategy,
        attempts: u32,
        backoff: Duration,
        jitter: f64,
        clock: Clock,
        handler_spans: HandlerSpans,
        shutdown_timeout: Duration,
        dead_event_limit: usize,
        dead_letter_limit: usize,
        headroom: usize,
        max_cascade: usize,
        alert_after: Duration,
        alert_queue_above: usize,
        name: impl Into<String>,
    }

    /// Sets [`BusConfig::max_backoff`], which then limits even the first wait.
    pub fn max_backoff(mut self, max_backoff: Duration) -> Self {
        self.config.set_max_backoff(max_backoff);
        self
    }

    /// Adds a [`Middleware`], up to 64 in all. The first is outermost.
    pub fn middleware(mut self, middleware: impl Middleware) -> Self {
        self.middleware.push(Arc::new(middleware));
        self
    }

    /// Calls `hook` with each dead letter, on the thread of the handler that failed.
    ///
    /// If the hook publishes or redelivers, and that fails in turn, the hook is not called for it.
    pub fn on_error(mut self, hook: impl Fn(&DeadLetter) + Send + Sync + 'static) -> Self {
        self.on_error = Some(Box::new(hook));
        self
    }

    /// Calls `hook` with each alert, on the thread that watches. It needs [`alert_after`](Self::alert_after).
    pub fn on_alert(mut self, hook: impl Fn(&Alert) + Send + Sync + 'static) -> Self {
        self.watch.on_alert = Some(Box::new(hook));
        self
    }

    /// Has a thread call [`EventBus::record_metrics`] at this period, which is at least 1 ms.
    #[cfg(feature = "metrics")]
    pub fn metrics_every(mut self, period: Duration) -> Self {
        self.watch.metrics_every = Some(period);
        self
    }

    /// Makes the bus. Workers start with their first subscription.
    ///
    /// # Errors
    /// If a setting is out of range, or the thread for alerts or metrics cannot start.
    pub fn build(self) -> Result<EventBus, ConfigError> {
        let dispatcher = self
            .dispatcher
            .unwrap_or_else(|| self.config.named_dispatcher());
        dispatcher.layout().check_threads()?;
        self.config.check(dispatcher.layout().shape)?;
        crate::config::check("middleware", self.middleware.len(), 0, MAX_MIDDLEWARE)?;
        let bus = EventBus::owning(Core::new(
            self.config,
            dispatcher,
            Options::start_with_options,
            self.on_error,
            self.middleware,
        ));
        self.watch.start(bus.core())?;
        Ok(bus)
    }
}

impl fmt::Debug for BusBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BusBuilder")
            .field("config", &self.config)
            .finish_non_exhaustive()
    }
}
