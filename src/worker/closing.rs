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
pub(crate) struct BackgroundShutdown {
    /// The soonest deadline of any background thread, once there is one.
    soonest: Mutex<Option<Option<Instant>>>,
}

impl BackgroundShutdown {
    /// True if no background thread has this deadline or an earlier one. The caller must then start one.
    pub(crate) fn claim(&self, deadline: Option<Instant>) -> bool {
        let mut soonest = self.soonest.lock();
        let is_sooner = soonest.is_none_or(|soonest| {
            deadline.is_some_and(|new| soonest.is_none_or(|soonest| new < soonest))
        });
        if is_sooner {
            *soonest = Some(deadline);
        }
        is_sooner
    }

    pub(crate) fn start(shutdown: impl Future<Output = ()> + Send + 'static) -> io::Result<()> {
        wait::in_background("typebus shutdown", shutdown)
    }
}
