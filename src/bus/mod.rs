//! The event bus: its handles, its registry and the path of a publish.

mod builder;
mod config;
mod core;
mod dead_events;
mod error;
mod handles;
mod inbox;
mod observe;
mod publish;
mod publisher;
mod receipt;
mod receiver;
mod request;
mod retained;
mod routing;
mod shutdown;
mod subscribe;

pub use builder::BusBuilder;
pub use config::{BusConfig, DispatcherKind};
pub use dead_events::DeadEventQueue;
pub use error::{PublishError, PublishErrorKind, SubscribeError};
pub use handles::{EventBus, WeakBus};
pub use inbox::{Inbox, LocalHandler, LocalOutcome, LocalSubscription};
pub use observe::{Alert, AlertKind, SubscriberInfo};
pub use publisher::Publisher;
pub use receipt::Receipt;
pub(crate) use receipt::Verdict;
pub use receiver::Receiver;
pub use request::{Request, RequestError};
pub use retained::Retained;
pub use subscribe::SubscriptionBuilder;
