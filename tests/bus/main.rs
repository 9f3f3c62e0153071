//! One suite that holds every dispatcher to every guarantee, and the tests of single features.

#[path = "../support/mod.rs"]
mod support;
#[macro_use]
mod rig;

mod async_calls;
mod blocking;
mod cancel;
mod compile_errors;
mod config;
mod deadlines;
mod deadlock;
mod dispatchers;
mod failure;
mod fairness;
mod flush_and_shutdown;
mod gauges;
mod memory;
mod model;
mod observing;
mod order;
mod overflow;
mod routing;
mod subscribing;
mod tasks;
