//! The worker loop: take a job from a source, see it through, and hand it back.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use super::{Clock, Permit, Shared, WorkerStatus};
use crate::config::{self, ConfigError};
use crate::runtime::time::Instant;
use crate::runtime::wait::graph::Actor;

/// Where a worker's events come from: a queue of a bus, or a topic.
pub(crate) trait Source: Send + 'static {
    /// An event that has been taken, with all that its delivery needs. If it is dropped unfinished,
    /// it accounts for itself.
    type Job: Send + 'static;

    /// The next job, or `None` when there will be no more.
    ///
    /// Under `Draw::OneByOne` it may call handlers itself, and return only the events whose
    /// delivery has to wait. Under `Draw::ByKey` it returns no job while one with its key is
    /// unfinished. It yields when the worker's turn is over, unless a batch `is_filling`.
    fn poll_next(&mut self, cx: &mut Context<'_>, is_filling: bool) -> Poll<Option<Self::Job>>;

    /// Does what cannot wait for the next `poll_next`. It is called while deliveries are waiting.
    #[inline]
    fn tend(&mut self, _: &mut Context<'_>) {}

    /// Makes the attempts, and ends the delivery.
    fn deliver(job: &mut Self::Job, permit: &mut Permit) -> impl Future<Output = ()> + Send;

    /// As `deliver`, with one call for all the jobs in each attempt.
    fn deliver_batch(jobs: &mut [Self::Job]) -> impl Future<Output = ()> + Send;

    /// Adds `job` to a batch that is filling.
    fn add_to_batch(&mut self, jobs: &mut Vec<Self::Job>, job: Self::Job) {
        jobs.push(job);
    }

    /// At most how long `job`, which has just been taken as the first of a batch, has been lingering.
    fn age(&self, job: &Self::Job) -> Duration;

    /// Takes back a job whose delivery has ended.
    fn finish(&mut self, job: Self::Job);

    /// Whether a flush or a shutdown waits for `job`. When that becomes so, the worker is woken.
    fn is_awaited(&mut self, job: &Self::Job) -> bool;

    /// Under `Draw::ByKey`, what waits in the wait graph while `job` does.
    #[cfg_attr(not(feature = "tokio"), allow(dead_code))]
    fn actor(&self, job: &Self::Job) -> Actor;
}

/// How a worker draws jobs from its source.
#[derive(Clone, Default)]
pub(crate) enum Draw {
    #[default]
    OneByOne,
    Batches(Batches),
    #[cfg(feature = "tokio")]
    ByKey(super::Concurrency),
}

#[derive(Clone, Copy)]
pub(crate) struct Batches {
    pub(crate) size: usize,
    pub(crate) linger: Duration,
    pub(crate) clock: Clock,
}

impl Batches {
    const MAX_SIZE: usize = 1 << 20;

    pub(crate) fn new(size: usize, linger: Duration) -> Self {
        let clock = Clock::Real;
        Self {
            size,
            linger,
            clock,
        }
    }

    pub(crate) fn check(&self) -> Result<(), ConfigError> {
        config::check("size", self.size, 1, Self::MAX_SIZE)?;
        config::check_wait("linger", self.linger)
    }
}

/// Runs until the source has ended.
pub(crate) async fn run<S: Source>(
    mut source: S,
    draw: Draw,
    shared: Arc<Shared>,
    status: Arc<WorkerStatus>,
) {
    // The rarer loops are boxed, so that an idle worker does not carry their space.
    let work = pin!(async {
        match draw {
            Draw::OneByOne => one_by_one(&mut source).await,
            Draw::Batches(batches) => Box::pin(in_batches(&mut source, batches)).await,
            #[cfg(feature = "tokio")]
            Draw::ByKey(limits) => Box::pin(limits.run(&mut source, &shared, &status)).await,
        }
    });
    shared.run(work).await;
    status.activity.rest();
}

async fn one_by_one<S: Source>(source: &mut S) {
    // Allocated for the first delivery that has to wait, and used again for the others.
    let mut slot: Option<Pin<Box<_>>> = None;
    loop {
        let delivery = {
            let Some(job) = poll_fn(|cx| source.poll_next(cx, false)).await else {
                return;
            };
            let slot = slot.get_or_insert_with(|| Box::pin(None));
            slot.set(Some(deliver_one::<S>(job)));
            slot.as_mut().as_pin_mut().expect("it has just been set")
        };
        let job = tending(source, delivery).await;
        source.finish(job);
    }
}

fn tending<T>(
    source: &mut impl Source,
    mut delivery: Pin<&mut impl Future<Output = T>>,
) -> impl Future<Output = T> {
    poll_fn(move |cx| {
        let polled = delivery.as_mut().poll(cx);
        if polled.is_pending() {
            source.tend(cx);
        }
        polled
    })
}

async fn deliver_one<S: Source>(mut job: S::Job) -> S::Job {
    S::deliver(&mut job, &mut Permit::default()).await;
    job
}

async fn in_batches<S: Source>(source: &mut S, batches: Batches) {
    let (mut jobs, mut busy_for) = (Vec::new(), Duration::ZERO);
    while let Some(first) = poll_fn(|cx| source.poll_next(cx, false)).await {
        // The time that this event has waited behind the previous call is part of the linger.
        let waited = match batches.clock {
            Clock::Real => source.age(&first).min(busy_for),
            Clock::Tokio => Duration::ZERO,
        };
        source.add_to_batch(&mut jobs, first);
        let mut linger = pin!(
            batches
                .clock
                .sleep(Some(batches.linger.saturating_sub(waited)))
        );
        let fill = poll_fn(|cx| {
            // A flood of events that replace each other never fills the batch. So after `size` of
            // them it yields, and looks at the linger.
            for _ in 0..batches.size {
                if jobs.len() >= batches.size {
                    return Poll::Ready(());
                }
                match source.poll_next(cx, true) {
                    Poll::Ready(Some(job)) => source.add_to_batch(&mut jobs, job),
                    Poll::Ready(None) => return Poll::Ready(()),
                    // A follow-up of flushed work may come after newer events, so any job counts.
                    Poll::Pending if jobs.iter().any(|job| source.is_awaited(job)) => {
                        return Poll::Ready(());
                    }
                    Poll::Pending => return linger.as_mut().poll(cx),
                }
            }
            if jobs.len() >= batches.size || jobs.iter().any(|job| source.is_awaited(job)) {
                return Poll::Ready(());
            }
            cx.waker().wake_by_ref();
            linger.as_mut().poll(cx)
        });
        fill.await;
        let began = Instant::now();
        tending(source, pin!(S::deliver_batch(&mut jobs))).await;
        busy_for = began.elapsed();
        jobs.drain(..).for_each(|job| source.finish(job));
    }
}
