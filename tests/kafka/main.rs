//! Topics on a real three-broker cluster:
//!
//! ```sh
//! tests/kafka/cluster run cargo test --features kafka --test kafka -- --test-threads 8
//! ```

#[path = "../topics/suite/bytes.rs"]
mod bytes_suite;
#[path = "../topics/suite/churn.rs"]
mod churn_suite;
#[allow(dead_code, reason = "its `main` is not needed")]
#[path = "../../examples/disk_to_kafka.rs"]
mod disk_to_kafka;
#[path = "../topics/suite/mod.rs"]
mod suite;
#[path = "../support/mod.rs"]
mod support;

mod acl;
mod config;
mod dead_letters;
mod groups;
mod growth;
mod harness;
mod interop;
mod operators;
mod outages;
mod retention;
mod rights;
mod topics;

fn fixture() -> suite::Fixture {
    let cluster = harness::Cluster::shared();
    let mut fixture = suite::Fixture::new(cluster.broker()).prefix(cluster.name(""));
    fixture.brief = std::time::Duration::from_secs(3);
    fixture.keep(cluster)
}
