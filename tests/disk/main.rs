//! Topics on disk, in real directories. Faults that need a simulated device are tested in
//! `src/store/disk/tests`.

#[path = "../topics/suite/bytes.rs"]
mod bytes_suite;
mod child;
mod codecs;
mod damage;
mod directories;
mod files;
mod format;
mod inspecting;
mod kills;
#[cfg(unix)]
mod limits;
#[path = "../topics/suite/local.rs"]
mod local_suite;
mod operating;
mod reopening;
#[path = "../topics/suite/mod.rs"]
mod suite;
#[path = "../support/mod.rs"]
mod support;
mod tails;
mod undecodable;

fn fixture() -> suite::Fixture {
    let dir = tempfile::tempdir().unwrap();
    suite::Fixture::new(typebus::Broker::open(&dir).unwrap()).keep(dir)
}
