//! Handlers that run in a main loop, with `&mut` access to its state.

mod handler;

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

pub use handler::{LocalHandler, LocalOutcome};

use super::core::Core;
use super::subscribe::{Form, or_panic};
use super::{SubscribeError, SubscriptionBuilder};
use crate::dispatch::{Dispatcher, Layout, Pump, Sharing, Worker};
use crate::event::Event;
use crate::runtime::confined::{Home, Owner};
use crate::runtime::id_map::IdMap;
use crate::runtime::wait::{Listener, Signal};
use crate::worker::{Subscription, SubscriptionStats, WorkerThreads};

/// A main loop's end of a bus. Its handlers run when it is pumped, get `&mut App`, and need not be `Send`.
///
/// ```
/// use typebus::EventBus;
///
/// #[derive(Default)]
/// struct App { status: String }
///
/// let (bus, mut app) = (EventBus::new(), App::default());
/// let inbox = bus.inbox::<App>();
/// let _status = inbox.subscribe::<String>(|app, text| app.status = text.clone());
///
/// std::thread::scope(|s| s.spawn(|| bus.publish("saved".to_owned())).join().unwrap())?;
/// inbox.pump(&mut app, 100);
/// assert_eq!(app.status, "saved");
/// # anyhow::Ok(())
/// ```
///
/// Its subscriptions share one queue, in publish order across types. An event goes to its handlers by
/// `priority`, and then in the order they subscribed. One with a queue of its own, from `capacity`,
/// `overflow` or `latest_per_key`, takes turns with the others event by event.
///
/// The bus never blocks this thread on its own inbox: a full queue takes events into its headroom.
/// `flush` and `shutdown` do not wait for an inbox, and it can still be pumped afterwards.
///
/// Clones are one inbox, which does not own the bus. Dropping the last ends all its subscriptions.
pub struct Inbox<App>(Rc<Inner<App>>);

struct Inner<App> {
    core: Arc<Core>,
    pump: Arc<Pump>,
    /// The inbox ends its own workers, and the bus's shutdown leaves them alone.
    workers: Arc<WorkerThreads>,
    home: Home<App>,
    subscriptions: Rc<Subscriptions>,
    has_work: Arc<Signal>,
    /// Whether the loop sleeps until it is told of work, and so must be told when a backoff ends.
    sleeps: Cell<bool>,
}

type Subscriptions = RefCell<IdMap<OwnedSubscription>>;

/// One subscription of an inbox, which ends when this is dropped. That runs the handler's destructor,
/// which may use the inbox, so take it out of `Subscriptions` first.
struct OwnedSubscription {
    subscription: Rc<Subscription>,
    _handler: Owner,
}

impl Drop for OwnedSubscription {
    fn drop(&mut self) {
        self.subscription.abort();
    }
}

impl<App: 'static> Inbox<App> {
    pub(super) fn new(core: &Arc<Core>) -> Self {
        let inbox = Self(Rc::new(Inner {
            core: core.clone(),
            pump: Pump::new(true),
            workers: Arc::default(),
            home: Home::new(),
            subscriptions: Rc::default(),
            has_work: Arc::default(),
            sleeps: Cell::new(false),
        }));
        inbox.set_hook(|| {});
        inbox
    }

    /// Calls `handler` with every `E` published from now on, when this inbox is pumped.
    ///
    /// For other settings, use [`subscribe_local`](SubscriptionBuilder::subscribe_local). On a bus that
    /// is shut down, the subscription has already ended.
    #[track_caller]
    pub fn subscribe<E: Event + ?Sized>(
        &self,
        handler: impl LocalHandler<App, E>,
    ) -> LocalSubscription {
        let builder = SubscriptionBuilder::new(&self.0.core).tolerate_closed();
        or_panic(builder.subscribe_local(self, handler))
    }

    /// Handles up to `max` events, follow-ups included, and returns how many it took.
    pub fn pump(&self, app: &mut App, max: usize) -> usize {
        self.pump_with_app(app, |pump| pump.pump(max))
    }

    /// Handles events until there are none or `budget` is spent, and returns how many it took.
    ///
    /// A handler is never interrupted, and one waiting event is handled whatever the budget.
    pub fn pump_for(&self, app: &mut App, budget: Duration) -> usize {
        self.pump_with_app(app, |pump| pump.pump_for(budget))
    }

    /// Has `wake` called, from any thread, when pumping has something to do again. It replaces any
    /// earlier hook, and should only post a message to the loop.
    ///
    /// It is called once between two pumps, and after a pump that left work. If a handler has a
    /// backoff, the process's timer thread calls it when that ends.
    pub fn on_wake(&self, wake: impl Fn() + Send + Sync + 'static) {
        self.sleep_from_now_on();
        self.set_hook(wake);
    }

    /// Ready when pumping has something to do, on any executor.
    ///
    /// # Cancel safety
    /// Dropping the future only stops the wait.
    pub async fn ready(&self) {
        self.sleep_from_now_on();
        crate::runtime::wait::cooperate().await;
        loop {
            let woken = Listener::new(&*self.0.has_work);
            if self.0.pump.has_work() {
                return;
            }
            woken.await;
        }
    }

    fn set_hook(&self, wake: impl Fn() + Send + Sync + 'static) {
        let has_work = self.0.has_work.clone();
        self.0.pump.on_wake(Arc::new(move || {
            has_work.notify();
            wake();
        }));
    }

    fn sleep_from_now_on(&self) {
        self.0.sleeps.set(true);
        self.0.pump.hand_retries_to_timer();
    }

    fn pump_with_app(&self, app: &mut App, pump: impl FnOnce(&Pump) -> usize) -> usize {
        let taken = self.0.home.lend(app, || pump(&self.0.pump));
        if self.0.sleeps.get() {
            self.0.pump.hand_retries_to_timer();
        }
        taken
    }
}

impl<E: Event + ?Sized> SubscriptionBuilder<E> {
    /// Subscribes a closure that runs when `inbox` is pumped. It need not be `Send`.
    ///
    /// # Errors
    /// See [`SubscriptionBuilder`]. It refuses `dispatcher`, `priority` on a queue of its own, and the inbox
    /// of another bus.
    pub fn subscribe_local<App: 'static>(
        self,
        inbox: &Inbox<App>,
        handler: impl LocalHandler<App, E>,
    ) -> Result<LocalSubscription, SubscribeError> {
        let inner = &inbox.0;
        let (owner, handler) = inner.home.confine(handler);
        if !Arc::ptr_eq(&inner.core, &self.options.core) {
            return Err(crate::ConfigError::new("inbox", "it belongs to another bus").into());
        }
        let form = Form::Local(Arc::new(OnInbox(inner.pump.clone())), inner.workers.clone());
        let subscription = Rc::new(self.options.subscribe(form, handler::erase(handler))?);
        let owned = OwnedSubscription {
            subscription: subscription.clone(),
            _handler: owner,
        };
        let id = subscription.subscriber().id;
        inner.subscriptions.borrow_mut().get_or_insert(id, owned);
        Ok(LocalSubscription {
            subscription,
            subscriptions: Rc::downgrade(&inner.subscriptions),
        })
    }
}

struct OnInbox(Arc<Pump>);

impl Dispatcher for OnInbox {
    fn layout(&self) -> Layout {
        Layout::sharded(1).or_shared(Sharing::of(&self.0))
    }

    fn start(&self, worker: Worker) -> io::Result<()> {
        self.0.start_quietly(worker);
        Ok(())
    }

    fn needs_current_thread(&self) -> bool {
        self.0.is_on_current_thread()
    }

    fn name(&self) -> &'static str {
        "inbox"
    }
}

impl<App> Drop for Inner<App> {
    fn drop(&mut self) {
        self.pump.on_wake(Arc::new(|| {}));
        drop(self.subscriptions.take());
        self.workers.dismiss();
    }
}

impl<App> Clone for Inbox<App> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<App> fmt::Debug for Inbox<App> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Inbox").finish_non_exhaustive()
    }
}

/// A handler's place on an [`Inbox`]. Once it is dropped, the handler is never called again, even for
/// the event in hand.
///
/// Its backlog counts as `dropped`: at once if it has a queue of its own, and otherwise as the pump
/// comes to it.
#[must_use = "dropping a LocalSubscription ends it: keep it in a variable, or call `.detach()`"]
pub struct LocalSubscription {
    subscription: Rc<Subscription>,
    /// The inbox's subscriptions. It dangles after `detach`, so that a drop removes nothing.
    subscriptions: Weak<Subscriptions>,
}

impl LocalSubscription {
    /// Gives up the handle. The subscription lives as long as its inbox and its bus.
    pub fn detach(mut self) {
        self.subscriptions = Weak::new();
    }

    /// What has happened to this subscription's deliveries.
    pub fn stats(&self) -> SubscriptionStats {
        self.subscription.stats()
    }
}

impl Drop for LocalSubscription {
    fn drop(&mut self) {
        if let Some(subscriptions) = self.subscriptions.upgrade() {
            let _dropped_unborrowed = subscriptions
                .borrow_mut()
                .remove(self.subscription.subscriber().id);
        }
    }
}

impl fmt::Debug for LocalSubscription {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LocalSubscription")
            .field(&self.subscription)
            .finish()
    }
}
