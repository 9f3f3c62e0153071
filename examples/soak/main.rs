//! Works every dispatcher and the memory and disk stores for a given time, and checks order,
//! accounting and the use of resources throughout.
//!
//! ```sh
//! cargo run --release --example soak -- 20m 7
//! ```
//!
//! The seed fixes the traffic of each round. How the threads interleave is up to the system.

mod alarm;
mod bus;
mod closing;
mod dice;
mod dispatchers;
mod events;
mod ledger;
mod probes;
mod readers;
mod redelivery;
mod resources;
mod services;
mod summary;
mod tally;
mod targets;
mod tasks;
mod topics;
mod visitor;
mod witness;

use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use tokio::runtime;

use dice::Dice;
use resources::Resources;

/// Warm-up is a tenth of the time, and at least this many rounds. As many follow, whatever the time.
const MIN_ROUNDS: u64 = 2;

fn main() -> Result<ExitCode> {
    let (duration, seed) = match arguments() {
        Ok(arguments) => arguments,
        Err(error) => {
            eprintln!("{error:#}\nusage: soak DURATION SEED, such as `soak 20m 7`");
            return Ok(ExitCode::from(2));
        }
    };
    let dir = tempfile::Builder::new().prefix("typebus-soak").tempdir()?;
    alarm::install(seed, dir.path().to_owned());
    if let Err(error) = soak(duration, seed, dir.path()) {
        alarm::fail(format_args!("{error:#}"));
    }
    Ok(ExitCode::SUCCESS)
}

fn arguments() -> Result<(Duration, u64)> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [duration, seed] = &arguments[..] else {
        bail!("expected 2 arguments, and got {}", arguments.len());
    };
    let duration = humantime::parse_duration(duration)
        .with_context(|| format!("{duration:?} is not a duration"))?;
    let seed = seed
        .parse()
        .with_context(|| format!("{seed:?} is not a seed"))?;
    Ok((duration, seed))
}

fn soak(duration: Duration, seed: u64, dir: &Path) -> Result<()> {
    let runtime = runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .enable_time()
        .build()?;
    let mut resources = Resources::new(dir);
    let mut targets = targets::all(runtime.handle(), dir)?;
    let (mut dice, start) = (Dice::new(seed), Instant::now());
    let (mut rounds, mut judged, mut total, mut next_line) = (0, 0, 0, Duration::ZERO);

    while start.elapsed() < duration || judged < MIN_ROUNDS {
        rounds += 1;
        for target in &mut targets {
            alarm::begin(format!("round {rounds} of {}", target.score.name));
            target.play(dice.fork())?;
        }
        total = targets.iter().map(|target| target.score.deliveries).sum();

        alarm::begin(format!("the pause after round {rounds}"));
        let elapsed = start.elapsed();
        if rounds <= MIN_ROUNDS || elapsed < duration / 10 {
            resources.warm_up();
        } else {
            resources.check_flat()?;
            judged += 1;
        }
        if elapsed >= next_line {
            next_line = elapsed + (duration / 10).min(Duration::from_secs(60));
            let seconds = elapsed.as_secs();
            println!("{seconds:>5} s {total:>12} deliveries; {resources}");
        }
    }

    alarm::begin("the last shutdown".into());
    let scores: Vec<_> = targets.into_iter().map(|target| target.score).collect();
    resources.check_released()?;
    events::assert_none_alive(events::ALL_KINDS);
    summary::print(&scores, &resources);
    let seconds = start.elapsed().as_secs();
    println!("\npassed: {total} deliveries in {rounds} rounds and {seconds} s, seed {seed}");
    Ok(())
}
