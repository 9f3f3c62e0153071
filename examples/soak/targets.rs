//! The buses and brokers that take turns.
//!
//! Each comes twice. One lives for the whole run, so that a slow leak inside it shows. The other
//! lives for a round, so that a leak at shutdown shows.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::runtime::Handle;

use crate::bus::BusRig;
use crate::dice::Dice;
use crate::dispatchers::Kind;
use crate::topics::{BrokerRig, Store};
use crate::{closing, redelivery, services, tasks};

/// Plays one round, and returns how many deliveries it made.
type Round = Box<dyn FnMut(&mut Dice) -> Result<u64>>;

/// A round on a bus of its own, for work that the ledger of steady traffic cannot follow.
type Scene = fn(Kind, &Handle, &mut Dice) -> Result<u64>;

const SCENES: [(&str, Scene); 4] = [
    ("redelivery", redelivery::round),
    ("closing", closing::round),
    ("services", services::round),
    ("tasks", tasks::round),
];

pub struct Target {
    pub score: Score,
    round: Round,
}

/// What a target has done so far.
pub struct Score {
    /// `bus`, `memory` or `disk`.
    pub family: &'static str,
    pub name: String,
    pub deliveries: u64,
    pub time: Duration,
}

impl Target {
    fn new(
        family: &'static str,
        name: &str,
        round: impl FnMut(&mut Dice) -> Result<u64> + 'static,
    ) -> Self {
        let score = Score {
            family,
            name: format!("{family}, {name}"),
            deliveries: 0,
            time: Duration::ZERO,
        };
        let round = Box::new(round);
        Self { score, round }
    }

    pub fn play(&mut self, mut dice: Dice) -> Result<()> {
        let start = Instant::now();
        self.score.deliveries += (self.round)(&mut dice)?;
        self.score.time += start.elapsed();
        Ok(())
    }
}

pub fn all(runtime: &Handle, dir: &Path) -> Result<Vec<Target>> {
    let mut targets = Vec::new();
    for (name, kind) in Kind::ALL {
        targets.extend(buses(name, kind, runtime.clone())?);
        for (scene, play) in SCENES {
            let runtime = runtime.clone();
            let round = move |dice: &mut Dice| play(kind, &runtime, dice);
            targets.push(Target::new("bus", &format!("{name}, {scene}"), round));
        }
    }
    let mut reopened = Store::new(Some(dir.join("reopened")));
    targets.extend([
        long_lived_broker("memory", Store::new(None))?,
        Target::new("memory", "short-lived", |dice| {
            short_lived_broker(&mut Store::new(None), dice)
        }),
        long_lived_broker("disk", Store::new(Some(dir.join("kept"))))?,
        Target::new("disk", "reopened", move |dice| {
            short_lived_broker(&mut reopened, dice)
        }),
    ]);
    Ok(targets)
}

fn buses(name: &str, kind: Kind, runtime: Handle) -> Result<[Target; 2]> {
    let mut rig = BusRig::new(kind, 1024, &runtime)?;
    let long = move |dice: &mut Dice| rig.round(dice, false);
    let short = move |dice: &mut Dice| {
        let (capacity, shut_down) = (dice.pick(&[100, 1024, 4096]), dice.one_in(2));
        BusRig::new(kind, capacity, &runtime)?.round(dice, shut_down)
    };
    Ok([
        Target::new("bus", &format!("{name}, long-lived"), long),
        Target::new("bus", &format!("{name}, short-lived"), short),
    ])
}

fn long_lived_broker(family: &'static str, mut store: Store) -> Result<Target> {
    let mut rig = BrokerRig::open(&store)?;
    let round = move |dice: &mut Dice| rig.round(&mut store, dice, false);
    Ok(Target::new(family, "long-lived", round))
}

fn short_lived_broker(store: &mut Store, dice: &mut Dice) -> Result<u64> {
    let shut_down = dice.one_in(2);
    BrokerRig::open(store)?.round(store, dice, shut_down)
}
