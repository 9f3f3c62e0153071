//! The file layer. All I/O of the store passes through it, so that tests can fail any step.

use std::fs::{self, OpenOptions, TryLockError};
use std::io;
use std::path::Path;
use std::sync::Arc;

use same_file::Handle;

use super::error::At;
use super::layout;
use crate::store::Result;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Access {
    Read,
    Write,
    /// As `Write`, and makes the file if there is none.
    Create,
}

/// A name that is made, changed or removed survives a power cut only after `sync_dir`.
pub(super) trait Fs: Send + Sync + 'static {
    fn open(&self, path: &Path, access: Access) -> io::Result<Arc<dyn File>>;
    fn len(&self, path: &Path) -> io::Result<u64>;
    fn list(&self, dir: &Path) -> io::Result<Vec<String>>;
    fn create_dir(&self, dir: &Path) -> io::Result<()>;
    fn sync_dir(&self, dir: &Path) -> io::Result<()>;
    /// Within one directory.
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    fn remove_file(&self, path: &Path) -> io::Result<()>;
    fn remove_tree(&self, dir: &Path) -> io::Result<()>;
    /// Whether the permissions of `dir` let nobody write to it.
    fn is_write_protected(&self, dir: &Path) -> io::Result<bool>;
    fn watch(&self, dir: &Path) -> io::Result<IsReplaced>;
}

/// Whether a watched name no longer leads to the directory that it did.
pub(super) type IsReplaced = Box<dyn FnOnce() -> io::Result<bool>>;

/// Bytes and lengths survive a power cut only after `sync`.
pub(super) trait File: Send + Sync {
    /// Fills `buf`, or as much of it as the file has. Returns how much.
    fn read_at(&self, buf: &mut [u8], at: u64) -> io::Result<usize>;
    /// A failure may leave any prefix written.
    fn write_at(&self, bytes: &[u8], at: u64) -> io::Result<()>;
    fn len(&self) -> io::Result<u64>;
    fn set_len(&self, len: u64) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
    /// `false` if somebody else holds the lock.
    fn try_lock(&self) -> io::Result<bool>;
    fn unlock(&self) -> io::Result<()>;
}

impl dyn Fs {
    /// The first `limit` bytes of a file.
    pub(super) fn read(&self, path: &Path, limit: usize) -> Result<Vec<u8>> {
        let file = self.open(path, Access::Read).at("open", path)?;
        let len = file.len().at("read", path)?;
        let mut bytes = vec![0; len.min(limit as u64) as usize];
        let read = file.read_at(&mut bytes, 0).at("read", path)?;
        bytes.truncate(read);
        Ok(bytes)
    }

    /// Changes bytes of a file in place, and syncs it. That takes no room on a full disk, and is
    /// atomic for each sector.
    pub(super) fn overwrite(&self, path: &Path, bytes: &[u8], at: u64) -> Result<()> {
        let file = self.open(path, Access::Write).at("open", path)?;
        file.write_at(bytes, at).at("write", path)?;
        file.sync().at("sync", path)
    }

    /// Makes or replaces a small file, atomically and durably.
    pub(super) fn replace(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        self.replace_with(path, |file, draft| {
            file.write_at(bytes, 0).at("write", draft)
        })
    }

    /// As `replace`. `fill` is given an empty draft, and its path.
    pub(super) fn replace_with<T>(
        &self,
        path: &Path,
        fill: impl FnOnce(&dyn File, &Path) -> Result<T>,
    ) -> Result<T> {
        let draft = layout::draft(path);
        let written = (|| {
            let file = self.open(&draft, Access::Create).at("create", &draft)?;
            file.set_len(0).at("write", &draft)?;
            let filled = fill(&*file, &draft)?;
            file.sync().at("sync", &draft)?;
            self.rename(&draft, path).at("replace", path)?;
            Ok(filled)
        })();
        // A draft that is left behind is harmless, but it takes room on what may be a full disk.
        let filled =
            written.inspect_err(|_: &crate::store::TopicError| drop(self.remove_file(&draft)))?;
        self.sync_parent(path)?;
        Ok(filled)
    }

    /// Makes `dir` and its missing ancestors, durably.
    pub(super) fn ensure_dir(&self, dir: &Path) -> Result<()> {
        let mut made = self.create_dir(dir);
        if let (Err(error), Some(parent)) = (&made, dir.parent())
            && error.kind() == io::ErrorKind::NotFound
        {
            self.ensure_dir(parent)?;
            made = self.create_dir(dir);
        }
        match made {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            made => made.at("create", dir).and_then(|()| self.sync_parent(dir)),
        }
    }

    pub(super) fn sync_parent(&self, path: &Path) -> Result<()> {
        let parent = path.parent().unwrap_or(path);
        self.sync_dir(parent).at("sync", parent)
    }
}

/// For removals: what is already gone is no failure.
pub(super) fn or_absent(removed: io::Result<()>) -> io::Result<()> {
    match removed {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other,
    }
}

/// The operating system's files.
pub(super) struct Os;

impl Fs for Os {
    fn open(&self, path: &Path, access: Access) -> io::Result<Arc<dyn File>> {
        let mut options = OpenOptions::new();
        options.read(true).write(access != Access::Read);
        options.create(access == Access::Create);
        Ok(Arc::new(OsFile(options.open(path)?)))
    }

    fn len(&self, path: &Path) -> io::Result<u64> {
        Ok(fs::metadata(path)?.len())
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<String>> {
        let name = |entry: fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
        fs::read_dir(dir)?.map(|entry| entry.map(name)).collect()
    }

    fn create_dir(&self, dir: &Path) -> io::Result<()> {
        fs::create_dir(dir)
    }

    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        // Only Unix can open a directory in order to sync it.
        if cfg!(unix) {
            fs::File::open(dir)?.sync_all()?;
        }
        Ok(())
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    fn remove_tree(&self, dir: &Path) -> io::Result<()> {
        fs::remove_dir_all(dir)
    }

    fn is_write_protected(&self, dir: &Path) -> io::Result<bool> {
        // On Windows the attribute means something else for a directory.
        Ok(cfg!(unix) && fs::metadata(dir)?.permissions().readonly())
    }

    fn watch(&self, dir: &Path) -> io::Result<IsReplaced> {
        // While it is held open, no new directory can take its inode number.
        let (held, dir) = (Handle::from_path(dir)?, dir.to_owned());
        Ok(Box::new(move || match Handle::from_path(dir) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(true),
            now => Ok(now? != held),
        }))
    }
}

pub(super) struct OsFile(pub(super) fs::File);

#[cfg(unix)]
impl OsFile {
    fn read_some(&self, buf: &mut [u8], at: u64) -> io::Result<usize> {
        std::os::unix::fs::FileExt::read_at(&self.0, buf, at)
    }

    fn write_some(&self, bytes: &[u8], at: u64) -> io::Result<usize> {
        std::os::unix::fs::FileExt::write_at(&self.0, bytes, at)
    }
}

#[cfg(windows)]
impl OsFile {
    fn read_some(&self, buf: &mut [u8], at: u64) -> io::Result<usize> {
        std::os::windows::fs::FileExt::seek_read(&self.0, buf, at)
    }

    fn write_some(&self, bytes: &[u8], at: u64) -> io::Result<usize> {
        std::os::windows::fs::FileExt::seek_write(&self.0, bytes, at)
    }
}

/// Repeats a partial read or write until `len` bytes are done, or it does no more.
fn repeat(len: usize, mut step: impl FnMut(usize) -> io::Result<usize>) -> io::Result<usize> {
    let mut done = 0;
    while done < len {
        match step(done) {
            Ok(0) => break,
            Ok(more) => done += more,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(done)
}

impl File for OsFile {
    fn read_at(&self, buf: &mut [u8], at: u64) -> io::Result<usize> {
        repeat(buf.len(), |done| {
            self.read_some(&mut buf[done..], at + done as u64)
        })
    }

    fn write_at(&self, bytes: &[u8], at: u64) -> io::Result<()> {
        let step = |done| self.write_some(&bytes[done..], at + done as u64);
        if repeat(bytes.len(), step)? < bytes.len() {
            return Err(io::ErrorKind::WriteZero.into());
        }
        Ok(())
    }

    fn len(&self) -> io::Result<u64> {
        Ok(self.0.metadata()?.len())
    }

    fn set_len(&self, len: u64) -> io::Result<()> {
        self.0.set_len(len)
    }

    fn sync(&self) -> io::Result<()> {
        self.0.sync_data()
    }

    fn try_lock(&self) -> io::Result<bool> {
        match self.0.try_lock() {
            Ok(()) => Ok(true),
            Err(TryLockError::WouldBlock) => Ok(false),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }

    fn unlock(&self) -> io::Result<()> {
        self.0.unlock()
    }
}
