//! A group that polls and commits by hand.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use typebus::Topic;

use crate::dice::Dice;
use crate::events::{Entry, Stamped};
use crate::ledger::Marks;
use crate::witness::Witness;

/// Readers follow one another, each dropped with records uncommitted, which the next must get again.
/// The last leaves a backlog for the next round, and so for the next broker.
pub fn read(
    entries: &Topic<Entry>,
    committed: &mut Marks,
    done: &AtomicBool,
    dice: &mut Dice,
) -> Result<()> {
    while !done.load(Relaxed) {
        let mut reader = entries.consumer().group("readers").reader()?;
        let witness = Witness::exact(*committed);
        loop {
            let records = reader.poll(1 + dice.below(2000), Duration::from_millis(2))?;
            records
                .iter()
                .for_each(|record| witness.see(record.stamp()));
            if dice.one_in(8) || done.load(Relaxed) {
                break;
            }
            reader.commit()?;
            *committed = witness.marks();
        }
    }
    Ok(())
}
