//! The fast path of a publish inside a `tracing` span, for inline handlers with no filter.
//!
//! The publisher stays in its span throughout, so the event needs no context unless a call fails.

use std::sync::Arc;

use tracing::{Id, Span};

use super::inline::{Frame, Handover};
use crate::bus::core::Core;
use crate::bus::routing::{Route, RouteSnapshot};
use crate::event::Unsent;
use crate::queue::{Caller, Item, Job, Stopped};
use crate::runtime::unwind;
use crate::worker::{EventContext, HandlerSpans, ThreadState, inside_span};

impl Core {
    /// It hands back an event that needs the general way.
    #[inline(never)]
    pub(super) fn publish_in_span<'e>(
        &self,
        route: &Route,
        event: Unsent<'e>,
        publisher: Id,
        handover: Handover<'_>,
    ) -> Option<Unsent<'e>> {
        let thread = self.shared.threads.current();
        let lease = (thread.flags() == 0).then(|| thread.lease_for_inline(&route.snapshot));
        let Some(snapshot) = lease.flatten() else {
            return Some(event);
        };
        let handlers = &*snapshot.flat;
        if handlers.is_empty() || !handlers.iter().all(|handler| handler.takes_all()) {
            return Some(event);
        }
        event.view().event().key();
        thread.count_publish(handlers.len());
        let _frame = Frame::enter(&thread);
        thread.begin();
        let (caller, name) = (Caller::inline(&thread), event.kind().name());
        for (place, handler) in handlers.iter().enumerate() {
            let span = match self.shared.spans {
                HandlerSpans::FollowsFrom => handler.subscriber.span_following(&publisher, name),
                _ => Span::none(),
            };
            let result = inside_span(&span, || handler.call(event.view(), None, caller.activity));
            if let Some(result) = caller.count(handler, result) {
                self.defer_rest(&thread, event, &snapshot, (place, result), span);
                self.run_deferred(&thread, handover, snapshot.open.as_ref());
                return None;
            }
            unwind::discard(span);
        }
        let keep = || self.cascades.store(event);
        self.end_inline(&thread, keep, None, &snapshot, handover);
        None
    }

    /// Makes a job of the deliveries from `stopped` on. The first goes on in the `span` that it has.
    #[cold]
    fn defer_rest(
        &self,
        thread: &ThreadState,
        event: Unsent<'_>,
        snapshot: &RouteSnapshot,
        stopped: Stopped,
        span: Span,
    ) {
        let mut context = EventContext::default();
        context.span = unwind::catch(Span::current).ok();
        let (event, context) = (self.cascades.store(event), Some(Arc::new(context)));
        let item = Item::new(event, context, snapshot.inline.clone());
        let mut job = Job::resume(item, thread.epoch(), stopped);
        job.span = Some(Box::new(span));
        self.cascades.current().borrow_mut().push_front(job);
    }
}
