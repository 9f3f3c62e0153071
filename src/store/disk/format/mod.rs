//! The bytes of every file, as `docs/disk-format.md` specifies them. Nothing here does I/O.
//!
//! The format is a promise: a change to what these modules write needs a new [`VERSION`].

pub(super) mod frame;
pub(super) mod group;
pub(super) mod record;
pub(super) mod settings;

use std::path::Path;

use super::error::damaged;
use crate::store::{Result, TopicError};

const VERSION: u32 = 1;

/// What a device writes whole or not at all.
pub(super) const SECTOR: u64 = 512;

/// The length of the magic number, version and checksum that begin every file.
pub(super) const PREAMBLE: usize = 16;

/// The kind of a file, which is the last byte of its magic number.
#[derive(Clone, Copy)]
#[repr(u8)]
pub(super) enum Kind {
    Marker = b'D',
    Settings = b'T',
    Group = b'G',
    Segment = b'S',
    Index = b'I',
}

impl Kind {
    fn magic(self) -> [u8; 8] {
        let mut magic = *b"TYPEBUS?";
        magic[7] = self as u8;
        magic
    }

    pub(super) fn preamble(self) -> Vec<u8> {
        let mut bytes = self.magic().to_vec();
        bytes.extend(VERSION.to_le_bytes());
        seal(&mut bytes, 0);
        bytes
    }

    /// Checks the preamble of the file at `path`, and returns the bytes after it.
    pub(super) fn check<'a>(self, bytes: &'a [u8], path: &Path) -> Result<&'a [u8]> {
        let Some((preamble, rest)) = bytes.split_at_checked(PREAMBLE) else {
            return Err(damaged(path, 0, "its header is cut short"));
        };
        if preamble[..8] != self.magic() {
            return Err(damaged(path, 0, "its magic number is wrong"));
        }
        let version = u32::from_le_bytes([preamble[8], preamble[9], preamble[10], preamble[11]]);
        if unseal(preamble).is_none() || version == 0 {
            let reason = format!("its header, which says format version {version}, is corrupt");
            return Err(damaged(path, 0, reason));
        }
        if version > VERSION {
            return Err(TopicError::NewerFormat {
                file: path.to_owned(),
                version,
                supported: VERSION,
            });
        }
        Ok(rest)
    }
}

/// Appends the checksum of `bytes[from..]`.
fn seal(bytes: &mut Vec<u8>, from: usize) {
    let sum = crc_fast::crc32_iscsi(&bytes[from..]);
    bytes.extend(sum.to_le_bytes());
}

/// What comes before the checksum that ends `block`, if they agree.
fn unseal(block: &[u8]) -> Option<&[u8]> {
    let (content, sum) = block.split_last_chunk()?;
    (crc_fast::crc32_iscsi(content) == u32::from_le_bytes(*sum)).then_some(content)
}

/// The length of a block of this many numbers.
pub(super) const fn block_len(numbers: usize) -> usize {
    8 * numbers + 4
}

/// Appends a block: some numbers, then their checksum.
pub(super) fn put_block<const N: usize>(bytes: &mut Vec<u8>, numbers: [u64; N]) {
    let from = bytes.len();
    bytes.extend(numbers.into_iter().flat_map(u64::to_le_bytes));
    seal(bytes, from);
}

/// The block that `bytes` begins with, if it is whole and sound.
pub(super) fn block<const N: usize>(bytes: &[u8]) -> Option<[u64; N]> {
    let (numbers, _) = unseal(bytes.get(..block_len(N))?)?.as_chunks();
    Some(std::array::from_fn(|i| u64::from_le_bytes(numbers[i])))
}
