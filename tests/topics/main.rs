//! Topics on the memory store.

#[path = "suite/local.rs"]
mod local_suite;
mod memory;
mod suite;
#[path = "../support/mod.rs"]
mod support;

fn fixture() -> suite::Fixture {
    suite::Fixture::new(typebus::Broker::in_memory())
}
