//! Random sequences of calls with keys, replays, batches, inboxes, receipts and requests, against a
//! model that is a list of lists.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;

use futures_lite::future::block_on;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};
use typebus::{
    EventBus, Inbox, LocalSubscription, Overflow, Receipt, Receiver, RequestError, Retained,
    Subscription,
};

use crate::requests::{Ask, ask};
use crate::rig::*;
use crate::support::{LONG, Seen};
use crate::tasks::try_finish;

const KEYS: u64 = 4;
/// Fewer than `KEYS`, so that some are forgotten.
const RETAINED: usize = 3;

/// Fewer than `RETAINED`, so that a replay overfills it.
const ROOM: usize = 2;

/// A key, and a value.
type Pair = (u64, u64);

#[derive(Clone, Copy, Debug)]
enum Shape {
    Handler,
    Batch(usize),
    LatestReceiver,
    /// With room for `ROOM` events, and a policy that drops.
    LossyReceiver(Overflow),
    Local,
}

#[derive(Clone, Debug)]
enum Step {
    /// With no keys it hears them all.
    Subscribe {
        shape: Shape,
        keys: Vec<u64>,
        replay: bool,
    },
    Publish {
        keys: Vec<u64>,
        tracked: bool,
    },
    Cancel(prop::sample::Index),
    Forget(u64),
    /// Adds the responder of a key or of the type, or removes it if it is there.
    ToggleResponder(Option<u64>),
    Request(u64),
    /// Cancels or aborts the key's responder while a request to it is under way.
    RequestAndEnd {
        key: u64,
        aborts: bool,
    },
    Flush,
}

fn step() -> impl Strategy<Value = Step> {
    let keys = |count| prop::collection::vec(0..KEYS, count);
    let shape = prop_oneof![
        Just(Shape::Handler),
        (1..8usize).prop_map(Shape::Batch),
        Just(Shape::LatestReceiver),
        Just(Shape::LossyReceiver(Overflow::DropOldest)),
        Just(Shape::LossyReceiver(Overflow::DropNewest)),
        Just(Shape::Local),
    ];
    prop_oneof![
        3 => (shape, keys(0..3), any::<bool>())
            .prop_map(|(shape, keys, replay)| Step::Subscribe { shape, keys, replay }),
        5 => (keys(1..12), any::<bool>()).prop_map(|(keys, tracked)| Step::Publish { keys, tracked }),
        1 => any::<prop::sample::Index>().prop_map(Step::Cancel),
        1 => (0..KEYS).prop_map(Step::Forget),
        1 => prop::option::of(0..KEYS).prop_map(Step::ToggleResponder),
        2 => (0..KEYS).prop_map(Step::Request),
        1 => (0..KEYS, any::<bool>()).prop_map(|(key, aborts)| Step::RequestAndEnd { key, aborts }),
        1 => Just(Step::Flush),
    ]
}

#[expect(dead_code, reason = "the subscriptions are only held")]
enum Handle {
    Handler(Subscription),
    Receiver(Receiver<Keyed>),
    Local(LocalSubscription),
}

struct Modelled {
    shape: Shape,
    dropped: u64,
    keys: Vec<u64>,
    live: Option<Handle>,
    expected: Vec<Pair>,
    /// How many of `expected` a receiver has read, and so can no longer be replaced.
    read: usize,
    seen: Seen<Pair>,
}

impl Modelled {
    /// Says whether the event is for this subscriber. One that `is_replayed` needs no room.
    fn offer(&mut self, event: Pair, is_replayed: bool) -> bool {
        let hears = self.live.is_some() && (self.keys.is_empty() || self.keys.contains(&event.0));
        let is_full = !is_replayed && self.expected.len() - self.read >= ROOM;
        let waiting = self.expected[self.read..]
            .iter_mut()
            .find(|old| old.0 == event.0);
        match (self.shape, waiting) {
            _ if !hears => {}
            (Shape::LatestReceiver, Some(old)) => *old = event,
            (Shape::LossyReceiver(policy), _) if is_full => {
                self.dropped += 1;
                if policy == Overflow::DropOldest {
                    self.expected.remove(self.read);
                    self.expected.push(event);
                }
            }
            _ => self.expected.push(event),
        }
        hears
    }

    fn read(&mut self) {
        if let Some(Handle::Receiver(receiver)) = &self.live {
            receiver.try_iter().for_each(|e| self.seen.push((e.0, e.1)));
            self.read = self.expected.len();
        }
    }
}

struct Run {
    bus: EventBus,
    inbox: Inbox<()>,
    retained: Retained<Keyed>,
    snapshot: Vec<Pair>,
    subscribers: Vec<Modelled>,
    responders: BTreeMap<Option<u64>, Subscription>,
    /// Each with the number of subscribers that its event was for.
    receipts: Vec<(Receipt, u64)>,
    published: u64,
    dropped_requests: u64,
}

impl Run {
    fn subscribe(&mut self, shape: Shape, keys: Vec<u64>, replay: bool) {
        let on = if replay {
            self.retained.on()
        } else {
            self.bus.on()
        };
        let (on, seen) = (keys.iter().fold(on, |on, &key| on.key(key)), Seen::new());
        let note = cloned!(seen => move |e: &Keyed| seen.push((e.0, e.1)));
        let live = Some(match shape {
            Shape::Handler => Handle::Handler(on.subscribe(note).unwrap()),
            Shape::Batch(size) => {
                let note_all = move |batch: &[Arc<Keyed>]| batch.iter().for_each(|e| note(e));
                Handle::Handler(on.subscribe_batch(size, 10 * LONG, note_all).unwrap())
            }
            Shape::LatestReceiver => Handle::Receiver(on.latest_per_key().receiver().unwrap()),
            Shape::LossyReceiver(policy) => {
                Handle::Receiver(on.capacity(ROOM).overflow(policy).receiver().unwrap())
            }
            Shape::Local => Handle::Local(
                on.subscribe_local(&self.inbox, move |(), e| note(e))
                    .unwrap(),
            ),
        });
        let mut new = Modelled {
            shape,
            dropped: 0,
            keys,
            live,
            expected: Vec::new(),
            read: 0,
            seen,
        };
        for &event in self.snapshot.iter().filter(|_| replay) {
            new.offer(event, true);
        }
        self.subscribers.push(new);
    }

    fn publish(&mut self, key: u64, tracked: bool) {
        let (event, value) = (Keyed(key, self.published), self.published);
        let offered = self
            .subscribers
            .iter_mut()
            .map(|s| u64::from(s.offer((key, value), false)));
        let recipients = offered.sum();
        match tracked {
            true => self
                .receipts
                .push((self.bus.publish_tracked(event).unwrap(), recipients)),
            false => self.bus.publish(event).unwrap(),
        }
        self.published += 1;
        self.snapshot.retain(|old| old.0 != key);
        self.snapshot.push((key, value));
        self.snapshot
            .drain(..self.snapshot.len().saturating_sub(RETAINED));
    }

    /// The key under which this key's responder is kept.
    fn responder_of(&self, key: u64) -> Option<Option<u64>> {
        [Some(key), None]
            .into_iter()
            .find(|key| self.responders.contains_key(key))
    }

    fn request(&mut self, key: u64) {
        match (ask(&self.bus, key, 0), self.responder_of(key)) {
            (Ok(reply), Some(key)) => assert_eq!(reply, key.unwrap_or(KEYS)),
            (Err(RequestError::NoResponder), None) => return,
            other => panic!("{other:?}"),
        }
        self.published += 1;
    }

    fn request_and_end(&mut self, key: u64, aborts: bool) {
        let Some(of) = self.responder_of(key) else {
            return;
        };
        let responder = self.responders.remove(&of).unwrap();
        let mut reply = pin!(self.bus.request_async(Ask::<0>(key, 0), LONG));
        let (before, mut early) = (self.bus.stats().published, None);
        // It may yield, or wait for room, before it is published.
        while self.bus.stats().published == before {
            early = try_finish(reply.as_mut());
        }
        match aborts {
            true => responder.abort(),
            false => responder.cancel(),
        }
        match early.unwrap_or_else(|| block_on(reply)) {
            Ok(reply) => assert_eq!(reply, of.unwrap_or(KEYS)),
            Err(RequestError::Dropped) if aborts => self.dropped_requests += 1,
            Err(other) => panic!("{other:?}"),
        }
        self.published += 1;
    }

    fn read_all(&mut self) {
        self.inbox.pump(&mut (), usize::MAX);
        self.subscribers.iter_mut().for_each(Modelled::read);
    }

    /// `of_retained` is what the `Retained` adds to each report.
    fn check(&mut self, on: On, of_retained: u64) {
        self.read_all();
        let stats = settle(&self.bus);
        let dropped: u64 = self.subscribers.iter().map(|s| s.dropped).sum();
        assert_eq!(
            (stats.published, stats.dead_events, stats.dropped),
            (self.published, 0, dropped + self.dropped_requests)
        );
        assert!(
            self.retained
                .snapshot()
                .iter()
                .map(|e| (e.0, e.1))
                .eq(self.snapshot.iter().copied())
        );
        for subscriber in &self.subscribers {
            let mut lists = [subscriber.seen.get(), subscriber.expected.clone()];
            if on.is_sharded() {
                lists
                    .iter_mut()
                    .for_each(|list| list.sort_by_key(|event| event.0));
            }
            assert_eq!(lists[0], lists[1]);
        }
        for (receipt, recipients) in self.receipts.drain(..) {
            let report = receipt.wait(LONG).unwrap();
            assert_eq!(
                report.delivered + report.skipped + report.dropped,
                recipients + of_retained
            );
        }
    }
}

fn run(on: On, steps: Vec<Step>) {
    let bus = on.builder().capacity(5).build().unwrap();
    let mut run = Run {
        inbox: bus.inbox(),
        retained: bus.retain(RETAINED),
        bus,
        snapshot: Vec::new(),
        subscribers: Vec::new(),
        responders: BTreeMap::new(),
        receipts: Vec::new(),
        published: 0,
        dropped_requests: 0,
    };
    run.publish(0, true);
    let of_retained = run.receipts[0].0.wait(LONG).unwrap().delivered;
    for step in steps.into_iter().chain([Step::Flush]) {
        match step {
            Step::Subscribe {
                shape,
                keys,
                replay,
            } => run.subscribe(shape, keys, replay),
            Step::Publish { keys, tracked } => {
                keys.into_iter().for_each(|key| run.publish(key, tracked))
            }
            Step::Cancel(which) if !run.subscribers.is_empty() => {
                // A receiver or a local subscription would take its backlog with it.
                run.read_all();
                which.get_mut(&mut run.subscribers).live = None;
            }
            Step::Cancel(_) => {}
            Step::Forget(key) => {
                let place = run.snapshot.iter().position(|old| old.0 == key);
                let expected = place.map(|place| run.snapshot.remove(place));
                assert_eq!(run.retained.remove(key).map(|e| (e.0, e.1)), expected);
            }
            Step::ToggleResponder(key) => {
                if run.responders.remove(&key).is_none() {
                    let on = key
                        .into_iter()
                        .fold(run.bus.on::<Ask>(), |on, key| on.key(key));
                    let responder = on.respond(move |_| Ok(key.unwrap_or(KEYS)));
                    run.responders.insert(key, responder.unwrap());
                }
            }
            Step::Request(key) => run.request(key),
            Step::RequestAndEnd { key, aborts } => run.request_and_end(key, aborts),
            Step::Flush => run.check(on, of_retained),
        }
    }
}

suite! {
    all fn random_calls_agree_with_the_model(on) {
        let config = Config { cases: 48, failure_persistence: None, max_shrink_iters: 200, ..Config::default() };
        let mut runner = TestRunner::new_with_rng(config, TestRng::from_seed(RngAlgorithm::ChaCha, &[9; 32]));
        let outcome = runner.run(&prop::collection::vec(step(), 0..40), |steps| {
            run(on, steps);
            Ok(())
        });
        outcome.unwrap();
    }
}
