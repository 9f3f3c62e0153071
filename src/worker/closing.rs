//! What the shutdowns of a bus and of a broker have in common.

use std::io;

use super::ThreadState;
use crate::runtime::sync::Mutex;
use crate::runtime::time::Instant;
use crate::runtime::wait;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    Open,
    /// Only handlers may publish.
    Draining,
    Closed,
}

impl Phase {
    pub(crate) const ALL: [Self; 3] = [Self::Open, Self::Draining, Self::Closed];

    /// Whether a thread may publish. Its `local` is looked up only if it matters.
    #[inline(always)]
    pub(crate) fn admits<'a>(self, local: impl FnOnce() -> &'a ThreadState) -> bool {
        self == Self::Open || (self == Self::Draining && local().is_inside())
    }
}

/// Sees a shutdown through in the background, for callers that cannot wait for it.
#[derive(Default)]
pub(crate) struct Deputy {
    /// The soonest deadline that a thread keeps, once one does.
    kept: Mutex<Option<Option<Instant>>>,
}

impl Deputy {
    /// Whether `deadline` needs a thread of its own: none keeps it, or an earlier one, yet.
    pub(crate) fn accepts(&self, deadline: Option<Instant>) -> bool {
        let mut kept = self.kept.lock();
        let is_sooner =
            kept.is_none_or(|kept| deadline.is_some_and(|new| kept.is_none_or(|kept| new < kept)));
        if is_sooner {
            *kept = Some(deadline);
        }
        is_sooner
    }

    pub(crate) fn start(shutdown: impl Future<Output = ()> + Send + 'static) -> io::Result<()> {
        wait::in_background("typebus shutdown", shutdown)
    }
}
