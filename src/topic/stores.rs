//! From a config to the store that it names.

use std::sync::Arc;

use super::{BrokerConfig, StoreKind};
use crate::config::ConfigError;
use crate::store::{ByteStore, Result};

/// `None` is the memory store.
pub(super) fn open(config: &BrokerConfig) -> Result<Option<Arc<dyn ByteStore>>> {
    match config.store {
        StoreKind::Memory => Ok(None),
        #[cfg(feature = "disk")]
        StoreKind::Disk => {
            use crate::store::disk::DiskStore;

            let missing = || ConfigError::new("path", "the disk store needs a directory");
            let path = config.path.as_deref().ok_or_else(missing)?;
            Ok(Some(Arc::new(DiskStore::open(path, config.fsync)?)))
        }
        #[cfg(not(feature = "disk"))]
        StoreKind::Disk => not_built("disk"),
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
        #[cfg(not(feature = "kafka"))]
        StoreKind::Kafka => not_built("kafka"),
    }
}

#[allow(dead_code, reason = "with every feature, every store is built")]
fn not_built<T>(feature: &str) -> Result<T> {
    let problem =
        format!("this program was built without it; enable typebus's `{feature}` feature");
    Err(ConfigError::new("store", problem).into())
}
