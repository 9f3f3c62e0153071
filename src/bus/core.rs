use std::sync::{Arc, OnceLock};

use super::inline::Cascades;
use super::registry::Registry;
use super::{BusConfig, DeadEventQueue};
use crate::delivery::{ErrorHook, Hub, WaitError};
use crate::dispatch::queue::Epochs;
use crate::dispatch::{Crew, Dispatcher};
use crate::sync::Mutex;

/// What every handle of one bus points to. Each file of this module adds the methods of its job.
pub(crate) struct Core {
    pub(crate) hub: Arc<Hub>,
    pub(super) epochs: Arc<Epochs>,
    pub(super) registry: Registry,
    pub(super) config: BusConfig,
    pub(super) dispatcher: Arc<dyn Dispatcher>,
    pub(super) cascades: Cascades,
    pub(super) dead_events: DeadEventQueue,
    pub(super) crew: Arc<Crew>,
    /// Set when a shutdown misses its deadline, before the backlog is dropped.
    pub(super) halted: OnceLock<WaitError>,
    /// The deadline that a background shutdown is keeping, if one has begun.
    pub(super) kept_deadline: Mutex<Option<Option<std::time::Instant>>>,
}

impl Core {
    pub(super) fn new(
        name: Option<String>,
        config: BusConfig,
        dispatcher: Arc<dyn Dispatcher>,
        on_error: Option<ErrorHook>,
    ) -> Arc<Self> {
        let name = name.unwrap_or_else(|| "bus".into());
        let hub = Hub::new(name, config.dead_letter_limit, on_error);
        Arc::new(Self {
            epochs: Epochs::new(),
            registry: Registry::new(&hub),
            hub,
            dead_events: DeadEventQueue::new(config.dead_event_limit),
            config,
            dispatcher,
            cascades: Cascades::new(),
            crew: Arc::default(),
            halted: OnceLock::new(),
            kept_deadline: Mutex::new(None),
        })
    }
}
