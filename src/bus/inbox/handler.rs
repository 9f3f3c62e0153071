//! The handlers of an inbox, which stay on its thread.
//!
//! The bus holds only a `Proxy` for each. While the inbox is pumped it lends this thread a function
//! that has the app and the real handlers, and a proxy calls that.

use std::cell::RefCell;
use std::ops::ControlFlow;
use std::rc::Rc;

use crate::event::{Downcast, Event, View};
use crate::queue::{self, Function, Item};
use crate::runtime::unwind;
use crate::worker::{CallResult, Outcome, Subscription};

/// What a handler on an [`Inbox`](crate::Inbox) returns: `()`, `anyhow::Result<()>` or `ControlFlow<()>`.
///
/// `Break` consumes the event: the handlers after this one on the same queue count it as `skipped`.
#[diagnostic::on_unimplemented(
    message = "a handler on an inbox cannot return `{Self}`",
    label = "it returns `()`, `anyhow::Result<()>` or `ControlFlow<()>`",
    note = "end the last expression with `;`, or with `?; Ok(())` if it can fail"
)]
pub trait LocalOutcome: IntoFlow {}

pub trait IntoFlow {
    #[doc(hidden)]
    fn into_flow(self) -> anyhow::Result<ControlFlow<()>>;
}

#[diagnostic::do_not_recommend]
impl<O: Outcome> LocalOutcome for O {}

impl<O: Outcome> IntoFlow for O {
    #[inline(always)]
    fn into_flow(self) -> anyhow::Result<ControlFlow<()>> {
        self.into_result().map(ControlFlow::Continue)
    }
}

impl LocalOutcome for ControlFlow<()> {}

impl IntoFlow for ControlFlow<()> {
    #[inline(always)]
    fn into_flow(self) -> anyhow::Result<Self> {
        Ok(self)
    }
}

/// A closure that takes `&mut App` and `&E`, and returns a [`LocalOutcome`]. It need not be `Send`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a handler of `{E}` on an inbox of `{App}`",
    label = "it takes `&mut {App}` and `&{E}`: write `|app, event| {{ .. }}`"
)]
pub trait LocalHandler<App, E: ?Sized>:
    FnMut(&mut App, &E) -> <Self as LocalHandler<App, E>>::Out + 'static
{
    /// What the handler returns.
    type Out: LocalOutcome;
}

impl<App, E: ?Sized, F: FnMut(&mut App, &E) -> O + 'static, O: LocalOutcome> LocalHandler<App, E>
    for F
{
    type Out = O;
}

type Erased<App> = Rc<RefCell<dyn FnMut(&mut App, View<'_>, Option<&Item>) -> CallResult>>;

pub(super) fn erase<App, E: Event + ?Sized>(mut handler: impl LocalHandler<App, E>) -> Erased<App> {
    let downcast = Downcast::<E>::new();
    Rc::new(RefCell::new(
        move |app: &mut App, view: View<'_>, item: Option<&Item>| match downcast
            .known(view)
            .map_or_else(|| queue::cast_slowly(&downcast, view, item), Ok)
        {
            Ok(event) => match unwind::catch(|| handler(app, event).into_flow()) {
                Ok(Ok(ControlFlow::Continue(()))) => CallResult::Done,
                Ok(Ok(ControlFlow::Break(()))) => CallResult::Consumed,
                Ok(Err(error)) | Err(error) => CallResult::Failed(error),
            },
            Err(result) => result,
        },
    ))
}

/// The handlers of one inbox, by number. A number is used again only after its subscription has been
/// aborted, so no proxy calls the wrong handler.
pub(super) struct Handlers<App> {
    slots: Vec<Option<Slot<App>>>,
    vacant: Vec<usize>,
}

pub(super) struct Slot<App> {
    pub(super) handler: Erased<App>,
    pub(super) subscription: Rc<Subscription>,
}

impl<App> Default for Handlers<App> {
    fn default() -> Self {
        let (slots, vacant) = (Vec::new(), Vec::new());
        Self { slots, vacant }
    }
}

impl<App> Handlers<App> {
    pub(super) fn reserve(&mut self) -> usize {
        self.vacant.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        })
    }

    pub(super) fn fill(&mut self, number: usize, slot: Slot<App>) {
        self.slots[number] = Some(slot);
    }

    /// The caller drops the slot, since a handler's destructor may use the inbox.
    pub(super) fn remove(&mut self, number: usize) -> Option<Slot<App>> {
        self.vacant.push(number);
        self.slots[number].take()
    }

    pub(super) fn into_slots(self) -> impl Iterator<Item = Slot<App>> {
        self.slots.into_iter().flatten()
    }
}

type CallByNumber<'a> = dyn FnMut(usize, View<'_>, Option<&Item>) -> CallResult + 'a;

scoped_tls_hkt::scoped_thread_local!(static mut PUMPING: for<'a> &'a mut CallByNumber<'a>);

/// Runs `pump`, during which proxies on this thread call `handlers` with `app`.
pub(super) fn lending<App, R>(
    handlers: &RefCell<Handlers<App>>,
    app: &mut App,
    pump: impl FnOnce() -> R,
) -> R {
    let mut call_by_number = |number: usize, event: View<'_>, item: Option<&Item>| {
        // A clone, so that the handler may subscribe, and may drop its own subscription.
        let slot = handlers.borrow().slots[number]
            .as_ref()
            .map(|slot| slot.handler.clone());
        let Some(handler) = slot else {
            return CallResult::Aborted;
        };
        let result = handler.borrow_mut()(app, event, item);
        unwind::discard(handler);
        result
    };
    PUMPING.set(&mut call_by_number, pump)
}

/// Stands on the bus for the handler with this number.
pub(super) struct Proxy(pub(super) usize);

impl Function for Proxy {
    fn call(&self, event: View<'_>, item: Option<&Item>) -> CallResult {
        PUMPING.with(|call_by_number| call_by_number(self.0, event, item))
    }
}
