//! Topics on the memory store.

mod config;
#[path = "suite/local.rs"]
mod local_suite;
mod memory;
mod races;
mod seeing;
mod sizes;
mod spelling;
mod suite;
#[path = "../support/mod.rs"]
mod support;

fn fixture() -> suite::Fixture {
    suite::Fixture::new(typebus::Broker::in_memory())
}
