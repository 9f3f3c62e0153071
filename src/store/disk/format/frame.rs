//! A segment is a header and then frames. A frame holds records of one append.

use std::path::Path;

use super::{Kind, PREAMBLE, block, block_len, put_block};
use crate::store::disk::error::damaged;
use crate::store::{Result, Timestamp};

/// Where a segment's first frame begins.
pub(crate) const FIRST_FRAME: u64 = (PREAMBLE + block_len(1)) as u64;
/// The length of a frame's header.
pub(crate) const HEADER: usize = 45;
/// No frame has a longer body.
const MAX_BODY: usize = 1 << 28;
/// A frame begins and ends with bytes that no single flipped bit makes zero. So a zero in their
/// place shows a write that never reached the device, whatever the records hold.
pub(crate) const OPEN: u8 = 0xF5;
const CLOSE: u8 = 0xFA;

pub(crate) fn segment_header(base: u64) -> Vec<u8> {
    let mut bytes = Kind::Segment.preamble();
    put_block(&mut bytes, [base]);
    bytes
}

pub(crate) fn check_segment_header(bytes: &[u8], base: u64, path: &Path) -> Result<()> {
    let reason = match block(Kind::Segment.check(bytes, path)?) {
        Some([stored]) if stored == base => return Ok(()),
        Some([stored]) => format!("it begins at offset {stored}, and its name says {base}"),
        None => "its header fails its checksum".to_owned(),
    };
    Err(damaged(path, 0, reason))
}

/// A frame's header, and where it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Frame {
    pub(crate) at: u64,
    /// Zero for a frame that stands for records which salvage could not save.
    pub(crate) len: u32,
    pub(crate) sum: u32,
    /// It holds the offsets `first..next`.
    pub(crate) first: u64,
    pub(crate) next: u64,
    pub(crate) time: Timestamp,
    /// How many bytes of the segment were known to be on the device when it was written.
    pub(crate) synced: u64,
}

impl Frame {
    /// Where the next frame begins.
    pub(crate) fn end(&self) -> u64 {
        self.at + HEADER as u64 + u64::from(self.len) + 1
    }

    pub(crate) fn is_lost(&self) -> bool {
        self.len == 0
    }

    /// Appends the frame that goes at byte `at`. `fill` appends its body, and returns how many
    /// offsets it takes.
    #[inline]
    pub(crate) fn write(
        out: &mut Vec<u8>,
        at: u64,
        first: u64,
        time: Timestamp,
        synced: u64,
        fill: impl FnOnce(&mut Vec<u8>) -> u64,
    ) -> Self {
        let start = out.len();
        out.extend([0; HEADER]);
        let next = first + fill(out);
        let (header, body) = out[start..].split_at_mut(HEADER);
        let (len, sum) = (body.len() as u32, crc_fast::crc32_iscsi(body));
        header[0] = OPEN;
        header[1..5].copy_from_slice(&len.to_le_bytes());
        header[5..9].copy_from_slice(&sum.to_le_bytes());
        header[9..17].copy_from_slice(&first.to_le_bytes());
        header[17..25].copy_from_slice(&next.to_le_bytes());
        header[25..33].copy_from_slice(&time.0.to_le_bytes());
        header[33..41].copy_from_slice(&synced.to_le_bytes());
        let own_sum = header_sum(at, header);
        header[41..].copy_from_slice(&own_sum);
        out.push(CLOSE);
        Self {
            at,
            len,
            sum,
            first,
            next,
            time,
            synced,
        }
    }

    /// The header found at byte `at` of a segment, if it is sound.
    pub(crate) fn parse(header: &[u8; HEADER], at: u64) -> Option<Self> {
        let frame = Self::unchecked(header, at);
        let possible = frame.len as usize <= MAX_BODY
            && frame.first < frame.next
            && frame.next <= i64::MAX as u64
            && frame.synced <= at;
        (header[0] == OPEN && possible && header[41..] == header_sum(at, header)).then_some(frame)
    }

    /// What `header` says, which is not to be trusted.
    pub(crate) fn unchecked(header: &[u8; HEADER], at: u64) -> Self {
        let short = |from: usize| u32::from_le_bytes(std::array::from_fn(|i| header[from + i]));
        let long = |from: usize| u64::from_le_bytes(std::array::from_fn(|i| header[from + i]));
        Self {
            at,
            len: short(1),
            sum: short(5),
            first: long(9),
            next: long(17),
            time: Timestamp(long(25)),
            synced: long(33),
        }
    }

    /// Whether `rest`, all of the frame after its header, is as it was written.
    pub(crate) fn matches(&self, rest: &[u8]) -> bool {
        matches!(rest, [body @ .., CLOSE] if crc_fast::crc32_iscsi(body) == self.sum)
    }
}

/// It covers the frame's place too, so a frame inside a record's value does not pass for one.
fn header_sum(at: u64, header: &[u8]) -> [u8; 4] {
    let mut covered = [0; 49];
    covered[..8].copy_from_slice(&at.to_le_bytes());
    covered[8..].copy_from_slice(&header[..41]);
    crc_fast::crc32_iscsi(&covered).to_le_bytes()
}
