//! Where and when handlers run.
//!
//! A [`Dispatcher`] says how events are queued and finds each [`Worker`] a thread. It never sees an
//! event, so it cannot break order, accounting or isolation.
//!
//! | dispatcher | handlers run on | order |
//! |---|---|---|
//! | [`Inline`] | the publisher's thread | per publishing thread |
//! | [`PerHandler`] | one thread per subscription | total for an event type |
//! | [`Sharded`] | N threads, chosen by key | per key, across event types |
//! | [`Pool`] | N threads shared by all subscriptions | total for an event type |
//! | [`Ring`] | one thread per subscription, which may spin | total for an event type |
//! | [`Manual`] | whichever thread pumps it | publish order |
//! | `Tokio` (feature `tokio`) | tasks | total for an event type, or per key |

mod layout;
mod manual;
mod pool;
mod pump;
mod threads;
#[cfg(feature = "tokio")]
mod tokio;
mod worker;

use std::io;
use std::sync::Arc;

#[cfg(feature = "tokio")]
pub use self::tokio::Tokio;
pub use layout::{Layout, WaitStrategy};
pub(crate) use layout::{Shape, Sharing};
pub use manual::Manual;
pub use pool::Pool;
pub(crate) use pump::Pump;
pub use threads::{Inline, PerHandler, Ring, Sharded};
pub use worker::{Turn, Worker};

/// Finds threads for a bus's workers.
///
/// ```
/// use std::io;
/// use typebus::dispatch::{Dispatcher, Worker};
///
/// struct OnRayon;
///
/// impl Dispatcher for OnRayon {
///     fn start(&self, worker: Worker) -> io::Result<()> {
///         worker.on_ready(|turn| rayon::spawn_fifo(|| turn.run()));
///         Ok(())
///     }
///
///     fn needs_current_thread(&self) -> bool {
///         rayon::current_thread_index().is_some()
///     }
/// }
///
/// let bus = typebus::EventBus::builder().dispatcher(OnRayon).build()?;
/// # Ok::<(), anyhow::Error>(())
/// ```
///
/// The bus calls these methods with no lock held. It promises that a worker has at most one [`Turn`]
/// at a time; the dispatcher promises to run every turn that it is handed, soon.
pub trait Dispatcher: Send + Sync + 'static {
    /// How events are queued. The answer must not change.
    fn layout(&self) -> Layout {
        Layout::per_handler()
    }

    /// Sets one worker going, with [`Worker::spawn`] or [`Worker::on_ready`].
    ///
    /// # Errors
    /// If there is no thread for it. The subscription then fails.
    fn start(&self, worker: Worker) -> io::Result<()>;

    /// Whether workers may be unable to run while the calling thread blocks.
    ///
    /// On such a thread the bus never waits for them. It asks only when it is about to wait.
    fn needs_current_thread(&self) -> bool {
        false
    }

    /// The name that [`EventBus::subscribers`](crate::EventBus::subscribers) shows.
    fn name(&self) -> &'static str {
        std::any::type_name::<Self>()
    }
}

macro_rules! forward {
    ($pointer:ident, |$this:ident| $layout:expr) => {
        impl<D: Dispatcher + ?Sized> Dispatcher for $pointer<D> {
            fn layout(&self) -> Layout {
                let $this = self;
                $layout
            }

            fn start(&self, worker: Worker) -> io::Result<()> {
                (**self).start(worker)
            }

            fn needs_current_thread(&self) -> bool {
                (**self).needs_current_thread()
            }

            fn name(&self) -> &'static str {
                (**self).name()
            }
        }
    };
}

forward!(Box, |this| (**this).layout());
forward!(Arc, |this| (**this).layout().or_shared(Sharing::of(this)));
