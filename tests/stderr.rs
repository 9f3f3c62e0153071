//! What a debug build writes to stderr about failures that nothing else would show. Each test runs
//! its program in a child process, since a collector and stderr belong to the whole process.

use std::process::Command;
use std::time::Duration;
use std::{env, io, thread};

use typebus::anyhow::{self, bail};
use typebus::dispatch::PerHandler;
use typebus::{Broker, Event, EventBus, Start, Supertypes};

const IN_CHILD: &str = "TYPEBUS_TEST_CHILD";
const TIMEOUT: Duration = Duration::from_secs(30);

struct Saved;
impl Event for Saved {}

trait Audited: Event {}

struct Declared;
impl Audited for Declared {}
impl Event for Declared {
    fn supertypes(types: &mut Supertypes<Self>) {
        types.add::<dyn Audited>(|event| event);
    }
}

struct Forgotten;
impl Audited for Forgotten {}
impl Event for Forgotten {}

struct MouseMoved;
impl Event for MouseMoved {
    fn keep_when_dead(&self) -> bool {
        false
    }
}

fn fail<E>(_: &E) -> anyhow::Result<()> {
    bail!("out of paper")
}

/// Runs the calling test again in a child, where it runs `program`, and checks the child's stderr.
fn check_stderr(program: impl FnOnce() -> anyhow::Result<()>, check: impl FnOnce(&str)) {
    if env::var_os(IN_CHILD).is_some() {
        return program().unwrap();
    }
    let child = Command::new(env::current_exe().unwrap())
        .args(["--exact", thread::current().name().unwrap(), "--nocapture"])
        .env(IN_CHILD, "1")
        .output()
        .unwrap();
    let stderr = String::from_utf8(child.stderr).unwrap();
    assert!(child.status.success(), "{stderr}");
    assert!(String::from_utf8_lossy(&child.stdout).contains("1 passed"));
    check(&stderr);
}

/// There is one notice for each of `expected`, with all of its words. A release build has none.
#[track_caller]
fn assert_notices(stderr: &str, expected: &[&[&str]]) {
    let notices: Vec<_> = format!("\n{stderr}")
        .split("\ntypebus: ")
        .skip(1)
        .map(String::from)
        .collect();
    let count = if cfg!(debug_assertions) {
        expected.len()
    } else {
        0
    };
    assert_eq!(notices.len(), count, "{stderr}");
    for (notice, words) in notices.iter().zip(expected) {
        for word in words
            .iter()
            .chain(&["To silence it", "`on_error`", "`tracing`"])
        {
            assert!(notice.contains(word), "no {word:?} in: {notice}");
        }
    }
}

/// Makes a failure, and a dead event that is kept and one that is not.
fn go_wrong(bus: &EventBus) -> anyhow::Result<()> {
    let _printer = bus.subscribe::<Saved>(fail);
    bus.publish(Saved)?;
    bus.publish(Forgotten)?;
    Ok(bus.publish(MouseMoved)?)
}

#[test]
fn the_first_failure_of_each_subscriber_is_printed() {
    let program = || {
        let bus = EventBus::new();
        let _unnamed = bus.subscribe::<Saved>(fail);
        let fax = bus.on::<Saved>().name("fax").dispatcher(PerHandler);
        let _fax = fax.attempts(2).subscribe(fail)?;
        let inbox = bus.inbox::<()>();
        let panel = bus.on::<Saved>().name("panel");
        let _panel = panel.subscribe_local(&inbox, |_: &mut (), saved: &Saved| fail(saved))?;
        for _ in 0..20 {
            bus.publish(Saved)?;
            bus.flush(TIMEOUT)?;
        }
        inbox.pump(&mut (), 100);
        assert_eq!(bus.stats().failed, 60);
        Ok(())
    };
    check_stderr(program, |stderr| {
        // The fax has a thread of its own, so it may come before the inline handler.
        let common: &[&str] = &["Saved", "out of paper", "dead letter"];
        assert_notices(stderr, &[common; 3]);
        for name in ["stderr.rs:", "\"fax\"", "\"panel\""] {
            assert_eq!(stderr.contains(name), cfg!(debug_assertions), "{stderr}");
        }
    });
}

#[test]
fn the_first_failure_of_a_consumer_is_printed() {
    let program = || {
        let broker = Broker::in_memory();
        let topic = broker.topic::<String>("jobs").create()?;
        topic.publish("first".to_owned())?;
        topic.publish("second".to_owned())?;
        let _printer = topic.consumer().start(Start::Earliest).subscribe(fail)?;
        Ok(broker.shutdown(TIMEOUT)?)
    };
    check_stderr(program, |stderr| {
        assert_notices(stderr, &[&["out of paper"]])
    });
}

#[test]
fn a_subscription_that_was_dropped_at_once_is_named_as_a_cause() {
    let program = || {
        let bus = EventBus::new();
        let _ = bus.subscribe::<Saved>(|_| {});
        (0..20).try_for_each(|_| bus.publish(Saved))?;
        Ok(())
    };
    check_stderr(program, |stderr| {
        assert_notices(stderr, &[&["Saved", "let _ = bus.subscribe", ".detach()"]]);
    });
}

#[test]
fn forgotten_supertypes_are_named_as_a_cause() {
    let program = || {
        let bus = EventBus::new();
        let _audit = bus.subscribe::<dyn Audited>(|_| {});
        for _ in 0..20 {
            bus.publish(Declared)?;
            bus.publish(Forgotten)?;
            bus.publish(Saved)?;
        }
        Ok(())
    };
    check_stderr(program, |stderr| {
        assert_notices(stderr, &[&["Forgotten", "`supertypes`"], &["Saved"]]);
    });
}

#[test]
fn a_dead_event_that_is_not_kept_is_still_printed() {
    let program = || {
        let bus = EventBus::new();
        go_wrong(&bus)?;
        assert_eq!((bus.stats().dead_events, bus.dead_events().len()), (2, 1));
        Ok(())
    };
    check_stderr(program, |stderr| {
        assert_notices(
            stderr,
            &[&["out of paper"], &["Forgotten"], &["MouseMoved"]],
        );
    });
}

#[test]
fn on_error_silences_it() {
    let program = || go_wrong(&EventBus::builder().on_error(|_| {}).build()?);
    check_stderr(program, |stderr| assert_eq!(stderr, ""));
}

#[test]
fn a_collector_silences_it_and_is_told_instead() {
    let program = || {
        tracing::subscriber::set_global_default(
            tracing_subscriber::fmt().with_writer(io::stderr).finish(),
        )?;
        go_wrong(&EventBus::new())
    };
    check_stderr(program, |stderr| {
        let logged = ["out of paper", "Forgotten", "MouseMoved"];
        assert_eq!(stderr.lines().count(), logged.len(), "{stderr}");
        for (line, word) in stderr.lines().zip(logged) {
            assert!(line.contains(word) && !line.contains("silence"), "{stderr}");
        }
    });
}

#[test]
fn a_line_break_in_an_error_cannot_forge_a_notice() {
    let program = || {
        let bus = EventBus::new();
        let _forger = bus.subscribe::<Saved>(|_| -> anyhow::Result<()> { bail!("a\ntypebus: b") });
        Ok(bus.publish(Saved)?)
    };
    check_stderr(program, |stderr| {
        assert_notices(stderr, &[&[r"a\ntypebus: b"]])
    });
}
