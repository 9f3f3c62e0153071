//! The files under one open directory, whatever becomes of its name.
//!
//! The store opens files again and again. If it went by path, then after its directory had been
//! renamed it would write into whichever store took the old name.

use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{self, AtFlags, Dir, FileType, Mode, OFlags};

use super::fs::{Access, File, Fs, IsReplaced, Os, OsFile};

pub(super) struct Anchored {
    /// What the directory was called when it was opened. Paths begin with it.
    root: PathBuf,
    dir: OwnedFd,
}

const DIRECTORY: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);

impl Anchored {
    pub(super) fn open(root: &Path) -> io::Result<Self> {
        Ok(Self {
            root: root.to_owned(),
            dir: fs::open(root, DIRECTORY, Mode::empty())?,
        })
    }

    fn relative<'a>(&self, path: &'a Path) -> &'a Path {
        match path.strip_prefix(&self.root).unwrap_or(path) {
            inside if inside.as_os_str().is_empty() => Path::new("."),
            inside => inside,
        }
    }

    fn open_dir(&self, dir: &Path) -> io::Result<OwnedFd> {
        let dir = self.relative(dir);
        Ok(fs::openat(&self.dir, dir, DIRECTORY, Mode::empty())?)
    }

    fn entries(&self, dir: &Path) -> io::Result<Vec<PathBuf>> {
        let mut names = Vec::new();
        for entry in Dir::new(self.open_dir(dir)?)? {
            match entry?.file_name().to_bytes() {
                b"." | b".." => {}
                name => names.push(OsStr::from_bytes(name).into()),
            }
        }
        Ok(names)
    }
}

impl Fs for Anchored {
    fn open(&self, path: &Path, access: Access) -> io::Result<Arc<dyn File>> {
        let flags = match access {
            Access::Read => OFlags::RDONLY,
            Access::Write => OFlags::RDWR,
            Access::Create => OFlags::RDWR | OFlags::CREATE,
        };
        let (path, mode) = (self.relative(path), Mode::from_raw_mode(0o666));
        let file = fs::openat(&self.dir, path, flags | OFlags::CLOEXEC, mode)?;
        Ok(Arc::new(OsFile(file.into())))
    }

    fn len(&self, path: &Path) -> io::Result<u64> {
        let stat = fs::statat(&self.dir, self.relative(path), AtFlags::empty())?;
        Ok(stat.st_size as u64)
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<String>> {
        let text = |name: &PathBuf| name.to_string_lossy().into_owned();
        Ok(self.entries(dir)?.iter().map(text).collect())
    }

    fn create_dir(&self, dir: &Path) -> io::Result<()> {
        let mode = Mode::from_raw_mode(0o777);
        Ok(fs::mkdirat(&self.dir, self.relative(dir), mode)?)
    }

    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        std::fs::File::from(self.open_dir(dir)?).sync_all()
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let (from, to) = (self.relative(from), self.relative(to));
        Ok(fs::renameat(&self.dir, from, &self.dir, to)?)
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        let path = self.relative(path);
        Ok(fs::unlinkat(&self.dir, path, AtFlags::empty())?)
    }

    /// Like `remove_dir_all`, it removes a symbolic link and does not follow it.
    fn remove_tree(&self, dir: &Path) -> io::Result<()> {
        let path = self.relative(dir);
        let stat = fs::statat(&self.dir, path, AtFlags::SYMLINK_NOFOLLOW)?;
        if FileType::from_raw_mode(stat.st_mode) != FileType::Directory {
            return self.remove_file(dir);
        }
        for name in self.entries(dir)? {
            self.remove_tree(&dir.join(name))?;
        }
        Ok(fs::unlinkat(&self.dir, path, AtFlags::REMOVEDIR)?)
    }

    /// Asked only before a directory is owned, as is `watch`.
    fn is_write_protected(&self, dir: &Path) -> io::Result<bool> {
        Os.is_write_protected(dir)
    }

    fn watch(&self, dir: &Path) -> io::Result<IsReplaced> {
        Os.watch(dir)
    }
}
