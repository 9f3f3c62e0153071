//! Calling handlers, for the bus and for topics: the worker loop, retries, and the end of a delivery.

mod activity;
mod attempts;
mod by_key;
mod call;
mod closing;
#[cfg(feature = "tokio")]
mod concurrency;
mod context;
mod dead_letter;
mod ending;
mod handler;
#[cfg(feature = "metrics")]
mod metrics;
mod middleware;
mod retry;
mod run;
mod shared;
mod spans;
mod stats;
mod status;
mod subscriber;
mod subscription;
mod threads;
mod tracker;

pub(crate) use activity::{Activity, Stamp, Tally};
pub(crate) use attempts::Delivery;
pub(crate) use by_key::{ByKey, OrderKey};
pub(crate) use call::{Answer, CallOutput, CallResult, exclusive};
pub(crate) use closing::{BackgroundShutdown, Phase};
#[cfg(feature = "tokio")]
pub(crate) use concurrency::{Concurrency, Permit};
pub(crate) use context::{Cause, EventContext, RequestContext};
pub(crate) use dead_letter::Undelivered;
pub use dead_letter::{DeadLetter, DeadLetterQueue, RedeliverError};
pub(crate) use ending::Ending;
pub(crate) use handler::NO_RUNTIME;
#[cfg(feature = "tokio")]
pub(crate) use handler::listen;
pub use handler::{AsyncHandler, Handler, HandlerMut, HandlerOnce, Listener, Outcome};
pub use middleware::{Attempt, Middleware};
pub(crate) use middleware::{ErasedMiddleware, Layers};
pub use retry::Clock;
pub(crate) use retry::{Retry, only_async, retry_methods};
pub(crate) use run::{Batches, Draw, Source, run};
pub(crate) use shared::{ErrorHook, INLINE, Shared, ThreadState};
pub use spans::HandlerSpans;
pub(crate) use spans::inside_span;
pub(crate) use stats::Count;
pub use stats::{BusStats, SubscriptionStats};
pub(crate) use status::WorkerStatus;
pub(crate) use subscriber::{Identity, Subscriber};
pub(crate) use subscription::Control;
pub use subscription::{Subscription, WaitError};
pub(crate) use threads::{ActiveThread, TurnQueue, WorkerThreads};
pub use tracker::Report;
pub(crate) use tracker::{REMINDER_DELAY, Tracker};

/// Without tokio no worker makes two calls at a time, so there is nothing to limit.
#[cfg(not(feature = "tokio"))]
#[derive(Default)]
pub(crate) struct Permit(());

#[cfg(not(feature = "tokio"))]
impl Permit {
    async fn released_during(&mut self, pause: impl Future<Output = ()>) {
        pause.await;
    }
}
