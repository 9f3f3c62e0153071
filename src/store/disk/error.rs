//! Builds the errors of the disk store, each of which names its file.

use std::io;
use std::io::ErrorKind::{
    FileTooLarge, Interrupted, OutOfMemory, QuotaExceeded, ResourceBusy, StorageFull, TimedOut,
    WouldBlock,
};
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

/// Whether the disk, a quota or a limit on the size of files has no room for a write.
pub(super) fn is_full(error: &TopicError) -> bool {
    [StorageFull, QuotaExceeded, FileTooLarge]
        .into_iter()
        .any(|kind| is(error, kind))
}

/// Whether the same call may well work a moment later.
fn is_passing(action: &str, error: &io::Error) -> bool {
    // `ENFILE` and `EMFILE`, which have these numbers on every Unix and no `ErrorKind`.
    let is_out_of_descriptors = cfg!(unix) && matches!(error.raw_os_error(), Some(23 | 24));
    let is_busy = matches!(
        error.kind(),
        Interrupted | OutOfMemory | ResourceBusy | TimedOut | WouldBlock
    );
    // An fsync that has failed can succeed the second time without storing anything.
    is_out_of_descriptors || (is_busy && action != "sync")
}

/// Gives an I/O error the path that it lacks, and says whether it is passing or lasting.
pub(super) trait At<T> {
    /// `action` completes "could not ...".
    fn at(self, action: &'static str, path: &Path) -> Result<T>;
}

impl<T> At<T> for io::Result<T> {
    fn at(self, action: &'static str, path: &Path) -> Result<T> {
        self.map_err(|error| {
            let is_passing = is_passing(action, &error);
            let error = TopicError::Io {
                action,
                path: path.to_owned(),
                error: error.into(),
            };
            match is_passing {
                true => TopicError::Unavailable {
                    reason: error.to_string(),
                },
                false => error,
            }
        })
    }
}
