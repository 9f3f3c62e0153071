//! The tables that end a run.

use std::time::Duration;

use crate::resources::Resources;
use crate::tally;
use crate::targets::Score;

pub fn print(scores: &[Score], resources: &Resources) {
    println!("\n{:<34}{:>14}{:>10}", "target", "deliveries", "seconds");
    for score in scores {
        print_row(&score.name, score.deliveries, score.time);
    }
    println!();
    for family in ["bus", "memory", "disk"] {
        let members = || scores.iter().filter(|score| score.family == family);
        let deliveries = members().map(|score| score.deliveries).sum();
        print_row(family, deliveries, members().map(|score| score.time).sum());
    }
    println!();
    for tally in tally::ALL {
        println!("{:<34}{:>14}", tally.name, tally.count());
    }
    resources.print_table();
}

fn print_row(name: &str, deliveries: u64, time: Duration) {
    println!("{name:<34}{deliveries:>14}{:>10.1}", time.as_secs_f64());
}
