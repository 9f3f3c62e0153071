//! Config values that a shell or a parser would have changed.

use typebus::{Broker, BrokerConfig, StoreKind, TopicError};

use crate::suite::assert_fails;

fn refusal(text: &str) -> String {
    let refused = toml::from_str::<BrokerConfig>(text).unwrap_err();
    refused.message().to_owned()
}

#[test]
fn a_path_that_only_a_shell_expands_is_refused() {
    for path in [
        "~/events",
        "~",
        "~ada/events",
        "$HOME/events",
        "%APPDATA%/a",
    ] {
        let error = refusal(&format!("store = 'disk'\npath = '{path}'"));
        assert!(error.contains("\"path\"") && error.contains("full path"));
        let mut config = BrokerConfig::default();
        (config.store, config.path) = (StoreKind::Disk, Some(path.into()));
        assert_fails!(Broker::from_config(config), TopicError::Config(e) if e.key() == "path");
    }
    for text in ["store = 'disk'\npath = './~/events'", "path = '~/unused'"] {
        toml::from_str::<BrokerConfig>(text).unwrap();
    }
}

#[test]
fn a_credential_or_path_that_arrives_as_a_number_is_refused_and_not_shown() {
    for text in [
        "[properties]\nsasl.password = 7123",
        "[properties]\n'ssl.key.password' = 7123.0",
        "[properties]\nSASL_USERNAME = 7123",
        "[properties]\nsasl.oauthbearer.client.secret = true",
        "path = 7123.10",
    ] {
        let error = refusal(text);
        assert!(
            error.contains("quote it") && !error.contains("7123"),
            "{error}"
        );
    }
    let text = "[properties]\nsasl.password = '007123'\nclient.id = 7";
    let config: BrokerConfig = toml::from_str(text).unwrap();
    assert_eq!(config.properties["sasl.password"], "007123");
}
