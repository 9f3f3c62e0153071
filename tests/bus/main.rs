//! One suite that holds every dispatcher to every guarantee, and the tests of single features.

#[path = "../support/mod.rs"]
mod support;
#[macro_use]
mod rig;

mod async_calls;
mod batches;
mod blocking;
mod cancel;
mod compile_errors;
mod concurrency;
mod config;
mod deadlines;
mod deadlock;
mod dispatchers;
mod dropped_futures;
mod failure;
mod fairness;
mod flush_and_shutdown;
mod gauges;
mod inbox;
mod keys;
mod latest;
mod listeners;
mod memory;
mod middleware;
mod model;
mod observing;
mod order;
mod overflow;
mod paused_clock;
mod receipts;
mod requests;
mod retained;
mod retries;
mod routing;
mod service_model;
mod subscribing;
mod tasks;
