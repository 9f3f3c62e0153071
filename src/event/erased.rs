//! Events with their type erased, so that all but the fast path of a publish is compiled once for
//! all types.
//!
//! Safe Rust cannot move a value of unknown type, downcast to an `E: ?Sized`, nor turn
//! `fn(&E) -> &dyn Trait` into a cast of `Arc`s. The safe way round is an `Arc` for each event, and
//! four indirect calls for each handler.
#![allow(unsafe_code)]

use std::alloc::{Layout, dealloc};
use std::any::{TypeId, type_name};
use std::marker::PhantomData;
use std::mem::{self, ManuallyDrop, MaybeUninit};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use dashmap::DashMap;
use foldhash::fast::RandomState;
use once_cell::sync::Lazy;

use super::supertypes::Casts;
use super::{DeadEvent, Event, Key, index};
use crate::runtime::unwind;

/// What the crate knows of one concrete event type. There is one for each, for the process's life.
///
/// Invariant: every field describes the same type. Only `of` makes one.
// Public only because `Concrete` names it; the module is private.
#[expect(missing_debug_implementations)]
pub struct Kind {
    id: TypeId,
    name: &'static str,
    layout: Layout,
    needs_drop: bool,
    widen: fn(*mut ()) -> *mut dyn Event,
    move_to: unsafe fn(*mut (), *mut ()),
    move_to_arc: unsafe fn(*mut ()) -> Arc<dyn Event>,
    casts: Casts,
}

static KINDS: Lazy<DashMap<TypeId, &'static Kind, RandomState>> =
    Lazy::new(|| DashMap::with_hasher_and_shard_amount(RandomState::default(), 4));

impl Kind {
    // Inlined, it would repeat these functions and the type's vtable in each codegen unit.
    #[inline(never)]
    pub(crate) fn of<E: Event>() -> &'static Self {
        Self::intern(TypeId::of::<E>(), || Self {
            id: TypeId::of::<E>(),
            name: type_name::<E>(),
            layout: Layout::new::<E>(),
            needs_drop: mem::needs_drop::<E>(),
            widen: |event| event.cast::<E>(),
            // SAFETY: the caller gives up the `E` at `from`, and has room for one at `to`.
            move_to: |from, to| unsafe { ptr::copy_nonoverlapping::<E>(from.cast(), to.cast(), 1) },
            // SAFETY: the caller gives up the `E` at `from`.
            move_to_arc: |from| Arc::new(unsafe { from.cast::<E>().read() }),
            casts: Casts::of::<E>(),
        })
    }

    #[inline(never)]
    fn intern(id: TypeId, describe: fn() -> Self) -> &'static Self {
        if let Some(known) = KINDS.get(&id) {
            return *known;
        }
        // It calls user code, so it runs before the map is locked.
        let kind = describe();
        *KINDS.entry(id).or_insert_with(|| Box::leak(Box::new(kind)))
    }

    #[inline]
    pub(crate) fn id(&self) -> TypeId {
        self.id
    }

    pub(crate) fn name(&self) -> &'static str {
        self.name
    }

    #[inline(always)]
    pub(crate) fn layout(&self) -> Layout {
        self.layout
    }

    #[inline(always)]
    pub(crate) fn needs_drop(&self) -> bool {
        self.needs_drop
    }

    /// Every type whose subscribers get this event: its own, `dyn Event`, then its supertypes.
    pub(crate) fn heard_as(&self) -> impl Iterator<Item = TypeId> {
        [self.id, TypeId::of::<dyn Event>()]
            .into_iter()
            .chain(self.casts.ids())
    }

    /// Runs an event's destructor, and contains its panic.
    ///
    /// # Safety
    /// The caller owns the value of this type at `event`, and gives it up.
    #[inline(never)]
    pub(crate) unsafe fn drop_in_place(&self, event: NonNull<()>) {
        // SAFETY: by the caller's promise.
        unwind::contain("an event's destructor", || unsafe {
            (self.widen)(event.as_ptr()).drop_in_place();
        });
    }
}

/// A hash of the event's key or, if it has none, of its type. Its high bits choose a shard.
#[inline(always)]
pub(crate) fn shard_hash<E: Event>(event: &E) -> u32 {
    event
        .key()
        .map_or_else(|| index::bits(TypeId::of::<E>()) as u32, Key::spread)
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

/// The `Kind` of `E`, which spares each publish a check. Only `TypeIndex` makes one.
pub(crate) struct KindOf<E>(pub(super) &'static Kind, pub(super) PhantomData<fn(E)>);

impl<E: Event> KindOf<E> {
    #[inline(always)]
    pub(crate) fn erase(self) -> &'static Kind {
        self.0
    }
}

impl<E> Clone for KindOf<E> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<E> Copy for KindOf<E> {}

/// A borrowed event. Invariant: `event` points to a live value of `kind`'s type, borrowed for `'a`.
#[derive(Clone, Copy)]
pub(crate) struct View<'a> {
    event: NonNull<()>,
    kind: &'static Kind,
    borrow: PhantomData<&'a dyn Event>,
}

// SAFETY: it is a shared reference to an event, and events are `Sync`.
unsafe impl Send for View<'_> {}
// SAFETY: as above.
unsafe impl Sync for View<'_> {}

/// `value` as a `&T`, if `T` is its type.
#[inline(always)]
fn same<U: ?Sized + 'static, T: ?Sized + 'static>(value: &U) -> Option<&T> {
    // SAFETY: the two types are one, so the references have one layout.
    (TypeId::of::<U>() == TypeId::of::<T>())
        .then(|| unsafe { mem::transmute_copy::<&U, &T>(&value) })
}

impl<'a> View<'a> {
    /// # Safety
    /// `event` must point to a value of `kind`'s type that is alive and not moved for `'a`.
    #[inline(always)]
    pub(crate) unsafe fn from_raw(event: NonNull<()>, kind: &'static Kind) -> Self {
        Self {
            event,
            kind,
            borrow: PhantomData,
        }
    }

    #[inline(always)]
    pub(crate) fn kind(self) -> &'static Kind {
        self.kind
    }

    #[inline]
    pub(crate) fn event(self) -> &'a dyn Event {
        // SAFETY: by the invariant, and `widen` only attaches the vtable of `kind`'s type.
        unsafe { &*(self.kind.widen)(self.event.as_ptr()) }
    }

    /// See [`shard_hash`].
    #[inline(always)]
    pub(crate) fn shard_hash(self) -> u32 {
        let of_type = || index::bits(self.kind.id) as u32;
        self.event().key().map_or_else(of_type, Key::spread)
    }

    /// The event as its own type, as a supertype or as a dead event, whichever `T` is. A supertype's
    /// cast is user code. `shared` is the event's `Arc`, if it is in one.
    #[inline(always)]
    pub(crate) fn get<T: Event + ?Sized>(self, shared: Option<&'a DeadEvent>) -> Option<&'a T> {
        if is_thin::<T>() && self.kind.id == TypeId::of::<T>() {
            // SAFETY: `T` is `kind`'s type, so by the invariant this thin pointer is a valid `&T`.
            return Some(unsafe { mem::transmute_copy::<NonNull<()>, &T>(&self.event) });
        }
        if TypeId::of::<T>() == TypeId::of::<DeadEvent>() {
            return same(shared?);
        }
        let event = self.event();
        same(event).or_else(|| self.kind.casts.apply(event))
    }

    /// What `get` returns, as an owner. `None` if a supertype's cast returns something other than
    /// the event in `shared`.
    #[inline]
    pub(crate) fn share<T: Event + ?Sized>(self, shared: &'a DeadEvent) -> Option<Arc<T>> {
        let target = self.get::<T>(Some(shared))?;
        if let Some(dead) = same::<T, DeadEvent>(target) {
            return same::<Arc<DeadEvent>, Arc<T>>(&Arc::new(dead.clone())).cloned();
        }
        let is_whole = ptr::addr_eq(target, Arc::as_ptr(&shared.0))
            && ptr::addr_eq(target, self.event.as_ptr())
            && target.__typebus_id() == self.kind.id;
        if !is_whole {
            return None;
        }
        let owner = Arc::into_raw(shared.0.clone()).cast::<()>();
        let mut target = ptr::from_ref(target);
        let address = (&raw mut target).cast::<*const ()>();
        // SAFETY: `target` is the `Arc`'s own value (same address and concrete type), so its metadata
        // gives the right size, alignment and destructor. Its address word, which the assertion finds
        // to come first, is swapped for the equal one that may reach the `Arc`'s counts.
        unsafe {
            assert!(address.read() == owner);
            address.write(owner);
            Some(Arc::from_raw(target))
        }
    }
}

const fn is_thin<T: ?Sized>() -> bool {
    size_of::<&T>() == size_of::<&()>()
}

/// Remembers the `Kind` of `T`, so that a handler's check of its event is one comparison.
///
/// Invariant: the pointer is null, or `T` is sized and it is `T`'s kind.
pub(crate) struct Downcast<T: ?Sized>(AtomicPtr<Kind>, PhantomData<fn(&T)>);

impl<T: Event + ?Sized> Downcast<T> {
    pub(crate) fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()), PhantomData)
    }

    /// The event, if that takes no user code: `T` is `dyn Event`, or a type that `learn` has seen.
    #[inline(always)]
    pub(crate) fn known<'a>(&self, view: View<'a>) -> Option<&'a T> {
        if TypeId::of::<T>() == TypeId::of::<dyn Event>() {
            return same(view.event());
        }
        // SAFETY: by this type's invariant and the view's, the thin pointer is a valid `&T`.
        (is_thin::<T>() && ptr::eq(self.0.load(Relaxed), view.kind))
            .then(|| unsafe { mem::transmute_copy::<NonNull<()>, &T>(&view.event) })
    }

    #[inline(always)]
    pub(crate) fn learn(&self, view: View<'_>) {
        if is_thin::<T>() && view.kind.id == TypeId::of::<T>() {
            self.0.store(ptr::from_ref(view.kind).cast_mut(), Relaxed);
        }
    }
}

/// An event that is being published: it is owned, but still where the publisher put it.
///
/// Invariant: `event` points to a value of `kind`'s type that this owns, in memory borrowed for `'a`.
pub(crate) struct Unsent<'a> {
    event: NonNull<()>,
    kind: &'static Kind,
    borrow: PhantomData<&'a mut ()>,
}

// SAFETY: it owns an event, and events are `Send`.
unsafe impl Send for Unsent<'_> {}

impl<'a> Unsent<'a> {
    #[inline(always)]
    pub(super) fn address(&self) -> NonNull<()> {
        self.event
    }

    #[inline(always)]
    pub(crate) fn kind(&self) -> &'static Kind {
        self.kind
    }

    #[inline(always)]
    pub(crate) fn view(&self) -> View<'_> {
        // SAFETY: by the invariant.
        unsafe { View::from_raw(self.event, self.kind) }
    }

    /// # Safety
    /// `to` must be writable, with the size and alignment of the event's kind.
    #[inline(always)]
    pub(crate) unsafe fn move_to(self, to: NonNull<()>) {
        let this = ManuallyDrop::new(self);
        // SAFETY: by the invariant and the caller's promise. `this` is not dropped.
        unsafe { (this.kind.move_to)(this.event.as_ptr(), to.as_ptr()) }
    }

    #[inline]
    pub(crate) fn into_arc(self) -> Arc<dyn Event> {
        let this = ManuallyDrop::new(self);
        // SAFETY: by the invariant. `this` is not dropped.
        unsafe { (this.kind.move_to_arc)(this.event.as_ptr()) }
    }

    /// # Panics
    /// If the event is not an `E`.
    #[cold]
    #[inline(never)]
    pub(crate) fn downcast<E: Event>(self) -> UnsentOf<'a, E> {
        let this = ManuallyDrop::new(self);
        if this.kind.id() != TypeId::of::<E>() {
            wrong_kind();
        }
        // SAFETY: by the invariant and the check. `this` is not dropped.
        UnsentOf(unsafe { this.event.cast().as_mut() })
    }
}

#[cold]
fn wrong_kind() -> ! {
    unreachable!("a publish hands back the event that it was given")
}

/// An `Unsent` whose type is known. Invariant: it owns the value that it points to.
pub(crate) struct UnsentOf<'a, E>(&'a mut ManuallyDrop<E>);

impl<'a, E: Event> UnsentOf<'a, E> {
    #[inline(always)]
    pub(crate) fn new(place: &'a mut MaybeUninit<ManuallyDrop<E>>, event: E) -> Self {
        Self(place.write(ManuallyDrop::new(event)))
    }

    #[inline(always)]
    pub(crate) fn get(&self) -> &E {
        self.0
    }

    #[inline(always)]
    pub(crate) fn erase(self, kind: KindOf<E>) -> Unsent<'a> {
        Unsent {
            event: NonNull::from(&mut *ManuallyDrop::new(self).0).cast(),
            kind: kind.0,
            borrow: PhantomData,
        }
    }

    #[inline(always)]
    pub(crate) fn into_inner(self) -> E {
        // SAFETY: by the invariant, and `self` is not dropped.
        unsafe { ManuallyDrop::take(ManuallyDrop::new(self).0) }
    }
}

impl<E> Drop for UnsentOf<'_, E> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: by the invariant, and nothing follows a drop.
        unwind::discard(unsafe { ManuallyDrop::take(self.0) });
    }
}

impl Drop for Unsent<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.kind.needs_drop {
            // SAFETY: by the invariant, and nothing follows a drop.
            unsafe { self.kind.drop_in_place(self.event) }
        }
    }
}

/// Lends a boxed event to `publish`. If that hands it back, it is in its box again.
pub(crate) fn with_boxed<R>(
    event: Box<dyn Event>,
    publish: impl FnOnce(Unsent<'_>) -> Result<(), (Unsent<'_>, R)>,
) -> Result<(), (Box<dyn Event>, R)> {
    /// Frees the box without dropping its value.
    struct Emptied(*mut dyn Event, Layout);
    impl Drop for Emptied {
        fn drop(&mut self) {
            if self.1.size() > 0 {
                // SAFETY: the pointer is a box's, which was allocated with its value's layout.
                unsafe { dealloc(self.0.cast(), self.1) }
            }
        }
    }
    let kind = event.__typebus_kind();
    let memory = Emptied(Box::into_raw(event), kind.layout);
    let event = NonNull::new(memory.0.cast()).expect("a box is not null");
    let borrow = PhantomData;
    publish(Unsent {
        event,
        kind,
        borrow,
    })
    .map_err(|(unsent, refusal)| {
        assert!(ManuallyDrop::new(unsent).event == event);
        // SAFETY: the value is still in the box, and neither `unsent` nor `memory` is dropped.
        (
            unsafe { Box::from_raw(ManuallyDrop::new(memory).0) },
            refusal,
        )
    })
}
