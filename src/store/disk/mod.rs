//! Topics in a directory. `docs/disk-format.md` specifies the files and the order of their fsyncs.
//!
//! From the bottom up:
//! - `fs` is all the I/O, which `anchored` ties to the owned directory. `handles` bounds the open
//!   files, `layout` names them and `format` encodes them.
//! - `scan`, `index`, `segment` and `cursor` read a segment, and `recovery` finds where it ends.
//! - `partition` and `groups` write; `topic`, `directory`, `chores` and `store` put them together.
//! - `inspect`, `verify` and `salvage` work on a directory from outside.

#[cfg(unix)]
mod anchored;
mod chores;
mod cursor;
mod directory;
mod error;
mod format;
mod fs;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod groups;
mod handles;
mod index;
mod inspect;
mod layout;
mod owner;
mod partition;
mod recovery;
mod report;
mod salvage;
mod scan;
mod segment;
#[cfg(any(test, fuzzing))]
mod sim;
mod store;
#[cfg(test)]
mod tests;
mod topic;
mod verify;

pub use inspect::{DiskDir, StoredGroup, StoredPartition, StoredRecord, StoredTopic};
pub use report::{Damage, Repair, Salvaged};
pub(crate) use store::DiskStore;
