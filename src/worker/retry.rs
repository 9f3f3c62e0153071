use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::Duration;

use crate::config::{self, ConfigError, MAX_WAIT};
use crate::runtime::sync::{Mutex, next_id};
use crate::runtime::{unwind, wait};

type RetryIf = Arc<dyn Fn(&anyhow::Error) -> bool + Send + Sync>;

/// How often, and how patiently, one delivery is tried.
pub(crate) struct Retry {
    pub(crate) attempts: u32,
    pub(crate) backoff: Duration,
    /// `None` if it was not given.
    pub(crate) max_backoff: Option<Duration>,
    pub(crate) jitter: f64,
    /// How long an async attempt may take.
    pub(crate) timeout: Option<Duration>,
    pub(crate) clock: Clock,
    /// It is user code, so it is taken out when the handler is dropped.
    retry_if: Option<Mutex<Option<RetryIf>>>,
}

impl Retry {
    pub(crate) const MAX_ATTEMPTS: u32 = 1_000_000;
    pub(crate) const DEFAULT_MAX_BACKOFF: Duration = Duration::from_secs(30);

    pub(crate) const fn new(attempts: u32) -> Self {
        Self {
            attempts,
            backoff: Duration::ZERO,
            max_backoff: None,
            jitter: 0.0,
            timeout: None,
            clock: Clock::Real,
            retry_if: None,
        }
    }

    pub(crate) fn set_retry_if(&mut self, retry_if: RetryIf) {
        self.retry_if = Some(Mutex::new(Some(retry_if)));
    }

    pub(crate) fn take_retry_if(&self) -> Option<RetryIf> {
        self.retry_if.as_ref()?.lock().take()
    }

    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        config::check("attempts", self.attempts, 1, Self::MAX_ATTEMPTS)?;
        config::check_wait("backoff", self.backoff)?;
        config::check_wait("max_backoff", self.max_backoff.unwrap_or_default())?;
        if !(0.0..=1.0).contains(&self.jitter) {
            let problem = format!("{} is out of range; expected 0 to 1", self.jitter);
            return Err(ConfigError::new("jitter", problem));
        }
        let timeout = self.timeout.unwrap_or(MAX_WAIT);
        config::check("timeout", timeout, Duration::from_nanos(1), MAX_WAIT)
    }

    /// Whether to try again after `error`. A `retry_if` that panics says no.
    pub(super) fn allows_another(&self, attempts_made: u32, error: &anyhow::Error) -> bool {
        let mut allowed = attempts_made < self.attempts;
        let retry_if = self.retry_if.as_ref().and_then(|held| held.lock().clone());
        if let Some(retry_if) = retry_if.filter(|_| allowed) {
            allowed = false;
            unwind::contain("`retry_if`", || allowed = retry_if(error));
        }
        allowed
    }

    /// The wait after `failures` failed attempts.
    pub(super) fn pause(&self, failures: u32) -> Duration {
        let doubled = self
            .backoff
            .saturating_mul(2u32.saturating_pow(failures - 1));
        let default_limit = Self::DEFAULT_MAX_BACKOFF.max(self.backoff);
        let pause = doubled.min(self.max_backoff.unwrap_or(default_limit));
        if self.jitter == 0.0 {
            return pause;
        }
        // A seeded hash of a new number is random enough to spread retries.
        let random = foldhash::quality::RandomState::default().hash_one(next_id());
        let unit = random as f64 / u64::MAX as f64;
        pause.mul_f64(1.0 + self.jitter * (2.0 * unit - 1.0))
    }
}

/// The clock of async handlers' timeouts, backoffs and lingers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Clock {
    /// The system's. It needs no timer in the runtime.
    #[default]
    Real,
    /// Tokio's, which a test can pause and advance. The runtime must have its time driver enabled.
    ///
    /// Other handlers, and the timeouts of `flush` and the like, keep the real clock.
    Tokio,
}

impl Clock {
    #[cfg(feature = "serde")]
    pub(crate) const WORDS: &[(&str, Self)] = &[("real", Self::Real), ("tokio", Self::Tokio)];

    /// Ready `time` after its first poll; never, if that is `None`.
    pub(crate) async fn sleep(self, time: Option<Duration>) {
        match (self, time) {
            (_, Some(Duration::ZERO)) => {}
            #[cfg(feature = "tokio")]
            (Self::Tokio, Some(time)) => match unwind::catch(|| Box::pin(tokio::time::sleep(time)))
            {
                Ok(sleep) => sleep.await,
                // Tokio panics, with the advice to call `enable_time`, if it has no clock to follow.
                Err(_) => wait::sleep_until(wait::deadline(time)).await,
            },
            _ => wait::sleep_until(time.and_then(wait::deadline)).await,
        }
    }
}

/// Refuses a setting that only an async handler can have.
pub(crate) fn only_async<T>(key: &str, setting: Option<T>) -> Result<(), ConfigError> {
    let refusal = || {
        ConfigError::new(
            key,
            "it applies only to an async handler, as of `subscribe_async`",
        )
    };
    setting.map_or(Ok(()), |_| Err(refusal()))
}

/// The setters of a builder whose `Retry` is at `self.$retry`. `$noting` gets the builder, and the
/// key that was set.
macro_rules! retry_methods {
    ($($retry:ident).+, $noting:expr) => {
        /// Tries for each event, the first included, 1 to 1,000,000. Later events wait, so order holds.
        pub fn attempts(mut self, attempts: u32) -> Self {
            self.$($retry).+.attempts = attempts;
            ($noting)(self, "attempts")
        }

        /// The wait before the second try. It doubles up to [`max_backoff`](Self::max_backoff).
        pub fn backoff(mut self, backoff: std::time::Duration) -> Self {
            self.$($retry).+.backoff = backoff;
            ($noting)(self, "backoff")
        }

        /// The longest wait between two tries, up to a year. Default: 30 s, or `backoff` if that is longer.
        pub fn max_backoff(mut self, max_backoff: std::time::Duration) -> Self {
            self.$($retry).+.max_backoff = Some(max_backoff);
            ($noting)(self, "max_backoff")
        }

        /// Makes each wait between tries longer or shorter at random, by up to this fraction, 0 to 1.
        pub fn jitter(mut self, fraction: f64) -> Self {
            self.$($retry).+.jitter = fraction;
            ($noting)(self, "jitter")
        }

        /// Tries again only after the errors that `retry` accepts. Any other, or a panic in `retry`,
        /// makes the dead letter at once. It takes effect only with more than one of `attempts`.
        pub fn retry_if(
            mut self,
            retry: impl Fn(&anyhow::Error) -> bool + Send + Sync + 'static,
        ) -> Self {
            self.$($retry).+.set_retry_if(std::sync::Arc::new(retry));
            ($noting)(self, "retry_if")
        }

        /// Fails an async handler's attempt, and drops its future, after this long. The error is an
        /// `io::Error` of the kind `TimedOut`.
        #[cfg(feature = "tokio")]
        pub fn timeout(mut self, timeout: std::time::Duration) -> Self {
            self.$($retry).+.timeout = Some(timeout);
            ($noting)(self, "timeout")
        }
    };
}
pub(crate) use retry_methods;

#[cfg(test)]
mod tests {
    use super::*;

    fn with_backoff(seconds: u64) -> Retry {
        let mut retry = Retry::new(9);
        retry.backoff = Duration::from_secs(seconds);
        retry
    }

    #[test]
    fn the_pause_doubles_up_to_its_limit() {
        let retry = with_backoff(4);
        let pauses = [1, 2, 3, 4, 1_000_000].map(|failures| retry.pause(failures).as_secs());
        assert_eq!(pauses, [4, 8, 16, 30, 30]);
    }

    #[test]
    fn only_a_limit_that_was_given_shortens_the_first_pause() {
        let mut retry = with_backoff(300);
        assert_eq!([1, 2].map(|n| retry.pause(n).as_secs()), [300, 300]);
        retry.max_backoff = Some(Duration::from_secs(30));
        assert_eq!(retry.pause(1).as_secs(), 30);
    }

    #[test]
    fn jitter_spreads_pauses_both_ways_within_its_fraction() {
        let mut retry = with_backoff(10);
        retry.jitter = 0.2;
        let pauses: Vec<_> = (0..1000).map(|_| retry.pause(1).as_millis()).collect();
        let (least, most) = (pauses.iter().min().unwrap(), pauses.iter().max().unwrap());
        assert!((8000..8500).contains(least) && (11_500..=12_000).contains(most));
    }
}
