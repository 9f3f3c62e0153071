//! The dispatchers that need nothing but a layout and a thread for each worker.

use std::io;
use std::sync::Arc;

use super::{Dispatcher, Layout, Sharing, WaitStrategy, Worker};
use crate::runtime::sync::thread;

macro_rules! on_own_threads {
    ($dispatcher:ty, $name:literal, |$this:pat_param| $layout:expr) => {
        impl Dispatcher for $dispatcher {
            fn layout(&self) -> Layout {
                let $this = self;
                $layout.on_threads()
            }

            fn start(&self, worker: Worker) -> io::Result<()> {
                let thread = thread::Builder::new().name(format!("typebus {}", worker.name()));
                worker.spawn(thread)
            }

            fn name(&self) -> &'static str {
                $name
            }
        }
    };
}

/// Handlers run on the publisher's thread, before `publish` returns. In config: `sync`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Inline;

on_own_threads!(Inline, "sync", |_| Layout::inline());

/// Each subscription has a thread, so a slow one holds up only itself until its queue is full.
#[derive(Clone, Copy, Debug, Default)]
pub struct PerHandler;

on_own_threads!(PerHandler, "per_handler", |_| Layout::per_handler()
    .or_shared(Sharing::OwnThreads));

/// A fixed number of threads, of which an event's key chooses one.
///
/// Events with one key keep their order across event types; keyless events keep theirs by type.
/// One handler may run on several shards at once. Clones share their shards within a bus.
#[derive(Clone, Debug)]
pub struct Sharded(Arc<usize>);

impl Sharded {
    /// `shards` threads, 1 to 4,096. They start with the first subscription and end with the last.
    pub fn new(shards: usize) -> Self {
        Self(Arc::new(shards))
    }
}

on_own_threads!(Sharded, "sharded", |this| Layout::sharded(*this.0)
    .or_shared(Sharing::of(&this.0)));

/// Each subscription has a thread, which watches its queue closely, for the lowest latency.
///
/// The queue's memory is allocated beforehand, and used over and over.
#[derive(Clone, Debug, Default)]
pub struct Ring(WaitStrategy);

impl Ring {
    /// A ring whose subscribers `wait` in this way.
    pub fn new(wait: WaitStrategy) -> Self {
        Self(wait)
    }
}

on_own_threads!(Ring, "ring", |this| Layout::ring(this.0)
    .or_shared(Sharing::OwnThreads));
