//! The span that a record was published in, and the collector that all of a binary's tests share.

use std::io;
use std::sync::LazyLock;

use tracing::span::Id;
use tracing::{Span, dispatcher, info_span};
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{Layer, Registry, fmt};
use typebus::dispatch::PerHandler;
use typebus::{BrokerConfig, EventBus};

use super::*;
use crate::support::{Latch, eventually};

/// The lines of the whole process. A collector for one thread would race with other tests for the
/// call sites.
pub fn log() -> Seen<String> {
    static LINES: LazyLock<Seen<String>> = LazyLock::new(|| {
        let lines = Seen::new();
        let shared = lines.clone();
        let log = fmt::layer()
            .with_ansi(false)
            .with_writer(move || Log(shared.clone()));
        Registry::default().with(Links).with(log).init();
        lines
    });
    LINES.clone()
}

struct Log(Seen<String>);

impl io::Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.0.push(String::from_utf8_lossy(line).into_owned());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Gives each span that follows from another the [`Chain`] that led to it.
struct Links;

struct Chain(String);

fn chain(registry: &Registry, id: &Id) -> Option<String> {
    let span = registry.span(id)?;
    let linked = span
        .extensions()
        .get::<Chain>()
        .map(|chain| chain.0.clone());
    Some(linked.unwrap_or_default() + span.name())
}

impl Layer<Registry> for Links {
    fn on_follows_from(&self, span: &Id, cause: &Id, cx: Context<'_, Registry>) {
        let cause = cx.span(cause).unwrap();
        let earlier = cause
            .extensions()
            .get::<Chain>()
            .map(|chain| chain.0.clone());
        let chain = Chain(format!(
            "{}{} > ",
            earlier.unwrap_or_default(),
            cause.name()
        ));
        cx.span(span).unwrap().extensions_mut().insert(chain);
    }
}

/// `None` if the span has been closed.
fn look_up(id: Option<Id>) -> Option<String> {
    dispatcher::get_default(|collector| chain(collector.downcast_ref()?, id.as_ref()?))
}

fn note_span<T>(seen: &Seen<String>) -> impl Fn(&T) + use<T> {
    let seen = seen.clone();
    move |_| seen.push(look_up(Span::current().id()).unwrap_or_default())
}

#[test]
fn each_handler_follows_from_the_publishers_span_which_then_closes() {
    run(|fx| {
        let (_log, orders, seen) = (log(), fx.orders(1), [Seen::new(), Seen::new()]);
        let _alone = orders.subscribe(note_span(&seen[0])).unwrap();
        let _member = fx
            .member(&orders, "g")
            .subscribe(note_span(&seen[1]))
            .unwrap();
        let (one, (runtime, _)) = (info_span!("one"), runtime());
        let id = one.id();
        one.in_scope(|| orders.publish(order(0))).unwrap();
        drop(one);
        publish(&orders, [1]);
        info_span!("batch").in_scope(|| publish(&orders, 2..4));
        let awaited = || runtime.block_on(orders.publish_async(order(4)));
        info_span!("task").in_scope(awaited).unwrap();
        fx.flush();
        let (batch, task) = ("batch > handler", "task > handler");
        for seen in seen {
            assert_eq!(seen.get(), ["one > handler", "", batch, batch, task]);
        }
        eventually("it closes", || look_up(id.clone()).is_none());
    });
}

#[test]
fn the_link_crosses_the_bridge_in_both_directions() {
    run(|fx| {
        let (_log, orders, seen) = (log(), fx.orders(1), Seen::new());
        let [from, to] =
            [(); 2].map(|()| EventBus::builder().dispatcher(PerHandler).build().unwrap());
        let _out = orders.forward_from(&from).unwrap();
        let _handler = to.subscribe::<Order>(note_span(&seen));
        let _in = fx.member(&orders, "g").forward_to(&to).unwrap();
        info_span!("request")
            .in_scope(|| from.publish(order(0)))
            .unwrap();
        assert_eq!(seen.wait_for(1), ["request > handler > handler > handler"]);
    });
}

#[test]
fn a_subscriber_that_is_far_behind_keeps_only_the_newest_spans_open() {
    run(|fx| {
        let (_log, orders, stalled) = (log(), fx.orders(1), Latch::new());
        let (seen, wait) = (Seen::new(), stalled.clone());
        let noted = note_span(&seen);
        let _slow = orders.subscribe(move |record| {
            noted(record);
            wait.wait();
        });
        publish(&orders, [0]);
        seen.wait_for(1);
        info_span!("old").in_scope(|| publish(&orders, 0..100));
        info_span!("new").in_scope(|| publish(&orders, 0..4096));
        stalled.open();
        fx.flush();
        assert_eq!(seen.get()[100..102], ["", "new > handler"]);
    });
}

#[test]
fn the_brokers_setting_chooses_the_span() {
    for (setting, expected) in [("inherit", "request"), ("off", "")] {
        let config: BrokerConfig = toml::from_str(&format!("handler_spans = '{setting}'")).unwrap();
        let (_log, broker, seen) = (log(), Broker::from_config(config).unwrap(), Seen::new());
        let orders = broker.topic::<Order>("orders").create().unwrap();
        let _sub = orders.subscribe(note_span(&seen)).unwrap();
        info_span!("request").in_scope(|| publish(&orders, [0]));
        assert_eq!(seen.wait_for(1), [expected]);
    }
}
