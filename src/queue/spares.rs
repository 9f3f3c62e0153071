//! Empty batches for a lane to use again, so that a steady stream allocates nothing.
//!
//! Beside a slow cursor, a quick one seals many tiny batches. Were each to take the open batch's
//! buffer with it, every spare would in the end be a large one. So a tiny batch is copied out.

use std::mem;
use std::sync::Arc;

use super::batch::Batch;

const TINY: usize = 16;
const MAX_TINY_SPARES: usize = Batch::MAX_LEN;
/// The most room, in events, that the other spares may have between them.
const MAX_ROOM: usize = 32 * Batch::MAX_LEN;

/// Each batch here has no other owner.
#[derive(Default)]
pub(super) struct Spares {
    tiny: Vec<Arc<Batch>>,
    large: Vec<Arc<Batch>>,
    room: usize,
}

impl Spares {
    /// Moves the contents of `open` into a batch that can be shared.
    pub(super) fn seal(&mut self, open: &mut Batch) -> Arc<Batch> {
        let is_tiny = open.len() <= TINY;
        let spare = match is_tiny {
            true => self.tiny.pop(),
            false => self
                .large
                .pop()
                .inspect(|spare| self.room -= spare.parcels.capacity()),
        };
        let mut sealed = spare.unwrap_or_else(|| {
            let mut new = Batch::default();
            new.parcels.reserve_exact(if is_tiny {
                TINY
            } else {
                open.parcels.capacity()
            });
            Arc::new(new)
        });
        let batch = Arc::get_mut(&mut sealed).expect("a spare has one owner");
        if is_tiny {
            batch.take_from(open)
        } else {
            mem::swap(batch, open)
        }
        sealed
    }

    /// Keeps an empty batch, unless there are enough.
    pub(super) fn recycle(&mut self, spare: Arc<Batch>) {
        match spare.parcels.capacity() {
            ..=TINY if self.tiny.len() < MAX_TINY_SPARES => self.tiny.push(spare),
            room if room > TINY && self.room + room <= MAX_ROOM => {
                self.room += room;
                self.large.push(spare);
            }
            _ => {}
        }
    }
}
