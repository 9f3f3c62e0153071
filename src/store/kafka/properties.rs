//! What each kind of client is told: our defaults, then the user's properties, then what the
//! guarantees rest on.

use std::collections::BTreeMap;
use std::time::Duration;

use rdkafka::ClientConfig;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::KafkaError;

use crate::store::{Result, Settings, TopicError};

/// Properties that are ours to set: the names of each, the values that agree with ours, and why.
#[rustfmt::skip]
const RESERVED: &[(&[&str], &[&str], &str)] = &[
    (&["enable.idempotence"], &["true"], "a retry could repeat or reorder records"),
    (&["acks", "request.required.acks"], &["all", "-1"], "an acknowledged record could be lost"),
    (&["queuing.strategy"], &["fifo"], "records would be reordered"),
    (&["delivery.report.only.error"], &["false"], "a publish would not learn its position"),
    (&["transactional.id"], &[], "publishes are not transactional"),
    (&["partitioner"], &["murmur2", "murmur2_random"], "keys are placed by murmur2 in every store"),
    (&["allow.auto.create.topics"], &["false"], "a mistyped name would make a topic"),
    (&["enable.auto.commit", "auto.commit.enable"], &["false"], "a record could be committed before it is handled"),
    (&["enable.auto.offset.store"], &["false"], "a record could be committed before it is handled"),
    (&["offset.store.method"], &["broker"], "other members could not see the commits"),
    (&["auto.offset.reset"], &["error"], "records could be skipped in silence; use `.start(..)`"),
    (&["enable.partition.eof"], &["true"], "a flush could wait for offsets that hold no record"),
    (&["partition.assignment.strategy"], &["cooperative-sticky"], "every rebalance would move every partition"),
    (&["group.id"], &[], "each consumer names its own group with `.group(..)`"),
    (&["bootstrap.servers", "metadata.broker.list"], &[], "set `bootstrap_servers` instead"),
    (&["message.timeout.ms", "delivery.timeout.ms"], &[], "set `timeout` instead"),
    (&["message.max.bytes"], &[], "set `max_record_bytes` instead"),
];

/// A property is secret if its name holds one of these.
const SECRET_WORDS: &[&str] = &["pass", "secret", "key.pem", "jaas", "oauthbearer.config"];

const MIN_TIMEOUT: Duration = Duration::from_millis(100);
const DEFAULT_COMMIT_INTERVAL: Duration = Duration::from_millis(500);

/// Kafka's own default limit on a batch, which the client's default batch size assumes.
const DEFAULT_BATCH_BYTES: usize = 1_048_588;
/// Room for the framing of a batch, a record and its headers.
const FRAMING_BYTES: usize = 8 << 10;

/// The keys of the broker's config that concern Kafka.
pub(crate) struct KafkaOptions<'a> {
    pub(crate) bootstrap_servers: &'a str,
    pub(crate) properties: &'a BTreeMap<String, String>,
    pub(crate) timeout: Duration,
    pub(crate) max_record_bytes: usize,
}

pub(super) struct Properties {
    common: ClientConfig,
    pub(super) servers: String,
    pub(super) timeout: Duration,
    pub(super) commit_interval: Duration,
    /// The largest batch that we may send, and so that our topics must accept.
    pub(super) batch_bytes: usize,
    pub(super) secrets: Secrets,
}

impl Properties {
    pub(super) fn new(options: &KafkaOptions<'_>) -> Result<Self> {
        let (servers, timeout) = (options.bootstrap_servers.trim(), options.timeout);
        if servers.is_empty() {
            let reason = "the Kafka store needs a list of `host:port`, separated by commas";
            return Err(TopicError::invalid("bootstrap_servers", reason));
        }
        if timeout < MIN_TIMEOUT {
            return Err(TopicError::invalid(
                "timeout",
                "on Kafka it must be at least 100ms",
            ));
        }

        let secrets = Secrets::among(options.properties);
        let mut common = ClientConfig::new();
        for (name, value) in options.properties {
            if !is_ours(name, value)? {
                check(name, value, &secrets)?;
                // The client takes aliases in no fixed order, so our default must share a name.
                let is_linger = name == "queue.buffering.max.ms";
                common.set(if is_linger { "linger.ms" } else { name }, value);
            }
        }
        common.set_log_level(match common.get("debug") {
            Some(_) => RDKafkaLogLevel::Debug,
            None => RDKafkaLogLevel::Warning,
        });
        default(&mut common, "client.id", "typebus");
        default(&mut common, "reconnect.backoff.max.ms", "1000");
        default(&mut common, "socket.keepalive.enable", "true");
        // Until then the client takes a deleted topic for one that is about to appear.
        default(&mut common, "topic.metadata.propagation.max.ms", "3000");
        common.set("bootstrap.servers", servers);
        common.set("allow.auto.create.topics", "false");

        let interval = common.get("auto.commit.interval.ms");
        let interval = interval.and_then(|millis| millis.parse().ok());
        let largest = options.max_record_bytes + Settings::DEAD_LETTER_BYTES + FRAMING_BYTES;
        Ok(Self {
            common,
            servers: servers.to_owned(),
            timeout,
            commit_interval: interval.map_or(DEFAULT_COMMIT_INTERVAL, Duration::from_millis),
            batch_bytes: largest.max(DEFAULT_BATCH_BYTES),
            secrets,
        })
    }

    pub(super) fn is_verbose(&self) -> bool {
        self.common.get("debug").is_some()
    }

    /// For a client that changes topics.
    pub(super) fn plain(&self) -> ClientConfig {
        self.common.clone()
    }

    /// For the client that asks for metadata and offsets.
    pub(super) fn query(&self) -> ClientConfig {
        let mut config = self.plain();
        // Otherwise a partition would seem to end where its first open transaction begins.
        config.set("isolation.level", "read_uncommitted");
        log_topic_ids(&mut config);
        config
    }

    pub(super) fn producer(&self) -> ClientConfig {
        let mut config = self.plain();
        // A publish waits for its position, so every moment of lingering is latency.
        default(&mut config, "linger.ms", "1");
        config.set("enable.idempotence", "true").set("acks", "all");
        config.set("message.timeout.ms", self.timeout.as_millis().to_string());
        config.set("message.max.bytes", self.batch_bytes.to_string());
        config
    }

    fn consumer(&self, group: &str) -> ClientConfig {
        let mut config = self.plain();
        config.set("group.id", group).remove("group.instance.id");
        config.set("enable.auto.commit", "false");
        config.set("enable.auto.offset.store", "false");
        config
    }

    /// For a client that reads and writes a group's offsets without joining it.
    pub(super) fn offsets(&self, group: &str) -> ClientConfig {
        let mut config = self.consumer(group);
        // Otherwise a coordinator that has just taken over can answer without the newest commits.
        config.set("isolation.level", "read_committed");
        config
    }

    /// For a client that fetches. It insists on a group's name, though it never joins.
    pub(super) fn fetcher(&self, group: Option<&str>) -> ClientConfig {
        let mut config = self.consumer(group.unwrap_or("typebus"));
        default(&mut config, "check.crcs", "true");
        default(&mut config, "fetch.queue.backoff.ms", "10");
        // A seek or a new partition waits for the fetch that is under way.
        default(&mut config, "fetch.wait.max.ms", "100");
        config.set("auto.offset.reset", "error");
        config.set("enable.partition.eof", "true");
        log_topic_ids(&mut config);
        config
    }

    /// For the member of `group` that has this `number` among the broker's members on `topic`.
    pub(super) fn member(&self, group: &str, topic: &str, number: usize) -> ClientConfig {
        let mut config = self.offsets(group);
        if let Some(instance) = self.common.get("group.instance.id") {
            // Members with one id would fence each other. This one is the same after a restart.
            config.set("group.instance.id", format!("{instance}:{topic}:{number}"));
        }
        // Under the classic protocol, added partitions are assigned only once a member sees them.
        if config.get("topic.metadata.refresh.interval.ms").is_none() {
            config.set("topic.metadata.refresh.interval.ms", "2000");
            // Its default would shrink with the interval.
            default(&mut config, "metadata.max.age.ms", "900000");
        }
        default(&mut config, "group.protocol", "classic");
        // Under the newer protocol these are the cluster's to choose.
        let protocol = config.get("group.protocol");
        if protocol.is_some_and(|protocol| protocol.eq_ignore_ascii_case("classic")) {
            // A member hears of a rebalance at its next heartbeat.
            default(&mut config, "heartbeat.interval.ms", "500");
            config.set("partition.assignment.strategy", "cooperative-sticky");
        }
        config
    }
}

fn default(config: &mut ClientConfig, name: &str, value: &str) {
    if config.get(name).is_none() {
        config.set(name, value);
    }
}

/// Turns on the log from which [`Diagnostics`](super::diagnostics::Diagnostics) reads topic ids.
fn log_topic_ids(config: &mut ClientConfig) {
    let asked = config.get("debug").filter(|asked| !asked.is_empty());
    let contexts = asked.map_or("topic".to_owned(), |asked| format!("{asked},topic"));
    config
        .set("debug", contexts)
        .set_log_level(RDKafkaLogLevel::Debug);
}

fn refused(name: &str, why: &str) -> TopicError {
    TopicError::invalid("properties", format!("{name:?} is refused: {why}"))
}

/// Whether we set this property ourselves. It is an error to disagree with us.
fn is_ours(name: &str, value: &str) -> Result<bool> {
    // The client accepts a topic's property with this prefix too.
    let bare = name.strip_prefix("topic.").unwrap_or(name);
    match RESERVED.iter().find(|(names, ..)| names.contains(&bare)) {
        None => Ok(false),
        Some((_, ours, _)) if ours.iter().any(|v| v.eq_ignore_ascii_case(value)) => Ok(true),
        Some((.., why)) => Err(refused(name, why)),
    }
}

/// Asks the client about one property. Its own error is not passed on, since that holds the value.
fn check(name: &str, value: &str, secrets: &Secrets) -> Result<()> {
    match ClientConfig::new().set(name, value).create_native_config() {
        Ok(_) => Ok(()),
        Err(KafkaError::ClientConfig(_, why, ..)) => Err(refused(name, &secrets.hide(&why))),
        Err(_) => Err(refused(name, "it holds a NUL character")),
    }
}

/// The values that must not appear in an error or a log.
#[derive(Clone)]
pub(super) struct Secrets(Vec<String>);

impl Secrets {
    fn among(properties: &BTreeMap<String, String>) -> Self {
        let is_secret = |name: &str| SECRET_WORDS.iter().any(|word| name.contains(word));
        let secret = properties.iter().filter(|(name, _)| is_secret(name));
        let values = secret.map(|(_, value)| value.clone());
        let mut values: Vec<_> = values.filter(|value| !value.is_empty()).collect();
        // Longest first, or a secret inside another would leave the rest of that one in view.
        values.sort_by_key(|value| std::cmp::Reverse(value.len()));
        Self(values)
    }

    pub(super) fn hide(&self, text: &str) -> String {
        let hide = |text: String, secret: &String| text.replace(secret, "[redacted]");
        self.0.iter().fold(text.to_owned(), hide)
    }
}
