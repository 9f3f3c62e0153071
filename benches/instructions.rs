//! Counts the instructions that each event costs, under callgrind, and fails over a budget.
//!
//! `.ci/instructions [WORD...]` runs the cases whose name has one of the words, or all. A count
//! includes the publishing loop and the handler. It is the same on every x86-64 machine.

use std::hint::black_box;
use std::path::Path;
use std::process::{self, Command};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;
use std::{env, fs};

use typebus::anyhow::{Context, Result, ensure};
use typebus::dispatch::{Dispatcher, Inline, PerHandler, Ring, Sharded};
use typebus::{Event, EventBus, Key};

const EVENTS: u64 = 200_000;
const KEYS: usize = 64;
/// Tells a child process to do the work of the case that the next argument names.
const WORK: &str = "--work";

struct Case {
    name: &'static str,
    /// For the publishing thread, and for all others together.
    budget: [u64; 2],
    work: fn(),
}

const fn case(name: &'static str, budget: [u64; 2], work: fn()) -> Case {
    Case { name, budget, work }
}

const CASES: [Case; 8] = [
    case("sync, 1 handler", [135, 0], || fan_out(Inline, 1)),
    case("sync, 10 handlers", [390, 0], || fan_out(Inline, 10)),
    case("sync, a handler publishes", [500, 0], nested),
    case("per_handler", [150, 70], || fan_out(PerHandler, 1)),
    case("ring", [150, 70], || fan_out(Ring::default(), 1)),
    case("sharded", [150, 70], || fan_out(Sharded::new(2), 1)),
    case("sharded, two types in turn", [150, 70], two_types),
    case("per_handler with a tap", [185, 150], tapped),
];

/// 32 bytes. `T` makes distinct event types.
#[derive(Clone, Copy)]
struct Reading<const T: u8 = 0> {
    sensor: u64,
    value: u64,
    _rest: [u64; 2],
}

impl<const T: u8> Reading<T> {
    fn new(value: u64) -> Self {
        Self {
            // Two in a row share a key, so that each shard gets both of two types in turn.
            sensor: (value >> 1) % KEYS as u64,
            value,
            _rest: [value; 2],
        }
    }
}

impl<const T: u8> Event for Reading<T> {
    fn key(&self) -> Option<Key<'_>> {
        Some(self.sensor.into())
    }
}

/// A handler's checksum. Calls for one key never overlap, so each key's total is loaded and stored.
struct Totals([AtomicU64; KEYS]);

impl Totals {
    fn new() -> &'static Self {
        Box::leak(Box::new(Self([const { AtomicU64::new(0) }; KEYS])))
    }

    fn add<const T: u8>(&self, reading: &Reading<T>) {
        let total = &self.0[reading.sensor as usize % KEYS];
        total.store(total.load(Relaxed) + reading.value, Relaxed);
    }

    fn of<const T: u8>(&'static self, bus: &EventBus) -> &'static Self {
        bus.subscribe::<Reading<T>>(|reading| self.add(reading))
            .detach();
        self
    }
}

fn bus_on(dispatcher: impl Dispatcher) -> EventBus {
    EventBus::builder().dispatcher(dispatcher).build().unwrap()
}

fn publish_all(bus: &EventBus) {
    for value in 0..EVENTS {
        black_box(bus).publish(Reading::<0>::new(value)).unwrap();
    }
}

fn assert_all_arrived(bus: &EventBus, handlers: &[&Totals]) {
    bus.flush(Duration::from_secs(120)).unwrap();
    for totals in handlers {
        let sum: u64 = totals.0.iter().map(|total| total.load(Relaxed)).sum();
        assert_eq!(sum, EVENTS * (EVENTS - 1) / 2);
    }
}

fn fan_out(dispatcher: impl Dispatcher, handlers: usize) {
    let bus = bus_on(dispatcher);
    let handlers: Vec<_> = (0..handlers).map(|_| Totals::new().of::<0>(&bus)).collect();
    publish_all(&bus);
    assert_all_arrived(&bus, &handlers);
}

fn nested() {
    let bus = bus_on(Inline);
    let (totals, next) = (Totals::new().of::<1>(&bus), bus.publisher());
    let _first = bus.subscribe::<Reading>(
        move |&Reading {
                  sensor,
                  value,
                  _rest,
              }| {
            next.publish(Reading::<1> {
                sensor,
                value,
                _rest,
            })
            .unwrap();
        },
    );
    publish_all(&bus);
    assert_all_arrived(&bus, &[totals]);
}

fn two_types() {
    let bus = bus_on(Sharded::new(2));
    let totals = Totals::new().of::<0>(&bus).of::<1>(&bus);
    for pair in 0..EVENTS / 2 {
        let (first, second) = (Reading::<0>::new(2 * pair), Reading::<1>::new(2 * pair + 1));
        black_box(&bus).publish(first).unwrap();
        black_box(&bus).publish(second).unwrap();
    }
    assert_all_arrived(&bus, &[totals]);
}

fn tapped() {
    let bus = bus_on(PerHandler);
    let (typed, tapped) = (Totals::new().of::<0>(&bus), Totals::new());
    let _tap = bus.subscribe::<dyn Event>(|event| tapped.add::<0>(event.downcast_ref().unwrap()));
    publish_all(&bus);
    assert_all_arrived(&bus, &[typed, tapped]);
}

/// Runs a case in a child process. Callgrind writes a file for each thread into `dir`.
fn count(case: &Case, dir: &Path) -> Result<[u64; 2]> {
    let status = Command::new("valgrind")
        .args(["--quiet", "--tool=callgrind", "--separate-threads=yes"])
        .arg("--callgrind-out-file=thread")
        .arg(env::current_exe()?)
        .args([WORK, case.name])
        .current_dir(dir)
        .status()
        .context("could not run valgrind")?;
    ensure!(status.success(), "{:?} failed: {status}", case.name);
    let mut totals = [0; 2];
    for file in fs::read_dir(dir)? {
        let path = file?.path();
        let profile = fs::read_to_string(&path)?;
        if let Some(total) = profile
            .lines()
            .find_map(|line| line.strip_prefix("totals: "))
        {
            totals[usize::from(!path.ends_with("thread-01"))] += total.parse::<u64>()?;
        }
    }
    ensure!(totals[0] > 0, "callgrind counted nothing in {dir:?}");
    Ok(totals.map(|total| (total + EVENTS / 2) / EVENTS))
}

fn main() -> Result<()> {
    // `cargo bench` adds `--bench`.
    let words: Vec<_> = env::args().skip(1).filter(|arg| arg != "--bench").collect();
    if let [flag, name] = &words[..]
        && flag == WORK
    {
        let case = CASES.iter().find(|case| case.name == name);
        (case.context("no such case")?.work)();
        return Ok(());
    }

    let dir = env::temp_dir().join(format!("typebus-instructions-{}", process::id()));
    let is_chosen = |case: &&Case| words.is_empty() || words.iter().any(|w| case.name.contains(w));
    let mut over = Vec::new();
    println!(
        "{:<28}publisher + workers   budget",
        "instructions for each event"
    );
    for case in CASES.iter().filter(is_chosen) {
        fs::create_dir(&dir)?;
        let counted = count(case, &dir);
        fs::remove_dir_all(&dir)?;
        let ([publisher, workers], [most, most_of_workers]) = (counted?, case.budget);
        println!(
            "{:<28}{publisher:>9} + {workers:<10}{most} + {most_of_workers}",
            case.name
        );
        if publisher > most || workers > most_of_workers {
            over.push(case.name);
        }
    }
    ensure!(over.is_empty(), "over budget: {over:?}");
    Ok(())
}
