//! The dispatchers, and what each promises.

use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use typebus::dispatch::{Inline, Manual, PerHandler, Pool, Ring, Sharded, Tokio};
use typebus::{BusBuilder, EventBus};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Sync,
    PerHandler,
    Sharded,
    Pool,
    Ring,
    Manual,
    Tokio,
    TokioSharded,
}

impl Kind {
    pub const ALL: [(&str, Self); 8] = [
        ("sync", Self::Sync),
        ("per_handler", Self::PerHandler),
        ("sharded", Self::Sharded),
        ("pool", Self::Pool),
        ("ring", Self::Ring),
        ("Manual", Self::Manual),
        ("Tokio", Self::Tokio),
        ("Tokio::sharded", Self::TokioSharded),
    ];

    /// Whether order holds only within a key.
    pub fn is_keyed(self) -> bool {
        matches!(self, Self::Sharded | Self::TokioSharded)
    }

    /// Whether every subscriber to a type gets one and the same order.
    pub fn is_total(self) -> bool {
        self != Self::Sync && !self.is_keyed()
    }

    /// How many plain subscribers it gets: fewer where each costs a thread.
    pub fn fan_out(self) -> usize {
        match self {
            Self::PerHandler | Self::Ring => 8,
            _ => 16,
        }
    }

    pub fn builder(self, runtime: &Handle) -> (BusBuilder, Option<Pump>) {
        let (bus, runtime) = (EventBus::builder(), runtime.clone());
        let bus = match self {
            Self::Sync => bus.dispatcher(Inline),
            Self::PerHandler => bus.dispatcher(PerHandler),
            Self::Sharded => bus.dispatcher(Sharded::new(3)),
            Self::Pool => bus.dispatcher(Pool::new(2)),
            Self::Ring => bus.dispatcher(Ring::default()),
            Self::Tokio => bus.dispatcher(Tokio::new(runtime)),
            Self::TokioSharded => bus.dispatcher(Tokio::sharded(runtime, 3)),
            Self::Manual => {
                let (manual, pump) = Pump::start();
                return (bus.dispatcher(manual), Some(pump));
            }
        };
        (bus, None)
    }
}

/// An event loop that sleeps until it is told to pump, so that a lost wake-up shows as a hang.
pub struct Pump {
    /// `false` stops it.
    wake: Sender<bool>,
    thread: Option<JoinHandle<()>>,
}

impl Pump {
    fn start() -> (Manual, Self) {
        let ((wake, woken), (give, take)) = (mpsc::channel(), mpsc::channel());
        let hook = wake.clone();
        let thread = Some(thread::spawn(move || {
            // Made here, since the bus never waits on the thread that made it.
            let manual = Manual::with_wake(move || _ = hook.send(true));
            give.send(manual.clone()).unwrap();
            let nap = || match manual.next_retry() {
                Some(due) => due.saturating_duration_since(Instant::now()),
                None => Duration::MAX,
            };
            while woken.recv_timeout(nap()) != Ok(false) {
                manual.pump(2048);
            }
        }));
        (take.recv().unwrap(), Self { wake, thread })
    }
}

impl Drop for Pump {
    fn drop(&mut self) {
        self.wake.send(false).unwrap();
        self.thread.take().unwrap().join().unwrap();
    }
}
