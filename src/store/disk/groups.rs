//! The commits of one topic's groups, a file each.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::error::At;
use super::format::group;
use super::fs::{Access, Fs, or_absent};
use super::handles::{Files, Handle};
use super::layout;
use crate::runtime::sync::Mutex;
use crate::store::{Position, Result, TopicError};

/// Changed slots that lie this close together are written in one call.
const NEAR: u32 = 256;

/// A group's file, as it was read.
#[derive(Clone)]
pub(super) struct Commits {
    pub(super) number: u64,
    pub(super) name: String,
    pub(super) offsets: Vec<u64>,
}

impl Commits {
    pub(super) fn read(fs: &dyn Fs, topic: &Path, number: u64, partitions: u32) -> Result<Self> {
        let path = layout::group(topic, number);
        let bytes = fs.read(&path, group::slot_at(partitions as usize))?;
        let name = group::name(&bytes, &path)?;
        let offsets = (0..partitions).map(|partition| group::offset(&bytes, partition, &path));
        Ok(Self {
            number,
            name,
            offsets: offsets.collect::<Result<_>>()?,
        })
    }

    /// Replaces the file.
    pub(super) fn write(&self, fs: &dyn Fs, topic: &Path) -> Result<()> {
        let bytes = group::encode(&self.name, &self.offsets);
        fs.replace(&layout::group(topic, self.number), &bytes)
    }

    /// Changes the file that exists, which works on a full disk. A crash may change only some slots.
    pub(super) fn overwrite(&self, fs: &dyn Fs, topic: &Path) -> Result<()> {
        let bytes = group::encode(&self.name, &self.offsets);
        fs.overwrite(&layout::group(topic, self.number), &bytes, 0)
    }
}

pub(super) struct Groups {
    dir: PathBuf,
    files: Arc<Files>,
    known: Mutex<Known>,
}

struct Known {
    /// The error of every call, once the topic is deleted.
    by_name: Result<BTreeMap<String, Arc<Mutex<GroupFile>>>>,
    next_number: u64,
}

struct GroupFile {
    commits: Commits,
    /// `None` unless the file is known to hold `commits`. It is then replaced, not patched, so a
    /// failed fsync is never tried again on the same file.
    handle: Option<Handle>,
    unsynced: bool,
    retired: Option<TopicError>,
}

impl GroupFile {
    fn new(commits: Commits, handle: Option<Handle>) -> Arc<Mutex<Self>> {
        Arc::new(Mutex::new(Self {
            commits,
            // The last owner may have died with a commit still in the cache.
            unsynced: handle.is_some(),
            handle,
            retired: None,
        }))
    }
}

impl Groups {
    pub(super) fn new(files: &Arc<Files>, dir: &Path, stored: &[Commits]) -> Self {
        let open = |commits: &Commits| {
            let handle = files.handle(layout::group(dir, commits.number), Access::Write);
            let file = GroupFile::new(commits.clone(), Some(handle));
            (commits.name.clone(), file)
        };
        let numbers = stored.iter().map(|commits| commits.number.wrapping_add(1));
        Self {
            dir: dir.to_owned(),
            files: files.clone(),
            known: Mutex::new(Known {
                by_name: Ok(stored.iter().map(open).collect()),
                next_number: numbers.max().unwrap_or(0),
            }),
        }
    }

    /// Hands `commits` to the operating system, and with `sync` to the device. They ascend, and for
    /// a new group there is one for each partition.
    pub(super) fn save(&self, name: &str, commits: &[Position], sync: bool) -> Result<()> {
        let file = self.file(name)?;
        let file = &mut *file.lock();
        file.retired.clone().map_or(Ok(()), Err)?;
        let (offsets, mut changed) = (&mut file.commits.offsets, Vec::new());
        offsets.resize(offsets.len().max(commits.len()), 0);
        for &Position { partition, offset } in commits {
            if std::mem::replace(&mut offsets[partition as usize], offset) != offset {
                changed.push(partition);
            }
        }
        file.unsynced |= !changed.is_empty() || file.handle.is_none();
        if let Some(handle) = file.handle.take() {
            for near in changed.chunk_by(|a, b| b - a <= NEAR) {
                let (first, last) = (near[0] as usize, near[near.len() - 1] as usize);
                let mut slots = Vec::new();
                group::put_slots(&mut slots, first, &offsets[first..=last]);
                let written = handle.get()?.write_at(&slots, group::slot_at(first) as u64);
                written.at("write", handle.path())?;
            }
            file.handle = Some(handle);
        }
        if sync || file.handle.is_none() {
            self.sync_file(file)?;
        }
        Ok(())
    }

    pub(super) fn sync(&self) -> Result<()> {
        let synced = self
            .all()
            .into_iter()
            .map(|file| self.sync_file(&mut file.lock()));
        synced.fold(Ok(()), Result::and)
    }

    fn sync_file(&self, file: &mut GroupFile) -> Result<()> {
        if !file.unsynced {
            return Ok(());
        }
        file.handle = Some(match file.handle.take() {
            Some(handle) => {
                handle.get()?.sync().at("sync", handle.path())?;
                handle
            }
            None => {
                file.commits.write(&*self.files.fs, &self.dir)?;
                let path = layout::group(&self.dir, file.commits.number);
                self.files.handle(path, Access::Write)
            }
        });
        file.unsynced = false;
        Ok(())
    }

    pub(super) fn delete(&self, name: &str) -> Result<()> {
        let file = self.file(name)?;
        let mut file = file.lock();
        file.retired.clone().map_or(Ok(()), Err)?;
        (file.handle, file.unsynced) = (None, false);
        let (fs, path) = (
            &self.files.fs,
            layout::group(&self.dir, file.commits.number),
        );
        or_absent(fs.remove_file(&path)).at("remove", &path)?;
        fs.sync_parent(&path)?;
        if let Ok(by_name) = &mut self.known.lock().by_name {
            by_name.remove(name);
        }
        Ok(())
    }

    /// Waits for the writes under way, closes the files, and refuses later writes with `why`.
    pub(super) fn retire(&self, why: &TopicError) {
        let files = std::mem::replace(&mut self.known.lock().by_name, Err(why.clone()));
        for file in files.iter().flat_map(BTreeMap::values) {
            let mut file = file.lock();
            (file.handle, file.unsynced, file.retired) = (None, false, Some(why.clone()));
        }
    }

    fn all(&self) -> Vec<Arc<Mutex<GroupFile>>> {
        let known = self.known.lock();
        let files = known.by_name.iter().flat_map(BTreeMap::values);
        files.cloned().collect()
    }

    /// A group keeps its number even if making its file fails, so it can never have two.
    fn file(&self, name: &str) -> Result<Arc<Mutex<GroupFile>>> {
        let known = &mut *self.known.lock();
        let by_name = known.by_name.as_mut().map_err(|why| why.clone())?;
        if let Some(file) = by_name.get(name) {
            return Ok(file.clone());
        }
        let commits = Commits {
            number: known.next_number,
            name: name.to_owned(),
            offsets: Vec::new(),
        };
        known.next_number = known.next_number.wrapping_add(1);
        let file = GroupFile::new(commits, None);
        by_name.insert(name.to_owned(), file.clone());
        Ok(file)
    }
}
