use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use super::{Dispatcher, Layout, Pump, Sharing, Worker};
use crate::runtime::time::Instant;

/// Handlers run when a UI or game loop pumps them, in publish order. It starts a thread only to finish
/// a backlog when the loop's own thread shuts the bus down or drops it.
///
/// ```
/// use typebus::{EventBus, dispatch::Manual};
///
/// let pump = Manual::new();
/// let bus = EventBus::builder().dispatcher(pump.clone()).build()?;
/// let _log = bus.subscribe::<String>(|line| println!("{line}"));
/// bus.publish(String::from("queued until the next frame"))?;
/// assert_eq!(pump.pump(100), 1);
/// # Ok::<(), anyhow::Error>(())
/// ```
///
/// The pump's thread is the one that pumped last or, before that, the one that made this value. The
/// bus never blocks it: a full queue takes a `publish` into its headroom, and `flush` is refused.
#[derive(Clone)]
pub struct Manual(Arc<Pump>);

impl Manual {
    /// A dispatcher for a loop that pumps on every frame.
    pub fn new() -> Self {
        Self::with_wake(|| {})
    }

    /// A dispatcher for a loop that sleeps: `wake` is called, from any thread, when a pump is needed.
    ///
    /// It is called once between pumps, and after a pump that left work. It should only post a message.
    pub fn with_wake(wake: impl Fn() + Send + Sync + 'static) -> Self {
        let pump = Pump::new(false);
        pump.on_wake(Arc::new(wake));
        Self(pump)
    }

    /// Handles up to `max` events on this thread, follow-ups included, and returns how many it did.
    pub fn pump(&self, max: usize) -> usize {
        self.0.pump(max)
    }

    /// Handles events until there are none or `budget` is spent, and returns how many it did.
    ///
    /// A handler is never interrupted, and one waiting event is handled whatever the budget.
    pub fn pump_for(&self, budget: Duration) -> usize {
        self.0.pump_for(budget)
    }

    /// When a retry's backoff ends. A loop that sleeps should pump then, as no thread will wake it.
    pub fn next_retry(&self) -> Option<Instant> {
        self.0.next_retry()
    }
}

impl Dispatcher for Manual {
    fn layout(&self) -> Layout {
        Layout::sharded(1).or_shared(Sharing::of(&self.0))
    }

    fn start(&self, worker: Worker) -> io::Result<()> {
        self.0.start(worker);
        Ok(())
    }

    fn needs_current_thread(&self) -> bool {
        self.0.is_on_current_thread()
    }

    fn name(&self) -> &'static str {
        "manual"
    }
}

impl Default for Manual {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Manual {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Manual").finish_non_exhaustive()
    }
}
