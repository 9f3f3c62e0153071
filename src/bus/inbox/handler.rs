//! The handlers of an inbox, which stay on its thread.

use std::ops::ControlFlow;

use crate::event::Event;
use crate::queue::{self, Function};
use crate::runtime::confined::Confined;
use crate::runtime::unwind;
use crate::worker::{CallResult, Outcome};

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

/// Wraps the handler for the bus. It is called only inside `Inbox::pump`, which lends the app.
pub(super) fn erase<App: 'static, E: Event + ?Sized>(
    handler: Confined<App, impl LocalHandler<App, E>>,
) -> Box<dyn Function> {
    queue::typed(move |event: &E, _| {
        match handler.with(|app, handler| unwind::catch(|| handler(app, event).into_flow())) {
            Some(Ok(Ok(ControlFlow::Continue(())))) => CallResult::Done,
            Some(Ok(Ok(ControlFlow::Break(())))) => CallResult::Consumed,
            Some(Ok(Err(error)) | Err(error)) => CallResult::Failed(error),
            None => CallResult::Aborted,
        }
    })
}
