//! The async calls, made by tasks: requests to responders that come and go, receipts, batches and joins,
//! with and without spans, a middleware that vetoes, and tokio's clock.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::runtime::Handle;
use tracing::instrument::{Instrument, WithSubscriber};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::layer::SubscriberExt;
use typebus::{
    Clock, Event, EventBus, HandlerSpans, Key, Middleware, PublishErrorKind, Request, RequestError,
};

use crate::alarm::PATIENCE;
use crate::dice::Dice;
use crate::dispatchers::Kind;
use crate::tally::{REQUESTS, SUBSCRIPTIONS};

const TASKS: u64 = 3;
const STEPS: u64 = 400;
/// What a middleware refuses.
const VETOED: u64 = STEPS / 2;

/// A task, and a number.
struct Square(u64, u64);

impl Event for Square {
    fn key(&self) -> Option<Key<'_>> {
        Some(self.0.into())
    }
}

impl Request for Square {
    type Reply = u64;
}

struct Row(u64);

impl Event for Row {}

struct Vetoing;

impl Middleware for Vetoing {
    type Context = ();

    fn before_publish(&self, event: &dyn Event) -> Result<()> {
        ensure!(event.downcast_ref().is_none_or(|Square(_, n)| *n != VETOED));
        Ok(())
    }
}

/// It fails for one number in five, and is not ready at once for one in three.
async fn square(request: Arc<Square>) -> Result<u64> {
    let Square(task, n) = *request;
    if n.is_multiple_of(3) {
        tokio::task::yield_now().await;
    }
    ensure!(!n.is_multiple_of(5), "{task} {n}");
    Ok(n * n + task)
}

/// Returns the sum of the rows that it has published.
async fn work(bus: EventBus, task: u64, mut dice: Dice) -> Result<u64> {
    let (mut own_responder, mut rows) = (None, 0);
    let has_keys = dice.one_in(4);
    for n in 0..STEPS {
        let timeout = dice.pick(&[PATIENCE, PATIENCE, PATIENCE, Duration::from_micros(20)]);
        match bus.request_async(Square(task, n), timeout).await {
            Ok(reply) => assert_eq!(reply, n * n + task),
            Err(RequestError::Failed(error)) => {
                assert_eq!(error.to_string(), format!("{task} {n}"))
            }
            Err(RequestError::Timeout) if timeout < PATIENCE => {}
            Err(RequestError::Refused(PublishErrorKind::Vetoed)) if n == VETOED => {}
            Err(other) => panic!("the request for {n} gave {other:?}"),
        }
        REQUESTS.add();
        rows += n;
        if dice.one_in(40) {
            let receipt = bus.publish_tracked_async(Row(n)).await?;
            assert_eq!(receipt.wait_async(PATIENCE).await?.delivered, 1);
        } else {
            bus.publish_async(Row(n)).await?;
        }
        if has_keys && dice.one_in(20) {
            match own_responder.take() {
                None => own_responder = Some(bus.on().key(task).respond_async(square)?),
                Some(responder) => {
                    responder.join_async(PATIENCE).await?;
                    SUBSCRIPTIONS.add();
                }
            }
        }
    }
    Ok(rows)
}

pub fn round(kind: Kind, runtime: &Handle, dice: &mut Dice) -> Result<u64> {
    let (builder, _pump) = kind.builder(runtime);
    let spans = dice.pick(&[
        HandlerSpans::FollowsFrom,
        HandlerSpans::Inherit,
        HandlerSpans::Off,
    ]);
    let mut builder = builder
        .capacity(dice.pick(&[2, 1024]))
        .clock(dice.pick(&[Clock::Real, Clock::Tokio]))
        .handler_spans(spans);
    if dice.one_in(4) {
        builder = builder.middleware(Vetoing);
    }
    let (bus, written) = (builder.build()?, Arc::new(AtomicU64::new(0)));
    let collector = match dice.one_in(4) {
        true => tracing::Dispatch::new(tracing_subscriber::registry()),
        false => tracing::Dispatch::none(),
    };
    runtime.block_on(async {
        let _responder = bus.on().respond_async(square)?;
        let (sum, linger) = (written.clone(), Duration::from_micros(dice.pick(&[0, 200])));
        let _writer = bus
            .on()
            .subscribe_batch_async(16, linger, move |rows: Vec<Arc<Row>>| {
                sum.fetch_add(rows.iter().map(|row| row.0).sum(), Relaxed);
                tokio::task::yield_now()
            })?;
        let mut tasks = tokio::task::JoinSet::new();
        for task in 0..TASKS {
            let work = work(bus.clone(), task, dice.fork());
            let in_span = async { work.instrument(tracing::info_span!("task")).await };
            tasks.spawn(in_span.with_subscriber(collector.clone()));
        }
        let rows = tasks.join_all().await.into_iter().sum::<Result<u64>>()?;
        bus.shutdown_async(PATIENCE).await?;
        assert_eq!(written.load(Relaxed), rows);
        anyhow::Ok(())
    })?;
    // A publish takes its shortest path only while `tracing` is off, which it learns from a new collector.
    drop(collector);
    drop(tracing::Dispatch::new(
        tracing_subscriber::registry().with(LevelFilter::OFF),
    ));

    let stats = bus.stats();
    assert_eq!(stats.accepted, stats.delivered + stats.failed, "{stats:?}");
    Ok(stats.delivered)
}
