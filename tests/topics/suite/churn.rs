//! A group under random joins, leaves and failures.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use typebus::{Position, Subscription, Topic};

use crate::suite::*;
use crate::support::Seen;

#[derive(Debug, Clone)]
enum Step {
    Publish(u64),
    Join,
    Leave(usize),
    Abort(usize),
    /// A reader joins, polls, and goes without committing, as a crashed process would.
    Crash,
    Flush,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        4 => (1..60u64).prop_map(Step::Publish),
        3 => Just(Step::Join),
        2 => any::<usize>().prop_map(Step::Leave),
        1 => any::<usize>().prop_map(Step::Abort),
        1 => Just(Step::Crash),
        1 => Just(Step::Flush),
    ]
}

struct Watch {
    inside: Vec<AtomicBool>,
    overlaps: AtomicU32,
    tried: Seen<u64>,
    handled: Seen<Position>,
}

fn never_succeeds(id: u64) -> bool {
    id % 23 == 7
}

fn join(fx: &Fixture, orders: &Topic<Order>, watch: &Arc<Watch>) -> Subscription {
    let watch = watch.clone();
    let member = fx.member(orders, "g").subscribe(move |record| {
        let inside = &watch.inside[record.partition() as usize];
        watch
            .overlaps
            .fetch_add(inside.swap(true, SeqCst).into(), SeqCst);
        std::thread::yield_now();
        let fails_once = record.id % 5 == 0 && !watch.tried.get().contains(&record.id);
        let fails = fails_once || never_succeeds(record.id);
        match fails {
            true => watch.tried.push(record.id),
            false => watch.handled.push(record.position()),
        }
        inside.store(false, SeqCst);
        anyhow::ensure!(!fails);
        Ok(())
    });
    member.unwrap()
}

fn play(fx: &Fixture, partitions: u32, steps: Vec<Step>) {
    let orders = fx.orders(partitions);
    let watch = Arc::new(Watch {
        inside: (0..partitions).map(|_| AtomicBool::new(false)).collect(),
        overlaps: AtomicU32::new(0),
        tried: Seen::new(),
        handled: Seen::new(),
    });
    let (mut members, mut published) = (Vec::new(), Vec::new());
    for step in steps.into_iter().chain([Step::Join, Step::Flush]) {
        let (count, next) = (members.len(), published.len() as u64);
        match step {
            Step::Publish(more) => published.extend(publish(&orders, next..next + more)),
            Step::Join => members.push(join(fx, &orders, &watch)),
            Step::Leave(which) if count > 0 => drop(members.remove(which % count)),
            Step::Abort(which) if count > 0 => members.remove(which % count).abort(),
            Step::Crash => {
                let mut reader = fx.member(&orders, "g").reader().unwrap();
                reader
                    .poll(10, std::time::Duration::from_millis(1))
                    .unwrap();
            }
            Step::Flush if count > 0 => {
                fx.flush();
                let lag = orders.lag(&fx.name("g")).unwrap();
                assert!(lag.iter().all(|lag| lag.records == 0), "{lag:?}");
            }
            _ => {}
        }
    }

    assert_eq!(watch.overlaps.load(SeqCst), 0, "two members in a partition");
    let (dead, good): (Vec<_>, Vec<_>) = (0..)
        .zip(published)
        .partition(|(id, _)| never_succeeds(*id));
    // A stable sort keeps each partition as it was handled: once each, and in order.
    let mut handled = watch.handled.get();
    handled.sort_by_key(|at| at.partition);
    assert_eq!(
        handled,
        sorted(good.into_iter().map(|(_, at)| at).collect())
    );

    let letters = fx.broker.topic::<Order>(fx.dead_letter_topic(&orders, "g"));
    let letters = letters.json().open().unwrap();
    assert_eq!(letters.offsets().unwrap()[0].end, dead.len() as u64);
    let letters = take(&mut earliest(&letters).reader().unwrap(), dead.len());
    assert_eq!(
        sorted(ids(&letters)),
        list(dead.into_iter().map(|(id, _)| id))
    );
}

proptest! {
    #![proptest_config(ProptestConfig {
        // On Kafka each rebalance takes a second or two.
        cases: if env!("CARGO_CRATE_NAME") == "kafka" { 6 } else { 48 },
        rng_seed: RngSeed::Fixed(5),
        failure_persistence: None,
        max_shrink_iters: 0,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_group_handles_each_record_once_and_in_order_whoever_comes_and_goes(
        partitions in 1..7u32,
        steps in prop::collection::vec(step(), 1..40),
    ) {
        run(move |fx| play(fx, partitions, steps));
    }
}
