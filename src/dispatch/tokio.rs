use std::io;
use std::task::{Context, Poll, Waker};

use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::task::{self, coop};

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
        Handle::try_current().is_ok_and(|current| current.id() == self.runtime.id())
            && match task::try_id() {
                Some(_) => is_cooperative(),
                // Outside a task, only a current-thread runtime depends on the thread in `block_on`.
                None => self.runtime.runtime_flavor() == RuntimeFlavor::CurrentThread,
            }
    }

    fn name(&self) -> &'static str {
        "tokio"
    }
}

/// Tells an async task from `spawn_blocking` and `block_in_place`: only it has a budget to run out of.
fn is_cooperative() -> bool {
    let mut cx = Context::from_waker(Waker::noop());
    // Gives the whole budget back when it is dropped.
    let Poll::Ready(_refund) = coop::poll_proceed(&mut cx) else {
        return true;
    };
    (0..=u8::MAX).any(|_| {
        coop::poll_proceed(&mut cx)
            .map(|unit| unit.made_progress())
            .is_pending()
    })
}
