use std::time::Duration;

use serde::Deserialize;
use serde::de::value::{Error, MapDeserializer};
use typebus::{BusConfig, DispatcherKind, EventBus, Overflow};

use crate::rig::{publish_all, record, settle};

fn parse(text: &str) -> Result<BusConfig, String> {
    toml::from_str(text).map_err(|error| error.message().to_owned())
}

#[test]
fn it_takes_what_people_type() {
    for word in [
        "per_handler",
        "per-handler",
        "PER_HANDLER",
        "PerHandler",
        " per handler ",
    ] {
        assert_eq!(
            parse(&format!("dispatcher = '{word}'")).unwrap().dispatcher,
            DispatcherKind::PerHandler
        );
    }
    let environment = [
        ("CAPACITY", " 4_096 "),
        ("overflow", "Drop-Oldest"),
        ("backoff", "500ms"),
        ("max-backoff", "2 s"),
        ("Name", "shop"),
    ];
    let config =
        BusConfig::deserialize(MapDeserializer::<_, Error>::new(environment.into_iter())).unwrap();
    assert_eq!(
        (config.capacity, config.overflow, &*config.name),
        (4096, Overflow::DropOldest, "shop")
    );
    assert_eq!(
        (config.backoff, config.max_backoff),
        (Duration::from_millis(500), Duration::from_secs(2))
    );
    assert_eq!(
        serde_json::from_str::<BusConfig>(r#"{"workers": null}"#).unwrap(),
        BusConfig::default()
    );
}

#[test]
fn a_refusal_names_the_key_and_what_is_allowed() {
    let cases = [
        ("dispacher = 'sync'", "dispacher", "dispatcher, workers"),
        (
            "dispatcher = 'fast'",
            "dispatcher",
            "sync, per_handler, sharded, pool, ring",
        ),
        ("capacity = 0", "capacity", "1 to 1073741824"),
        ("capacity = -1", "capacity", "1 to 1073741824"),
        ("capacity = 1.5", "capacity", "whole number"),
        ("capacity = [1]", "capacity", "number"),
        (
            "capacity = '99999999999999999999999'",
            "capacity",
            "1 to 1073741824",
        ),
        ("capacity = 1\nCapacity = 2", "capacity", "twice"),
        (
            "dispatcher = 'ring'\ncapacity = 1073741824",
            "capacity",
            "1 to 4194304",
        ),
        ("attempts = 0", "attempts", "1 to 1000000"),
        ("workers = 4097", "workers", "1 to 4096"),
        ("backoff = 500", "backoff", "unit"),
        ("backoff = '0'", "backoff", "unit"),
        ("backoff = '5M'", "backoff", "unit"),
        (
            "backoff = '18446744073709551615s 1000000000ns'",
            "backoff",
            "unit",
        ),
        (
            "shutdown_timeout = '500000 years'",
            "shutdown_timeout",
            "out of range",
        ),
        ("alert_queue_above = 5", "alert_queue_above", "alert_after"),
    ];
    for (text, key, allowed) in cases {
        let message = parse(text).expect_err(text);
        assert!(
            message.contains(key) && message.contains(allowed),
            "{text}: {message}"
        );
    }
    assert_eq!(
        EventBus::builder().capacity(0).build().unwrap_err().key(),
        "capacity"
    );
}

#[test]
fn one_line_swaps_the_dispatcher_even_with_every_size_at_its_limit() {
    let sizes = "headroom = 1073741824\ndead_event_limit = 1073741824\ndead_letter_limit = 1073741824\nworkers = 2";
    for name in ["sync", "per_handler", "sharded", "pool", "ring"] {
        let capacity = if name == "ring" { 1 << 22 } else { 1 << 30 };
        let config = parse(&format!(
            "dispatcher = '{name}'\ncapacity = {capacity}\n{sizes}"
        ))
        .unwrap();
        let bus = EventBus::from_config(config).unwrap();
        let (_subscription, seen) = record(&bus);
        publish_all(&bus, [1, 2]);
        settle(&bus);
        assert_eq!(
            (bus.subscribers()[0].dispatcher, seen.get()),
            (name, vec![1, 2])
        );
    }
}
