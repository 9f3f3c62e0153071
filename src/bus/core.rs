use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use super::registry::Registry;
use super::{BusConfig, DeadEventQueue};
use crate::dispatch::Dispatcher;
use crate::event::{Cause, Parcel};
use crate::queue::{Epoch, Epochs};
use crate::runtime::sync::{Mutex, ThreadLocal};
use crate::worker::WorkerThreads;
use crate::worker::{Deputy, ErrorHook, Member, Shared, WaitError};

/// What every handle of one bus points to. Each file of this module adds the methods of its job.
pub(crate) struct Core {
    pub(crate) shared: Arc<Shared>,
    pub(super) epochs: Arc<Epochs>,
    pub(super) registry: Registry,
    pub(super) config: BusConfig,
    pub(super) dispatcher: Arc<dyn Dispatcher>,
    /// Each thread's nested publishes. The lock is never contended.
    pub(super) cascades: ThreadLocal<Mutex<VecDeque<Deferred>>>,
    pub(super) dead_events: DeadEventQueue,
    pub(super) threads: Arc<WorkerThreads>,
    /// Set when a shutdown misses its deadline, before the backlog is dropped.
    pub(super) halted: OnceLock<WaitError>,
    pub(super) deputy: Deputy,
}

/// A publish from an inline handler, whose own inline handlers wait their turn.
pub(super) struct Deferred {
    pub(super) parcel: Parcel,
    pub(super) members: Arc<[Member]>,
    pub(super) cause: Cause,
    /// The nested publish has returned, so a flush must wait for it.
    pub(super) epoch: Arc<Epoch>,
}

impl Core {
    pub(super) fn new(
        config: BusConfig,
        dispatcher: Arc<dyn Dispatcher>,
        on_error: Option<ErrorHook>,
    ) -> Arc<Self> {
        let shared = Shared::new(config.name.clone(), config.dead_letter_limit, on_error);
        Arc::new(Self {
            epochs: Epochs::new(),
            registry: Registry::new(&shared),
            shared,
            dead_events: DeadEventQueue::new(config.dead_event_limit),
            config,
            dispatcher,
            cascades: ThreadLocal::new(),
            threads: Arc::default(),
            halted: OnceLock::new(),
            deputy: Deputy::default(),
        })
    }
}
