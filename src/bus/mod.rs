//! The event bus: its handles, its registry and the path of a publish.

mod builder;
mod config;
mod core;
mod dead_events;
mod enrol;
mod error;
mod handles;
mod index;
mod inline;
mod inspect;
mod publish;
mod publisher;
mod receiver;
mod registry;
mod shutdown;
mod subscribe;
mod watch;

pub use builder::BusBuilder;
pub use config::{BusConfig, DispatcherKind};
pub use dead_events::DeadEventQueue;
pub use error::{PublishError, PublishErrorKind, SubscribeError};
pub use handles::{EventBus, WeakBus};
pub use inspect::SubscriberInfo;
pub use publisher::Publisher;
pub use receiver::Receiver;
pub use subscribe::SubscriptionBuilder;
pub use watch::{Alert, AlertKind};
