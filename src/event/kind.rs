use std::any::{TypeId, type_name};

use dashmap::DashMap;
use once_cell::sync::Lazy;

use super::Event;
use super::supertypes::Casts;

/// What the crate knows of one concrete event type. There is one for each, for the process's life.
// Public only because `Concrete` names it; the module is private.
#[expect(missing_debug_implementations)]
pub struct Kind {
    // The unsafe modules rely on these three describing the same type. Only `of` sets them.
    id: TypeId,
    widen: fn(*mut ()) -> *mut dyn Event,
    needs_drop: bool,
    name: &'static str,
    pub(super) casts: Casts,
}

impl Kind {
    pub(crate) fn of<E: Event>() -> &'static Self {
        static KINDS: Lazy<DashMap<TypeId, &'static Kind>> = Lazy::new(DashMap::new);
        let id = TypeId::of::<E>();
        if let Some(known) = KINDS.get(&id) {
            return *known;
        }
        let kind = Self {
            id,
            widen: |event| event.cast::<E>(),
            needs_drop: std::mem::needs_drop::<E>(),
            name: type_name::<E>(),
            // User code, so it runs before the map is locked.
            casts: Casts::of::<E>(),
        };
        *KINDS.entry(id).or_insert_with(|| Box::leak(Box::new(kind)))
    }

    #[inline]
    pub(crate) fn id(&self) -> TypeId {
        self.id
    }

    pub(crate) fn name(&self) -> &'static str {
        self.name
    }

    /// Every type whose subscribers get this event: its own, then its supertypes.
    pub(crate) fn heard_as(&self) -> impl Iterator<Item = TypeId> {
        std::iter::once(self.id).chain(self.casts.ids())
    }

    #[inline]
    pub(super) fn widen(&self, event: *mut ()) -> *mut dyn Event {
        (self.widen)(event)
    }

    #[inline]
    pub(super) fn needs_drop(&self) -> bool {
        self.needs_drop
    }
}

/// Finds the concrete type behind a `dyn` event, where `Event::supertypes` cannot be called.
pub trait Concrete {
    #[doc(hidden)]
    fn __typebus_kind(&self) -> &'static Kind;
    #[doc(hidden)]
    fn __typebus_id(&self) -> TypeId;
}

#[diagnostic::do_not_recommend]
impl<E: Event> Concrete for E {
    fn __typebus_kind(&self) -> &'static Kind {
        Kind::of::<E>()
    }

    fn __typebus_id(&self) -> TypeId {
        TypeId::of::<E>()
    }
}
