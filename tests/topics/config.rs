use std::time::Duration;

use typebus::{Broker, BrokerConfig, Fsync, StoreKind, TopicError};

fn parse(text: &str) -> Result<BrokerConfig, String> {
    toml::from_str(text).map_err(|error| error.message().to_owned())
}

#[test]
fn every_key_is_optional_and_one_that_the_store_does_not_use_is_accepted() {
    assert_eq!(parse("").unwrap(), BrokerConfig::default());
    let config = parse("path = 'data'\nbootstrap_servers = 'nowhere'").unwrap();
    assert!(
        Broker::from_config(config)
            .unwrap()
            .topics()
            .unwrap()
            .is_empty()
    );
}

#[test]
fn it_takes_what_people_type() {
    let config = parse("store = ' Disk '\nfsync = '100 ms'\nmax-record-bytes = '2_000'").unwrap();
    assert_eq!(
        (config.store, config.max_record_bytes),
        (StoreKind::Disk, 2000)
    );
    assert_eq!(config.fsync, Fsync::Every(Duration::from_millis(100)));
    assert_eq!(parse("fsync = 'NEVER'").unwrap().fsync, Fsync::Never);
}

#[test]
fn properties_may_be_quoted_or_dotted_and_debug_shows_no_value() {
    let text =
        "[properties]\n'linger.ms' = 5\nsasl.password = ' s3cret'\nsocket.nagle.disable = true";
    let config = parse(text).unwrap();
    let properties: Vec<_> = config
        .properties
        .iter()
        .map(|(k, v)| format!("{k}={v}"))
        .collect();
    assert_eq!(
        properties,
        [
            "linger.ms=5",
            "sasl.password= s3cret",
            "socket.nagle.disable=true"
        ]
    );
    let shown = format!("{config:?}");
    assert!(shown.contains("sasl.password") && !shown.contains("s3cret"));
}

#[test]
fn a_bad_key_or_value_is_refused_by_name() {
    for (text, expected) in [
        ("stor = 'disk'", "\"stor\": unknown key"),
        ("store = 'tape'", "memory, disk, kafka"),
        ("fsync = 100", "always, never, or a period"),
        ("fsync = '0s'", "\"fsync\""),
        ("timeout = '0s'", "\"timeout\""),
        ("max_record_bytes = 99999999999", "1 to 67108864"),
        ("properties = 's3cret'", "a table"),
        ("[properties]\n'a.b' = 1\na.b = 2", "given twice"),
    ] {
        let error = parse(text).unwrap_err();
        assert!(
            error.contains(expected) && !error.contains("s3cret"),
            "{text}: {error}"
        );
    }
}

#[test]
fn settings_made_in_code_are_checked_too() {
    let mut config = BrokerConfig::default();
    config.max_record_bytes = 0;
    let refused = Broker::from_config(config).unwrap_err();
    assert!(matches!(refused, TopicError::Config(error) if error.key() == "max_record_bytes"));

    let topic = Broker::in_memory().topic::<String>("t").create().unwrap();
    let refused = topic.consumer().attempts(0).subscribe(|_| ()).unwrap_err();
    assert!(matches!(refused, TopicError::Config(error) if error.key() == "attempts"));
}
