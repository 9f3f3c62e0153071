//! Which directories become a store, and who owns one.

use std::fs;

use typebus::{Broker, BrokerConfig, DiskDir, TopicError};

use crate::files::*;
use crate::suite::{assert_fails, earliest};
use crate::support::{LONG, within_deadline};

#[test]
fn a_missing_directory_is_made_whatever_its_name() {
    let home = tempfile::tempdir().unwrap();
    let dir = home.path().join("mes données/ünï cödé.v1");
    write(&notes(&dir).1, ["a"]);
    assert_eq!(texts(&notes(&dir).1), ["a"]);
}

#[test]
fn a_directory_that_holds_something_else_is_left_as_it_was() {
    let dir = tempfile::tempdir().unwrap();
    let thesis = dir.path().join("thesis.tex");
    fs::write(&thesis, "chapter 1").unwrap();
    let before = snapshot(&dir);
    assert_fails!(Broker::open(&dir), TopicError::NotAStore { reason, .. } if reason.contains("thesis"));
    assert_fails!(Broker::open(&thesis), TopicError::NotAStore { .. });
    assert_fails!(Broker::open(""), TopicError::NotAStore { .. });
    assert_fails!(DiskDir::open(&dir), TopicError::NotAStore { .. });
    assert_fails!(
        DiskDir::open(dir.path().join("typo")),
        TopicError::NotAStore { .. }
    );
    assert_eq!(snapshot(&dir), before);
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 1);
}

#[test]
fn a_new_volume_counts_as_empty_and_a_store_ignores_stray_files() {
    let dir = tempfile::tempdir().unwrap();
    fs::create_dir(dir.path().join("lost+found")).unwrap();
    thirty_notes(&dir);
    let strays = ["README", "notes.topic/0/7.log", "notes.topic/00.group"];
    let strays = strays.map(|name| dir.path().join(name));
    strays.iter().for_each(|it| fs::write(it, "mine").unwrap());
    assert_eq!(texts(&notes(&dir).1), numbers(0..30));
    assert!(strays.iter().all(|stray| stray.exists()));
}

#[test]
fn the_directory_is_free_exactly_when_its_last_handle_is_dropped() {
    within_deadline(|| {
        let dir = tempfile::tempdir().unwrap();
        for _ in 0..100 {
            let (broker, notes) = notes(&dir);
            earliest(&notes)
                .group("g")
                .subscribe(|_| ())
                .unwrap()
                .detach();
            let ended = notes.subscribe(|_| ()).unwrap();
            write(&notes, ["a"]);
            let reader = notes.consumer().reader().unwrap();
            drop((broker, notes));
            assert_fails!(Broker::open(&dir), TopicError::Locked { .. });
            drop(reader);
            // A subscription is no handle on the broker.
            drop((Broker::open(&dir).unwrap(), ended));
        }
    });
}

#[test]
fn a_config_file_chooses_the_store_and_its_fsync() {
    let dir = tempfile::tempdir().unwrap();
    for fsync in ["always", "never", "100ms"] {
        let path = toml::Value::from(dir.path().to_str().unwrap());
        let config = format!("store = 'disk'\npath = {path}\nfsync = '{fsync}'");
        let broker = Broker::from_config(toml::from_str(&config).unwrap()).unwrap();
        write(&builder(&broker).create().unwrap(), [fsync]);
        broker.shutdown(LONG).unwrap();
    }
    assert_eq!(texts(&notes(&dir).1), ["always", "never", "100ms"]);
    let pathless: BrokerConfig = toml::from_str("store = 'disk'").unwrap();
    let refused = Broker::from_config(pathless).unwrap_err();
    assert!(refused.to_string().contains("\"path\""), "{refused}");
}

#[test]
fn opening_waits_for_a_cancelled_handler_that_holds_the_last_handle() {
    let dir = tempfile::tempdir().unwrap();
    for _ in 0..5 {
        let notes = Broker::open(&dir).unwrap().topic::<String>("notes");
        let notes = notes.raw().create().unwrap();
        let captured = notes.clone();
        let _sub = notes.subscribe(move |_| drop(captured.offsets())).unwrap();
    }
}
