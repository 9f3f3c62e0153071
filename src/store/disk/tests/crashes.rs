//! The workload of `model`, with a fault at every one of its steps in turn.

use std::io::ErrorKind;
use std::panic::{self, AssertUnwindSafe};
use std::thread;

use super::model::Model;
use super::support::within_deadline;
use super::{append, contents, open_topic};
use crate::store::Fsync;
use crate::store::disk::sim::{Fault, Keep, Rng, Sim};

const FULL: Fault = Fault::Fail(ErrorKind::StorageFull);

/// How many times each step is tried, with other tears. `TYPEBUS_SIM_SEEDS` asks for more.
fn seeds() -> u64 {
    std::env::var("TYPEBUS_SIM_SEEDS").map_or(1, |seeds| seeds.parse().unwrap())
}

fn restart(model: &mut Model, power_cut: Option<Keep>) {
    model.sim.restart(power_cut);
    if power_cut.is_some() {
        model.forget_unsynced();
    }
}

/// After the first fault and restart comes a second life, which dies at random, perhaps while it
/// recovers. Power is then cut, to expose whatever either life wrongly took to be synced.
fn at_every_step(round: u64, fsync: Fsync, fault: Fault, power_cut: Option<Keep>) {
    let mut whole = Model::new(0, fsync);
    whole.work(false);
    let steps = whole.sim.machine().steps;
    assert!(steps > 200, "the workload took only {steps} steps");
    for step in 0..=steps {
        let seed = round * (steps + 1) + step;
        let run = || {
            let mut model = Model::new(seed, fsync);
            model.sim.plan(move |now, _| (now == step).then_some(fault));
            model.work(false);
            restart(&mut model, power_cut);

            let death = Rng(seed).below(steps as usize / 2) as u64;
            let die = move |now, _| (now == death).then_some(Fault::Die);
            model.sim.plan(die);
            model.work(power_cut.is_some());
            restart(&mut model, Some(Keep::Torn));
            model.recover(true);
            restart(&mut model, Some(Keep::Nothing));
            model.recover(false);
        };
        let outcome = panic::catch_unwind(AssertUnwindSafe(run));
        assert!(outcome.is_ok(), "at step {step} of {steps}, seed {seed}");
    }
}

macro_rules! under_each_setting {
    ($($name:ident: $fault:expr, $power_cut:expr;)*) => {$(
        #[test]
        fn $name() {
            for round in 0..seeds() {
                within_deadline(move || {
                    at_every_step(round, Fsync::Always, $fault, $power_cut);
                    at_every_step(round, Fsync::Never, $fault, $power_cut);
                });
            }
        }
    )*};
}

under_each_setting! {
    a_kill_at_any_step_loses_nothing_acknowledged: Fault::Die, None;
    a_power_cut_at_any_step_may_drop_what_was_not_synced: Fault::Die, Some(Keep::Nothing);
    a_power_cut_at_any_step_may_tear_what_was_not_synced: Fault::Die, Some(Keep::Torn);
    a_failure_of_any_step_loses_nothing_acknowledged: FULL, None;
    a_failure_of_any_step_is_safe_in_a_later_power_cut: FULL, Some(Keep::Torn);
}

#[test]
fn a_power_cut_among_concurrent_publishers_loses_nothing_acknowledged() {
    within_deadline(|| {
        for seed in 0..100 * seeds() {
            let sim = Sim::new(seed);
            let (store, log) = open_topic(&sim, Fsync::Always);
            sim.machine().after_sync = Some(std::sync::Arc::new(thread::yield_now));
            sim.plan(move |now, _| (now == seed % 100).then_some(Fault::Die));
            let publish = |publisher: u8| {
                let values = (0..).map(|n| [publisher, n].repeat(150));
                let acknowledged = |value: Vec<u8>| Some((append(&log, &*value).ok()?, value));
                values.map_while(acknowledged).collect::<Vec<_>>()
            };
            let acknowledged = thread::scope(|scope| {
                let publishers = [1, 2, 3, 4].map(|n| scope.spawn(move || publish(n)));
                publishers.map(|thread| thread.join().unwrap()).concat()
            });
            drop((store, log));
            sim.restart(Some(Keep::Torn));
            let found = contents(&open_topic(&sim, Fsync::Always).1).unwrap();
            for (offset, value) in acknowledged {
                assert_eq!(found.get(&(0, offset)), Some(&value), "seed {seed}");
            }
        }
    });
}
