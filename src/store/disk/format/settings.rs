//! A topic's `settings` file.

use std::path::Path;
use std::time::Duration;

use super::{Kind, PREAMBLE, block, block_len, put_block};
use crate::store::disk::error::damaged;
use crate::store::{Result, Retention, Settings, UntilRead, WhenFull};

pub(crate) const LEN: usize = PREAMBLE + block_len(8);

/// No setting is zero, so zero stands for none.
pub(crate) fn encode(settings: &Settings) -> Vec<u8> {
    let keep = settings.retention.unwrap_or_default();
    let nanos = |age: Duration| age.as_nanos().try_into().unwrap_or(u64::MAX);
    let waits = |until: UntilRead| u64::from(until.when_full == WhenFull::Block);
    let numbers = [
        Some(settings.partitions.into()),
        keep.records,
        keep.bytes,
        keep.age.map(nanos),
        keep.until_read.map(|until| until.cap),
        keep.until_read.map(waits),
        settings.segment_records,
        settings.segment_bytes,
    ];
    let mut bytes = Kind::Settings.preamble();
    put_block(&mut bytes, numbers.map(Option::unwrap_or_default));
    bytes
}

pub(crate) fn decode(bytes: &[u8], path: &Path) -> Result<Settings> {
    let bad = |reason| damaged(path, PREAMBLE as u64, reason);
    let numbers: [u64; 8] = block(Kind::Settings.check(bytes, path)?)
        .ok_or_else(|| bad("the settings fail their checksum"))?;
    let numbers = numbers.map(|number| (number != 0).then_some(number));
    let [partitions, records, bytes, age, cap, waits, segment @ ..] = numbers;
    let partitions = partitions.filter(|&count| count <= Settings::MAX_PARTITIONS.into());
    let when_full = waits.map_or(WhenFull::Reject, |_| WhenFull::Block);
    Ok(Settings {
        partitions: partitions.ok_or_else(|| bad("the partition count is impossible"))? as u32,
        retention: Some(Retention {
            records,
            bytes,
            age: age.map(Duration::from_nanos),
            until_read: cap.map(|cap| UntilRead { cap, when_full }),
        }),
        segment_records: segment[0],
        segment_bytes: segment[1],
        ..Settings::default()
    })
}
