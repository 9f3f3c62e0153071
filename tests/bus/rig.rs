//! Builds a bus on each dispatcher, and the macro that runs one test on all of them.

use std::io;
use std::sync::{Arc, mpsc};
use std::thread;

use typebus::dispatch::{
    Dispatcher, Manual, PerHandler, Pool, Ring, Sharded, Tokio, WaitStrategy, Worker,
};
use typebus::{BusBuilder, BusStats, Event, EventBus, Key, Subscription};

use crate::support::{LONG, Latch, Seen};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum On {
    Sync,
    PerHandler,
    Sharded,
    Pool,
    Ring,
    Manual,
    Tokio,
    TokioSharded,
    TokioCurrentThread,
    /// Written with the public API alone.
    Rayon,
}

/// Enough that a test can stall two handlers and still have a thread.
const THREADS: usize = 4;

impl On {
    pub fn builder(self) -> BusBuilder {
        EventBus::builder().dispatcher(self.dispatcher())
    }

    pub fn bus(self) -> EventBus {
        self.builder().build().unwrap()
    }

    pub fn dispatcher(self) -> Box<dyn Dispatcher> {
        match self {
            Self::Sync => Box::new(typebus::dispatch::Inline),
            Self::PerHandler => Box::new(PerHandler),
            Self::Sharded => Box::new(Sharded::new(THREADS)),
            Self::Pool => Box::new(Pool::new(THREADS)),
            Self::Ring => Box::new(Ring::new(WaitStrategy::Park)),
            Self::Manual => pumped(),
            Self::Tokio => on_tokio(true, Tokio::new),
            Self::TokioSharded => on_tokio(true, |runtime| Tokio::sharded(runtime, THREADS)),
            Self::TokioCurrentThread => on_tokio(false, Tokio::new),
            Self::Rayon => Box::new(Rayon(Arc::new(
                rayon::ThreadPoolBuilder::new()
                    .num_threads(THREADS)
                    .build()
                    .unwrap(),
            ))),
        }
    }

    /// Whether subscribers share a queue and its worker.
    pub fn is_sharded(self) -> bool {
        matches!(self, Self::Sharded | Self::Manual | Self::TokioSharded)
    }

    /// Whether a handler that blocks leaves the others running.
    pub fn isolates(self) -> bool {
        matches!(
            self,
            Self::PerHandler | Self::Pool | Self::Ring | Self::Rayon
        )
    }
}

struct Rayon(Arc<rayon::ThreadPool>);

impl Dispatcher for Rayon {
    fn start(&self, worker: Worker) -> io::Result<()> {
        let pool = self.0.clone();
        worker.on_ready(move |turn| pool.spawn_fifo(|| turn.run()));
        Ok(())
    }

    fn needs_current_thread(&self) -> bool {
        self.0.current_thread_index().is_some()
    }
}

/// A dispatcher, and something that must live as long as it does.
struct Keeping<D, K>(D, K);

impl<D: Dispatcher, K: Send + Sync + 'static> Dispatcher for Keeping<D, K> {
    fn layout(&self) -> typebus::dispatch::Layout {
        self.0.layout()
    }

    fn start(&self, worker: Worker) -> io::Result<()> {
        self.0.start(worker)
    }

    fn needs_current_thread(&self) -> bool {
        self.0.needs_current_thread()
    }
}

/// A `Manual` with an event loop that sleeps until its wake hook is called.
fn pumped() -> Box<dyn Dispatcher> {
    struct Quit(mpsc::Sender<bool>);
    impl Drop for Quit {
        fn drop(&mut self) {
            let _ = self.0.send(false);
        }
    }
    let (post, messages) = mpsc::channel();
    let (hand_over, made) = mpsc::channel();
    let quit = Quit(post.clone());
    thread::spawn(move || {
        let manual = Manual::with_wake(move || _ = post.send(true));
        hand_over.send(manual.clone()).unwrap();
        loop {
            let message = match manual.next_retry() {
                Some(due) => messages.recv_timeout(due - std::time::Instant::now()).ok(),
                None => messages.recv().ok(),
            };
            if message == Some(false) {
                return;
            }
            manual.pump(7);
        }
    });
    Box::new(Keeping(made.recv().unwrap(), quit))
}

fn on_tokio(
    multi: bool,
    make: impl FnOnce(tokio::runtime::Handle) -> Tokio,
) -> Box<dyn Dispatcher> {
    let runtime = match multi {
        true => tokio::runtime::Builder::new_multi_thread()
            .worker_threads(THREADS)
            .build(),
        false => tokio::runtime::Builder::new_current_thread().build(),
    };
    let runtime = runtime.unwrap();
    let dispatcher = make(runtime.handle().clone());
    let (alive, ended) = tokio::sync::oneshot::channel::<()>();
    thread::spawn(move || runtime.block_on(ended));
    Box::new(Keeping(dispatcher, alive))
}

/// Makes a module of tests for each function: one for each dispatcher (`all`), or each that queues.
macro_rules! suite {
    ($($(#[$doc:meta])* $which:ident fn $name:ident($on:ident) $body:block)+) => {$(
        $(#[$doc])*
        fn $name($on: $crate::rig::On) $body
        mod $name {
            suite!(@$which $name);
        }
    )+};
    (@all $name:ident) => {
        suite!(@each $name: sync Sync);
        suite!(@queued $name);
    };
    (@queued $name:ident) => {
        suite!(@each $name: per_handler PerHandler sharded Sharded pool Pool ring Ring manual Manual tokio Tokio
            tokio_sharded TokioSharded tokio_current_thread TokioCurrentThread rayon Rayon);
    };
    (@each $name:ident: $($test:ident $on:ident)+) => {$(
        #[test]
        fn $test() {
            $crate::support::within_deadline(|| super::$name($crate::rig::On::$on));
        }
    )+};
}

/// Numbered events that all have one key, so that they keep their order on every dispatcher.
macro_rules! numbered {
    ($($name:ident)+) => {$(
        #[derive(Debug, PartialEq)]
        pub struct $name(pub u64);
        impl Event for $name {
            fn key(&self) -> Option<Key<'_>> {
                Some(0.into())
            }
        }
    )+};
}
numbered!(A B C);

/// A value, and the key that orders it.
#[derive(Debug)]
pub struct Keyed(pub u64, pub u64);

impl Event for Keyed {
    fn key(&self) -> Option<Key<'_>> {
        Some(self.0.into())
    }
}

/// Runs a closure when it is dropped.
pub struct OnDrop(Box<dyn Fn() + Send + Sync>);

impl OnDrop {
    pub fn new(action: impl Fn() + Send + Sync + 'static) -> Self {
        Self(Box::new(action))
    }

    pub fn opening(latch: &Latch) -> Self {
        let latch = latch.clone();
        Self::new(move || latch.open())
    }
}

impl Event for OnDrop {}

impl Drop for OnDrop {
    fn drop(&mut self) {
        self.0();
    }
}

/// `cloned!(a, b => closure)` is the closure with its own clones of `a` and `b`.
macro_rules! cloned {
    ($($name:ident),+ => $closure:expr) => {{
        $(let $name = $name.clone();)+
        $closure
    }};
}

/// Records every `A`.
pub fn record(bus: &EventBus) -> (Subscription, Seen<u64>) {
    let seen = Seen::new();
    (
        bus.subscribe::<A>(cloned!(seen => move |a| seen.push(a.0))),
        seen,
    )
}

/// A handler that records every `A`, and stays in its first call until it is let go.
#[derive(Clone)]
pub struct Stall {
    pub seen: Seen<u64>,
    pub go: Latch,
}

impl Stall {
    pub fn new() -> Self {
        Self {
            seen: Seen::new(),
            go: Latch::new(),
        }
    }

    pub fn handler(&self) -> impl Fn(&A) + Send + Sync + use<> {
        let this = self.clone();
        move |a| {
            this.seen.push(a.0);
            if a.0 == 0 {
                this.go.wait();
            }
        }
    }

    /// Publishes `A(0)`, and returns once the handler is stuck in it.
    pub fn begin(&self, bus: &EventBus) {
        bus.publish(A(0)).unwrap();
        self.seen.wait_for(1);
    }
}

pub fn publish_all(bus: &EventBus, numbers: impl IntoIterator<Item = u64>) {
    numbers.into_iter().for_each(|n| bus.publish(A(n)).unwrap());
}

/// Flushes, and checks that every delivery is accounted for.
#[track_caller]
pub fn settle(bus: &EventBus) -> BusStats {
    bus.flush(LONG).unwrap();
    let stats = bus.stats();
    assert_eq!(
        stats.accepted,
        stats.delivered + stats.failed + stats.dropped + stats.skipped,
        "{stats:?}"
    );
    stats
}
