//! A group's file: its name, then a slot for each partition.
//!
//! No slot crosses a sector, so one that is overwritten holds the old commit or the new.

use std::path::Path;

use super::{Kind, PREAMBLE, seal, unseal};
use crate::store::Result;
use crate::store::disk::error::damaged;

const SLOT: usize = 16;
/// The name, padded with zeros.
const NAME: usize = 252;
const SLOTS: usize = PREAMBLE + NAME + 4;

/// Where the slot of `partition` begins.
pub(crate) fn slot_at(partition: usize) -> usize {
    SLOTS + SLOT * partition
}

pub(crate) fn encode(name: &str, offsets: &[u64]) -> Vec<u8> {
    let mut bytes = Kind::Group.preamble();
    bytes.extend(name.as_bytes());
    bytes.resize(PREAMBLE + NAME, 0);
    seal(&mut bytes, PREAMBLE);
    put_slots(&mut bytes, 0, offsets);
    bytes
}

/// Appends the slots of the partitions from `first` on.
pub(crate) fn put_slots(bytes: &mut Vec<u8>, first: usize, offsets: &[u64]) {
    for (partition, offset) in (first as u32..).zip(offsets) {
        let from = bytes.len();
        bytes.extend(offset.to_le_bytes());
        bytes.extend(partition.to_le_bytes());
        seal(bytes, from);
    }
}

pub(crate) fn name(bytes: &[u8], path: &Path) -> Result<String> {
    Kind::Group.check(bytes, path)?;
    let bad = || damaged(path, PREAMBLE as u64, "the group's name fails its checksum");
    Ok(sound_name(bytes).ok_or_else(bad)?.to_owned())
}

/// The name, if it is sound, whatever the rest of the file is.
pub(crate) fn sound_name(bytes: &[u8]) -> Option<&str> {
    let padded = unseal(bytes.get(PREAMBLE..SLOTS)?)?;
    Some(str::from_utf8(padded).ok()?.trim_end_matches('\0'))
}

pub(crate) fn offset(bytes: &[u8], partition: u32, path: &Path) -> Result<u64> {
    let at = slot_at(partition as usize);
    let slot = bytes.get(at..at + SLOT).and_then(unseal);
    match slot.and_then(<[u8]>::split_first_chunk) {
        Some((offset, owner)) if owner == partition.to_le_bytes() => {
            Ok(u64::from_le_bytes(*offset))
        }
        _ => Err(damaged(path, at as u64, "a commit fails its checksum")),
    }
}
