//! `handler_spans`: which span a handler runs in.

#[allow(dead_code, reason = "the suite of the bus uses the rest")]
#[macro_use]
#[path = "bus/rig.rs"]
mod rig;
mod support;
#[allow(dead_code, reason = "the suite of the bus uses the rest")]
#[path = "bus/tasks.rs"]
mod tasks;

use std::collections::HashSet;
use std::sync::{Arc, Mutex, Once};
use std::time::Duration;

use tracing::Span;
use tracing_subscriber::fmt::MakeWriter;
use typebus::{BusConfig, EventBus};

use crate::rig::*;
use crate::support::Seen;
use crate::tasks::{entered, workers};

/// The log of the whole process. A program's collector is global, and so is this one, which is why
/// these tests have a binary of their own.
static LOG: Mutex<Vec<u8>> = Mutex::new(Vec::new());
static COLLECTOR: Once = Once::new();

fn bus_with(on: On, handler_spans: &str) -> EventBus {
    COLLECTOR.call_once(|| {
        tracing_subscriber::fmt()
            .with_writer(|| LOG.make_writer())
            .init()
    });
    let config: BusConfig = toml::from_str(&format!("handler_spans = '{handler_spans}'")).unwrap();
    EventBus::builder()
        .config(config)
        .dispatcher(on.dispatcher())
        .build()
        .unwrap()
}

fn current() -> Option<&'static str> {
    Span::current().metadata().map(|span| span.name())
}

suite! {
    all fn each_setting_gives_its_span(on) {
        // An inline handler is on the publisher's stack, whatever the bus does.
        let untouched = (on == On::Sync).then_some("request");
        for (setting, expected) in [("follows_from", Some("handler")), ("inherit", Some("request")), ("off", untouched)] {
            let (bus, seen) = (bus_with(on, setting), Seen::new());
            let _handler = bus.subscribe::<A>(cloned!(seen => move |_| seen.push(current())));
            tracing::info_span!("request").in_scope(|| publish_all(&bus, [0]));
            publish_all(&bus, [1]);
            settle(&bus);
            assert_eq!(seen.get(), [expected, None], "{setting}");
        }
    }

    all fn a_delivery_has_one_span_for_all_its_attempts_and_each_handler_its_own(on) {
        for is_async in [false, true] {
            let (bus, seen) = (bus_with(on, "follows_from"), Seen::new());
            let subscribe = |name: &'static str, failures: usize| {
                let options = bus.on::<A>().name(name).attempts(3).backoff(Duration::from_millis(1));
                options.subscribe(cloned!(seen => move |_| {
                    // The clone keeps the span open, so that no later span gets its id.
                    seen.push((name, Span::current()));
                    let calls = seen.get().iter().filter(|(own, _)| *own == name).count();
                    anyhow::ensure!(calls > failures, "not yet");
                    Ok(())
                })).unwrap()
            };
            let _handlers = [subscribe("before", 0), subscribe("retried", 2), subscribe("after", 0)];
            // A thread's first publish goes the general way, and so does a type's.
            bus.publish(B(0)).unwrap();
            assert!(bus.has_subscribers::<A>());
            tracing::info_span!("request").in_scope(|| match is_async {
                true => futures_lite::future::block_on(bus.publish_async(A(0))).unwrap(),
                false => bus.publish(A(0)).unwrap(),
            });
            let stats = settle(&bus);
            assert_eq!((stats.delivered, stats.retried, stats.failed), (3, 2, 0));
            let calls = seen.get();
            assert!(calls.iter().all(|(_, span)| span.metadata().unwrap().name() == "handler"));
            let spans: HashSet<_> = calls.iter().map(|(_, span)| span.id()).collect();
            assert_eq!((calls.len(), spans.len()), (5, 3));
        }
    }

    all fn under_inherit_every_line_about_an_event_shows_the_publishers_fields(on) {
        let (runtime, bus, tag) = (workers(1), bus_with(on, "inherit"), format!("<{on:?}>"));
        let follow_ups = bus.publisher();
        let _first = bus.subscribe::<A>(cloned!(tag => move |a| {
            tracing::info!("{tag} handled");
            Ok(follow_ups.publish(B(a.0))?)
        }));
        let _failing = bus.subscribe::<B>(cloned!(tag => move |_| anyhow::bail!("{tag} failed")));
        let _awaiting = entered(&runtime, || bus.subscribe_async::<B>(cloned!(tag => move |_: Arc<B>| cloned!(tag => async move {
            tokio::task::yield_now().await;
            tracing::info!("{tag} awaited");
        }))));
        tracing::info_span!("request", id = 42).in_scope(|| publish_all(&bus, [0]));
        settle(&bus);
        let log = String::from_utf8(LOG.lock().unwrap().clone()).unwrap();
        for step in ["handled", "failed", "awaited"] {
            let wanted = format!("{tag} {step}");
            let line = log.lines().find(|line| line.contains(&wanted)).expect(step);
            assert!(line.contains("request{id=42}") && !line.contains("handler{"), "{line}");
        }
    }
}

#[test]
fn the_default_is_follows_from_and_an_unknown_word_is_refused() {
    let parse = |word: &str| toml::from_str::<BusConfig>(&format!("handler_spans = '{word}'"));
    assert_eq!(parse("Follows-From").unwrap(), BusConfig::default());
    let refusal = parse("child").unwrap_err().to_string();
    assert!(
        refusal.contains("handler_spans") && refusal.contains("inherit"),
        "{refusal}"
    );
}
