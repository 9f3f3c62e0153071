use std::time::Duration;

use crate::config::{self, ConfigError};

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
    /// The longest wait that any setting may ask for: a year.
    pub(crate) const MAX_WAIT: Duration = Duration::from_secs(365 * 24 * 3600);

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
        config::check("backoff", self.backoff, Duration::ZERO, Self::MAX_WAIT)?;
        config::check(
            "max_backoff",
            self.max_backoff,
            Duration::ZERO,
            Self::MAX_WAIT,
        )?;
        let timeout = self.timeout.unwrap_or(Self::MAX_WAIT);
        config::check("timeout", timeout, Duration::from_nanos(1), Self::MAX_WAIT)
    }

    /// The wait after `failures` failed attempts.
    pub(crate) fn pause(&self, failures: u32) -> Duration {
        let doubled = self
            .backoff
            .saturating_mul(2u32.saturating_pow(failures - 1));
        doubled.min(self.max_backoff)
    }
}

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
