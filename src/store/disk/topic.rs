//! One topic's directory: its settings, partitions and groups.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::error::{At, required};
use super::format::settings;
use super::fs::{Access, Fs, or_absent};
use super::groups::{Commits, Groups};
use super::handles::Files;
use super::layout::{self, MACOS_METADATA, NEW_TOPIC, OLD_TOPIC, SETTINGS};
use super::partition::Partition;
use super::recovery::{self, Found};
use super::report::Repair;
use super::segment::Segment;
use crate::runtime::sync::Mutex;
use crate::runtime::sync::atomic::{AtomicBool, AtomicU64};
use crate::store::{Fsync, Result, Retention, Settings, Timestamp, TopicError};

pub(super) fn names(fs: &dyn Fs, root: &Path) -> Result<Vec<String>> {
    let mut names = layout::topics(&fs.list(root).at("list", root)?);
    // A topic's own name may begin so too, but a topic is a directory.
    names.retain(|name| {
        let is_file = |error: io::Error| error.kind() == io::ErrorKind::NotADirectory;
        !(name.starts_with(MACOS_METADATA)
            && fs.list(&layout::topic(root, name)).is_err_and(is_file))
    });
    Ok(names)
}

pub(super) fn exists(fs: &dyn Fs, root: &Path, name: &str) -> Result<bool> {
    Ok(names(fs, root)?.iter().any(|listed| listed == name))
}

pub(super) fn read_settings(fs: &dyn Fs, dir: &Path) -> Result<Settings> {
    let path = dir.join(SETTINGS);
    settings::decode(&required(fs.read(&path, settings::LEN))?, &path)
}

/// Makes an empty topic, durably, and all at once.
pub(super) fn create(fs: &dyn Fs, root: &Path, name: &str, settings: &Settings) -> Result<()> {
    let (draft, dir) = (root.join(NEW_TOPIC), layout::topic(root, name));
    let partitions = (0..settings.partitions).map(|number| layout::partition(&draft, number));
    let made = (|| {
        or_absent(fs.remove_tree(&draft)).at("remove", &draft)?;
        fs.create_dir(&draft).at("create", &draft)?;
        for partition in partitions.clone() {
            fs.create_dir(&partition).at("create", &partition)?;
            Segment::create(fs, &partition, 0)?;
        }
        let path = draft.join(SETTINGS);
        let file = fs.open(&path, Access::Create).at("create", &path)?;
        let written = file.write_at(&settings::encode(settings), 0);
        written.and_then(|()| file.sync()).at("write", &path)?;
        drop(file);
        // Synced only now, so that a journal can commit them all together.
        for synced in partitions.chain([draft.clone()]) {
            fs.sync_dir(&synced).at("sync", &synced)?;
        }
        fs.rename(&draft, &dir).at("create", &dir)
    })();
    made.inspect_err(|_| drop(fs.remove_tree(&draft)))
}

/// Removes a topic, durably, and all at once.
pub(super) fn remove(fs: &dyn Fs, root: &Path, name: &str) -> Result<()> {
    let (dir, trash) = (layout::topic(root, name), root.join(OLD_TOPIC));
    // An earlier try may have left a rename unsynced, and the trash must not be emptied before it.
    fs.sync_dir(root).at("sync", root)?;
    or_absent(fs.remove_tree(&trash)).at("remove", &trash)?;
    or_absent(fs.rename(&dir, &trash)).at("remove", &dir)?;
    fs.sync_dir(root).at("sync", root)?;
    clear_leftovers(fs, root);
    Ok(())
}

/// Clears what a create or delete left half done. `root` must have been synced since.
pub(super) fn clear_leftovers(fs: &dyn Fs, root: &Path) {
    for dir in [NEW_TOPIC, OLD_TOPIC].map(|name| root.join(name)) {
        if let Err(error) = or_absent(fs.remove_tree(&dir)).at("remove", &dir) {
            tracing::warn!(target: "typebus", %error, "the remains of a topic still take room");
        }
    }
}

/// A topic as it was found. Finding it writes nothing.
pub(super) struct FoundTopic {
    pub(super) name: String,
    dir: PathBuf,
    pub(super) settings: Settings,
    pub(super) partitions: Vec<Found>,
    pub(super) groups: Vec<Commits>,
}

impl FoundTopic {
    pub(super) fn examine(files: &Arc<Files>, root: &Path, name: &str) -> Result<Self> {
        let (fs, dir) = (&*files.fs, layout::topic(root, name));
        let settings = read_settings(fs, &dir)?;
        // Groups first: beside a running owner, no commit then lies past the end that we find.
        let groups = layout::groups(&fs.list(&dir).at("list", &dir)?).into_iter();
        let groups = groups.map(|number| Commits::read(fs, &dir, number, settings.partitions));
        let groups = groups.collect::<Result<_>>()?;
        let partition = |number| recovery::examine(files, &layout::partition(&dir, number));
        let partitions = (0..settings.partitions).map(partition);
        Ok(Self {
            name: name.to_owned(),
            partitions: partitions.collect::<Result<_>>()?,
            dir,
            settings,
            groups,
        })
    }

    /// Pulls back every commit that lies past its partition's end, so that it skips no new record.
    fn clamp(&mut self, fs: &dyn Fs, repairs: &mut Vec<Repair>) -> Result<()> {
        for group in &mut self.groups {
            let mut clamped = Vec::new();
            for (partition, offset) in (0..).zip(&mut group.offsets) {
                let end = self.partitions[partition as usize].newest.next;
                if *offset > end {
                    clamped.push(Repair::Clamped {
                        topic: self.name.clone(),
                        group: group.name.clone(),
                        partition,
                        from: std::mem::replace(offset, end),
                        to: end,
                    });
                }
            }
            if !clamped.is_empty() {
                group.overwrite(fs, &self.dir)?;
                repairs.append(&mut clamped);
            }
        }
        Ok(())
    }

    /// Repairs the topic and takes it over. Its groups' offsets come with it.
    pub(super) fn open(
        mut self,
        files: &Arc<Files>,
        fsync: Fsync,
        repairs: &mut Vec<Repair>,
    ) -> Result<(TopicDir, Vec<Commits>)> {
        // The last owner may have died between a rename and its fsync.
        files.fs.sync_dir(&self.dir).at("sync", &self.dir)?;
        self.clamp(&*files.fs, repairs)?;
        let rules = (&self.settings, fsync);
        let open = |(number, found)| Partition::open(files, number, found, rules, repairs);
        let partitions = (0..).zip(self.partitions).map(open);
        let topic = TopicDir {
            partitions: partitions.collect::<Result<_>>()?,
            groups: Groups::new(files, &self.dir, &self.groups),
            name: self.name,
            settings: Mutex::new(self.settings),
            retired: Mutex::new(None),
            dir: self.dir,
            files: files.clone(),
            sync_planned: AtomicBool::new(false),
            sweeps: AtomicU64::new(0),
        };
        Ok((topic, self.groups))
    }
}

/// A topic that is open. A failure in one partition never keeps a chore from the others.
pub(super) struct TopicDir {
    pub(super) name: String,
    dir: PathBuf,
    files: Arc<Files>,
    settings: Mutex<Settings>,
    /// Why it takes no more changes. Held while the settings are written.
    retired: Mutex<Option<TopicError>>,
    pub(super) partitions: Vec<Partition>,
    pub(super) groups: Groups,
    /// Whether a timed fsync is planned. It is cleared before the fsyncs begin, so a write that
    /// finds it set is covered by them.
    pub(super) sync_planned: AtomicBool,
    /// How many sweeps for old records have been planned.
    pub(super) sweeps: AtomicU64,
}

impl TopicDir {
    pub(super) fn settings(&self) -> Settings {
        self.settings.lock().clone()
    }

    /// The file lies within one sector, so it holds the old settings or the new. It is written in
    /// place so that a shorter retention can free a full disk.
    pub(super) fn set_retention(&self, retention: Retention) -> Result<()> {
        let retired = self.retired.lock();
        retired.clone().map_or(Ok(()), Err)?;
        let mut new = self.settings();
        new.retention = Some(retention);
        let path = self.dir.join(SETTINGS);
        self.files.fs.overwrite(&path, &settings::encode(&new), 0)?;
        self.partitions.iter().for_each(|it| it.set_limits(&new));
        *self.settings.lock() = new;
        Ok(())
    }

    pub(super) fn sync(&self) -> Result<()> {
        self.each(Partition::sync).and(self.groups.sync())
    }

    pub(super) fn close(&self) -> Result<()> {
        self.each(Partition::close).and(self.groups.sync())
    }

    pub(super) fn apply_retention(&self) {
        let now = Timestamp::now();
        self.partitions.iter().for_each(Partition::remove_excess);
        if let Err(error) = self.each(|partition| partition.expire(now)) {
            tracing::warn!(target: "typebus", %error, "retention could not remove a segment");
        }
    }

    /// Waits for the writes under way. After this nothing touches the topic's files.
    pub(super) fn retire(&self, why: &TopicError) {
        *self.retired.lock() = Some(why.clone());
        self.groups.retire(why);
        for partition in &self.partitions {
            partition.retire(why.clone());
        }
    }

    fn each(&self, chore: impl Fn(&Partition) -> Result<()>) -> Result<()> {
        self.partitions.iter().map(chore).fold(Ok(()), Result::and)
    }
}
