//! A typed event bus, and named topics in memory, on disk or on Kafka.
//!
//! ```
//! use typebus::{Event, EventBus};
//!
//! struct OrderPlaced { cents: u64 }
//! impl Event for OrderPlaced {}
//!
//! let bus = EventBus::new();
//! let sub = bus.subscribe::<OrderPlaced>(|order| println!("{} cents", order.cents));
//! bus.publish(OrderPlaced { cents: 1250 }).unwrap();
//! drop(sub); // cancels
//! ```
//!
//! | | [`EventBus`] | [`Topic`], from a [`Broker`] |
//! |---|---|---|
//! | addressed by | Rust type | name |
//! | keeps events | until handled | until retention removes them |
//! | a slow subscriber | fills its bounded queue, then the [`Overflow`] policy acts | only lags |
//! | swapped in config | the [dispatcher](dispatch) | the store: memory, disk, Kafka |
//!
//! ```
//! use std::time::Duration;
//! use typebus::{Broker, Start, anyhow};
//!
//! fn main() -> anyhow::Result<()> {
//!     let broker = Broker::in_memory();
//!     let chat = broker.topic::<String>("chat").create()?;
//!     chat.publish("said before anyone listened".to_owned())?;
//!     let late = chat.consumer().group("archive").start(Start::Earliest);
//!     let _sub = late.subscribe(|line| println!("{}", line.event()))?;
//!     Ok(broker.shutdown(Duration::from_secs(10))?)
//! }
//! ```
//!
//! # Where to look
//!
//! | To | See |
//! |---|---|
//! | set retries, a queue or a dispatcher for one subscriber | [`EventBus::on`] |
//! | read events in a loop, or as a stream | [`Receiver`] |
//! | hear one user, room or entity | [`SubscriptionBuilder::key`] |
//! | hear a family of events | [`Supertypes`] |
//! | skip stale values, or give latecomers the current one | [`SubscriptionBuilder::latest_per_key`], [`Retained`] |
//! | get a reply, or learn how an event was handled | [`Request`], [`Receipt`] |
//! | handle many events in one call | [`SubscriptionBuilder::subscribe_batch`] |
//! | carry a tenant or a request's id to handlers | [`Middleware`], [`HandlerSpans`] |
//! | run handlers in a UI or game loop, with `&mut App` | [`Inbox`] |
//!
//! # Before you start
//!
//! - A [`Subscription`] ends when it is dropped. Keep it, or `detach` it.
//! - A handler's error or panic never reaches the publisher. After its retries it is logged, and
//!   becomes a [`DeadLetter`]. An event that nobody hears becomes a [`DeadEvent`].
//! - Queues are bounded, and by default a full one makes the publisher wait.
//! - A handler that publishes captures a [`Publisher`] or a [`WeakBus`], not the bus. Call
//!   [`EventBus::shutdown`] before such subscriptions drop, so that their follow-up events are heard.
//!
//! # Features
//!
//! `serde` (default) reads configs and has the codecs. `tokio` adds async handlers, `metrics` the
//! `metrics` facade, and `disk` and `kafka` those stores.
//!
//! The API names types of anyhow 1, serde 1, tokio 1 (1.54 or later) and futures-core 0.3, and reports
//! to tracing 0.1 and metrics 0.25.

#![cfg_attr(docsrs, feature(doc_cfg))]

mod bus;
mod config;
pub mod dispatch;
mod event;
#[cfg(all(doctest, feature = "disk", feature = "metrics", feature = "tokio"))]
mod manual;
#[cfg(all(test, shuttle))]
mod models;
mod queue;
mod runtime;
#[cfg_attr(
    not(feature = "disk"),
    allow(dead_code, unused_imports, reason = "the disk store uses the rest")
)]
mod store;
mod topic;
mod worker;

// Last, so that rustdoc lists its methods after those of the types that it extends.
mod bridge;

/// The error type of handlers and codecs.
pub use anyhow;

pub use bus::{
    Alert, AlertKind, BusBuilder, BusConfig, DeadEventQueue, DispatcherKind, EventBus, Inbox,
    LocalHandler, LocalOutcome, LocalSubscription, PublishError, PublishErrorKind, Publisher,
    Receipt, Receiver, Request, RequestError, Retained, SubscribeError, SubscriberInfo,
    SubscriptionBuilder, WeakBus,
};
pub use config::ConfigError;
pub use event::{DeadEvent, Event, Key, Supertypes};
pub use queue::Overflow;
#[cfg(all(fuzzing, feature = "disk"))]
#[doc(hidden)]
pub use store::disk::fuzz::segment as fuzz_segment;
#[cfg(feature = "disk")]
pub use store::disk::{
    Damage, DiskDir, Repair, Salvaged, StoredGroup, StoredPartition, StoredRecord, StoredTopic,
};
pub use store::{Fsync, Headers, Position, Record, TopicError, WhenFull};
pub use topic::{
    Broker, BrokerConfig, Codec, Commit, Consumer, Gap, Lag, Message, OnFailure, Origin, Pattern,
    Reader, Start, StoreKind, Topic, TopicBuilder, TopicPublishError,
};
pub use worker::{
    AsyncHandler, Attempt, BusStats, Clock, DeadLetter, DeadLetterQueue, Handler, HandlerMut,
    HandlerOnce, HandlerSpans, Listener, Middleware, Outcome, RedeliverError, Report, Subscription,
    SubscriptionStats, WaitError,
};
