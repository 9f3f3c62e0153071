//! Which store a broker uses, and that store's settings.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use crate::config::{self, ConfigError};
use crate::store::{Fsync, Settings};
use crate::worker::{Clock, HandlerSpans};

/// Where a broker keeps its topics.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum StoreKind {
    /// In this process.
    #[default]
    Memory,
    /// In a directory. It needs the `disk` feature.
    Disk,
    /// On a Kafka cluster. It needs the `kafka` feature.
    Kafka,
}

/// A broker's settings: a flat table, from any serde source, in which every key is optional.
///
/// A key that the chosen store does not use is accepted; an unknown key is not.
///
/// Give it a table of its own. Under `#[serde(flatten)]` serde passes on only the keys that are
/// spelled exactly, so `Store = "disk"` is ignored and the topics stay in memory. The store that
/// is chosen is logged at the `info` level.
///
/// ```
/// use typebus::{Broker, BrokerConfig};
///
/// let config: BrokerConfig = toml::from_str(r#"store = "memory""#)?;
/// let broker = Broker::from_config(config)?;
/// # anyhow::Ok(())
/// ```
#[derive(Clone, PartialEq)]
#[non_exhaustive]
pub struct BrokerConfig {
    /// `memory` (the default), `disk` or `kafka`.
    pub store: StoreKind,
    /// The broker's label in metrics. The default is `broker`.
    pub name: String,
    /// Disk: the directory. A leading `~` or `$HOME` is refused, since only a shell expands them.
    pub path: Option<PathBuf>,
    /// Disk: `always` (the default), `never`, or a period such as `100ms`.
    pub fsync: Fsync,
    /// Kafka: one or more `host:port`, with commas between.
    pub bootstrap_servers: Option<String>,
    /// Kafka: settings for the client. `Debug` shows no value of these.
    pub properties: BTreeMap<String, String>,
    /// Disk and Kafka: the limit on a record's key, headers and encoded value together. The default
    /// is 1,048,576, and the most is 64 MiB.
    pub max_record_bytes: usize,
    /// How long a call to Kafka may take, and a topic's handler may wait for room. The default is 30 s.
    pub timeout: Duration,
    /// How long dropping the last handle waits for handlers. The default is 10 s.
    pub shutdown_timeout: Duration,
    /// How many dead letters each subscription keeps in memory. The default is 1,024.
    pub dead_letter_limit: usize,
    /// Which span a handler runs in, when this process published its record inside one:
    /// `follows_from` (the default), `inherit` or `off`.
    pub handler_spans: HandlerSpans,
    /// The clock of async handlers' timeouts, backoffs and lingers: `real` (the default) or `tokio`.
    pub clock: Clock,
}

impl Default for BrokerConfig {
    fn default() -> Self {
        Self {
            store: StoreKind::default(),
            name: "broker".to_owned(),
            path: None,
            fsync: Fsync::default(),
            bootstrap_servers: None,
            properties: BTreeMap::new(),
            max_record_bytes: 1 << 20,
            timeout: Duration::from_secs(30),
            shutdown_timeout: Duration::from_secs(10),
            dead_letter_limit: 1024,
            handler_spans: HandlerSpans::default(),
            clock: Clock::Real,
        }
    }
}

impl BrokerConfig {
    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        let (least, day) = (Duration::from_millis(1), Duration::from_secs(24 * 3600));
        config::check_name(&self.name)?;
        if let (StoreKind::Disk, Some(path)) = (self.store, &self.path) {
            check_path(path)?;
        }
        if let Fsync::Every(period) = self.fsync {
            config::check("fsync", period, least, day)?;
        }
        config::check(
            "max_record_bytes",
            self.max_record_bytes,
            1,
            Settings::MAX_RECORD_BYTES,
        )?;
        config::check("timeout", self.timeout, least, day)?;
        config::check_wait("shutdown_timeout", self.shutdown_timeout)?;
        config::check_events("dead_letter_limit", self.dead_letter_limit)
    }
}

/// Refuses what a shell would have expanded. Taken as it is, it would put the store under the
/// working directory.
fn check_path(path: &Path) -> Result<(), ConfigError> {
    let Some(Component::Normal(first)) = path.components().next() else {
        return Ok(());
    };
    let first = first.to_string_lossy();
    if !first.starts_with(['~', '$', '%']) {
        return Ok(());
    }
    let problem = format!(
        "it begins with {:?}, which only a shell expands; give the full path, or put \"./\" before \
         it for a directory of that name",
        config::shorten(&first)
    );
    Err(ConfigError::new("path", problem))
}

impl fmt::Debug for BrokerConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BrokerConfig")
            .field("store", &self.store)
            .field("name", &self.name)
            .field("path", &self.path)
            .field("fsync", &self.fsync)
            .field("bootstrap_servers", &self.bootstrap_servers)
            .field("properties", &self.properties.keys())
            .field("max_record_bytes", &self.max_record_bytes)
            .field("timeout", &self.timeout)
            .field("shutdown_timeout", &self.shutdown_timeout)
            .field("dead_letter_limit", &self.dead_letter_limit)
            .field("handler_spans", &self.handler_spans)
            .field("clock", &self.clock)
            .finish()
    }
}

#[cfg(feature = "serde")]
mod table {
    use serde::de::{self, Deserialize, Deserializer, MapAccess};

    use super::*;
    use crate::config::{Table, Value, keys};

    impl<'de> Deserialize<'de> for BrokerConfig {
        fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
            config::deserialize(source)
        }
    }

    impl Table for BrokerConfig {
        const NAME: &'static str = "BrokerConfig";

        keys! { |value|
            store = value.choice(&[
                ("memory", StoreKind::Memory),
                ("disk", StoreKind::Disk),
                ("kafka", StoreKind::Kafka),
            ])?;
            name = value.text().to_owned();
            path = Some(value.quoted_text()?.into());
            fsync = fsync(&value)?;
            bootstrap_servers = Some(value.text().to_owned());
            max_record_bytes = value.number(1, Settings::MAX_RECORD_BYTES)?;
            timeout = value.duration()?;
            shutdown_timeout = value.duration()?;
            dead_letter_limit = value.number(0, config::MAX_EVENTS)?;
            handler_spans = value.choice(HandlerSpans::WORDS)?;
            clock = value.choice(Clock::WORDS)?;
            @properties = |table| Properties("", table);
        }

        fn validate(&self) -> Result<(), ConfigError> {
            BrokerConfig::validate(self)
        }
    }

    fn fsync(value: &Value) -> Result<Fsync, ConfigError> {
        let word = value.choice(&[("always", Fsync::Always), ("never", Fsync::Never)]);
        let fsync = word.or_else(|_| value.duration().map(Fsync::Every));
        fsync.map_err(|_| value.refuse("always, never, or a period such as \"100ms\""))
    }

    /// Reads what lies under a dotted name. TOML makes nested tables of `sasl.username = ".."`.
    struct Properties<'a>(&'a str, &'a mut BTreeMap<String, String>);

    const MAX_PROPERTY_NAME: usize = 256;

    /// Parts of the names of properties whose text must arrive exactly as it was typed.
    const CREDENTIALS: [&str; 5] = ["password", "passphrase", "secret", "username", "client.id"];

    impl Properties<'_> {
        /// A source that took `007123` for a number has already lost its zeros.
        fn set_parsed<E: de::Error>(self, value: impl ToString) -> Result<(), E> {
            let name = self.0.to_ascii_lowercase().replace('_', ".");
            // The plain `client.id` is only a label, unlike OAuth's.
            if name != "client.id" && CREDENTIALS.iter().any(|part| name.contains(part)) {
                let problem = format!("{:?} {}", self.0, config::NOT_TEXT);
                return Err(E::custom(ConfigError::new("properties", problem)));
            }
            self.set(value)
        }

        /// No error shows the value, which may be a secret.
        fn set<E: de::Error>(self, value: impl ToString) -> Result<(), E> {
            let problem = match self.0 {
                "" => "expected a table of names and values".to_owned(),
                name if self.1.insert(name.into(), value.to_string()).is_some() => {
                    format!("{name:?} is given twice")
                }
                _ => return Ok(()),
            };
            Err(E::custom(ConfigError::new("properties", problem)))
        }
    }

    impl<'de> de::DeserializeSeed<'de> for Properties<'_> {
        type Value = ();

        fn deserialize<D: Deserializer<'de>>(self, source: D) -> Result<(), D::Error> {
            source.deserialize_any(self)
        }
    }

    macro_rules! scalars {
        ($($visit:ident($scalar:ty)),+) => {$(
            fn $visit<E: de::Error>(self, value: $scalar) -> Result<(), E> {
                self.set_parsed(value)
            }
        )+};
    }

    impl<'de> de::Visitor<'de> for Properties<'_> {
        type Value = ();

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("`properties` to be a table of text, numbers and booleans")
        }

        fn visit_str<E: de::Error>(self, value: &str) -> Result<(), E> {
            self.set(value)
        }

        scalars!(
            visit_i128(i128),
            visit_u128(u128),
            visit_bool(bool),
            visit_i64(i64),
            visit_u64(u64),
            visit_f64(f64)
        );

        fn visit_unit<E>(self) -> Result<(), E> {
            Ok(())
        }

        fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<(), M::Error> {
            while let Some(key) = map.next_key::<String>()? {
                let dot = if self.0.is_empty() { "" } else { "." };
                let name = format!("{}{dot}{}", self.0, key.trim());
                if !(1..=MAX_PROPERTY_NAME).contains(&name.len()) {
                    let problem = format!("a name is 1 to {MAX_PROPERTY_NAME} bytes long");
                    return Err(de::Error::custom(ConfigError::new("properties", problem)));
                }
                map.next_value_seed(Properties(&name, self.1))?;
            }
            Ok(())
        }
    }
}
