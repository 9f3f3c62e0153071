//! What opening, verifying and salvaging a directory report.

use std::fmt;
use std::ops::Range;
use std::path::PathBuf;

use crate::store::{Result, TopicError};

/// Something that opening a directory had to mend after a crash.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Repair {
    /// The end of a partition's newest segment was torn, and was cut off.
    #[non_exhaustive]
    Trimmed {
        /// The segment.
        file: PathBuf,
        /// The byte at which it was cut.
        byte: u64,
        /// How many bytes were removed.
        removed: u64,
        /// How many records are gone that were known to have been synced. A crash or power cut
        /// leaves this at 0. Otherwise something else cut the file, or the device ignores fsync.
        synced_records_lost: u64,
    },
    /// A group's commit lay past the end of a partition, and was moved back to it.
    #[non_exhaustive]
    Clamped {
        /// The topic.
        topic: String,
        /// The group.
        group: String,
        /// The partition.
        partition: u32,
        /// The commit that was stored.
        from: u64,
        /// The partition's end, where the group now resumes.
        to: u64,
    },
}

impl fmt::Display for Repair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Trimmed {
                file,
                byte,
                removed,
                synced_records_lost: lost,
            } => {
                write!(
                    f,
                    "trimmed {removed} torn bytes from {file:?} at byte {byte}"
                )?;
                if *lost > 0 {
                    write!(f, ", where {lost} synced records are missing")?;
                }
                Ok(())
            }
            Self::Clamped {
                topic,
                group,
                partition,
                from,
                to,
            } => write!(
                f,
                "moved the commit of group {group:?} in partition {partition} of topic {topic:?} \
                 back from {from} to the end, {to}"
            ),
        }
    }
}

/// The first damage in one file, as [`DiskDir::verify`](crate::DiskDir::verify) found it.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Damage {
    /// The file that is damaged or missing.
    pub file: PathBuf,
    /// The byte at which the bad header, frame or commit begins.
    pub byte: u64,
    /// What is wrong there.
    pub reason: String,
}

impl Damage {
    /// Parts damage from every other failure.
    pub(super) fn catch<T>(result: Result<T>) -> Result<Result<T, Self>> {
        match result {
            Ok(value) => Ok(Ok(value)),
            Err(TopicError::Damaged { file, byte, reason }) => Ok(Err(Self { file, byte, reason })),
            Err(other) => Err(other),
        }
    }
}

impl fmt::Display for Damage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        super::error::damaged(&self.file, self.byte, &self.reason).fmt(f)
    }
}

/// One file that [`DiskDir::salvage`](crate::DiskDir::salvage) replaced.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Salvaged {
    /// What was wrong with it.
    pub damage: Damage,
    /// A copy of the file as it was, unless it was missing. The store never touches the copy.
    pub kept: Option<PathBuf>,
    /// For a segment, the offsets that could not be saved. Readers are told of each as a gap.
    pub lost: Vec<Range<u64>>,
}
