//! The disk store, behind the store contract.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::chores::Chores;
use super::cursor::Cursor;
use super::directory::{self, Lock};
use super::error::At;
use super::fs::{Fs, Os};
use super::handles::Files;
use super::layout;
use super::partition::Partition;
use super::report::Repair;
use super::topic::{self, FoundTopic, TopicDir};
use crate::store::local::{ByteStorage, Local, Read, Storage};
use crate::store::{
    ByteLog, ByteStore, Fsync, RawEntry, Result, Retention, Settings, Sink, Timestamp, TopicError,
};
use crate::sync::{Mutex, thread};

/// How long a topic keeps its records unless it is told otherwise.
const DEFAULT_AGE: Duration = Duration::from_secs(7 * 24 * 60 * 60);
/// Under [`Fsync::Always`], how long a commit that nobody waits for may stay unsynced.
const MARK_DELAY: Duration = Duration::from_secs(1);

pub(crate) struct DiskStore {
    owner: Arc<Owner>,
    /// Held while a topic is made or removed.
    logs: Mutex<BTreeMap<String, Arc<Local<DiskTopic>>>>,
    repairs: Vec<Repair>,
}

/// Shared by everything that can write to the directory, which is free once the last is dropped.
/// The thread of chores has no share, so that it never keeps the directory from the next owner.
struct Owner {
    root: PathBuf,
    files: Arc<Files>,
    fsync: Fsync,
    chores: Arc<Chores>,
    thread: Option<thread::JoinHandle<()>>,
    _lock: Lock,
}

impl DiskStore {
    /// Opens the store in `dir`, or makes one there.
    pub(crate) fn open(dir: &Path, fsync: Fsync) -> Result<Self> {
        Self::open_on(Arc::new(Os), &directory::absolute(dir)?, fsync)
    }

    pub(super) fn open_on(fs: Arc<dyn Fs>, root: &Path, fsync: Fsync) -> Result<Self> {
        let lock = directory::claim(&*fs, root)?;
        let names = layout::topics(&fs.list(root).at("list", root)?);
        let files = Files::new(fs, true);
        // Everything is examined before anything is repaired, so a store that is refused is
        // exactly as it was.
        let examine = |name: &String| FoundTopic::examine(&files, root, name);
        let found: Vec<_> = names.iter().map(examine).collect::<Result<_>>()?;
        topic::clear_leftovers(&*files.fs, root);

        let chores = Arc::<Chores>::default();
        let (thread, its_chores) = (thread::Builder::new(), chores.clone());
        let thread = thread.name("typebus-disk".into());
        let thread = thread.spawn(move || its_chores.run());
        let owner = Arc::new(Owner {
            thread: Some(thread.at("start a thread for", root)?),
            root: root.to_owned(),
            files,
            fsync,
            chores,
            _lock: lock,
        });
        let mut repairs = Vec::new();
        let adopt = |found: FoundTopic| Ok((found.name.clone(), owner.adopt(found, &mut repairs)?));
        let logs = found.into_iter().map(adopt).collect::<Result<_>>();
        for repair in &repairs {
            tracing::warn!(%repair, "the store was repaired");
        }
        Ok(Self {
            logs: Mutex::new(logs?),
            owner,
            repairs,
        })
    }

    /// What opening had to mend.
    pub(crate) fn repairs(&self) -> &[Repair] {
        &self.repairs
    }
}

impl Owner {
    fn adopt(
        self: &Arc<Self>,
        found: FoundTopic,
        repairs: &mut Vec<Repair>,
    ) -> Result<Arc<Local<DiskTopic>>> {
        let (dir, groups) = found.open(&self.files, self.fsync, repairs)?;
        let groups = groups.into_iter().map(|it| (it.name, it.offsets)).collect();
        dir.apply_retention();
        let dir = Arc::new(dir);
        self.chores.add(dir.clone());
        let (owner, shared) = (self.clone(), dir.clone());
        let storage = DiskTopic { dir, owner };
        Ok(Local::new(&shared.name, &shared.settings, storage, groups))
    }

    fn close(&self) -> Result<()> {
        let topics = self.chores.topics();
        let closed = topics.iter().map(|topic| topic.close());
        closed.fold(Ok(()), Result::and)
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.chores.stop();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
        if let Err(error) = self.close() {
            tracing::error!(%error, "the store could not be synced as it was dropped");
        }
    }
}

impl ByteStore for DiskStore {
    fn open(&self, name: &str, create: Option<&Settings>) -> Result<Arc<dyn ByteLog>> {
        let mut logs = self.logs.lock();
        if let Some(log) = logs.get(name) {
            return Ok(log.clone());
        }
        let mut settings = create.ok_or_else(|| unknown(name))?.clone();
        settings.retention.get_or_insert(Retention {
            age: Some(DEFAULT_AGE),
            ..Retention::default()
        });
        let Owner { root, files, .. } = &*self.owner;
        topic::create(&*files.fs, root, name, &settings)?;
        let log = (|| {
            files.fs.sync_dir(root).at("sync", root)?;
            let found = FoundTopic::examine(files, root, name)?;
            self.owner.adopt(found, &mut Vec::new())
        })();
        let log = log.inspect_err(|_| drop(topic::remove(&*files.fs, root, name)))?;
        logs.insert(name.to_owned(), log.clone());
        Ok(log)
    }

    fn topics(&self) -> Result<Vec<String>> {
        Ok(self.logs.lock().keys().cloned().collect())
    }

    fn delete(&self, name: &str) -> Result<()> {
        let mut logs = self.logs.lock();
        let log = logs.get(name).ok_or_else(|| unknown(name))?;
        log.retire();
        self.owner.chores.remove(name);
        log.storage().dir.retire();
        topic::remove(&*self.owner.files.fs, &self.owner.root, name)?;
        logs.remove(name);
        Ok(())
    }

    /// An fsync cannot be abandoned, so the deadline does not apply.
    fn close(&self, _deadline: Instant) -> Result<()> {
        self.owner.close()
    }
}

fn unknown(name: &str) -> TopicError {
    let topic = name.to_owned();
    TopicError::UnknownTopic { topic }
}

struct DiskTopic {
    dir: Arc<TopicDir>,
    owner: Arc<Owner>,
}

impl DiskTopic {
    #[inline]
    fn partition(&self, number: u32) -> &Partition {
        &self.dir.partitions[number as usize]
    }
}

impl Storage for DiskTopic {
    type Sink = dyn Sink;
    type Cursor = Cursor;

    #[inline]
    fn end(&self, partition: u32) -> u64 {
        self.partition(partition).end()
    }

    fn start(&self, partition: u32) -> u64 {
        self.partition(partition).start()
    }

    fn offset_at(&self, partition: u32, time: Timestamp) -> Result<u64> {
        self.partition(partition).offset_at(time)
    }

    fn read(
        &self,
        cursor: &mut Cursor,
        partition: u32,
        wanted: Range<u64>,
        out: &mut Self::Sink,
    ) -> Result<Read> {
        self.partition(partition).read(cursor, wanted, out)
    }

    fn trim(&self, partition: u32, offset: u64) -> Result<()> {
        self.partition(partition).trim(offset)
    }

    fn save_group(&self, group: &str, offsets: &[u64], durable: bool) -> Result<()> {
        let Owner { fsync, chores, .. } = &*self.owner;
        let sync = durable && *fsync == Fsync::Always;
        let saved = self.dir.groups.save(group, offsets, sync);
        match *fsync {
            Fsync::Always if !sync => chores.sync_within(MARK_DELAY),
            Fsync::Every(period) => chores.sync_within(period),
            _ => {}
        }
        saved
    }

    fn delete_group(&self, group: &str) -> Result<()> {
        self.dir.groups.delete(group)
    }
}

impl ByteStorage for DiskTopic {
    fn append(&self, partition: u32, entries: &mut [RawEntry<'_>], time: Timestamp) -> Result<()> {
        let appended = self.partition(partition).append(entries, time);
        if let Fsync::Every(period) = self.owner.fsync {
            self.owner.chores.sync_within(period);
        }
        appended
    }
}
