//! The memory store: each partition is a queue of segments that readers share with the publisher.
//!
//! A publisher fills a slot of the open segment and then advances `end`. A reader takes a handle on
//! a segment once for a batch, and reads the slots below `end` with no lock.

mod expiry;
mod limits;
mod partition;

use std::any::Any;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use self::limits::{DEFAULT_RETENTION, Limits};
use self::partition::Partition;
use super::local::{Local, Read, Storage};
use super::{Batch, Outgoing, Position, Result, Retention, Settings, Source, Stored, Timestamp};
use crate::runtime::sync::Mutex;
use crate::runtime::sync::atomic::AtomicBool;
use crate::runtime::sync::atomic::Ordering::Relaxed;

/// The most records in a chunk.
pub(crate) const MAX_CHUNK: usize = 1024;

pub(crate) type MemoryLog<E> = Local<Memory<E>>;

/// How many bytes an event holds beyond its own size. It may run user code.
pub(crate) type Measure<E> = Box<dyn Fn(&E) -> usize + Send + Sync>;

pub(crate) struct Memory<E> {
    partitions: Box<[Arc<Partition<E>>]>,
    settings: Mutex<Settings>,
    has_byte_limit: AtomicBool,
    measure: OnceLock<Measure<E>>,
}

impl<E> Memory<E> {
    /// How to measure an event, if records have to be measured.
    #[inline]
    fn measure(&self) -> Option<&Measure<E>> {
        let has_limit = self.has_byte_limit.load(Relaxed);
        has_limit.then(|| self.measure.get())?
    }
}

impl<E: Send + Sync + 'static> MemoryLog<E> {
    pub(crate) fn in_memory(topic: &Arc<str>, settings: &Settings) -> Arc<Self> {
        let mut settings = settings.clone();
        let kept = *settings.retention.get_or_insert(DEFAULT_RETENTION);
        let limits = Limits::new::<E>(&settings);
        let partition = |number| Partition::new(Source::new(topic.clone(), number), limits);
        let memory = Memory {
            partitions: (0..settings.partitions).map(partition).collect(),
            settings: Mutex::new(settings.clone()),
            has_byte_limit: AtomicBool::new(kept.bytes.is_some()),
            measure: OnceLock::new(),
        };
        Local::new(topic, &settings, memory, Vec::new())
    }

    /// Says how retention by size measures an event. The first call decides.
    pub(crate) fn measure_with(&self, measure: Measure<E>) {
        let _later = self.storage().measure.set(measure);
    }

    /// Appends a prefix of `entries`, all of them unless it fails, and takes those values.
    pub(crate) fn append(
        &self,
        mut entries: &mut [Outgoing<E>],
        time: Timestamp,
        headroom: u64,
        gate: impl Gate,
    ) -> Result<()> {
        // A record is measured after it is stored, so one at a time lets a segment end by its size.
        let longest_run = self.storage().measure().map_or(MAX_CHUNK, |_| 1);
        while let Some(number) = entries.first().map(|entry| entry.partition) {
            let alike = entries.iter().take(longest_run);
            let run = alike.take_while(|entry| entry.partition == number).count();
            let mut each = entries.iter_mut();
            let fill = |offset, time| each.next().expect("within the run").store(offset, time);
            let written = self.append_run(number, run, time, headroom, gate, fill)?;
            entries = &mut entries[(written.end - written.start) as usize..];
        }
        Ok(())
    }

    /// Appends 1 to `count` records to one partition, and returns their offsets. `fill` makes each,
    /// under a lock.
    #[inline(always)]
    pub(crate) fn append_run(
        &self,
        partition: u32,
        count: usize,
        time: Timestamp,
        headroom: u64,
        gate: impl Gate,
        fill: impl FnMut(u64, Timestamp) -> Stored<E>,
    ) -> Result<Range<u64>> {
        let log = &self.storage().partitions[partition as usize];
        let offsets = self.append_with(
            partition,
            count,
            headroom,
            #[inline(always)]
            |count| log.append(count, time, gate, fill),
        )?;
        if let Some(measure) = self.storage().measure() {
            log.apply_byte_limit(measure);
        }
        Ok(offsets)
    }
}

/// Says whether an append may happen. It is asked under the lock that
/// [`AnyMemoryLog::wait_for_appends`] passes through, which spares every publish a count.
pub(crate) trait Gate: Fn() -> Result<()> + Copy {}
impl<F: Fn() -> Result<()> + Copy> Gate for F {}

/// A [`MemoryLog`] of any event type.
pub(crate) trait AnyMemoryLog: Any + Send + Sync {
    /// Returns once every append that has passed its gate can be read.
    fn wait_for_appends(&self);
}

impl<E: Send + Sync + 'static> AnyMemoryLog for MemoryLog<E> {
    fn wait_for_appends(&self) {
        for partition in &self.storage().partitions {
            drop(partition.tail.lock());
        }
    }
}

impl<E: Send + Sync + 'static> Storage for Memory<E> {
    type Sink = Batch<E>;
    type Cursor = ();

    #[inline]
    fn end(&self, partition: u32) -> u64 {
        self.partitions[partition as usize].end()
    }

    fn start(&self, partition: u32) -> u64 {
        self.partitions[partition as usize].start()
    }

    fn offset_at(&self, partition: u32, time: Timestamp) -> Result<u64> {
        Ok(self.partitions[partition as usize].offset_at(time))
    }

    fn read(
        &self,
        _: &mut (),
        partition: u32,
        wanted: Range<u64>,
        out: &mut Batch<E>,
    ) -> Result<Read> {
        Ok(self.partitions[partition as usize].read(wanted, out))
    }

    fn trim(&self, partition: u32, offset: u64) -> Result<()> {
        self.partitions[partition as usize].remove_below(offset);
        Ok(())
    }

    fn settings(&self) -> Settings {
        self.settings.lock().clone()
    }

    fn set_retention(&self, retention: Retention) -> Result<()> {
        let mut settings = self.settings.lock();
        settings.retention = Some(retention);
        let limits = Limits::new::<E>(&settings);
        self.partitions.iter().for_each(|it| it.set_limits(limits));
        self.has_byte_limit.store(limits.bytes.is_some(), Relaxed);
        Ok(())
    }

    fn apply_retention(&self) {
        for partition in &self.partitions {
            partition.apply_limits();
            if let Some(measure) = self.measure() {
                partition.apply_byte_limit(measure);
            }
        }
    }

    fn save_group(&self, _: &str, _: &[u64]) -> Result<()> {
        Ok(())
    }

    fn save_commits(&self, _: &str, _: &[Position], _: bool) -> Result<()> {
        Ok(())
    }

    fn delete_group(&self, _: &str) -> Result<()> {
        Ok(())
    }
}
