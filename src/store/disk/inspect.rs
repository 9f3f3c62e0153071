//! Reads a directory without owning it.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use super::cursor::Cursor;
use super::directory;
use super::fs::{Fs, Os};
use super::handles::Files;
use super::owner::unless_deleted;
use super::recovery::{self, Found};
use super::report::{Damage, Salvaged};
use super::topic::{self, FoundTopic};
use super::{layout, salvage, verify};
use crate::store::local::Read;
use crate::store::{Headers, Position, RawRecord, Result, Sink, TopicError};

/// A disk store's directory, seen from outside: list it, read it, verify it and salvage it.
///
/// Only [`salvage`](Self::salvage) writes or takes the lock. The rest works on read-only media and
/// beside a running broker, whose newest records it may see just before they are acknowledged.
/// It takes no snapshot: each partition is seen at its own moment, and a topic that is deleted during
/// a call is left out, or unknown.
///
/// ```no_run
/// let dir = typebus::DiskDir::open("data")?;
/// for topic in dir.topics()? {
///     println!("{}: {} partitions", topic.name, topic.partitions.len());
/// }
/// for damage in dir.verify()? {
///     println!("{damage}");
/// }
/// # Ok::<(), typebus::TopicError>(())
/// ```
#[derive(Debug, Clone)]
pub struct DiskDir {
    root: PathBuf,
}

/// A topic in a [`DiskDir`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoredTopic {
    /// Its name.
    pub name: String,
    /// Its partitions, from 0.
    pub partitions: Vec<StoredPartition>,
    /// Its groups, by name.
    pub groups: Vec<StoredGroup>,
}

/// A partition of a [`StoredTopic`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoredPartition {
    /// From the oldest record kept to the offset that the next will get.
    pub offsets: Range<u64>,
    /// How many segment files it has.
    pub segments: usize,
    /// Their size together.
    pub bytes: u64,
}

/// A consumer group of a [`StoredTopic`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoredGroup {
    /// Its name.
    pub name: String,
    /// Where it resumes, in each partition.
    pub committed: Vec<u64>,
    /// How many of the records kept it has yet to commit, in each partition.
    pub lag: Vec<u64>,
}

/// A record in a [`DiskDir`], as its codec left it.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoredRecord {
    /// Its partition and offset.
    pub position: Position,
    /// When it was published.
    pub timestamp: SystemTime,
    /// The key that it was published with.
    pub key: Option<Vec<u8>>,
    /// The headers that it was published with.
    pub headers: Headers,
    /// The encoded event.
    pub value: Vec<u8>,
}

impl DiskDir {
    /// Checks that `dir` holds a store, sound or not.
    ///
    /// # Errors
    ///
    /// [`TopicError::NotAStore`] if it does not, and [`TopicError::NewerFormat`].
    pub fn open(dir: impl AsRef<Path>) -> Result<Self> {
        let root = directory::absolute(dir.as_ref())?;
        if !directory::is_store(&Os, &root)? {
            return Err(directory::not_a_store(&root, "it is missing or empty"));
        }
        let _damage = Damage::catch(directory::check_marker(&Os, &root))?;
        Ok(Self { root })
    }

    /// Every topic, by name, with its sizes and groups. It reads no more than opening does.
    ///
    /// # Errors
    ///
    /// [`TopicError::Damaged`] for the damage that opening would find, and [`TopicError::Io`].
    pub fn topics(&self) -> Result<Vec<StoredTopic>> {
        topics(&read_only(), &self.root)
    }

    /// Up to `max` records of one partition, from `from` on. Offsets that are gone are skipped.
    ///
    /// # Errors
    ///
    /// [`TopicError::UnknownTopic`], [`TopicError::PartitionOutOfRange`], [`TopicError::Damaged`]
    /// and [`TopicError::Io`].
    pub fn read(&self, topic: &str, from: Position, max: usize) -> Result<Vec<StoredRecord>> {
        records(&read_only(), &self.root, topic, from, max)
    }

    /// Reads every byte that the store trusts, and lists each damaged file. A torn tail, which
    /// opening trims, is not damage; nor is a bad index, which is rebuilt when it is needed.
    ///
    /// # Errors
    ///
    /// [`TopicError::Io`] and [`TopicError::NewerFormat`].
    pub fn verify(&self) -> Result<Vec<Damage>> {
        let findings = verify::store(&read_only(), &self.root)?;
        Ok(findings.into_iter().map(|found| found.damage).collect())
    }

    /// Replaces each damaged file with what can be saved of it, and keeps a copy of it beside it.
    /// If it is interrupted, it can be run again.
    ///
    /// | Damaged | Afterwards |
    /// |---|---|
    /// | a segment | sound records keep their offsets, and readers are told of the rest as a gap |
    /// | a commit | the group resumes that partition at its oldest record |
    /// | a group's name | the group is forgotten |
    /// | a topic's settings | the topic keeps its records for ever |
    ///
    /// # Errors
    ///
    /// [`TopicError::Locked`] while a broker has the directory, [`TopicError::ReadOnly`],
    /// [`TopicError::NewerFormat`] and [`TopicError::Io`].
    pub fn salvage(&self) -> Result<Vec<Salvaged>> {
        salvage::store(Arc::new(Os), &self.root)
    }
}

pub(super) fn topics(files: &Arc<Files>, root: &Path) -> Result<Vec<StoredTopic>> {
    let fs = &*files.fs;
    let topic = |name: &String| unless_deleted(fs, root, name, |_| describe(files, root, name));
    let names = topic::names(fs, root)?;
    let topics = names.iter().map(topic);
    topics.filter_map(Result::transpose).collect()
}

fn describe(files: &Arc<Files>, root: &Path, name: &str) -> Result<StoredTopic> {
    let found = FoundTopic::examine(files, root, name)?;
    let partition = |found: &Found| StoredPartition {
        offsets: found.start()..found.newest.next,
        segments: found.spans().count(),
        bytes: found.spans().map(|span| span.len).sum(),
    };
    let partitions: Vec<_> = found.partitions.iter().map(partition).collect();
    let lag = |(&commit, StoredPartition { offsets, .. }): (&u64, &StoredPartition)| {
        offsets.end.saturating_sub(commit.max(offsets.start))
    };
    let groups = found.groups.into_iter().map(|group| StoredGroup {
        lag: group.offsets.iter().zip(&partitions).map(lag).collect(),
        name: group.name,
        committed: group.offsets,
    });
    let mut groups: Vec<_> = groups.collect();
    groups.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(StoredTopic {
        name: found.name,
        partitions,
        groups,
    })
}

pub(super) fn records(
    files: &Arc<Files>,
    root: &Path,
    name: &str,
    from: Position,
    max: usize,
) -> Result<Vec<StoredRecord>> {
    let (fs, partition) = (&*files.fs, from.partition);
    // Checked first, so that only a topic's name ever becomes a path.
    if !topic::exists(fs, root, name)? {
        return Err(TopicError::unknown_topic(name));
    }
    let records = unless_deleted(fs, root, name, |dir| {
        let partitions = topic::read_settings(fs, dir)?.partitions;
        if partition >= partitions {
            return Err(TopicError::PartitionOutOfRange {
                partition,
                partitions,
            });
        }
        let found = recovery::examine(files, &layout::partition(dir, partition))?;
        read(fs, &found, from, max)
    })?;
    records.ok_or_else(|| TopicError::unknown_topic(name))
}

fn read_only() -> Arc<Files> {
    Files::new(Arc::new(Os), false)
}

pub(super) fn read(
    fs: &dyn Fs,
    found: &Found,
    from: Position,
    max: usize,
) -> Result<Vec<StoredRecord>> {
    let (mut cursor, mut out) = (Cursor::default(), Vec::new());
    for span in found.spans() {
        let mut offset = from.offset.max(span.segment.base);
        while offset < span.next && out.len() < max {
            let wanted = offset..offset.saturating_add((max - out.len()) as u64);
            offset = match cursor.read(span, from.partition, wanted, &mut out) {
                Ok(Read::Records { next } | Read::Gone { start: next }) => next,
                // Retention has removed it since it was found.
                Err(_) if recovery::bases(fs, &found.dir)?[0] > span.segment.base => break,
                Err(error) => return Err(error),
            };
        }
    }
    Ok(out)
}

impl Sink for Vec<StoredRecord> {
    fn record(&mut self, record: RawRecord<'_>) {
        self.push(StoredRecord {
            position: record.position,
            timestamp: record.time.into(),
            key: record.key.map(<[u8]>::to_vec),
            headers: record.headers,
            value: record.value.unwrap_or_default().to_vec(),
        });
    }
}
