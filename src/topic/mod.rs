//! Named topics: everything between the public handles and a store.
//!
//! A [`Broker`] owns a `Catalog` of open topics. A [`Topic`] appends to its store directly. A
//! [`Reader`] is a store session and nothing more; a subscription is a `Runner` that a dispatcher
//! drives, with a `Feed` for each topic and a `Link` through which it is flushed and cancelled.

mod broker;
mod builder;
mod catalog;
mod codec;
#[cfg_attr(
    not(any(feature = "disk", feature = "kafka")),
    allow(dead_code, reason = "only those stores keep bytes")
)]
mod coded;
mod config;
mod consumer;
mod dead_letters;
mod drain;
mod entry;
mod failure;
mod feed;
mod finder;
mod handle;
mod link;
mod log;
mod lost_commits;
mod message;
mod names;
mod pace;
mod partitioner;
mod pattern;
mod policy;
mod publish;
mod reader;
mod room;
mod runner;
mod stores;
mod succession;
#[cfg(all(test, feature = "serde", not(shuttle)))]
mod tests;
mod traffic;

pub use broker::Broker;
pub use builder::TopicBuilder;
pub use codec::Codec;
pub use config::{BrokerConfig, StoreKind};
pub use consumer::Consumer;
pub use dead_letters::Origin;
pub use entry::Start;
pub(crate) use failure::Halt;
pub use handle::{Lag, Topic};
pub use message::{Message, TopicPublishError};
pub use pattern::Pattern;
pub use policy::{Commit, Gap, OnFailure};
pub use reader::Reader;
