//! Middleware: before each publish, around each call, and after each attempt.

use std::cell::Cell;
use std::error::Error;
use std::sync::Arc;
use std::thread::{self, ThreadId};
use std::time::Duration;

use futures_lite::future::block_on;
use typebus::{Attempt, Event, Middleware, PublishErrorKind, RequestError};

use crate::requests::{Ask, ask};
use crate::rig::*;
use crate::support::{LONG, Latch, Seen};
use crate::tasks::{entered, workers};

thread_local!(static TENANT: Cell<u64> = const { Cell::new(0) });
tokio::task_local!(static TASK_TENANT: u64);

/// Carries the publisher's `TENANT` to its handlers.
struct Tenant;

impl Middleware for Tenant {
    type Context = u64;

    fn before_publish(&self, _: &dyn Event) -> anyhow::Result<u64> {
        Ok(TENANT.get())
    }

    fn around<R>(&self, &tenant: &u64, call: impl FnOnce() -> R) -> R {
        let outer = TENANT.replace(tenant);
        let returned = TASK_TENANT.sync_scope(tenant, call);
        TENANT.set(outer);
        returned
    }
}

fn as_tenant<R>(tenant: u64, call: impl FnOnce() -> R) -> R {
    Tenant.around(&tenant, call)
}

/// Logs each step under its name.
struct Steps(&'static str, Seen<String>);

impl Middleware for Steps {
    type Context = ();

    fn before_publish(&self, _: &dyn Event) -> anyhow::Result<()> {
        self.1.push(format!("before {}", self.0));
        Ok(())
    }

    fn around<R>(&self, (): &(), call: impl FnOnce() -> R) -> R {
        self.1.push(format!("enter {}", self.0));
        let returned = call();
        self.1.push(format!("leave {}", self.0));
        returned
    }
}

/// Calls its closures, and uses the default `around`.
struct Hooks<Before, After>(Before, After);

impl<C, Before, After> Middleware for Hooks<Before, After>
where
    C: Send + Sync + 'static,
    Before: Fn(&dyn Event) -> anyhow::Result<C> + Send + Sync + 'static,
    After: Fn(&C, &Attempt<'_>) + Send + Sync + 'static,
{
    type Context = C;

    fn before_publish(&self, event: &dyn Event) -> anyhow::Result<C> {
        self.0(event)
    }

    fn after_attempt(&self, context: &C, attempt: &Attempt<'_>) {
        self.1(context, attempt);
    }
}

fn before<C: Send + Sync + 'static>(
    hook: impl Fn(&dyn Event) -> anyhow::Result<C> + Send + Sync + 'static,
) -> impl Middleware {
    Hooks(hook, |_: &C, _: &Attempt<'_>| {})
}

fn number(event: &dyn Event) -> u64 {
    event.downcast_ref::<A>().map_or(0, |a| a.0)
}

/// Panics before the call for `A(0)`, after it for `A(1)`, after the attempt for `A(2)`, and when
/// the context of `A(3)` is dropped.
struct Panicky;

impl Middleware for Panicky {
    type Context = (u64, OnDrop);

    fn before_publish(&self, event: &dyn Event) -> anyhow::Result<Self::Context> {
        let n = number(event);
        Ok((n, OnDrop::new(move || assert_ne!(n, 3))))
    }

    fn around<R>(&self, (n, _): &Self::Context, call: impl FnOnce() -> R) -> R {
        assert_ne!(*n, 0);
        let returned = call();
        assert_ne!(*n, 1);
        returned
    }

    fn after_attempt(&self, (n, _): &Self::Context, _: &Attempt<'_>) {
        assert_ne!(*n, 2);
    }
}

suite! {
    all fn the_first_is_outermost(on) {
        let log = Seen::new();
        let bus = on.builder().middleware(Steps("a", log.clone())).middleware(Steps("b", log.clone())).build().unwrap();
        let _handler = bus.subscribe::<A>(cloned!(log => move |_| log.push("call".into())));
        publish_all(&bus, [0]);
        settle(&bus);
        assert_eq!(log.get(), ["before a", "before b", "enter a", "enter b", "call", "leave b", "leave a"]);
    }

    all fn before_publish_runs_once_on_the_publishers_thread_however_it_publishes(on) {
        let threads = Seen::<ThreadId>::new();
        let noting = before(cloned!(threads => move |_| {
            threads.push(thread::current().id());
            Ok(())
        }));
        let bus = on.builder().capacity(1).middleware(noting).build().unwrap();
        let _handlers = [record(&bus).0, bus.on::<A>().attempts(2).subscribe(|_| anyhow::bail!("always")).unwrap()];
        bus.try_publish(A(0)).unwrap();
        publish_all(&bus, 1..20);
        block_on(bus.publish_async(A(20))).unwrap();
        bus.publish_timeout(A(21), LONG).unwrap();
        bus.publish_boxed(Box::new(A(22))).unwrap();
        bus.publish_tracked(A(23)).unwrap().wait(LONG).unwrap();
        bus.publisher().publish_batch(&mut (24..29).map(A).collect()).unwrap();
        bus.publish(B(29)).unwrap();
        settle(&bus);
        assert_eq!(threads.get(), [thread::current().id(); 30]);
    }

    all fn an_error_or_a_panic_vetoes_the_event_for_everyone(on) {
        let guard = before(|event| match number(event) {
            0 => anyhow::bail!("not allowed"),
            1 => panic!("not allowed"),
            _ => Ok(()),
        });
        let bus = on.builder().middleware(Tenant).middleware(guard).build().unwrap();
        let ((_handler, seen), retained) = (record(&bus), bus.retain::<A>(1));
        for n in 0..2 {
            let veto = bus.publish(A(n)).unwrap_err();
            assert!(veto.source().unwrap().to_string().contains("not allowed"), "{veto:?}");
            assert_eq!((veto.kind(), veto.into_event()), (PublishErrorKind::Vetoed, A(n)));
        }
        let veto = bus.publish(String::new()).unwrap_err();
        assert!(veto == veto.clone() && veto.clone().source().is_some());
        let _responder = bus.on::<Ask>().respond(|_| Ok(0)).unwrap();
        assert!(matches!(ask(&bus, 0, 0), Err(RequestError::Refused(PublishErrorKind::Vetoed))));
        assert!(retained.latest().is_none());
        publish_all(&bus, [2]);
        let stats = settle(&bus);
        assert_eq!((stats.published, stats.dead_events, seen.get()), (1, 0, vec![2]));
    }

    all fn a_handler_its_follow_up_and_a_responder_run_in_the_publishers_context(on) {
        let (bus, seen) = (on.builder().middleware(Tenant).build().unwrap(), Seen::new());
        let follow_ups = bus.publisher();
        let _first = bus.subscribe::<A>(move |_| Ok(follow_ups.publish(B(TENANT.get()))?));
        let _second = bus.subscribe::<B>(cloned!(seen => move |b| seen.push((b.0, TENANT.get()))));
        let _responder = bus.on::<Ask>().respond(|_| Ok(TENANT.get())).unwrap();
        [7, 0, 9].into_iter().for_each(|tenant| as_tenant(tenant, || publish_all(&bus, [0])));
        settle(&bus);
        assert_eq!((seen.get(), as_tenant(4, || ask(&bus, 0, 0)).unwrap()), (vec![(7, 7), (0, 0), (9, 9)], 4));
    }

    all fn around_wraps_each_poll_of_an_async_handler(on) {
        let (runtime, bus, seen) = (workers(2), on.builder().middleware(Tenant).build().unwrap(), Seen::new());
        let _handler = entered(&runtime, || bus.on::<Keyed>().concurrency(4).subscribe_async(cloned!(seen => move |e: Arc<Keyed>| {
            seen.push(TENANT.get() == e.0);
            cloned!(seen => async move {
                for _ in 0..3 {
                    tokio::task::yield_now().await;
                    seen.push((TENANT.get(), TASK_TENANT.get()) == (e.0, e.0));
                }
            })
        }))).unwrap();
        (1..=8).for_each(|tenant| as_tenant(tenant, || bus.publish(Keyed(tenant, 0)).unwrap()));
        settle(&bus);
        assert_eq!(seen.get(), [true; 32]);
    }

    all fn a_batch_runs_in_its_first_events_context_and_an_inbox_in_each_ones(on) {
        let (bus, seen) = (on.builder().middleware(Tenant).build().unwrap(), Seen::new());
        let _batched = bus.on::<A>().subscribe_batch(3, LONG, cloned!(seen => move |_: &[Arc<A>]| seen.push(TENANT.get()))).unwrap();
        let (inbox, mut pumped) = (bus.inbox::<Vec<u64>>(), Vec::new());
        let _local = inbox.subscribe::<A>(|pumped, _| pumped.push(TENANT.get()));
        (1..=6).for_each(|tenant| as_tenant(tenant, || publish_all(&bus, [0])));
        inbox.pump(&mut pumped, 100);
        assert_eq!((seen.wait_for(2), pumped), (vec![1, 4], vec![1, 2, 3, 4, 5, 6]));
    }

    all fn after_attempt_is_told_of_every_attempt(on) {
        const WORK: Duration = Duration::from_millis(20);
        let attempts = Seen::new();
        let noting = Hooks(|event: &dyn Event| anyhow::Ok(10 * number(event)), cloned!(attempts => move |context: &u64, attempt: &Attempt<'_>| {
            let error = attempt.error().map(|error| format!("{error:#}").contains("jammed"));
            attempts.push((*context, number(attempt.event()), attempt.subscriber().to_owned(), attempt.number(), error, attempt.elapsed()));
        }));
        let (bus, mut calls) = (on.builder().middleware(noting).build().unwrap(), 0);
        let _fax = bus.on::<A>().name("fax").attempts(5).filter(|a| a.0 > 0).subscribe_mut(move |_| {
            calls += 1;
            anyhow::ensure!(calls > 1, "jammed");
            assert!(calls > 2, "jammed");
            // Not a wait for anything: the time that is to be measured.
            thread::sleep(WORK);
            Ok(())
        }).unwrap();
        publish_all(&bus, [0, 7]);
        settle(&bus);
        let attempts = attempts.get();
        assert!(attempts.iter().all(|a| (a.0, a.1, &*a.2) == (70, 7, "fax")), "{attempts:?}");
        assert!(attempts.iter().map(|a| (a.3, a.4)).eq([(1, Some(true)), (2, Some(true)), (3, None)]), "{attempts:?}");
        assert!(attempts[2].5 >= WORK / 2, "{attempts:?}");
    }

    all fn a_panic_in_middleware_costs_no_worker_and_no_publisher(on) {
        let bus = on.builder().middleware(Panicky).build().unwrap();
        let (_handler, seen) = record(&bus);
        publish_all(&bus, 0..5);
        let stats = settle(&bus);
        // Only the panic before the call fails a delivery: after it, the handler has done its work.
        assert_eq!((stats.failed, stats.delivered, seen.get()), (1, 4, vec![1, 2, 3, 4]));
    }

    all fn a_context_is_dropped_when_its_deliveries_have_ended(on) {
        let dropped = Latch::new();
        let bus = on.builder().middleware(before(cloned!(dropped => move |_| Ok(OnDrop::opening(&dropped))))).build().unwrap();
        let (_handler, receiver) = (record(&bus), bus.receiver::<A>());
        publish_all(&bus, [0]);
        receiver.recv().unwrap();
        dropped.wait();
    }
}

#[test]
fn more_than_64_are_refused_by_name() {
    let with = |count| {
        (0..count).fold(typebus::EventBus::builder(), |bus, _| {
            bus.middleware(Tenant)
        })
    };
    assert!(with(64).build().is_ok());
    assert_eq!(with(65).build().unwrap_err().key(), "middleware");
}
