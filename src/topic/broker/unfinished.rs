//! Work that an ended subscription left undone, which a flush must not pass over in silence.

use std::collections::HashMap;

use crate::runtime::sync::Mutex;
use crate::store::{Result, TopicError};

/// A group, and the topic or pattern that it reads.
pub(crate) type GroupId = (String, String);

/// Which calls a subscription's end fails.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Fails {
    /// The program was shutting something down, so a backlog is no fault of `shutdown`.
    Flush,
    FlushAndShutdown,
}

#[derive(Default)]
pub(crate) struct UnfinishedWork(Mutex<Causes>);

#[derive(Default)]
struct Causes {
    /// The latest cause of each kind, with its number.
    latest: HashMap<(Option<GroupId>, Fails), (u64, TopicError)>,
    count: u64,
    reported: u64,
}

impl UnfinishedWork {
    /// Notes why work was left. With a `group`, another of its members can still finish it.
    pub(crate) fn add(&self, group: Option<GroupId>, fails: Fails, cause: TopicError) {
        let causes = &mut *self.0.lock();
        causes.count += 1;
        causes.latest.insert((group, fails), (causes.count, cause));
    }

    /// The group has a new member.
    pub(crate) fn resumed(&self, group: &GroupId) {
        let latest = &mut self.0.lock().latest;
        for fails in [Fails::Flush, Fails::FlushAndShutdown] {
            latest.remove(&(Some(group.clone()), fails));
        }
    }

    /// Fails `work` if, once it is over, there is a cause that had not been reported when it began,
    /// that is at least `minimum`, and whose group is not among those still `running`.
    pub(crate) async fn report(
        &self,
        minimum: Fails,
        work: impl Future<Output = Result<()>>,
        running: impl FnOnce() -> Vec<GroupId>,
    ) -> Result<()> {
        let known = self.0.lock().reported;
        let outcome = work.await;
        if self.0.lock().count == known {
            return outcome;
        }
        let running = running();
        let mut causes = self.0.lock();
        causes.reported = causes.count;
        let new = causes
            .latest
            .iter()
            .filter(|((group, fails), (number, _))| {
                let is_taken_over = group.as_ref().is_some_and(|group| running.contains(group));
                *number > known && *fails >= minimum && !is_taken_over
            });
        let first = new.map(|(_, cause)| cause).min_by_key(|(number, _)| number);
        first.map_or(outcome, |(_, cause)| Err(cause.clone()))
    }
}
