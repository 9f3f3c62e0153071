//! The one kind of queue, on which every dispatcher is built.
//!
//! A [`Lane`] is a list of batches with a cursor for each worker. Publishers add to the open batch; a
//! worker that runs dry seals it, and every cursor then shares that one copy. So a publish costs the
//! same for one subscriber and for ten thousand, and they all see one order.
//!
//! A cursor delivers either to its own subscriber or, on a shard, to the [`Roster`] that came with
//! each event. A ring is a lock-free way into a lane's open batch.

mod admit;
mod batch;
mod courier;
mod epoch;
mod lane;
mod log;
mod ring;
mod spares;
mod stall;

pub(crate) use admit::{Refusal, Reservation, Stop, Target};
pub(crate) use batch::Roster;
pub(crate) use courier::Courier;
pub(crate) use epoch::{Epoch, Epochs};
pub(crate) use lane::{Drive, Lane, Pulled, Settings};
pub(crate) use log::CursorId;
pub(crate) use stall::{Manner, Stall};

/// What a publish does about a full queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Overflow {
    /// Waits for room. Nothing is lost.
    #[default]
    Block,
    /// Fails as `Full`, and hands the event back. No subscriber gets it.
    Reject,
    /// This queue does without the new event.
    DropNewest,
    /// This queue gives up its oldest event for the new one.
    DropOldest,
    /// The publisher calls the handler itself.
    ///
    /// This is the one policy that gives up order: the event overtakes the queue, and the handler may
    /// run on two threads at once. For `FnMut` and async handlers and for receivers it means `Block`.
    CallerRuns,
}

impl Overflow {
    /// Whether every event either goes through the queue or is refused, so subscribers can share it.
    pub(crate) fn is_all_or_none(self) -> bool {
        matches!(self, Self::Block | Self::Reject)
    }
}
