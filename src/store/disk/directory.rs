//! Recognises a store's directory, makes one, and owns it.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::error::{At, is};
use super::format::{Kind, PREAMBLE};
use super::fs::{Access, File, Fs};
use super::layout::{self, LOCK, MARKER};
use crate::store::{Result, TopicError};

/// The sole right to write to a directory, until it is dropped or the process ends.
pub(super) struct Lock(Vec<Arc<dyn File>>);

impl Lock {
    pub(super) fn take(fs: &dyn Fs, root: &Path) -> Result<Self> {
        // The superuser could write all the same, but whoever took the permission away meant it.
        if fs.is_write_protected(root).at("read", root)? {
            let path = root.to_owned();
            return Err(TopicError::ReadOnly { path });
        }
        let locked = || TopicError::Locked {
            path: root.to_owned(),
        };
        let mut lock = Self(Vec::new());
        // People remove lock files, so the directory is locked too where the system allows that.
        if let Ok(dir) = fs.open(root, Access::Read) {
            match dir.try_lock() {
                Ok(true) => lock.0.push(dir),
                Ok(false) => return Err(locked()),
                Err(_) => {}
            }
        }
        let path = root.join(LOCK);
        let file = fs.open(&path, Access::Create).at("open", &path);
        let file = file.map_err(|error| read_only(root, error))?;
        if !file.try_lock().at("lock", &path)? {
            return Err(locked());
        }
        lock.0.push(file);
        Ok(lock)
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing is not enough: between fork and exec, a child process shares the lock.
        self.0.iter().rev().for_each(|file| drop(file.unlock()));
    }
}

fn read_only(root: &Path, error: TopicError) -> TopicError {
    if is(&error, ErrorKind::PermissionDenied) || is(&error, ErrorKind::ReadOnlyFilesystem) {
        let path = root.to_owned();
        return TopicError::ReadOnly { path };
    }
    error
}

/// Fixes `path` against later changes of the working directory.
pub(super) fn absolute(path: &Path) -> Result<PathBuf> {
    std::path::absolute(path).map_err(|error| not_a_store(path, error))
}

pub(super) fn not_a_store(root: &Path, reason: impl ToString) -> TopicError {
    let (path, reason) = (root.to_owned(), reason.to_string());
    TopicError::NotAStore { path, reason }
}

/// Whether `root` is a store. If not, it is missing or empty, and may become one.
pub(super) fn is_store(fs: &dyn Fs, root: &Path) -> Result<bool> {
    let entries = match fs.list(root) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
        Err(error) if error.kind() == ErrorKind::NotADirectory => {
            return Err(not_a_store(root, "it is not a directory"));
        }
        listed => listed.at("list", root)?,
    };
    if entries.iter().any(|entry| entry == MARKER) {
        return Ok(true);
    }
    match entries
        .iter()
        .filter(|name| !layout::is_harmless(name))
        .min()
    {
        None => Ok(false),
        Some(other) => Err(not_a_store(
            root,
            format!("it holds {other:?} and no {MARKER:?}; choose a new or empty directory"),
        )),
    }
}

pub(super) fn check_marker(fs: &dyn Fs, root: &Path) -> Result<()> {
    let path = root.join(MARKER);
    let bytes = fs.read(&path, PREAMBLE)?;
    Kind::Marker.check(&bytes, &path).map(|_| ())
}

pub(super) fn write_marker(fs: &dyn Fs, root: &Path) -> Result<()> {
    fs.replace(&root.join(MARKER), &Kind::Marker.preamble())
}

/// Locks the store in `root`, which is made if need be. Whatever else is there is not touched.
pub(super) fn claim(fs: &dyn Fs, root: &Path) -> Result<Lock> {
    if is_store(fs, root)? {
        check_marker(fs, root)?;
    } else {
        fs.ensure_dir(root)
            .map_err(|error| read_only(root, error))?;
    }
    let lock = Lock::take(fs, root)?;
    // Asked again, since another process may have made the store before we had the lock.
    if is_store(fs, root)? {
        // The last owner may have died between a rename and its fsync.
        fs.sync_dir(root).at("sync", root)?;
        return Ok(lock);
    }
    sync_ancestors(fs, root)?;
    write_marker(fs, root).map_err(|error| read_only(root, error))?;
    Ok(lock)
}

/// Whoever made `root` and the directories above it need not have synced their names.
fn sync_ancestors(fs: &dyn Fs, root: &Path) -> Result<()> {
    use ErrorKind::{InvalidInput, PermissionDenied, ReadOnlyFilesystem, Unsupported};

    for dir in root.ancestors().skip(1) {
        if let Err(error) = fs.sync_dir(dir)
            // Some cannot be synced at all, such as a container's read-only root.
            && ![InvalidInput, PermissionDenied, ReadOnlyFilesystem, Unsupported].contains(&error.kind())
        {
            return Err(error).at("sync", dir);
        }
    }
    Ok(())
}
