//! Calling a handler: subscriptions, retries, dead letters and statistics, for the bus and for topics.

mod activity;
mod attempt;
mod callee;
mod closing;
mod dead_letter;
mod handler;
#[cfg(feature = "metrics")]
mod metrics;
mod retry;
mod shared;
mod stats;
mod subscriber;
mod subscription;
mod threads;

pub(crate) use activity::{Activity, Run, Stamp, Tally};
pub(crate) use attempt::{Attempt, Settled};
pub(crate) use callee::{Callee, Filter, Member, exclusive, share};
pub(crate) use closing::{Deputy, Phase};
pub(crate) use dead_letter::Undelivered;
pub use dead_letter::{DeadLetter, DeadLetterQueue, RedeliverError};
pub use handler::{AsyncHandler, Handler, HandlerMut, HandlerOnce, Outcome};
pub(crate) use handler::{IntoResult, NO_RUNTIME};
pub(crate) use retry::{Retry, only_async, retry_methods};
pub(crate) use shared::{ErrorHook, Shared, ThreadState};
pub(crate) use stats::Count;
pub use stats::{BusStats, SubscriptionStats};
pub(crate) use subscriber::{Identity, Subscriber};
pub(crate) use subscription::Control;
pub use subscription::{Subscription, WaitError};
pub(crate) use threads::{Depot, Shift, WorkerThreads};
