//! What real programs add to the simple case, against that case; and growth by ten times.

use tracing::level_filters::LevelFilter;
use tracing_subscriber::layer::SubscriberExt;
use typebus::dispatch::{Dispatcher, Inline, PerHandler, Pool, Sharded};
use typebus::{Event, EventBus, Supertypes};

use crate::queued::{self, EVENTS};
use crate::race::{Lap, Row, Section};
use crate::work::{LONG, Sum, Sums, Tick, bus_on, subscribe_each, time_bus};

type Case = fn(&mut Lap, EventBus);

pub fn section() -> Section {
    let cases: [(&str, Case); 6] = [
        ("a `tracing` collector, and no span", outside_any_span),
        ("1 KB events", large),
        ("events that own a `String`", owning),
        ("a filter that keeps half", filtered),
        ("a supertype", supertype),
        ("1% of deliveries fail", failing),
    ];
    let types: Case = |lap, bus| many_types(lap, bus, 200);
    let mut rows = vec![
        against_simple("`sync`, 200 types in turn", 2.0, || Inline, types),
        against_simple(
            "`sharded`, 200 types in turn",
            2.0,
            || Sharded::new(2),
            types,
        ),
        against_simple("`sync`, a publish by a handler", 2.0, || Inline, nested),
        against_simple(
            "`per_handler`, a publish by a handler",
            2.0,
            || PerHandler,
            nested,
        ),
        Row::new(
            "`sync`, a publish inside a collected span",
            Some(1.3),
            in_a_span,
        )
        .rival("the same span by hand", span_by_hand),
    ];
    for (name, case) in cases {
        rows.push(against_simple(
            &format!("`sync`, {name}"),
            3.0,
            || Inline,
            case,
        ));
        rows.push(against_simple(
            &format!("`per_handler`, {name}"),
            3.0,
            || PerHandler,
            case,
        ));
    }
    rows.push(against_simple(
        "`per_handler` beside a sync subscriber",
        3.0,
        || PerHandler,
        mixed,
    ));
    Section {
        name: "cliffs",
        rows,
    }
}

pub fn scaling_section() -> Section {
    let row = |name: &str, run: fn(&mut Lap, usize), size: usize| {
        Row::new(name, None, move |lap| run(lap, 10 * size))
            .rival("a tenth as many", move |lap| run(lap, size))
    };
    let rows = vec![
        row(
            "`sync`, a publish to 1,000 subscribers",
            |lap, n| fan_out(lap, Inline, n),
            100,
        ),
        row(
            "`pool`, a publish to 1,000 subscribers",
            |lap, n| fan_out(lap, Pool::new(2), n),
            100,
        ),
        row(
            "`sync`, 100,000 subscriptions made and cancelled",
            |lap, n| churn(lap, Inline, n),
            10_000,
        ),
        row(
            "`pool`, 10,000 subscriptions made and cancelled",
            |lap, n| churn(lap, Pool::new(2), n),
            1_000,
        ),
        row(
            "`sync`, 200 types subscribed to and published once",
            first_use,
            20,
        ),
    ];
    Section {
        name: "scaling",
        rows,
    }
}

fn against_simple<D: Dispatcher>(
    name: &str,
    target: f64,
    dispatcher: fn() -> D,
    case: Case,
) -> Row {
    Row::new(name, Some(target), move |lap| {
        case(lap, bus_on(dispatcher()))
    })
    .rival("the simple case", move |lap| {
        let (sums, bus) = (Sums::new(1, lap.events(EVENTS)), bus_on(dispatcher()));
        subscribe_each(&bus, &sums, true);
        time_bus(lap, &bus, &sums, 1, |n| {
            bus.publish(Tick::<0>::new(n)).unwrap()
        });
    })
}

/// Times one handler of `E`, which finds each event's value with `value`.
fn one_handler<E: Event + ?Sized, P: Event>(
    lap: &mut Lap,
    bus: EventBus,
    make: impl Fn(u64) -> P + Sync,
    value: fn(&E) -> u64,
) {
    let sums = Sums::new(1, lap.events(EVENTS));
    let sum = sums.get(0);
    bus.subscribe::<E>(move |event| sum.add(value(event)))
        .detach();
    time_bus(lap, &bus, &sums, 1, |n| {
        assert!(bus.publish(make(n)).is_ok())
    });
}

fn large(lap: &mut Lap, bus: EventBus) {
    struct Large([u64; 128]);
    impl Event for Large {}
    one_handler(lap, bus, |n| Large([n; 128]), |large: &Large| large.0[127]);
}

fn owning(lap: &mut Lap, bus: EventBus) {
    struct Owning(u64, String);
    impl Event for Owning {}
    one_handler(
        lap,
        bus,
        |n| Owning(n + 8, "customer".into()),
        |event: &Owning| event.0 - event.1.len() as u64,
    );
}

fn supertype(lap: &mut Lap, bus: EventBus) {
    trait Valued: Event {
        fn value(&self) -> u64;
    }
    struct Declared(Tick);
    impl Valued for Declared {
        fn value(&self) -> u64 {
            self.0.value
        }
    }
    impl Event for Declared {
        fn supertypes(s: &mut Supertypes<Self>) {
            s.add::<dyn Valued>(|e| e);
        }
    }
    one_handler::<dyn Valued, _>(lap, bus, |n| Declared(Tick::new(n)), |event| event.value());
}

fn filtered(lap: &mut Lap, bus: EventBus) {
    let sums = Sums::new(1, lap.events(EVENTS));
    let (sum, even) = (
        sums.get(0),
        bus.on::<Tick>().filter(|tick| tick.value % 2 == 0),
    );
    // Each even value stands for the odd one before it too.
    even.subscribe(move |tick| sum.add(2 * tick.value - 1))
        .unwrap()
        .detach();
    time_bus(lap, &bus, &sums, 1, |n| {
        bus.publish(Tick::<0>::new(n)).unwrap()
    });
}

fn failing(lap: &mut Lap, bus: EventBus) {
    let sums = Sums::new(1, lap.events(EVENTS));
    let sum = sums.get(0);
    let handler = move |tick: &Tick| {
        sum.add(tick.value);
        anyhow::ensure!(!tick.value.is_multiple_of(100), "one in a hundred");
        Ok(())
    };
    bus.subscribe::<Tick>(handler).detach();
    time_bus(lap, &bus, &sums, 1, |n| {
        bus.publish(Tick::<0>::new(n)).unwrap()
    });
    assert_eq!(bus.stats().failed, sums.events / 100);
}

fn mixed(lap: &mut Lap, bus: EventBus) {
    let sums = Sums::new(2, lap.events(queued::EVENTS));
    let (queued, inline) = (sums.get(0), sums.get(1));
    bus.subscribe::<Tick>(move |tick| queued.add(tick.value))
        .detach();
    bus.on::<Tick>()
        .dispatcher(Inline)
        .subscribe(move |tick| inline.add(tick.value))
        .unwrap()
        .detach();
    time_bus(lap, &bus, &sums, 1, |n| {
        bus.publish(Tick::<0>::new(n)).unwrap()
    });
}

/// Every second event is published by the handler of the one before. The time is for each event.
fn nested(lap: &mut Lap, bus: EventBus) {
    let sums = Sums::new(1, lap.events(EVENTS));
    let (first, second, next) = (sums.get(0), sums.get(0), bus.publisher());
    let _first = bus.subscribe::<Tick>(move |tick| {
        first.add_shared(tick.value);
        next.publish(Tick::<1>::new(tick.value + 1)).unwrap();
    });
    let _second = bus.subscribe::<Tick<1>>(move |tick| second.add_shared(tick.value));
    lap.time(sums.events, || {
        for pair in 0..sums.events / 2 {
            bus.publish(Tick::<0>::new(2 * pair + 1)).unwrap();
        }
        bus.flush(LONG).unwrap();
    });
    lap.idle();
}

fn with_a_collector(run: impl FnOnce()) {
    tracing::subscriber::with_default(tracing_subscriber::registry(), run);
    // `tracing` goes on reporting that collector until another is made, and later publishes would ask for a span.
    drop(tracing::Dispatch::new(
        tracing_subscriber::registry().with(LevelFilter::OFF),
    ));
    assert_eq!(LevelFilter::current(), LevelFilter::OFF);
}

fn outside_any_span(lap: &mut Lap, bus: EventBus) {
    with_a_collector(|| one_handler(lap, bus, Tick::<0>::new, |tick: &Tick| tick.value));
}

/// Times `send` for every value, inside a span that a collector keeps.
fn time_in_a_span(lap: &mut Lap, sums: &Sums, send: impl Fn(Tick)) {
    with_a_collector(|| {
        let _request = tracing::info_span!("request").entered();
        lap.time(sums.events, || {
            (1..sums.events + 1).map(Tick::new).for_each(send)
        });
    });
}

fn in_a_span(lap: &mut Lap) {
    let (sums, bus) = (Sums::new(1, lap.events(EVENTS / 4)), EventBus::new());
    subscribe_each(&bus, &sums, false);
    time_in_a_span(lap, &sums, |tick| bus.publish(tick).unwrap());
}

fn span_by_hand(lap: &mut Lap) {
    let sums = Sums::new(1, lap.events(EVENTS / 4));
    let sum = sums.get(0);
    time_in_a_span(lap, &sums, |tick| {
        let span = tracing::info_span!(parent: None, "handler", subscriber = "sum", event = "Tick");
        span.follows_from(tracing::Span::current());
        span.in_scope(|| sum.add(tick.value));
    });
}

type Publish = fn(&EventBus, u64);

/// Subscribes to `count` event types, and returns how to publish each.
fn subscribe_types(bus: &EventBus, sum: &Sum, count: usize) -> Vec<Publish> {
    fn one<const T: usize>(bus: &EventBus, sum: Sum) -> Publish {
        bus.subscribe::<Tick<T>>(move |tick| sum.add_shared(tick.value))
            .detach();
        |bus, n| bus.publish(Tick::<T>::new(n)).unwrap()
    }
    macro_rules! tens {
        ($($ten:literal)+) => {
            [$(one::<{ $ten * 10 }>, one::<{ $ten * 10 + 1 }>, one::<{ $ten * 10 + 2 }>, one::<{ $ten * 10 + 3 }>, one::<{ $ten * 10 + 4 }>,
               one::<{ $ten * 10 + 5 }>, one::<{ $ten * 10 + 6 }>, one::<{ $ten * 10 + 7 }>, one::<{ $ten * 10 + 8 }>, one::<{ $ten * 10 + 9 }>),+]
        };
    }
    let all = tens!(1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20);
    all[..count]
        .iter()
        .map(|subscribe| subscribe(bus, sum.clone()))
        .collect()
}

fn many_types(lap: &mut Lap, bus: EventBus, count: usize) {
    let sums = Sums::new(1, lap.events(EVENTS));
    let publish = subscribe_types(&bus, &sums.get(0), count);
    time_bus(lap, &bus, &sums, 1, |n| publish[n as usize % 200](&bus, n));
}

fn first_use(lap: &mut Lap, count: usize) {
    let (sums, bus) = (Sums::new(1, count as u64), EventBus::new());
    lap.time(1, || {
        subscribe_types(&bus, &sums.get(0), count)
            .iter()
            .zip(1..)
            .for_each(|(publish, n)| publish(&bus, n))
    });
}

fn fan_out(lap: &mut Lap, dispatcher: impl Dispatcher, subscribers: usize) {
    let (sums, bus) = (Sums::new(subscribers, lap.events(4000)), bus_on(dispatcher));
    subscribe_each(&bus, &sums, false);
    time_bus(lap, &bus, &sums, 1, |n| {
        bus.publish(Tick::<0>::new(n)).unwrap()
    });
}

fn churn(lap: &mut Lap, dispatcher: impl Dispatcher, subscribers: usize) {
    let (subscribers, bus) = (lap.events(subscribers as u64), bus_on(dispatcher));
    lap.time(1, || {
        let all: Vec<_> = (0..subscribers)
            .map(|_| bus.subscribe::<Tick>(|_| {}))
            .collect();
        bus.publish(Tick::<0>::new(1)).unwrap();
        drop(all);
        bus.shutdown(LONG).unwrap();
    });
    assert_eq!(bus.stats().delivered, subscribers);
}
