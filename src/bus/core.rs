use std::sync::{Arc, OnceLock};

use super::publish::Cascades;
use super::routing::{Registry, Route};
use super::subscribe::Starter;
use super::{BusConfig, DeadEventQueue};
use crate::dispatch::Dispatcher;
use crate::event::{Event, KindOf};
use crate::queue::Epochs;
use crate::worker::{
    BackgroundShutdown, ErasedMiddleware, ErrorHook, Shared, WaitError, WorkerThreads,
};

/// What every handle of one bus points to. Each file of this module adds the methods of its job.
pub(crate) struct Core {
    /// First, so that it is dropped before what its leases point to.
    pub(super) cascades: Cascades,
    pub(crate) shared: Arc<Shared>,
    pub(super) epochs: Arc<Epochs>,
    pub(super) registry: Registry,
    pub(super) config: BusConfig,
    pub(super) dispatcher: Arc<dyn Dispatcher>,
    /// How a subscription with no options of its own is started.
    pub(super) starter: Starter,
    pub(super) dead_events: DeadEventQueue,
    pub(super) threads: Arc<WorkerThreads>,
    /// Set when a shutdown misses its deadline, before the backlog is dropped.
    pub(super) missed_deadline: OnceLock<WaitError>,
    pub(super) background_shutdown: BackgroundShutdown,
}

impl Core {
    pub(super) fn new(
        config: BusConfig,
        dispatcher: Arc<dyn Dispatcher>,
        starter: Starter,
        on_error: Option<ErrorHook>,
        middleware: Vec<Arc<dyn ErasedMiddleware>>,
    ) -> Arc<Self> {
        let (name, limit) = (config.name.clone(), config.dead_letter_limit);
        let shared = Shared::new(name, limit, config.handler_spans, on_error);
        let (epochs, threads) = (Epochs::new(&shared.threads), Arc::default());
        Arc::new(Self {
            registry: Registry::new(&shared, middleware.into()),
            epochs,
            shared,
            dead_events: DeadEventQueue::new(config.dead_event_limit),
            config,
            dispatcher,
            starter,
            cascades: Cascades::new(),
            threads,
            missed_deadline: OnceLock::new(),
            background_shutdown: BackgroundShutdown::default(),
        })
    }

    #[inline(always)]
    pub(super) fn route<E: Event>(&self) -> (KindOf<E>, &Route) {
        let (kind, route) = self.registry.route();
        (kind, route)
    }

    /// As `route`, with the usual look-up inlined.
    #[inline(always)]
    pub(super) fn route_quickly<E: Event>(&self) -> (KindOf<E>, &Route) {
        match self.registry.peek_route() {
            Some((kind, route)) => (kind, route),
            None => self.route(),
        }
    }

    pub(super) fn has_subscribers(&self, route: &Route) -> bool {
        loop {
            if let Some(snapshot) = self.registry.snapshot(route).as_deref() {
                return snapshot.has_subscribers();
            }
        }
    }
}
