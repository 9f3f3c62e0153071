//! Looking at a bus: its subscribers, its diagram, alerts and metrics.

mod inspect;
mod watch;

pub use inspect::SubscriberInfo;
pub(super) use watch::Watch;
pub use watch::{Alert, AlertKind};
