use std::io;

use tokio::runtime::{self, Handle, RuntimeFlavor};
use tokio::task;

use super::{Dispatcher, Layout, Sharing, Worker};

/// Handlers run as tasks of a tokio runtime, multi-thread or current-thread.
///
/// The bus never blocks a thread that the runtime needs: there `publish` takes a full queue's
/// headroom, and `flush` is refused. Use `publish_async` and `flush_async`, or `spawn_blocking`.
///
/// ```
/// use typebus::{EventBus, dispatch::Tokio};
///
/// let runtime = tokio::runtime::Runtime::new()?;
/// let bus = EventBus::builder().dispatcher(Tokio::new(runtime.handle().clone())).build()?;
/// let _sub = bus.subscribe_async::<String>(|text| async move { println!("{text}") });
/// runtime.block_on(bus.publish_async("hello".to_owned()))?;
/// # anyhow::Ok(())
/// ```
#[derive(Clone, Debug)]
pub struct Tokio {
    runtime: Handle,
    layout: Layout,
}

impl Tokio {
    /// One task for each subscription.
    pub fn new(runtime: Handle) -> Self {
        Self {
            runtime,
            layout: Layout::per_handler(),
        }
    }

    /// `shards` tasks (1 to 4,096) for all subscriptions. An event's key chooses one.
    pub fn sharded(runtime: Handle, shards: usize) -> Self {
        Self {
            runtime,
            layout: Layout::sharded(shards),
        }
    }
}

impl Dispatcher for Tokio {
    fn layout(&self) -> Layout {
        self.layout.or_shared(Sharing::Runtime(self.runtime.id()))
    }

    fn start(&self, worker: Worker) -> io::Result<()> {
        self.runtime.spawn(worker.into_future());
        Ok(())
    }

    fn needs_current_thread(&self) -> bool {
        if !Handle::try_current().is_ok_and(|current| current.id() == self.runtime.id()) {
            return false;
        }
        // There is no index in `spawn_blocking` or `block_in_place`, which may wait.
        runtime::worker_index().is_some()
            // The thread that enters a current-thread runtime may be the only one that drives it.
            || (task::try_id().is_none() && self.runtime.runtime_flavor() == RuntimeFlavor::CurrentThread)
            // A runtime that shuts down drops its tasks one by one, perhaps on this very thread.
            || self.is_shutting_down()
    }

    fn name(&self) -> &'static str {
        "tokio"
    }
}

impl Tokio {
    /// A runtime that is shutting down cancels a new task at once.
    fn is_shutting_down(&self) -> bool {
        let probe = self.runtime.spawn(std::future::pending::<()>());
        let is_cancelled = probe.is_finished();
        probe.abort();
        is_cancelled
    }
}
