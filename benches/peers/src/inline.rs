//! Handlers on the publisher's thread.

use std::hint::black_box;
use std::sync::Arc;

use signals2::{Connect1, Emit1};
use typebus::EventBus;

use crate::java;
use crate::race::{Lap, Row, Section};
use crate::work::{Sum, Sums, Tick, subscribe_each};

const EVENTS: u64 = 400_000;

pub fn section() -> Section {
    let against_peers = |handlers, name, target| {
        Row::new(name, Some(target), move |lap| ours(lap, handlers))
            .rival("signals2", move |lap| signals(lap, handlers))
            .rival("event-listener-primitives", move |lap| {
                listeners(lap, handlers)
            })
            .rival("jaeb", move |lap| jaeb(lap, handlers))
            .also("Guava EventBus", move |lap| {
                java::run(lap, "guava", handlers, 1)
            })
    };
    let rows = vec![
        against_peers(1, "`sync`, 1 handler", 0.6),
        against_peers(10, "`sync`, 10 handlers", 0.45),
        Row::new("`sync`, 10 handlers, overhead", Some(2.0), |lap| {
            ours(lap, 10)
        })
        .rival("a bare loop", bare_loop),
        Row::new("`sync`, each of two publishing threads", Some(1.3), |lap| {
            threads(lap, 2)
        })
        .rival("typebus with one", |lap| threads(lap, 1)),
    ];
    Section {
        name: "inline",
        rows,
    }
}

fn time(lap: &mut Lap, sums: &Sums, publish: impl Fn(Tick)) {
    lap.time(sums.events, || {
        (1..sums.events + 1).for_each(|n| publish(black_box(Tick::new(n))))
    });
    lap.idle();
}

fn ours(lap: &mut Lap, handlers: usize) {
    let (sums, bus) = (Sums::new(handlers, lap.events(EVENTS)), EventBus::new());
    subscribe_each(&bus, &sums, false);
    time(lap, &sums, |tick| bus.publish(tick).unwrap());
}

/// The time of one publish as each thread sees it, which is twice the wall time for each event.
fn threads(lap: &mut Lap, publishers: u64) {
    let each = lap.events(4 * EVENTS);
    let (sums, bus) = (Sums::new(1, each * publishers), EventBus::new());
    subscribe_each(&bus, &sums, true);
    lap.time(each, || {
        sums.publish(publishers, || {
            |n| bus.publish(black_box(Tick::<0>::new(n))).unwrap()
        })
    });
}

fn bare_loop(lap: &mut Lap) {
    let sums = Sums::new(10, lap.events(EVENTS));
    let boxed = |sum: Sum| Box::new(move |tick: &Tick| sum.add(tick.value)) as Box<dyn Fn(&Tick)>;
    let handlers: Vec<_> = black_box(sums.iter().map(boxed).collect());
    time(lap, &sums, |tick| {
        handlers.iter().for_each(|handler| handler(&tick))
    });
}

fn signals(lap: &mut Lap, handlers: usize) {
    let (sums, signal) = (
        Sums::new(handlers, lap.events(EVENTS)),
        signals2::Signal::<(Tick,)>::new(),
    );
    sums.iter()
        .for_each(|sum| drop(signal.connect(move |tick| sum.add(tick.value))));
    time(lap, &sums, |tick| _ = signal.emit(tick));
}

fn listeners(lap: &mut Lap, handlers: usize) {
    type Listener = Arc<dyn Fn(&Tick) + Send + Sync>;
    let sums = Sums::new(handlers, lap.events(EVENTS));
    let bag = event_listener_primitives::Bag::<Listener, Tick>::default();
    sums.iter()
        .for_each(|sum| bag.add(Arc::new(move |tick| sum.add(tick.value))).detach());
    time(lap, &sums, |tick| bag.call_simple(&tick));
}

impl jaeb::SyncEventHandler<Tick> for Sum {
    fn handle(&self, tick: &Tick, _: &jaeb::EventBus) -> jaeb::HandlerResult {
        self.add(tick.value);
        Ok(())
    }
}

fn jaeb(lap: &mut Lap, handlers: usize) {
    let sums = Sums::new(handlers, lap.events(EVENTS / 4));
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .build()
        .unwrap();
    let bus = runtime.block_on(jaeb::EventBus::builder().build()).unwrap();
    let _subscriptions: Vec<_> = sums
        .iter()
        .map(|sum| runtime.block_on(bus.subscribe::<Tick, _, _>(sum)).unwrap())
        .collect();
    let publish = async {
        for n in 1..=sums.events {
            bus.publish(Tick::<0>::new(n)).await.unwrap();
        }
    };
    lap.time(sums.events, || runtime.block_on(publish));
    lap.idle();
}
