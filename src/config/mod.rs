//! Checking settings, and reading them from a table.

#[cfg(feature = "serde")]
mod table;

use std::fmt;
use std::time::Duration;

#[cfg(feature = "serde")]
pub(crate) use table::{NOT_TEXT, Table, Value, deserialize, keys};

/// The longest wait that any setting may ask for: a year.
pub(crate) const MAX_WAIT: Duration = Duration::from_secs(365 * 24 * 3600);
/// The most events that any setting may ask to keep.
pub(crate) const MAX_EVENTS: usize = 1 << 30;

/// A setting that cannot be used. It names the key, and says what is allowed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConfigError {
    key: String,
    problem: String,
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "invalid setting {:?}: {}", self.key, self.problem)
    }
}

impl std::error::Error for ConfigError {}

impl ConfigError {
    pub(crate) fn new(key: &str, problem: impl Into<String>) -> Self {
        Self {
            key: shorten(key),
            problem: problem.into(),
        }
    }

    /// The key at fault.
    pub fn key(&self) -> &str {
        &self.key
    }
}

/// Enough of a user's text to recognise it in a message.
pub(crate) fn shorten(text: &str) -> String {
    match text.char_indices().nth(80) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

/// Refuses a `value` outside `min..=max`.
pub(crate) fn check<T: PartialOrd + fmt::Debug>(
    key: &str,
    value: T,
    min: T,
    max: T,
) -> Result<(), ConfigError> {
    if value < min || value > max {
        let problem = format!("{value:?} is out of range; expected {min:?} to {max:?}");
        return Err(ConfigError::new(key, problem));
    }
    Ok(())
}

pub(crate) fn check_wait(key: &str, wait: Duration) -> Result<(), ConfigError> {
    check(key, wait, Duration::ZERO, MAX_WAIT)
}

pub(crate) fn check_events(key: &str, events: usize) -> Result<(), ConfigError> {
    check(key, events, 0, MAX_EVENTS)
}

/// For the name of a bus, a broker or a subscriber.
pub(crate) fn check_name(name: &str) -> Result<(), ConfigError> {
    match name.len() {
        1..=4096 => Ok(()),
        len => Err(ConfigError::new(
            "name",
            format!("it is {len} bytes long; expected 1 to 4096"),
        )),
    }
}
