use std::num::NonZero;
use std::sync::Arc;
use std::time::Duration;

use crate::config::{self, ConfigError, MAX_EVENTS, MAX_WAIT};
use crate::dispatch::{
    Dispatcher, Inline, Layout, PerHandler, Pool, Ring, Shape, Sharded, WaitStrategy,
};
use crate::queue::{Overflow, Reading, Settings};
use crate::worker::{Clock, HandlerSpans, Retry};

const MAX_RING: usize = 1 << 22;

/// A bus's settings, as a flat table that any serde source can fill.
///
/// ```
/// # #[cfg(feature = "serde")] {
/// use typebus::{BusConfig, EventBus};
///
/// let config: BusConfig = toml::from_str("dispatcher = 'sharded'\nbackoff = '50ms'")?;
/// let bus = EventBus::from_config(config)?;
/// # }
/// # Ok::<(), anyhow::Error>(())
/// ```
///
/// Every key is optional, and an unknown one is refused. Case, spaces, `-` and `_` do not matter in
/// keys and words, and numbers may be quoted. A duration needs its unit, and is at most a year.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct BusConfig {
    /// Where handlers run. Default: `sync`.
    pub dispatcher: DispatcherKind,
    /// Shards or pool threads, 1 to 4,096. Default: the number of cores.
    pub workers: usize,
    /// Events waiting in one queue, 1 to 2^30; at most 2^22 for a ring. Default: 1,024.
    pub capacity: usize,
    /// What a publish does about a full queue. Default: `block`.
    pub overflow: Overflow,
    /// What a ring's subscribers do while there is nothing to read. Default: `park`.
    pub wait: WaitStrategy,
    /// Tries for each delivery, the first included, 1 to 1,000,000. Default: 1.
    pub attempts: u32,
    /// The wait before the second try. It doubles up to `max_backoff`. Default: none.
    pub backoff: Duration,
    /// The longest wait between two tries. Default: 30 s, which does not shorten a longer `backoff`.
    pub max_backoff: Duration,
    is_max_backoff_given: Given,
    /// Makes each wait between tries longer or shorter at random, by up to this fraction, 0 to 1. Default: 0.
    pub jitter: f64,
    /// The clock of async handlers' timeouts, backoffs and lingers. Default: `real`.
    pub clock: Clock,
    /// Which span a handler runs in. Default: `follows_from`.
    pub handler_spans: HandlerSpans,
    /// How long dropping the last handle waits for the backlog. Default: 10 s.
    pub shutdown_timeout: Duration,
    /// Dead events kept, up to 2^30; 0 only counts them. Default: 1,024.
    pub dead_event_limit: usize,
    /// Dead letters kept for each subscriber, up to 2^30. Default: 1,024.
    pub dead_letter_limit: usize,
    /// Events admitted above `capacity` where waiting could deadlock, up to 2^30. Default: 65,536.
    pub headroom: usize,
    /// Publishes nested in one inline publish, up to 2^30. Default: 1,000,000.
    pub max_cascade: usize,
    /// Raises an alert when a call or a long queue has lasted this long; at least 1 ms. Default: never.
    pub alert_after: Option<Duration>,
    /// The depth above which a queue is long, up to 2^30. Default: half of `capacity`.
    pub alert_queue_above: Option<usize>,
    /// The `bus` label of its metrics, 1 to 4,096 bytes. Default: `bus`.
    pub name: String,
}

/// Whether a setting was given. Configs with equal public fields are equal whatever this says.
#[derive(Clone, Debug)]
struct Given(bool);

impl PartialEq for Given {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

/// The dispatchers that config can name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DispatcherKind {
    /// [`Inline`]: the publisher's thread.
    #[default]
    Sync,
    /// [`PerHandler`]: a thread for each subscription.
    PerHandler,
    /// [`Sharded`]: `workers` threads, chosen by key.
    Sharded,
    /// [`Pool`]: `workers` threads shared by all subscriptions.
    Pool,
    /// [`Ring`]: a thread for each subscription, which may spin.
    Ring,
}

impl Default for BusConfig {
    fn default() -> Self {
        static CORES: once_cell::sync::Lazy<usize> = once_cell::sync::Lazy::new(|| {
            std::thread::available_parallelism().map_or(1, NonZero::get)
        });
        Self {
            workers: CORES.min(Layout::MAX_WORKERS),
            ..Self::with_one_worker()
        }
    }
}

impl BusConfig {
    /// The default, for a bus that has no workers and so need not ask the system for its cores.
    pub(super) fn with_one_worker() -> Self {
        Self {
            dispatcher: DispatcherKind::Sync,
            workers: 1,
            capacity: 1024,
            overflow: Overflow::Block,
            wait: WaitStrategy::Park,
            attempts: 1,
            backoff: Duration::ZERO,
            max_backoff: Retry::DEFAULT_MAX_BACKOFF,
            is_max_backoff_given: Given(false),
            jitter: 0.0,
            clock: Clock::Real,
            handler_spans: HandlerSpans::FollowsFrom,
            shutdown_timeout: Duration::from_secs(10),
            dead_event_limit: 1024,
            dead_letter_limit: 1024,
            headroom: 65_536,
            max_cascade: 1_000_000,
            alert_after: None,
            alert_queue_above: None,
            name: "bus".to_owned(),
        }
    }

    pub(super) fn retry(&self) -> Retry {
        let is_given =
            self.is_max_backoff_given.0 || self.max_backoff != Retry::DEFAULT_MAX_BACKOFF;
        let mut retry = Retry::new(self.attempts);
        (retry.backoff, retry.jitter) = (self.backoff, self.jitter);
        retry.max_backoff = is_given.then_some(self.max_backoff);
        retry
    }

    /// Returns it too.
    pub(super) fn set_max_backoff(&mut self, max_backoff: Duration) -> Duration {
        (self.max_backoff, self.is_max_backoff_given) = (max_backoff, Given(true));
        max_backoff
    }

    pub(super) fn queue(&self) -> Settings {
        Settings {
            capacity: self.capacity,
            overflow: self.overflow,
            headroom: self.headroom,
            is_shard: false,
            keeps_latest: false,
            stays_large: false,
            reading: Reading::OneByOne,
        }
    }

    pub(super) fn named_dispatcher(&self) -> Arc<dyn Dispatcher> {
        match self.dispatcher {
            DispatcherKind::Sync => Arc::new(Inline),
            DispatcherKind::PerHandler => Arc::new(PerHandler),
            DispatcherKind::Sharded => Arc::new(Sharded::new(self.workers)),
            DispatcherKind::Pool => Arc::new(Pool::new(self.workers)),
            DispatcherKind::Ring => Arc::new(Ring::new(self.wait)),
        }
    }

    /// Checks every limit, for a dispatcher of this `shape`.
    pub(super) fn check(&self, shape: Shape) -> Result<(), ConfigError> {
        Layout::check_workers(self.workers)?;
        check_queue(self.capacity, shape)?;
        self.retry().validate()?;
        config::check_name(&self.name)?;
        config::check_wait("shutdown_timeout", self.shutdown_timeout)?;
        config::check_events("dead_event_limit", self.dead_event_limit)?;
        config::check_events("dead_letter_limit", self.dead_letter_limit)?;
        config::check_events("headroom", self.headroom)?;
        config::check_events("max_cascade", self.max_cascade)?;
        config::check_events("alert_queue_above", self.alert_queue_above.unwrap_or(0))?;
        match self.alert_after {
            Some(after) => check_period("alert_after", after),
            None if self.alert_queue_above.is_some() => Err(ConfigError::new(
                "alert_queue_above",
                "it needs `alert_after` too, such as \"5s\"",
            )),
            None => Ok(()),
        }
    }
}

pub(super) fn check_period(key: &str, period: Duration) -> Result<(), ConfigError> {
    config::check(key, period, Duration::from_millis(1), MAX_WAIT)
}

pub(super) fn check_queue(capacity: usize, shape: Shape) -> Result<(), ConfigError> {
    if let Shape::Sharded(shards) = shape {
        Layout::check_workers(shards)?;
    }
    let most = if matches!(shape, Shape::Ring(_)) {
        MAX_RING
    } else {
        MAX_EVENTS
    };
    config::check("capacity", capacity, 1, most)
}

#[cfg(feature = "serde")]
mod reading {
    use super::*;
    use crate::config::{Table, keys};

    impl<'de> serde::Deserialize<'de> for BusConfig {
        fn deserialize<D: serde::Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
            config::deserialize(source)
        }
    }

    impl Table for BusConfig {
        const NAME: &'static str = "BusConfig";

        keys! { |config, value|
            dispatcher = value.choice(&[
                ("sync", DispatcherKind::Sync),
                ("per_handler", DispatcherKind::PerHandler),
                ("sharded", DispatcherKind::Sharded),
                ("pool", DispatcherKind::Pool),
                ("ring", DispatcherKind::Ring),
            ])?;
            workers = value.number(1, Layout::MAX_WORKERS)?;
            capacity = value.number(1, MAX_EVENTS)?;
            overflow = value.choice(&[
                ("block", Overflow::Block),
                ("reject", Overflow::Reject),
                ("drop_newest", Overflow::DropNewest),
                ("drop_oldest", Overflow::DropOldest),
                ("caller_runs", Overflow::CallerRuns),
            ])?;
            wait = value.choice(&[("park", WaitStrategy::Park), ("yield", WaitStrategy::Yield), ("spin", WaitStrategy::Spin)])?;
            attempts = value.number(1, Retry::MAX_ATTEMPTS)?;
            backoff = value.duration()?;
            max_backoff = config.set_max_backoff(value.duration()?);
            jitter = value.text().parse().map_err(|_| value.refuse("a number from 0 to 1"))?;
            clock = value.choice(Clock::WORDS)?;
            handler_spans = value.choice(HandlerSpans::WORDS)?;
            shutdown_timeout = value.duration()?;
            dead_event_limit = value.number(0, MAX_EVENTS)?;
            dead_letter_limit = value.number(0, MAX_EVENTS)?;
            headroom = value.number(0, MAX_EVENTS)?;
            max_cascade = value.number(0, MAX_EVENTS)?;
            alert_after = Some(value.duration()?);
            alert_queue_above = Some(value.number(0, MAX_EVENTS)?);
            name = value.text().to_owned();
        }

        fn validate(&self) -> Result<(), ConfigError> {
            self.check(self.named_dispatcher().layout().shape)
        }
    }
}
