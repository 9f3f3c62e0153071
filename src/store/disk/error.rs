//! Builds the errors of the disk store, each of which names its file.

use std::io;
use std::path::Path;

use crate::store::{Result, TopicError};

pub(super) fn damaged(file: &Path, byte: u64, reason: impl ToString) -> TopicError {
    TopicError::Damaged {
        file: file.to_owned(),
        byte,
        reason: reason.to_string(),
    }
}

/// For a file that the format requires: its absence is damage.
pub(super) fn required<T>(result: Result<T>) -> Result<T> {
    result.map_err(|error| match &error {
        TopicError::Io { path, .. } if is(&error, io::ErrorKind::NotFound) => {
            damaged(path, 0, "it is missing")
        }
        _ => error,
    })
}

pub(super) fn is(error: &TopicError, kind: io::ErrorKind) -> bool {
    matches!(error, TopicError::Io { error, .. } if error.kind() == kind)
}

/// `ENFILE` or `EMFILE`, which have these numbers on every Unix and no `ErrorKind`.
pub(super) fn is_out_of_descriptors(error: &TopicError) -> bool {
    let is = |error: &io::Error| cfg!(unix) && matches!(error.raw_os_error(), Some(23 | 24));
    matches!(error, TopicError::Io { error, .. } if is(error))
}

/// Gives an I/O error the path that it lacks.
pub(super) trait At<T> {
    /// `action` completes "could not ...".
    fn at(self, action: &'static str, path: &Path) -> Result<T>;
}

impl<T> At<T> for io::Result<T> {
    fn at(self, action: &'static str, path: &Path) -> Result<T> {
        self.map_err(|error| TopicError::Io {
            action,
            path: path.to_owned(),
            error: error.into(),
        })
    }
}
