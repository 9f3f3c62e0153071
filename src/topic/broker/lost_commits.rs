use crate::runtime::sync::Mutex;
use crate::store::{Result, TopicError};

/// Commits that have failed for good, which a flush must not pass over in silence.
#[derive(Default)]
pub(crate) struct LostCommits(Mutex<Losses>);

#[derive(Default)]
struct Losses {
    latest: Option<TopicError>,
    count: u64,
    reported: u64,
}

impl LostCommits {
    pub(crate) fn add(&self, error: TopicError) {
        let mut losses = self.0.lock();
        losses.latest = Some(error);
        losses.count += 1;
    }

    /// Fails `work` if, once it is over, there is a loss that had not been reported when it began.
    pub(crate) async fn report(&self, work: impl Future<Output = Result<()>>) -> Result<()> {
        let known = self.0.lock().reported;
        let outcome = work.await;
        let mut losses = self.0.lock();
        losses.reported = losses.count;
        let unknown = losses.latest.clone().filter(|_| losses.count > known);
        unknown.map_or(outcome, Err)
    }
}
