pub(super) mod builder;
pub(super) mod catalog;
pub(super) mod config;
pub(super) mod drain;
pub(super) mod entry;
#[cfg(feature = "metrics")]
mod lag_gauges;
pub(super) mod reopen;
mod rounds;
pub(super) mod state;
pub(super) mod stores;
pub(super) mod unfinished;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use self::catalog::Catalog;
use self::state::BrokerState;
use crate::runtime::sync::atomic::Ordering::SeqCst;
use crate::runtime::wait;
use crate::store::{ByteStore, Result};
use crate::topic::consume::control::total_backlog;
use crate::topic::{BrokerConfig, StoreKind, names};
use crate::worker::{BusStats, DeadLetter, DeadLetterQueue, WaitError};

/// A set of named topics in one store: memory, a directory or a Kafka cluster.
///
/// Clones share the topics. Dropping the last `Broker`, [`Topic`](crate::topic::Topic) and
/// [`Reader`](crate::topic::Reader) shuts it down, as [`shutdown`](Self::shutdown) does.
///
/// ```
/// use std::time::Duration;
/// use typebus::Broker;
///
/// let broker = Broker::in_memory();
/// let news = broker.topic::<String>("news").create()?;
/// let _printer = news.subscribe(|record| println!("{}: {}", record.offset(), record.event()))?;
/// news.publish("hello".to_owned())?;
/// broker.shutdown(Duration::from_secs(10))?;
/// # anyhow::Ok(())
/// ```
#[derive(Clone)]
pub struct Broker(Arc<Owner>);

/// What users' handles own. Subscriptions hold only the catalog, so they keep nothing open.
struct Owner {
    catalog: Arc<Catalog>,
    shutdown_timeout: Duration,
}

impl Broker {
    /// A broker whose topics live in this process's memory. It starts no thread.
    pub fn in_memory() -> Self {
        Self::on(None, &BrokerConfig::default())
    }

    /// A broker whose topics live in the directory `dir`, which is made if it is missing or empty.
    ///
    /// A publish returns once its record is on the device; [`BrokerConfig::fsync`] has the other
    /// choices. Records are kept for 7 days unless their topic is created with another retention.
    /// The directory is this broker's alone until its last handle is dropped.
    ///
    /// ```
    /// # let dir = tempfile::tempdir()?;
    /// let broker = typebus::Broker::open(&dir)?;
    /// let notes = broker.topic::<String>("notes").json().retain_forever().create()?;
    /// notes.publish("outlives the process".to_owned())?;
    /// # anyhow::Ok(())
    /// ```
    ///
    /// # Errors
    /// [`Locked`](crate::TopicError::Locked), [`NotAStore`](crate::TopicError::NotAStore),
    /// [`ReadOnly`](crate::TopicError::ReadOnly), [`NewerFormat`](crate::TopicError::NewerFormat)
    /// and [`Damaged`](crate::TopicError::Damaged), which leave the store as it was. Or a failure of
    /// the system.
    #[cfg(feature = "disk")]
    pub fn open(dir: impl AsRef<std::path::Path>) -> Result<Self> {
        Self::from_config(BrokerConfig {
            store: StoreKind::Disk,
            path: Some(dir.as_ref().to_owned()),
            ..BrokerConfig::default()
        })
    }

    /// What opening the directory had to mend after a crash. Each is logged too. On any other store
    /// there are none.
    #[cfg(feature = "disk")]
    pub fn repairs(&self) -> &[crate::Repair] {
        let store = self.catalog().store.as_ref();
        store.map_or(&[], |store| store.repairs())
    }

    /// A broker on the store that `config` names.
    ///
    /// # Errors
    /// An invalid setting, a store whose feature is not enabled, or one that cannot be opened.
    pub fn from_config(config: BrokerConfig) -> Result<Self> {
        config.validate()?;
        let on_disk = config.store == StoreKind::Disk;
        let dir = config.path.as_deref().filter(|_| on_disk);
        if let Some(dir) = dir {
            reopen::wait_for_owner(dir, config.shutdown_timeout);
        }
        let broker = Self::on(stores::open(&config)?, &config);
        if let Some(dir) = dir {
            reopen::note_owner(dir, broker.catalog());
        }
        Ok(broker)
    }

    pub(crate) fn on(store: Option<Arc<dyn ByteStore>>, config: &BrokerConfig) -> Self {
        let catalog = Catalog::new(store, BrokerState::new(config), config.max_record_bytes);
        Self(Arc::new(Owner {
            catalog: Arc::new(catalog),
            shutdown_timeout: config.shutdown_timeout,
        }))
    }

    pub(crate) fn catalog(&self) -> &Arc<Catalog> {
        &self.0.catalog
    }

    /// Tells it from every other broker and bus in this process.
    pub(crate) fn id(&self) -> u64 {
        self.catalog().state.shared.id
    }

    /// The names of all topics in the store, sorted.
    ///
    /// # Errors
    /// If the store fails.
    pub fn topics(&self) -> Result<Vec<String>> {
        let mut topics = self.catalog().names()?;
        topics.retain(|topic| !names::is_marker(topic));
        Ok(topics)
    }

    /// Removes a topic with its records and offsets, and ends its subscriptions. Its groups'
    /// dead-letter topics stay.
    ///
    /// # Errors
    /// An unknown topic, a broker that is shut down, or a failure of the store.
    pub fn delete_topic(&self, name: &str) -> Result<()> {
        self.catalog().state.check_open()?;
        self.catalog().delete(name)
    }

    /// Waits until this process's handlers have handled and committed what has been published, and
    /// what they publish in turn. It does not wait for readers.
    ///
    /// # Errors
    /// [`TopicError::Wait`](crate::TopicError::Wait) on a timeout, and at once from a handler or a
    /// thread that one needs. A failure of the store. Or, once, the reason why a subscription ended
    /// with records unhandled or uncommitted, unless another member of its group has taken over.
    pub fn flush(&self, timeout: Duration) -> Result<()> {
        if self.catalog().would_deadlock() {
            return Err(WaitError::WouldDeadlock.into());
        }
        wait::block_on(self.catalog().flush(wait::deadline(timeout), true))
    }

    /// As [`flush`](Self::flush), without blocking a thread. It needs no particular runtime.
    ///
    /// # Errors
    /// As for `flush`.
    ///
    /// # Cancel safety
    /// Dropping the future only stops the wait.
    pub async fn flush_async(&self, timeout: Duration) -> Result<()> {
        if self.catalog().state.in_handler() {
            return Err(WaitError::WouldDeadlock.into());
        }
        self.catalog().flush(wait::deadline(timeout), false).await
    }

    /// Refuses publishes from all but handlers, flushes, ends every subscription, and makes the
    /// store's writes durable. It may be repeated.
    ///
    /// # Errors
    /// As for [`flush`](Self::flush). The broker shuts down all the same: at the deadline each
    /// handler stops after its current record, and a group's backlog stays for its next member.
    pub fn shutdown(&self, timeout: Duration) -> Result<()> {
        if self.catalog().would_deadlock() {
            return Err(self.catalog().delegate_shutdown(timeout));
        }
        wait::block_on(self.catalog().shutdown(wait::deadline(timeout), true))
    }

    /// As [`shutdown`](Self::shutdown), without blocking a thread. It needs no particular runtime.
    ///
    /// # Errors
    /// As for `shutdown`.
    ///
    /// # Cancel safety
    /// Once polled it refuses publishes for good. If it is dropped, call it again to finish.
    pub async fn shutdown_async(&self, timeout: Duration) -> Result<()> {
        if self.catalog().state.in_handler() {
            return Err(self.catalog().delegate_shutdown(timeout));
        }
        self.catalog()
            .shutdown(wait::deadline(timeout), false)
            .await
    }

    /// As [`shutdown`](Self::shutdown), without catching up. Calls under way finish and are
    /// committed, and a record that is waiting to be tried again is left. A group's backlog stays for
    /// its next member, and any other subscription's counts as `dropped`.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// let broker = typebus::Broker::in_memory();
    /// let jobs = broker.topic::<String>("jobs").create()?;
    /// let _worker = jobs.consumer().group("workers").subscribe(|job| println!("{}", job.event()))?;
    /// broker.stop(Duration::from_secs(10))?;
    /// # anyhow::Ok(())
    /// ```
    ///
    /// # Errors
    /// As for `shutdown`. A timeout counts the calls that were still under way.
    pub fn stop(&self, timeout: Duration) -> Result<()> {
        self.catalog().state.stop_consumers();
        self.shutdown(timeout)
    }

    /// As [`stop`](Self::stop), without blocking a thread. It needs no particular runtime.
    ///
    /// # Errors
    /// As for `stop`.
    ///
    /// # Cancel safety
    /// Once polled it refuses publishes and ends subscriptions for good. If it is dropped, call it
    /// again to finish.
    pub async fn stop_async(&self, timeout: Duration) -> Result<()> {
        self.catalog().state.stop_consumers();
        self.shutdown_async(timeout).await
    }

    /// Calls `hook` with every subscription's dead letters, and with whatever ends or delays a
    /// subscription, in place of any earlier hook. It is dropped at shutdown.
    pub fn on_error(&self, hook: impl Fn(&DeadLetter) + Send + Sync + 'static) {
        self.catalog()
            .state
            .shared
            .set_on_error(Some(Box::new(hook)));
    }

    /// The newest dead letters of this process's subscriptions.
    pub fn dead_letters(&self) -> &DeadLetterQueue {
        &self.catalog().state.shared.dead_letters
    }

    /// What this process has published and its subscriptions have handled. `queued` is their lag,
    /// and `dropped` includes what retention took first.
    pub fn stats(&self) -> BusStats {
        let state = &self.catalog().state;
        let mut stats = state.shared.stats();
        stats.queued = total_backlog(&state.consumers(), None);
        stats.accepted =
            stats.delivered + stats.failed + stats.dropped + stats.skipped + stats.queued;
        stats
    }

    /// Sends the statistics of the broker and of each subscription to the `metrics` recorder, under
    /// the names that a bus uses, and each group's lag as `typebus_group_lag`. Call it before each
    /// scrape. On Kafka it waits for the cluster.
    #[cfg(feature = "metrics")]
    pub fn record_metrics(&self) {
        use crate::worker::Control;

        let state = &self.catalog().state;
        state.shared.record_metrics(|| self.stats());
        for control in state.consumers() {
            control.subscriber.record_metrics(control.queued());
        }
        self.catalog().record_lag();
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        let catalog = &self.catalog;
        catalog.leaving.store(true, SeqCst);
        if !catalog.state.is_closed() {
            if catalog.would_deadlock() {
                return catalog.shut_down_unattended(self.shutdown_timeout, Catalog::release);
            }
            wait::block_on(catalog.shut_down_and_log(self.shutdown_timeout));
        }
        catalog.release();
    }
}

impl fmt::Debug for Broker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Broker")
            .field("name", &self.catalog().state.shared.name)
            .finish_non_exhaustive()
    }
}
