//! Keeps the number of open files bounded, however many partitions and segments there are.

use std::collections::VecDeque;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use super::error::At;
use super::fs::{Access, File, Fs};
use crate::runtime::sync::Mutex;
use crate::store::Result;

/// Half of the smallest common limit on a process, macOS's 256.
const MAX_OPEN: usize = 128;

/// The file layer, and the files that it keeps open. The one opened longest ago goes first.
pub(super) struct Files {
    pub(super) fs: Arc<dyn Fs>,
    writable: bool,
    open: Mutex<VecDeque<Arc<dyn File>>>,
}

impl Files {
    pub(super) fn new(fs: Arc<dyn Fs>, writable: bool) -> Arc<Self> {
        let open = Mutex::default();
        Arc::new(Self { fs, writable, open })
    }

    pub(super) fn handle(self: &Arc<Self>, path: PathBuf, access: Access) -> Handle {
        Handle {
            files: self.clone(),
            path,
            access: if self.writable { access } else { Access::Read },
            state: Mutex::new(State::Unopened),
        }
    }

    fn keep(&self, file: Arc<dyn File>) {
        let mut open = self.open.lock();
        open.push_back(file);
        let evicted = (open.len() > MAX_OPEN).then(|| open.pop_front());
        drop(open);
        drop(evicted);
    }
}

/// A file that is opened whenever it is needed.
pub(super) struct Handle {
    files: Arc<Files>,
    path: PathBuf,
    access: Access,
    state: Mutex<State>,
}

enum State {
    Unopened,
    Opened(Weak<dyn File>),
    /// The path may since have been given to another file.
    Retired,
}

impl Handle {
    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn writable(&self) -> bool {
        self.access != Access::Read
    }

    /// The file, which stays open for as long as the caller holds it.
    pub(super) fn get(&self) -> Result<Arc<dyn File>> {
        let mut state = self.state.lock();
        let kept = match &*state {
            State::Unopened => None,
            State::Opened(file) => file.upgrade(),
            State::Retired => return Err(io::ErrorKind::NotFound.into()).at("open", &self.path),
        };
        if let Some(file) = kept {
            return Ok(file);
        }
        let opened = self.files.fs.open(&self.path, self.access);
        let file = opened.at("open", &self.path)?;
        *state = State::Opened(Arc::downgrade(&file));
        self.files.keep(file.clone());
        Ok(file)
    }

    /// Closes the file for good, so that deleting it frees its space.
    pub(super) fn retire(&self) {
        let was = std::mem::replace(&mut *self.state.lock(), State::Retired);
        if let State::Opened(file) = was
            && let Some(file) = file.upgrade()
        {
            let mut open = self.files.open.lock();
            open.retain(|other| !Arc::ptr_eq(other, &file));
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.retire();
    }
}
