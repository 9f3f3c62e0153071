use std::time::Duration;

use crate::config::{self, ConfigError, MAX_WAIT};

/// How often, and how patiently, one delivery is tried.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Retry {
    pub(crate) attempts: u32,
    pub(crate) backoff: Duration,
    pub(crate) max_backoff: Duration,
    /// How long an async attempt may take.
    pub(crate) timeout: Option<Duration>,
}

impl Retry {
    pub(crate) const MAX_ATTEMPTS: u32 = 1_000_000;

    pub(crate) const fn new(attempts: u32) -> Self {
        Self {
            attempts,
            backoff: Duration::ZERO,
            max_backoff: Duration::from_secs(30),
            timeout: None,
        }
    }

    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        config::check("attempts", self.attempts, 1, Self::MAX_ATTEMPTS)?;
        config::check_wait("backoff", self.backoff)?;
        config::check_wait("max_backoff", self.max_backoff)?;
        let timeout = self.timeout.unwrap_or(MAX_WAIT);
        config::check("timeout", timeout, Duration::from_nanos(1), MAX_WAIT)
    }

    /// The wait after `failures` failed attempts.
    pub(crate) fn pause(&self, failures: u32) -> Duration {
        let doubled = self
            .backoff
            .saturating_mul(2u32.saturating_pow(failures - 1));
        doubled.min(self.max_backoff)
    }
}

/// Refuses a setting that only an async handler can have.
pub(crate) fn only_async<T>(key: &str, setting: Option<T>) -> Result<(), ConfigError> {
    let refusal = || ConfigError::new(key, "it applies only to `subscribe_async`");
    setting.map_or(Ok(()), |_| Err(refusal()))
}

/// The setters of a builder that has a `retry` field. `noting` gets it, and the key that was set.
macro_rules! retry_methods {
    ($noting:expr) => {
        /// Tries for each event, the first included, 1 to 1,000,000. Later events wait, so order holds.
        pub fn attempts(mut self, attempts: u32) -> Self {
            self.retry.attempts = attempts;
            ($noting)(self, "attempts")
        }

        /// The wait before the second try. It doubles up to [`max_backoff`](Self::max_backoff).
        pub fn backoff(mut self, backoff: std::time::Duration) -> Self {
            self.retry.backoff = backoff;
            ($noting)(self, "backoff")
        }

        /// The longest wait between two tries, up to a year.
        pub fn max_backoff(mut self, max_backoff: std::time::Duration) -> Self {
            self.retry.max_backoff = max_backoff;
            ($noting)(self, "max_backoff")
        }

        /// Fails an async handler's attempt, and drops its future, after this long.
        #[cfg(feature = "tokio")]
        pub fn timeout(mut self, timeout: std::time::Duration) -> Self {
            self.retry.timeout = Some(timeout);
            ($noting)(self, "timeout")
        }
    };
}
pub(crate) use retry_methods;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pause_doubles_up_to_its_limit() {
        let retry = Retry {
            backoff: Duration::from_secs(4),
            ..Retry::new(9)
        };
        let pauses = [1, 2, 3, 4, 1_000_000].map(|failures| retry.pause(failures).as_secs());
        assert_eq!(pauses, [4, 8, 16, 30, 30]);
    }
}
