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
use super::partition::Partition;
use super::report::Repair;
use super::topic::{self, FoundTopic, TopicDir};
use crate::runtime::sync::{Mutex, thread};
use crate::store::local::{ByteStorage, Local, Read, Storage};
use crate::store::{
    ByteLog, ByteStore, Fsync, Log, Position, RawEntry, Result, Retention, Settings, Sink,
    Timestamp, TopicError,
};

/// How long a topic keeps its records unless it is told otherwise.
const DEFAULT_AGE: Duration = Duration::from_secs(7 * 24 * 60 * 60);
/// Under [`Fsync::Always`], how long a commit that nobody waits for may stay unsynced.
const MARK_DELAY: Duration = Duration::from_secs(1);

pub(crate) struct DiskStore {
    root: PathBuf,
    files: Arc<Files>,
    fsync: Fsync,
    chores: Arc<Chores>,
    /// Held while a topic is made or removed. `None` once the directory has been given up.
    owned: Mutex<Option<Owned>>,
    repairs: Vec<Repair>,
}

/// By name in lower case and then by name, which puts twins side by side.
type Logs = BTreeMap<(String, String), Arc<Local<DiskTopic>>>;

fn key(name: &str) -> (String, String) {
    (name.to_ascii_lowercase(), name.to_owned())
}

struct Owned {
    logs: Logs,
    thread: thread::JoinHandle<()>,
    _lock: Lock,
}

impl DiskStore {
    /// Opens the store in `dir`, or makes one there.
    pub(crate) fn open(dir: &Path, fsync: Fsync) -> Result<Self> {
        let root = &directory::absolute(dir)?;
        let lock = directory::claim(&Os, root)?;
        // Elsewhere a directory cannot be renamed while a file in it is open.
        #[cfg(not(unix))]
        let fs = Os;
        #[cfg(unix)]
        let fs = super::anchored::Anchored::open(root).at("open", root)?;
        Self::start(Arc::new(fs), root, fsync, lock)
    }

    #[cfg(any(test, fuzzing))]
    pub(super) fn open_on(fs: Arc<dyn Fs>, root: &Path, fsync: Fsync) -> Result<Self> {
        let lock = directory::claim(&*fs, root)?;
        Self::start(fs, root, fsync, lock)
    }

    fn start(fs: Arc<dyn Fs>, root: &Path, fsync: Fsync, lock: Lock) -> Result<Self> {
        let names = topic::names(&*fs, root)?;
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
        let owned = Owned {
            logs: BTreeMap::new(),
            thread: thread.at("start a thread for", root)?,
            _lock: lock,
        };
        let mut store = Self {
            root: root.to_owned(),
            files,
            fsync,
            chores,
            owned: Mutex::new(Some(owned)),
            repairs: Vec::new(),
        };
        let mut repairs = Vec::new();
        let adopted = store.with_logs(|logs| {
            let adopt = |found| store.adopt(found, logs, &mut repairs).map(drop);
            found.into_iter().try_for_each(adopt)
        });
        for repair in &repairs {
            tracing::warn!(target: "typebus", %repair, "the store was repaired");
        }
        store.repairs = repairs;
        adopted.map(|()| store)
    }

    fn with_logs<T>(&self, work: impl FnOnce(&mut Logs) -> Result<T>) -> Result<T> {
        work(&mut self.owned.lock().as_mut().ok_or(TopicError::Closed)?.logs)
    }

    fn adopt(
        &self,
        found: FoundTopic,
        logs: &mut Logs,
        repairs: &mut Vec<Repair>,
    ) -> Result<Arc<dyn ByteLog>> {
        let (dir, groups) = found.open(&self.files, self.fsync, repairs)?;
        dir.apply_retention();
        let dir = Arc::new(dir);
        self.chores.plan_sweep(&dir);
        let storage = DiskTopic {
            dir: dir.clone(),
            fsync: self.fsync,
            chores: self.chores.clone(),
        };
        let groups = groups.into_iter().map(|it| (it.name, it.offsets));
        let log = Local::new(&dir.name, &dir.settings(), storage, groups.collect());
        logs.insert(key(&dir.name), log.clone());
        Ok(log)
    }
}

fn close_topics(logs: &Logs) -> Result<()> {
    let closed = logs.values().map(|log| log.storage().dir.close());
    closed.fold(Ok(()), Result::and)
}

impl Drop for DiskStore {
    fn drop(&mut self) {
        self.release();
    }
}

impl ByteStore for DiskStore {
    fn open(&self, name: &str, create: Option<&Settings>) -> Result<Arc<dyn ByteLog>> {
        self.with_logs(|logs| {
            if let Some(log) = logs.get(&key(name)) {
                return Ok(log.clone() as _);
            }
            let mut settings = create
                .ok_or_else(|| TopicError::unknown_topic(name))?
                .clone();
            settings.retention.get_or_insert(Retention {
                age: Some(DEFAULT_AGE),
                ..Retention::default()
            });
            let (fs, root) = (&*self.files.fs, &self.root);
            topic::create(fs, root, name, &settings)?;
            let synced = fs.sync_dir(root).at("sync", root);
            let found = synced.and_then(|()| FoundTopic::examine(&self.files, root, name));
            let log = found.and_then(|found| self.adopt(found, logs, &mut Vec::new()));
            log.inspect_err(|_| drop(topic::remove(fs, root, name)))
        })
    }

    fn topics(&self) -> Result<Vec<String>> {
        self.with_logs(|logs| Ok(logs.keys().map(|(_, name)| name.clone()).collect()))
    }

    fn twin_of(&self, name: &str) -> Result<Option<String>> {
        let key = key(name);
        self.with_logs(|logs| {
            let nearest = logs.range((key.0.clone(), String::new())..).next();
            let twin = nearest.filter(|(other, _)| other.0 == key.0 && !logs.contains_key(&key));
            Ok(twin.map(|((_, name), _)| name.clone()))
        })
    }

    fn delete(&self, name: &str) -> Result<()> {
        self.with_logs(|logs| {
            let log = logs
                .get(&key(name))
                .ok_or_else(|| TopicError::unknown_topic(name))?;
            log.retire();
            log.storage().dir.retire(&TopicError::unknown_topic(name));
            topic::remove(&*self.files.fs, &self.root, name)?;
            logs.remove(&key(name));
            Ok(())
        })
    }

    /// An fsync cannot be abandoned, so the deadline does not apply.
    fn close(&self, _deadline: Instant) -> Result<()> {
        let logs = self.owned.lock().as_ref().map(|owned| owned.logs.clone());
        logs.as_ref().map_or(Ok(()), close_topics)
    }

    fn release(&self) {
        let Some(owned) = self.owned.lock().take() else {
            return;
        };
        self.chores.stop();
        let _ = owned.thread.join();
        if let Err(error) = close_topics(&owned.logs) {
            tracing::error!(target: "typebus", %error, "the store could not be synced");
        }
        for log in owned.logs.values() {
            log.retire();
            log.storage().dir.retire(&TopicError::Closed);
        }
    }

    fn repairs(&self) -> &[Repair] {
        &self.repairs
    }
}

struct DiskTopic {
    dir: Arc<TopicDir>,
    fsync: Fsync,
    chores: Arc<Chores>,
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

    fn can_trim(&self, partition: u32, offset: u64) -> bool {
        self.partition(partition).can_trim(offset)
    }

    fn settings(&self) -> Settings {
        self.dir.settings()
    }

    fn set_retention(&self, retention: Retention) -> Result<()> {
        self.dir.set_retention(retention)?;
        self.chores.plan_sweep(&self.dir);
        Ok(())
    }

    fn apply_retention(&self) {
        self.dir.apply_retention();
    }

    fn save_group(&self, group: &str, offsets: &[u64]) -> Result<()> {
        let commit = |(partition, &offset)| Position { partition, offset };
        let commits: Vec<_> = (0..).zip(offsets).map(commit).collect();
        self.save_commits(group, &commits, true)
    }

    fn save_commits(&self, group: &str, commits: &[Position], durable: bool) -> Result<()> {
        let Self { dir, fsync, chores } = self;
        let sync = durable && *fsync == Fsync::Always;
        let saved = dir.groups.save(group, commits, sync);
        match *fsync {
            Fsync::Always if !sync => chores.sync_within(dir, MARK_DELAY),
            Fsync::Every(period) => chores.sync_within(dir, period),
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
        if let Fsync::Every(period) = self.fsync {
            self.chores.sync_within(&self.dir, period);
        }
        appended
    }
}
