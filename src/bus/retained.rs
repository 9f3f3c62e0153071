//! The handle to a type's retained events.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use super::SubscriptionBuilder;
use super::core::Core;
use super::routing::{RetainedEvent, RetainedStore, Role};
use super::subscribe::{Form, Started, or_panic};
use crate::config::{self, MAX_EVENTS};
use crate::event::{Event, Key};
use crate::worker::OrderKey;

/// The newest event of each key, for those who come late. From
/// [`EventBus::retain`](crate::EventBus::retain).
///
/// ```
/// use typebus::{Event, EventBus, Key};
///
/// struct Price { currency: &'static str, cents: u64 }
/// impl Event for Price {
///     fn key(&self) -> Option<Key<'_>> { Some(self.currency.into()) }
/// }
///
/// let bus = EventBus::new();
/// let prices = bus.retain::<Price>(10_000);
/// bus.publish(Price { currency: "EUR", cents: 107 })?;
/// bus.publish(Price { currency: "EUR", cents: 108 })?;
/// assert_eq!(prices.get("EUR").unwrap().cents, 108);
///
/// let late = prices.on().receiver()?;
/// assert_eq!(late.try_recv()?.cents, 108);
/// # anyhow::Ok(())
/// ```
///
/// It has an event by the time that `publish` returns, and counts as a subscriber. Keyless events are
/// one key. Past its limit it forgets the key that was published longest ago.
///
/// Clones share the events, and the last one ends the subscription. It does not own the bus, and can
/// still be read after a shutdown.
#[must_use = "dropping the last Retained ends it"]
pub struct Retained<E> {
    inner: Arc<Inner>,
    event: PhantomData<fn() -> E>,
}

struct Inner {
    core: Arc<Core>,
    store: Arc<RetainedStore>,
    _subscription: Started,
}

impl<E: Event> Retained<E> {
    #[track_caller]
    pub(super) fn new(core: &Arc<Core>, keys: usize) -> Self {
        or_panic(config::check("keys", keys, 1, MAX_EVENTS).map_err(Into::into));
        let store = Arc::new(RetainedStore::new(keys));
        let mut options = SubscriptionBuilder::<E>::new(core)
            .tolerate_closed()
            .options;
        (options.role, options.retained) = (Role::Retainer, Some(store.clone()));
        let inner = Inner {
            core: core.clone(),
            store,
            _subscription: or_panic(options.start(Form::Retainer, Box::new(|_| Box::new(())))),
        };
        Self {
            inner: Arc::new(inner),
            event: PhantomData,
        }
    }

    /// The newest event with this key.
    pub fn get<'k>(&self, key: impl Into<Key<'k>>) -> Option<Arc<E>> {
        let key = OrderKey::Key(key.into().into_owned());
        self.inner.store.lock().get(&key).and_then(share)
    }

    /// The newest event of any key, or of none.
    pub fn latest(&self) -> Option<Arc<E>> {
        self.inner.store.lock().latest().and_then(share)
    }

    /// Each key's newest event, oldest first.
    pub fn snapshot(&self) -> Vec<Arc<E>> {
        self.inner
            .store
            .events(&[])
            .iter()
            .filter_map(share)
            .collect()
    }

    /// Forgets a key until it is published again, and returns its event.
    pub fn remove<'k>(&self, key: impl Into<Key<'k>>) -> Option<Arc<E>> {
        let key = OrderKey::Key(key.into().into_owned());
        let removed = self.inner.store.lock().remove(&key);
        removed.as_ref().and_then(share)
    }

    /// Begins a subscription that gets each key's retained event, and then every later event: with no
    /// gap, no repeat, and never a publisher's older event after its newer.
    ///
    /// The retained events all enter its queue, even past its `capacity`. An inline handler gets them
    /// before `subscribe` returns, and other threads' calls to it wait until then.
    #[track_caller]
    pub fn on(&self) -> SubscriptionBuilder<E> {
        let mut builder = SubscriptionBuilder::new(&self.inner.core);
        builder.options.retained = Some(self.inner.store.clone());
        builder
    }
}

fn share<E: Event>(retained: &RetainedEvent) -> Option<Arc<E>> {
    retained.event.share()
}

impl<E> Clone for Retained<E> {
    fn clone(&self) -> Self {
        Self {
            inner: self.inner.clone(),
            event: PhantomData,
        }
    }
}

impl<E> fmt::Debug for Retained<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let keys = self.inner.store.lock().len();
        f.debug_struct("Retained")
            .field("keys", &keys)
            .finish_non_exhaustive()
    }
}
