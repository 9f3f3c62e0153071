//! Races typebus against its peers.
//!
//! `cargo run --release -- [--quick] [--thrice] [--write] [WORD...]` runs the rows whose section or name
//! has one of the words, or all. `--quick` only checks the checksums. `--thrice` gives the median of
//! three runs. `--write` updates those sections of `docs/performance.md`.

mod cliffs;
mod disk;
mod inline;
mod java;
mod keyed;
mod latency;
mod queued;
mod race;
mod report;
mod services;
mod topics;
mod work;

use race::Section;

const FLAGS: [&str; 3] = ["--quick", "--thrice", "--write"];

fn sections() -> Vec<Section> {
    vec![
        inline::section(),
        queued::section(),
        queued::ring_section(),
        latency::round_trip_section(),
        latency::trickle_section(),
        keyed::section(),
        services::section(),
        cliffs::section(),
        cliffs::scaling_section(),
        disk::section(),
        topics::section(),
    ]
}

fn main() -> anyhow::Result<()> {
    let (flags, words): (Vec<_>, Vec<_>) = std::env::args()
        .skip(1)
        .partition(|arg| arg.starts_with("--"));
    if let Some(unknown) = flags.iter().find(|flag| !FLAGS.contains(&flag.as_str())) {
        anyhow::bail!("unknown option {unknown:?}; expected one of {FLAGS:?}");
    }
    let [quick, thrice, write] = FLAGS.map(|flag| flags.iter().any(|given| given == flag));
    anyhow::ensure!(!(quick && write), "--quick measures nothing worth writing");
    let is_chosen = |name: &str| words.is_empty() || words.iter().any(|word| name.contains(word));

    let mut ran = 0;
    for Section { name, rows } in sections() {
        let whole = is_chosen(name);
        let rows = rows
            .into_iter()
            .filter(|row| whole || (!write && is_chosen(&row.name)));
        let runs = if thrice { 3 } else { 1 };
        let lines = race::run_all(&mut rows.collect::<Vec<_>>(), runs, quick);
        if lines.is_empty() {
            continue;
        }
        ran += lines.len();
        let table = report::table(&lines);
        println!("{name}\n\n{table}\n{}", report::remarks(&lines));
        if write {
            report::write(name, &table)?;
        }
    }
    anyhow::ensure!(ran > 0, "no section or row matches {words:?}");
    if write {
        report::write_chart()?;
    }
    Ok(())
}
