//! Calling a handler, and calling it again until the delivery is settled.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};

use super::{Count, IntoResult, Outcome, Subscriber};
use crate::runtime::{unwind, wait};

type Running = Pin<Box<dyn Future<Output = anyhow::Result<()>> + Send>>;

/// How one call of a handler went.
pub(crate) enum Attempt {
    Done,
    Skipped,
    Aborted,
    Failed(anyhow::Error),
    /// Failed, in a way that another try cannot mend.
    Refused(anyhow::Error),
    Running(Running),
}

impl Attempt {
    /// Calls a handler.
    #[inline(always)]
    pub(crate) fn call<O: Outcome>(handler: impl FnOnce() -> O) -> Self {
        match unwind::catch(|| handler().into_result()) {
            Ok(Ok(())) => Self::Done,
            Ok(Err(error)) | Err(error) => Self::Failed(error),
        }
    }

    /// Calls an async handler.
    pub(crate) fn start<F>(handler: impl FnOnce() -> F) -> Self
    where
        F: Future<Output: Outcome> + Send + 'static,
    {
        match unwind::catch(handler) {
            Ok(future) => Self::Running(Box::pin(async { future.await.into_result() })),
            Err(error) => Self::Failed(error),
        }
    }

    /// Whether it is `Done`. If not, it replaces `other`, which must own nothing.
    #[inline(always)]
    pub(super) fn done_or_leave_in(self, other: &mut Self) -> bool {
        let is_done = matches!(self, Self::Done);
        // What is forgotten owns nothing either way, and dropping it would be a call.
        std::mem::forget(if is_done {
            self
        } else {
            std::mem::replace(other, self)
        });
        is_done
    }

    /// Takes the attempt, and leaves `Done`.
    #[inline(always)]
    pub(crate) fn take(&mut self) -> Self {
        std::mem::replace(self, Self::Done)
    }

    /// Polls a running attempt once, which is all that many need.
    #[inline]
    pub(crate) fn poll_once(self, cx: &mut Context<'_>) -> Self {
        let Self::Running(mut future) = self else {
            return self;
        };
        let ended = match unwind::catch(|| future.as_mut().poll(cx)) {
            Ok(Poll::Pending) => return Self::Running(future),
            Ok(Poll::Ready(Ok(()))) => Self::Done,
            Ok(Poll::Ready(Err(error))) | Err(error) => Self::Failed(error),
        };
        unwind::discard(future);
        ended
    }
}

/// How a delivery ended.
pub(crate) enum Settled {
    Done,
    Skipped,
    Aborted,
    /// Not yet counted: pass it to [`Subscriber::fail`].
    Failed {
        error: anyhow::Error,
        attempts: u32,
    },
}

/// A handler's future, which may panic when it is polled and when it is dropped.
struct Guarded(Option<Running>);

impl Drop for Guarded {
    fn drop(&mut self) {
        unwind::discard(self.0.take());
    }
}

impl Subscriber {
    /// Sees a delivery through from its first `attempt`, and counts all but a failure.
    pub(crate) async fn settle(
        &self,
        mut attempt: Attempt,
        mut again: impl FnMut() -> Attempt,
    ) -> Settled {
        let mut attempts = 1;
        let (count, settled) = loop {
            attempt = match attempt {
                Attempt::Done => break (Count::Delivered, Settled::Done),
                Attempt::Skipped => break (Count::Skipped, Settled::Skipped),
                Attempt::Aborted => break (Count::Dropped, Settled::Aborted),
                Attempt::Running(future) => self.finish(Guarded(Some(future))).await,
                Attempt::Failed(error) if attempts < self.retry.attempts => {
                    unwind::discard(error);
                    let pause = wait::sleep_until(wait::deadline(self.retry.pause(attempts)));
                    wait::unless(self.aborted.opened(), pause).await;
                    if self.aborted.is_open() {
                        Attempt::Aborted
                    } else {
                        attempts += 1;
                        self.count(Count::Retried, 1);
                        again()
                    }
                }
                Attempt::Failed(error) | Attempt::Refused(error) => {
                    return Settled::Failed { error, attempts };
                }
            };
        };
        self.count(count, 1);
        settled
    }

    async fn finish(&self, mut running: Guarded) -> Attempt {
        let polled = poll_fn(|cx| {
            match running
                .0
                .take()
                .map(|future| Attempt::Running(future).poll_once(cx))
            {
                Some(Attempt::Running(future)) => {
                    running.0 = Some(future);
                    Poll::Pending
                }
                ended => ended.map_or(Poll::Pending, Poll::Ready),
            }
        });
        let timed = wait::until(self.retry.timeout.and_then(wait::deadline), polled);
        match wait::unless(self.aborted.opened(), timed).await {
            Some(Some(ended)) => ended,
            Some(None) => {
                let limit = self.retry.timeout.unwrap_or_default();
                Attempt::Failed(anyhow::anyhow!("timed out after {limit:?}"))
            }
            None => Attempt::Aborted,
        }
    }
}
