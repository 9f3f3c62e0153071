//! A local topic of encoded records, behind the store contract.

use std::sync::Arc;

use super::{ByteStorage, Local};
use crate::store::{ByteLog, Join, RawEntry, Result, Session, Sink, Timestamp};

impl<S: ByteStorage> ByteLog for Local<S> {
    fn append(&self, entries: &mut [RawEntry<'_>], time: Timestamp, headroom: u64) -> Result<()> {
        for mut run in entries.chunk_by_mut(|a, b| a.partition == b.partition) {
            while let Some(partition) = run.first().map(|entry| entry.partition) {
                let count = self.append_with(partition, run.len(), headroom, |count| {
                    let appended = self.storage.append(partition, &mut run[..count], time);
                    appended.map(|()| count)
                })?;
                run = &mut run[count..];
            }
        }
        Ok(())
    }

    fn join(self: Arc<Self>, join: Join<'_>) -> Result<Box<dyn Session<dyn Sink>>> {
        self.session(join)
    }
}
