//! Logs, spans, the list of subscribers, the diagram, alerts and metrics.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use tracing::span;
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;
use typebus::{AlertKind, EventBus};

use crate::rig::*;
use crate::routing::{Declared, Numbered};
use crate::support::{LONG, Latch, Seen, eventually};

/// Records each link between spans as `from -> to`.
struct Links(Seen<String>);

impl<S: tracing::Subscriber + for<'a> LookupSpan<'a>> tracing_subscriber::Layer<S> for Links {
    fn on_follows_from(&self, span: &span::Id, cause: &span::Id, cx: Context<'_, S>) {
        self.0.push(format!(
            "{} -> {}",
            cx.span(cause).unwrap().name(),
            cx.span(span).unwrap().name()
        ));
    }

    fn on_close(&self, span: span::Id, cx: Context<'_, S>) {
        self.0
            .push(format!("{} ends", cx.span(&span).unwrap().name()));
    }
}

/// Panics when a handler's span is entered or left, in turn.
struct PanicsAtHandlers;

impl<S: tracing::Subscriber + for<'a> LookupSpan<'a>> tracing_subscriber::Layer<S>
    for PanicsAtHandlers
{
    fn on_enter(&self, span: &span::Id, cx: Context<'_, S>) {
        static ENTRIES: AtomicU64 = AtomicU64::new(0);
        let is_handler = cx.span(span).unwrap().name() == "handler";
        assert!(!is_handler || ENTRIES.fetch_add(1, Relaxed).is_multiple_of(2));
    }

    fn on_exit(&self, span: &span::Id, cx: Context<'_, S>) {
        assert_ne!(cx.span(span).unwrap().name(), "handler");
    }
}

/// With one collector alone, `tracing` asks whichever thread first reaches a log line whether anyone wants it.
fn second_collector() -> tracing::Dispatch {
    tracing::Dispatch::new(tracing_subscriber::registry())
}

suite! {
    all fn a_handlers_span_follows_from_the_publishers(on) {
        let (bus, links, _second) = (on.bus(), Seen::new(), second_collector());
        let _failing = bus.subscribe::<A>(|_| anyhow::bail!("a dead letter must not keep the span"));
        tracing::subscriber::with_default(tracing_subscriber::registry().with(Links(links.clone())), || {
            publish_all(&bus, [0]);
            tracing::info_span!("request").in_scope(|| publish_all(&bus, [1]));
        });
        settle(&bus);
        assert_eq!(links.get(), ["request -> handler", "handler ends", "request ends"]);
    }

    all fn a_collector_that_panics_at_a_handlers_span_costs_no_delivery(on) {
        let (bus, _second) = (on.bus(), second_collector());
        let follow_ups = bus.publisher();
        let _first = bus.subscribe::<B>(move |b| Ok(follow_ups.publish(A(b.0))?));
        let (_other, (_last, seen)) = (bus.subscribe::<B>(|_| {}), record(&bus));
        tracing::subscriber::with_default(tracing_subscriber::registry().with(PanicsAtHandlers), || {
            tracing::info_span!("request").in_scope(|| (0..4).for_each(|n| bus.publish(B(n)).unwrap()));
        });
        assert_eq!((settle(&bus).delivered, seen.get()), (12, vec![0, 1, 2, 3]));
    }

    all fn the_list_shows_who_is_stuck_and_an_alert_says_so(on) {
        let (stall, alerts) = (Stall::new(), Seen::new());
        let after = Duration::from_millis(20);
        let watched = on.builder().alert_after(after).alert_queue_above(2);
        let bus = watched.on_alert(cloned!(alerts => move |alert| alerts.push(alert.clone()))).build().unwrap();
        let (_stuck, line) = (bus.on::<A>().name("stuck").subscribe(stall.handler()).unwrap(), line!());
        let _idle = bus.subscribe::<B>(|_| {});
        let publisher = std::thread::spawn(cloned!(bus => move || publish_all(&bus, 0..4)));
        let expected = [AlertKind::SlowHandler, AlertKind::LongQueue];
        let expected = &expected[..if on == On::Sync { 1 } else { 2 }];
        let alerts = alerts.wait_for(expected.len());
        assert!(expected.iter().all(|&kind| alerts.iter().any(|a| a.kind == kind && a.lasted >= after && a.subscriber.name == "stuck")));
        eventually("all are queued", || on == On::Sync || bus.subscribers()[0].stats.queued == 4);
        let [stuck, idle] = &bus.subscribers()[..] else { panic!("two subscribers") };
        assert_eq!((&*stuck.event_type, stuck.location.file(), stuck.location.line()), ("bus::rig::A", file!(), line));
        assert!(stuck.running_for.unwrap() >= after && idle.running_for.is_none() && idle.stats.queued == 0);
        stall.go.open();
        publisher.join().unwrap();
        settle(&bus);
        assert_eq!(bus.subscribers()[0].running_for, None);
        bus.shutdown(LONG).unwrap();
    }

    queued fn a_slow_call_raises_one_alert_however_long_it_lasts(on) {
        let (stall, alerts, after) = (Stall::new(), Seen::new(), Duration::from_millis(8));
        let watched = on.builder().alert_after(after).on_alert(cloned!(alerts => move |alert| alerts.push(alert.kind)));
        let bus = watched.build().unwrap();
        let _slow = bus.subscribe(stall.handler());
        stall.begin(&bus);
        alerts.wait_for(1);
        eventually("several periods have passed", || bus.subscribers()[0].running_for > Some(5 * after));
        stall.go.open();
        bus.shutdown(LONG).unwrap();
        assert_eq!(alerts.get(), [AlertKind::SlowHandler]);
    }

    queued fn a_queue_that_drops_its_oldest_shows_no_backlog_once_it_is_done(on) {
        let bus = on.bus();
        let subscription = bus.on::<A>().overflow(typebus::Overflow::DropOldest).subscribe(|_| {}).unwrap();
        publish_all(&bus, 0..3);
        settle(&bus);
        assert_eq!((subscription.stats().queued, bus.subscribers()[0].stats.queued), (0, 0));
    }

    all fn a_call_is_not_charged_with_the_idle_time_before_it(on) {
        const IDLE: Duration = Duration::from_millis(200);
        let (bus, entered, go) = (on.bus(), Latch::new(), Latch::new());
        let _subscription = bus.subscribe::<A>(cloned!(entered, go => move |a| if a.0 == 1 { entered.open(); go.wait() }));
        let publisher = std::thread::spawn(cloned!(bus => move || {
            publish_all(&bus, [0]);
            // Not a wait for anything: the time that must not be counted.
            std::thread::sleep(IDLE);
            let began = Instant::now();
            publish_all(&bus, [1]);
            began
        }));
        entered.wait();
        let (shown, looked) = (bus.subscribers()[0].running_for.unwrap(), Instant::now());
        go.open();
        // The bus's clock is coarse.
        assert!(shown < looked - publisher.join().unwrap() + IDLE / 2, "{shown:?}");
    }

    /// A burst goes to the handler many events at a time, with no reading of the clock in between.
    queued fn a_call_in_a_burst_is_not_charged_with_the_time_of_the_one_before(on) {
        const SLOW: Duration = Duration::from_millis(200);
        let (bus, stall, entered, go) = (on.bus(), Stall::new(), Seen::new(), [Latch::new(), Latch::new()]);
        let first = stall.handler();
        let _subscription = bus.subscribe::<A>(cloned!(entered, go => move |a| match a.0 {
            0 => first(a),
            900 | 901 => {
                entered.push(());
                go[a.0 as usize - 900].wait();
            }
            _ => {}
        }));
        let running_for = || bus.subscribers()[0].running_for.unwrap();
        stall.begin(&bus);
        publish_all(&bus, 1..1000);
        stall.go.open();
        entered.wait_for(1);
        eventually("the call is slow", || running_for() >= SLOW);
        let released = Instant::now();
        go[0].open();
        entered.wait_for(2);
        let shown = running_for();
        // The bus's clock is coarse.
        assert!(shown < released.elapsed() + SLOW / 2, "{shown:?}");
        go[1].open();
    }
}

struct Lines(Seen<String>);

impl io::Write for Lines {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.0.push(String::from_utf8_lossy(line).into());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn a_failure_and_the_first_dead_event_of_a_type_are_one_log_line_each() {
    let (bus, lines, _second) = (EventBus::new(), Seen::new(), second_collector());
    let _failing = bus
        .on::<A>()
        .name("two\nlines")
        .subscribe(|_| anyhow::bail!("bad\nINFO forged"))
        .unwrap();
    let log = tracing_subscriber::fmt()
        .with_writer(cloned!(lines => move || Lines(lines.clone())))
        .finish();
    tracing::subscriber::with_default(log, || {
        publish_all(&bus, [1]);
        (0..3).for_each(|n| bus.publish(B(n)).unwrap());
    });
    let [failure, dead] = &lines.get()[..] else {
        panic!("{:?}", lines.get())
    };
    assert!(
        failure.contains(r#"subscriber="two\nlines""#) && failure.lines().count() == 1,
        "{failure}"
    );
    assert!(dead.contains("WARN") && dead.contains("rig::B"), "{dead}");
}

#[test]
fn a_flood_of_failures_is_logged_as_the_first_few_and_a_count() {
    let (bus, lines, _second) = (EventBus::new(), Seen::new(), second_collector());
    let failing = bus.subscribe::<A>(|_| anyhow::bail!("bad"));
    let log = tracing_subscriber::fmt().with_writer(cloned!(lines => move || Lines(lines.clone())));
    tracing::subscriber::with_default(log.finish(), || {
        publish_all(&bus, 0..1010);
        drop(failing);
    });
    let lines = lines.get();
    let counts = lines.iter().filter_map(|line| line.split_once("unlogged="));
    let unlogged: usize = counts
        .map(|(_, n)| n.trim().parse::<usize>().unwrap())
        .sum();
    let logged = lines.iter().filter(|line| line.contains("bad")).count();
    assert!(lines.len() < 20 && logged + unlogged == 1010, "{lines:?}");
}

#[test]
fn any_name_stays_text_in_the_diagram() {
    let bus = EventBus::new();
    let _subscription = bus
        .on::<dyn Numbered>()
        .name("a\"] --> <b>\né")
        .subscribe(|_| {})
        .unwrap();
    bus.publish(Declared(1)).unwrap();
    let expected = r##"flowchart LR
    e0(["dyn#32;bus#58;#58;routing#58;#58;Numbered"])
    e0 -->|"sync"| s0["a#34;#93;#32;#45;#45;#62;#32;#60;b#62;#32;é<br/>queued 0, failed 0, dropped 0"]
    e1(["bus#58;#58;routing#58;#58;Declared"])
    e1 -.-> e0
"##;
    assert_eq!(bus.diagram(), expected);
}

#[test]
fn prometheus_shows_counters_and_queue_depths() {
    let recorder = Arc::new(metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder());
    let bus = EventBus::builder().name("shop").build().unwrap();
    let _failing = bus
        .on::<A>()
        .name("a \"b\"\n")
        .subscribe(|_| anyhow::bail!("always"))
        .unwrap();
    let unread = bus.on::<A>().name("reader").receiver().unwrap();
    let shows = |expected: &[&str]| {
        metrics::with_local_recorder(&recorder, || bus.record_metrics());
        let text = recorder.handle().render();
        expected.iter().for_each(|line| {
            assert!(
                text.lines().any(|shown| shown == *line),
                "{line} is not in\n{text}"
            )
        });
    };
    publish_all(&bus, 0..3);
    shows(&[
        r#"typebus_published_total{bus="shop"} 3"#,
        r#"typebus_subscriber_failed_total{bus="shop",subscriber="a \"b\" ",event="bus::rig::A"} 3"#,
        r#"typebus_subscriber_queued{bus="shop",subscriber="reader",event="bus::rig::A"} 3"#,
    ]);
    metrics::with_local_recorder(&recorder, || drop(unread));
    shows(&[
        r#"typebus_published_total{bus="shop"} 3"#,
        r#"typebus_dropped_total{bus="shop"} 3"#,
        r#"typebus_subscriber_queued{bus="shop",subscriber="reader",event="bus::rig::A"} 0"#,
    ]);
}

#[test]
fn metrics_can_be_recorded_by_a_thread_which_looks_once_more_at_shutdown() {
    let prometheus = metrics_exporter_prometheus::PrometheusBuilder::new()
        .install_recorder()
        .unwrap();
    let bus = EventBus::builder()
        .name("timed")
        .metrics_every(LONG)
        .build()
        .unwrap();
    publish_all(&bus, 0..2);
    bus.shutdown(LONG).unwrap();
    assert!(
        prometheus
            .render()
            .contains(r#"typebus_dead_events_total{bus="timed"} 2"#)
    );
}
