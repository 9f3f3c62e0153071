//! Properties, secrets, TLS and SASL.

use std::net::TcpListener;
use std::time::{Duration, Instant};

use typebus::{Broker, BrokerConfig, Start, TopicError};

use crate::harness::{Cluster, bootstrap, config, login, logs, order, take, trusting, variable};
use crate::support::LONG;

fn refusal(properties: &str) -> String {
    let config = config(&bootstrap(), &format!("[properties]\n{properties}"));
    let error = Broker::from_config(config).unwrap_err();
    assert!(matches!(error, TopicError::Config(_)), "{error:?}");
    format!("{error} {error:?}")
}

#[test]
fn a_property_that_would_break_a_guarantee_is_refused_by_name() {
    for (name, value) in [
        ("enable.idempotence", "false"),
        ("acks", "1"),
        ("request.required.acks", "0"),
        ("topic.acks", "1"),
        ("enable.auto.commit", "true"),
        ("enable.auto.offset.store", "true"),
        ("auto.offset.reset", "'latest'"),
        ("allow.auto.create.topics", "true"),
        ("partition.assignment.strategy", "'range'"),
        ("partitioner", "'consistent'"),
        ("group.id", "'billing'"),
        ("transactional.id", "'one'"),
        ("delivery.timeout.ms", "0"),
        ("delivery.report.only.error", "true"),
        ("max.in.flight", "6"),
        ("retries", "0"),
    ] {
        let error = refusal(&format!("'{name}' = {value}"));
        assert!(error.contains(name), "{name}: {error}");
    }
}

#[test]
fn a_misspelt_property_or_a_bad_value_is_refused_by_name() {
    assert!(refusal("'lingre.ms' = 5").contains("lingre.ms"));
    assert!(refusal("'linger.ms' = 'soon'").contains("linger.ms"));
    assert!(refusal("'client.id' = \"a\\u0000b\"").contains("client.id"));
}

#[test]
fn missing_servers_and_an_unusable_timeout_are_named() {
    let none = toml::from_str("store = 'kafka'").unwrap();
    let error = Broker::from_config(none).unwrap_err().to_string();
    assert!(error.contains("bootstrap_servers"), "{error}");
    let error = Broker::from_config(config(&bootstrap(), "timeout = '5ms'")).unwrap_err();
    assert!(error.to_string().contains("timeout"), "{error}");
}

#[test]
fn a_property_that_agrees_with_ours_is_accepted() {
    let cluster = Cluster::shared();
    let broker = cluster.broker_with("[properties]\nacks = 'all'\n'enable.idempotence' = true");
    assert_eq!(
        cluster.orders(&broker, 1).publish(order(1)).unwrap().offset,
        0
    );
}

#[test]
fn a_cluster_that_is_closed_or_silent_is_an_error_within_the_timeout() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let closed = TcpListener::bind("127.0.0.1:0").unwrap().local_addr();
    for address in [closed, silent.local_addr()].map(|address| address.unwrap().to_string()) {
        let start = Instant::now();
        let error = Broker::from_config(config(&address, "timeout = '1s'")).unwrap_err();
        assert!(
            start.elapsed() < Duration::from_secs(5),
            "{:?}",
            start.elapsed()
        );
        assert!(matches!(error, TopicError::Unavailable { .. }), "{error:?}");
        assert!(error.to_string().contains(&address), "{error}");
    }
}

fn secure(password: &str, more: &str) -> BrokerConfig {
    login(&variable("KAFKA_USER"), password, more)
}

#[test]
fn tls_and_sasl_pass_through_and_the_password_reaches_no_log() {
    let (cluster, password) = (Cluster::shared(), variable("KAFKA_PASSWORD"));

    // The client logs its own name freely, so this puts the password where only we can hide it.
    let more = format!(
        "{}\ndebug = 'conf,security'\n'client.id' = 'id-{password}'",
        trusting()
    );
    let config = secure(&password, &more);
    let mut shown = format!("{config:?} {config:#?}");
    let broker = Broker::from_config(config).unwrap();
    let orders = cluster.orders(&broker, 1);
    orders.publish(order(7)).unwrap();
    let consumer = orders.consumer().group(cluster.name("audit"));
    let mut reader = consumer.start(Start::Earliest).reader().unwrap();
    assert_eq!(*take(&mut reader, 1)[0], order(7));
    reader.commit().unwrap();
    shown += &format!("{broker:?} {orders:?} {reader:?}");

    shown += &logs();
    assert!(
        shown.contains("SCRAM-SHA-256") && shown.contains("id-[redacted]"),
        "{shown}"
    );
    assert!(!shown.contains(&password));
}

#[test]
fn a_wrong_password_or_an_unknown_certificate_is_named_without_waiting_for_the_timeout() {
    let (_cluster, start) = (Cluster::shared(), Instant::now());
    let error = Broker::from_config(secure("hunter2", &trusting())).unwrap_err();
    let error = format!("{error} {error:?}");
    assert!(
        error.contains("uthentication") && !error.contains("hunter2"),
        "{error}"
    );

    let error = Broker::from_config(secure(&variable("KAFKA_PASSWORD"), "")).unwrap_err();
    assert!(error.to_string().contains("certificate"), "{error}");
    assert!(start.elapsed() < LONG);
}

#[test]
fn a_refused_property_does_not_show_a_secret() {
    for properties in [
        "'sasl.pasword' = 'hunter2'",
        "'sasl.jaas.config' = 'hunter2'",
        "'sasl.password' = 'hunter2'\n'security.protocol' = 'hunter2'",
    ] {
        let error = refusal(properties);
        assert!(!error.contains("hunter2"), "{error}");
    }
}
