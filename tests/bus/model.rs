//! Random sequences of calls, against a model that is a list of lists.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};
use typebus::{Event, Subscription};

use crate::rig::*;
use crate::support::Seen;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Hears {
    A,
    B,
    Everything,
}

#[derive(Clone, Debug)]
enum Step {
    Subscribe {
        hears: Hears,
        only_even: bool,
        capacity: Option<usize>,
    },
    Publish {
        hears: Hears,
        count: u64,
    },
    Cancel(prop::sample::Index),
    Flush,
}

fn step() -> impl Strategy<Value = Step> {
    let any_type = prop_oneof![Just(Hears::A), Just(Hears::B), Just(Hears::Everything)];
    let concrete = prop_oneof![Just(Hears::A), Just(Hears::B)];
    prop_oneof![
        2 => (any_type, any::<bool>(), prop::option::weighted(0.3, 1..4usize))
            .prop_map(|(hears, only_even, capacity)| Step::Subscribe { hears, only_even, capacity }),
        4 => (concrete, 1..12u64).prop_map(|(hears, count)| Step::Publish { hears, count }),
        1 => any::<prop::sample::Index>().prop_map(Step::Cancel),
        1 => Just(Step::Flush),
    ]
}

struct Modelled {
    hears: Hears,
    only_even: bool,
    live: Option<Subscription>,
    expected: Vec<u64>,
    seen: Seen<u64>,
}

fn subscribe<E: Event + ?Sized>(
    bus: &typebus::EventBus,
    only_even: bool,
    capacity: Option<usize>,
    seen: Seen<u64>,
    number: fn(&E) -> u64,
) -> Subscription {
    let on = bus
        .on::<E>()
        .filter(move |e| !only_even || number(e).is_multiple_of(2));
    let on = if let Some(capacity) = capacity {
        on.capacity(capacity)
    } else {
        on
    };
    on.subscribe(move |e| seen.push(number(e))).unwrap()
}

fn run(on: On, steps: Vec<Step>) {
    let bus = on.builder().capacity(5).build().unwrap();
    let (mut all, mut published, mut dead, mut accepted) = (Vec::<Modelled>::new(), 0, 0, 0);
    for step in steps.into_iter().chain([Step::Flush]) {
        match step {
            Step::Subscribe {
                hears,
                only_even,
                capacity,
            } => {
                let seen = Seen::new();
                let either = |e: &dyn Event| {
                    e.downcast_ref::<A>()
                        .map_or_else(|| e.downcast_ref::<B>().unwrap().0, |a| a.0)
                };
                let live = Some(match hears {
                    Hears::A => subscribe::<A>(&bus, only_even, capacity, seen.clone(), |a| a.0),
                    Hears::B => subscribe::<B>(&bus, only_even, capacity, seen.clone(), |b| b.0),
                    Hears::Everything => {
                        subscribe::<dyn Event>(&bus, only_even, capacity, seen.clone(), either)
                    }
                });
                all.push(Modelled {
                    hears,
                    only_even,
                    live,
                    expected: Vec::new(),
                    seen,
                });
            }
            Step::Publish { hears, count } => {
                for n in published..published + count {
                    assert!(if hears == Hears::A {
                        bus.publish(A(n)).is_ok()
                    } else {
                        bus.publish(B(n)).is_ok()
                    });
                    dead += u64::from(!all.iter().any(|s| s.live.is_some() && s.hears == hears));
                    for s in all.iter_mut().filter(|s| {
                        s.live.is_some() && [hears, Hears::Everything].contains(&s.hears)
                    }) {
                        accepted += 1;
                        s.expected.extend((!s.only_even || n % 2 == 0).then_some(n));
                    }
                }
                published += count;
            }
            Step::Cancel(which) if !all.is_empty() => which.get_mut(&mut all).live = None,
            Step::Cancel(_) => {}
            Step::Flush => {
                let stats = settle(&bus);
                assert_eq!(
                    (stats.published, stats.dead_events, stats.accepted),
                    (published, dead, accepted)
                );
                all.iter()
                    .for_each(|s| assert_eq!(s.seen.get(), s.expected));
            }
        }
    }
}

suite! {
    all fn random_calls_agree_with_the_model(on) {
        let config = Config { cases: 48, failure_persistence: None, max_shrink_iters: 200, ..Config::default() };
        let mut runner = TestRunner::new_with_rng(config, TestRng::from_seed(RngAlgorithm::ChaCha, &[7; 32]));
        let outcome = runner.run(&prop::collection::vec(step(), 0..40), |steps| {
            run(on, steps);
            Ok(())
        });
        outcome.unwrap();
    }
}
