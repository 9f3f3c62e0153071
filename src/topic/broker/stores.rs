//! From a config to the store that it names.

use std::sync::Arc;

use crate::store::{ByteStore, Result};
use crate::topic::{BrokerConfig, StoreKind};

/// `None` is the memory store.
pub(crate) fn open(config: &BrokerConfig) -> Result<Option<Arc<dyn ByteStore>>> {
    let (broker, store) = (&config.name, config.store);
    let path = config.path.as_deref().filter(|_| store == StoreKind::Disk);
    let path = path.map(tracing::field::debug);
    tracing::info!(target: "typebus", ?broker, ?store, path, "opening a broker's store");
    if store == StoreKind::Memory && (config.path.is_some() || config.bootstrap_servers.is_some()) {
        tracing::warn!(target: "typebus", ?broker, "the topics are in memory, so `path` and `bootstrap_servers` are not used; set `store` to use them");
    }
    match config.store {
        StoreKind::Memory => Ok(None),
        #[cfg(feature = "disk")]
        StoreKind::Disk => {
            use crate::store::disk::DiskStore;

            let missing =
                || crate::store::TopicError::invalid("path", "the disk store needs a directory");
            let path = config.path.as_deref().ok_or_else(missing)?;
            Ok(Some(Arc::new(DiskStore::open(path, config.fsync)?)))
        }
        #[cfg(feature = "kafka")]
        StoreKind::Kafka => {
            use crate::store::kafka::{KafkaOptions, KafkaStore};

            Ok(Some(Arc::new(KafkaStore::connect(&KafkaOptions {
                bootstrap_servers: config.bootstrap_servers.as_deref().unwrap_or_default(),
                properties: &config.properties,
                timeout: config.timeout,
                max_record_bytes: config.max_record_bytes,
            })?)))
        }
        #[cfg(not(all(feature = "disk", feature = "kafka")))]
        missing => {
            let feature = format!("{missing:?}").to_lowercase();
            let problem =
                format!("this program was built without it; enable typebus's `{feature}` feature");
            Err(crate::store::TopicError::invalid("store", problem))
        }
    }
}
