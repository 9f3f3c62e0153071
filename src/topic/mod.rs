//! Named topics: everything between the public handles and a store.
//!
//! A [`Broker`] owns a `Catalog` of open topics. A [`Topic`] appends to its store directly. A
//! [`Reader`] is a store session and nothing more. A subscription is a worker whose source is a
//! `Runner`. That reads from `Cursors`, which has a `TopicCursor` for each topic, and it is flushed and
//! cancelled through its `ConsumerControl`.

mod broker;
mod codec;
mod consume;
mod handle;
mod log;
mod names;
mod offload;
mod publish;
mod spans;
#[cfg(all(test, feature = "serde", not(shuttle)))]
mod tests;

pub use broker::Broker;
pub use broker::builder::TopicBuilder;
pub use broker::config::{BrokerConfig, StoreKind};
pub use broker::entry::Start;
pub use codec::Codec;
pub use consume::consumer::Consumer;
pub use consume::dead_letters::Origin;
pub(crate) use consume::failure::Halt;
pub use consume::pattern::Pattern;
pub use consume::policy::{Commit, Gap, OnFailure};
pub use consume::reader::Reader;
pub(crate) use consume::relay::ReceiptSlot;
pub use handle::{Lag, Topic};
pub use publish::message::{Message, TopicPublishError};
