use std::any::{Any, TypeId};
use std::fmt;
use std::marker::PhantomData;

use super::Event;

/// The `dyn Trait` types that an event also counts as; filled in by [`Event::supertypes`].
///
/// ```
/// use typebus::{Event, EventBus, Supertypes};
///
/// trait OrderEvent: Event {
///     fn order(&self) -> u64;
/// }
///
/// struct Shipped(u64);
/// impl OrderEvent for Shipped {
///     fn order(&self) -> u64 { self.0 }
/// }
/// impl Event for Shipped {
///     fn supertypes(s: &mut Supertypes<Self>) {
///         s.add::<dyn OrderEvent>(|e| e);
///     }
/// }
///
/// let bus = EventBus::new();
/// let orders = bus.receiver::<dyn OrderEvent>();
/// bus.publish(Shipped(7))?;
/// assert_eq!(orders.try_recv()?.order(), 7);
/// # Ok::<(), anyhow::Error>(())
/// ```
pub struct Supertypes<E> {
    casts: Casts,
    event: PhantomData<fn(E)>,
}

impl<E: Event> Supertypes<E> {
    /// Lets subscribers of `T` hear this event. `cast` is `|e| e`. Adding a type again does nothing.
    ///
    /// Supertypes are not transitive: add every trait that should hear the event.
    pub fn add<T: Event + ?Sized>(&mut self, cast: fn(&E) -> &T) -> &mut Self {
        let id = TypeId::of::<T>();
        let is_implied = id == TypeId::of::<E>() || id == TypeId::of::<dyn Event>();
        if !is_implied && !self.casts.ids().any(|known| known == id) {
            let cast = Cast::<T>(Box::new(move |event| event.downcast_ref().map(cast)));
            self.casts.0.push((id, Box::new(cast)));
        }
        self
    }
}

impl<E> fmt::Debug for Supertypes<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Supertypes").finish_non_exhaustive()
    }
}

type CastFn<T> = dyn Fn(&dyn Event) -> Option<&T> + Send + Sync;
struct Cast<T: ?Sized>(Box<CastFn<T>>);

/// The supertypes of one event type that it declares. Each holds the `Cast<T>` of its id.
pub(super) struct Casts(Vec<(TypeId, Box<dyn Any + Send + Sync>)>);

impl Casts {
    pub(super) fn of<E: Event>() -> Self {
        let mut declared = Supertypes {
            casts: Self(Vec::new()),
            event: PhantomData,
        };
        E::supertypes(&mut declared);
        declared.casts
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = TypeId> {
        self.0.iter().map(|(id, _)| *id)
    }

    #[inline]
    pub(super) fn apply<'a, T: Event + ?Sized>(&self, event: &'a dyn Event) -> Option<&'a T> {
        self.find(TypeId::of::<T>())?.downcast_ref::<Cast<T>>()?.0(event)
    }

    #[inline(never)]
    fn find(&self, wanted: TypeId) -> Option<&(dyn Any + Send + Sync)> {
        let (_, cast) = self.0.iter().find(|(id, _)| *id == wanted)?;
        Some(&**cast)
    }
}
