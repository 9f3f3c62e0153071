//! A worker's loop: take batches, call the handlers, wait for more.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use super::batch::Batch;
use super::lane::{Hand, Taken};
use super::{CursorId, Lane};
use crate::dispatch::WaitStrategy;
use crate::event::Cause;
use crate::runtime::sync::{patience, spin_loop, thread};
use crate::runtime::wait;
use crate::worker::{Attempt, Count, Member, Run};

/// How long a worker lets a stream pile up, for each event that a batch can hold, since each take
/// disturbs the publisher. It comes to 10 µs at most.
const LINGER: Duration = Duration::from_nanos(10);

pub(crate) struct Courier {
    lane: Arc<Lane>,
    cursor: CursorId,
    wait: WaitStrategy,
    hand: Hand,
    /// The next delivery: which event of the first batch, and which of its recipients.
    at: usize,
    nth: usize,
    /// Called if it is dropped before its cursor has left.
    on_abandon: Option<Box<dyn FnOnce() + Send>>,
}

/// Why the plain loop stopped.
enum Pause {
    BatchDone,
    TurnOver,
    /// The next delivery may have to wait. This is its first attempt, if that has been made.
    Detour(Option<Attempt>),
}

fn recipients<'a>(batch: &'a Batch, at: usize, own: &'a Option<Member>) -> &'a [Member] {
    batch
        .roster(at)
        .map_or(own.as_slice(), |roster| &roster.members)
}

impl Courier {
    pub(crate) fn new(
        lane: Arc<Lane>,
        cursor: CursorId,
        wait: WaitStrategy,
        on_abandon: impl FnOnce() + Send + 'static,
    ) -> Self {
        let on_abandon = Some(Box::new(on_abandon) as _);
        Self {
            lane,
            cursor,
            wait,
            hand: Hand::default(),
            at: 0,
            nth: 0,
            on_abandon,
        }
    }

    /// Runs until the cursor has left and its backlog is done.
    pub(crate) async fn run(mut self) {
        let shared = self.lane.shared.clone();
        shared.run(self.work()).await;
        self.on_abandon = None;
    }

    async fn work(&mut self) {
        let mut streaming = false;
        while self.refill(streaming).await {
            let taken: usize = self.hand.batches.iter().map(|batch| batch.len()).sum();
            streaming = (2..self.lane.batch_limit() / 2).contains(&taken);
            while let Some(batch) = self.hand.batches.front() {
                let local = self.lane.shared.thread();
                local.set_epoch(batch.epoch_id);
                local.set_cause(batch.cause);
                match poll_fn(|cx| Poll::Ready(self.deliver_plainly(cx))).await {
                    Pause::BatchDone => self.release_batch(),
                    Pause::TurnOver => wait::yield_now().await,
                    // Boxed, so that an idle worker does not carry its space.
                    Pause::Detour(first) => Box::pin(self.detour(first)).await,
                }
            }
        }
    }

    /// The hot loop, for deliveries that end with their first call.
    fn deliver_plainly(&mut self, cx: &mut Context<'_>) -> Pause {
        let (status, local) = (&*self.cursor.status, self.lane.shared.thread());
        let batch = &*self.hand.batches[0];
        let shares_thread = !status.has_own_thread();
        let (mut at, mut nth, mut other) = (self.at, self.nth, Attempt::Done);
        let pause = 'batch: loop {
            let Some(parcel) = batch.parcels.get(at) else {
                break Pause::BatchDone;
            };
            let mut now = None;
            if nth == 0 {
                now = status.activity.begin();
                if shares_thread && status.turn_is_over(now) {
                    break Pause::TurnOver;
                }
                status.begin_events(1);
            }
            let (view, roster) = (parcel.view(), batch.roster(at));
            let members = roster.map_or(self.hand.member.as_slice(), |roster| &roster.members);
            while let Some(member) = members.get(nth) {
                status.activity.call(member.id);
                if !member.takes_plainly(parcel) {
                    break 'batch Pause::Detour(None);
                }
                if member.call(&view, &mut other) {
                    local.add(Count::Delivered, 1);
                } else {
                    match other.take().poll_once(cx) {
                        Attempt::Done => local.add(Count::Delivered, 1),
                        Attempt::Skipped => member.subscriber().count(Count::Skipped, 1),
                        first => break 'batch Pause::Detour(Some(first)),
                    }
                }
                nth += 1;
            }
            let finished = roster.map_or(&status.finished, |roster| &roster.finished);
            finished.add(1);
            (at, nth) = (at + 1, 0);

            // In a burst, the events up to the next reading of the clock go in one call.
            if let (Some(_), [member]) = (now, members) {
                let parcels =
                    batch.run(at, status.activity.unclocked().min(status.allowance_left()));
                let run = Run {
                    activity: &status.activity,
                    finished,
                    delivered: local.tally(Count::Delivered),
                };
                let done = member.call_run(parcels, &run, &mut other);
                status.begin_events(done);
                at += done;
                if !matches!(other, Attempt::Done) {
                    status.begin_events(1);
                    break Pause::Detour(Some(other));
                }
            }
        };
        if !matches!(pause, Pause::Detour(_)) {
            status.activity.rest();
        }
        (self.at, self.nth) = (at, nth);
        pause
    }

    async fn detour(&mut self, first: Option<Attempt>) {
        let batch = &*self.hand.batches[0];
        let member = &recipients(batch, self.at, &self.hand.member)[self.nth];
        member.deliver(&batch.parcels[self.at], first).await;
        self.nth += 1;
    }

    fn release_batch(&mut self) {
        self.at = 0;
        if let Some(mut batch) = self.hand.batches.pop_front()
            && let Some(last_owner) = Arc::get_mut(&mut batch)
        {
            last_owner.clear();
            self.hand.spent.push(batch);
        }
        let local = self.lane.shared.thread();
        local.set_epoch(0);
        local.set_cause(Cause::NONE);
    }

    /// Waits for batches. Returns false at the end.
    async fn refill(&mut self, streaming: bool) -> bool {
        let own_thread = self.cursor.status.has_own_thread();
        let sleeps = !own_thread || self.wait == WaitStrategy::Park;
        if streaming && self.wait != WaitStrategy::Spin && !self.hand.behind {
            self.linger();
        }
        let mut look_first = own_thread;
        poll_fn(|cx| {
            loop {
                if look_first && !self.hand.behind {
                    self.look_for_news();
                }
                look_first = !sleeps;
                match self
                    .lane
                    .take(&self.cursor, &mut self.hand, sleeps.then_some(cx.waker()))
                {
                    Taken::Some => return Poll::Ready(true),
                    Taken::Ended => return Poll::Ready(false),
                    Taken::Nothing if sleeps => return Poll::Pending,
                    Taken::Nothing => {}
                }
            }
        })
        .await
    }

    /// News that is there already shows a stream, which is let grow. A lone event never waits here.
    fn linger(&self) {
        if self.lane.has_news(&self.hand) {
            wait::linger(LINGER * self.lane.batch_limit() as u32);
        }
    }

    /// Returns when there is news or, under `Park`, when it is time to sleep.
    fn look_for_news(&self) {
        // A ring is for latency, so it looks closely for a while before it lets others run.
        let closely = if self.lane.ring.is_some() {
            patience(32)
        } else {
            0
        };
        let mut looks = 0u32;
        while !self.lane.has_news(&self.hand) {
            looks = looks.saturating_add(1);
            match self.wait {
                // Not even a pause instruction, which would add its length to the latency.
                WaitStrategy::Spin => {}
                WaitStrategy::Park if looks <= closely => spin_loop(),
                WaitStrategy::Park if looks > closely + patience(32) => return,
                _ => thread::yield_now(),
            }
        }
    }
}

impl Drop for Courier {
    fn drop(&mut self) {
        if let Some(on_abandon) = self.on_abandon.take() {
            on_abandon();
        }
        for batch in &self.hand.batches {
            for at in std::mem::take(&mut self.at)..batch.len() {
                let left =
                    &recipients(batch, at, &self.hand.member)[std::mem::take(&mut self.nth)..];
                left.iter()
                    .for_each(|member| member.subscriber().count(Count::Dropped, 1));
                batch.roster(at).inspect(|roster| roster.finished.add(1));
            }
        }
        self.cursor.status.activity.rest();
        self.lane.remove(&self.cursor);
        self.lane.shared.discard([std::mem::take(&mut self.hand)]);
    }
}
