//! Turning a builder's options into a running subscription. None of it depends on the event's type.

use std::any::TypeId;
use std::num::NonZeroU64;
use std::panic::Location;
use std::sync::Arc;

use super::control::SubscriptionControl;
use super::replay::Replay;
use crate::bus::SubscribeError;
use crate::bus::config::check_queue;
use crate::bus::core::Core;
use crate::bus::routing::{Added, NewSubscription, Placement, RetainedStore, Role, Sharing};
use crate::config::{self, ConfigError, MAX_EVENTS};
use crate::dispatch::{Dispatcher, Layout, PerHandler, Shape, Worker};
use crate::event::{DeadEvent, Key};
use crate::queue::{
    ErasedHandler, Filter, Filtered, Function, Overflow, QueueSource, Reading, Settings, Workers,
};
use crate::runtime::wait::graph;
use crate::worker::{
    self, Batches, Draw, Identity, Retry, Subscriber, Subscription, WorkerThreads, only_async,
};

const MAX_KEYS: usize = 1 << 20;
const MAX_KEY_BYTES: usize = 1 << 16;

type Dispatch = (Arc<dyn Dispatcher>, Layout);

pub(in crate::bus) struct Options {
    pub(in crate::bus) core: Arc<Core>,
    pub(super) hears: TypeId,
    pub(super) identity: Identity,
    pub(in crate::bus) retry: Retry,
    pub(super) dispatcher: Option<Arc<dyn Dispatcher>>,
    pub(super) queue: Settings,
    /// Whether it has asked for something that no other subscription may share.
    pub(super) own_queue: bool,
    /// An option that has been set, and that a receiver refuses since it would ignore it.
    pub(super) handler_option: Option<&'static str>,
    pub(super) priority: i32,
    pub(super) concurrency: Option<usize>,
    pub(super) filter: Option<Filter>,
    pub(super) tag: Option<NonZeroU64>,
    pub(super) keys: Vec<Key<'static>>,
    pub(in crate::bus) role: Role,
    /// For a `Retainer`, the store that it fills. For any other, the one whose events it begins with.
    pub(in crate::bus) retained: Option<Arc<RetainedStore>>,
    /// Whether a closed bus gives a subscription that has ended, in place of an error.
    pub(in crate::bus) tolerates_closed: bool,
    starter: Starter,
}

/// `start_inline` or `start_with_options`. The second links the queues, the workers and the checks of
/// every option, so only the calls that may need those name it.
pub(in crate::bus) type Starter =
    fn(Box<Options>, Form, MakeFunction<'_>) -> Result<Started, SubscribeError>;

/// It is given the subscription's control, for a handler that cancels itself.
type MakeFunction<'a> = Box<dyn FnOnce(SubscriptionControl) -> Box<dyn Function> + 'a>;

/// How a subscriber takes its events.
pub(in crate::bus) enum Form {
    Fn,
    FnMut,
    Batch(Batches),
    #[cfg(feature = "tokio")]
    Async,
    #[cfg(feature = "tokio")]
    AsyncBatch(Batches),
    #[cfg(feature = "tokio")]
    Listener,
    Receiver,
    /// On an inbox, which has its own dispatcher and ends its own workers.
    Local(Arc<dyn Dispatcher>, Arc<WorkerThreads>),
    Retainer,
}

impl Form {
    fn is_async(&self) -> bool {
        #[cfg(feature = "tokio")]
        return matches!(self, Self::Async | Self::AsyncBatch(_) | Self::Listener);
        #[cfg(not(feature = "tokio"))]
        false
    }

    fn batches(&self) -> Option<Batches> {
        match self {
            Self::Batch(batches) => Some(*batches),
            #[cfg(feature = "tokio")]
            Self::AsyncBatch(batches) => Some(*batches),
            _ => None,
        }
    }

    /// Whether it needs a single worker to itself, whatever the dispatcher.
    fn needs_own_worker(&self) -> bool {
        #[cfg(feature = "tokio")]
        if matches!(self, Self::Listener) {
            return true;
        }
        self.batches().is_some()
    }
}

/// A subscription and, for a receiver or a retainer, its handler unless the bus was closed.
pub(in crate::bus) type Started = (Subscription, Option<Arc<ErasedHandler>>);

/// For the calls that cannot return an error.
#[track_caller]
#[inline(never)]
pub(in crate::bus) fn or_panic<T>(subscribed: Result<T, SubscribeError>) -> T {
    match subscribed {
        Ok(subscribed) => subscribed,
        Err(error) => panic!("{error}"),
    }
}

impl Options {
    #[track_caller]
    #[inline(never)]
    pub(super) fn new(core: &Arc<Core>, hears: TypeId, type_name: &'static str) -> Box<Self> {
        let mut options = Self::without_options(core, hears, type_name);
        (options.starter, options.tolerates_closed) = (Self::start_with_options, false);
        options
    }

    /// For `subscribe` and the like, which change no option and cannot return an error.
    #[track_caller]
    #[inline(never)]
    pub(super) fn without_options(
        core: &Arc<Core>,
        hears: TypeId,
        type_name: &'static str,
    ) -> Box<Self> {
        Box::new(Self {
            core: core.clone(),
            hears,
            identity: Identity {
                name: None,
                hears: type_name.into(),
                site: Location::caller(),
            },
            retry: core.config.retry(),
            dispatcher: None,
            queue: core.config.queue(),
            own_queue: false,
            handler_option: None,
            priority: 0,
            concurrency: None,
            filter: None,
            tag: None,
            keys: Vec::new(),
            role: Role::Subscriber,
            retained: None,
            tolerates_closed: true,
            starter: core.starter,
        })
    }

    #[inline(never)]
    pub(in crate::bus) fn subscribe(
        self: Box<Self>,
        form: Form,
        function: Box<dyn Function>,
    ) -> Result<Subscription, SubscribeError> {
        Ok(self.start(form, Box::new(|_| function))?.0)
    }

    pub(in crate::bus) fn start(
        self: Box<Self>,
        form: Form,
        function: MakeFunction<'_>,
    ) -> Result<Started, SubscribeError> {
        (self.starter)(self, form, function)
    }

    /// For the options of `EventBus::new`, unchanged.
    pub(in crate::bus) fn start_inline(
        self: Box<Self>,
        form: Form,
        function: MakeFunction<'_>,
    ) -> Result<Started, SubscribeError> {
        debug_assert!(matches!(form, Form::Fn | Form::FnMut) && self.filter.is_none());
        debug_assert!(self.priority == 0 && self.keys.is_empty() && self.dispatcher.is_none());
        let Self { core, hears, .. } = *self;
        let subscriber = Subscriber::new(&core.shared, self.identity, self.retry);
        let control = SubscriptionControl::new(&core, subscriber.id);
        let handler = new_handler(&core, &subscriber, hears, function(control.clone()));
        core.registry.add_inline(&Arc::new(handler), hears);
        Ok((Subscription::new(subscriber, Arc::new(control)), None))
    }

    pub(in crate::bus) fn start_with_options(
        self: Box<Self>,
        form: Form,
        function: MakeFunction<'_>,
    ) -> Result<Started, SubscribeError> {
        self.check(&form)?;
        let placement = self.place(&form)?;
        let Self {
            core, hears, role, ..
        } = *self;
        let mut retry = self.retry;
        retry.clock = if form.is_async() {
            core.config.clock
        } else {
            worker::Clock::Real
        };
        let clock = retry.clock;
        let subscriber = Subscriber::new(&core.shared, self.identity, retry);
        let control = SubscriptionControl::new(&core, subscriber.id);
        let mut function = function(control.clone());
        let replays = self.retained.is_some() && role != Role::Retainer;
        let mut replay = Replay::new(replays && placement.queues == 0, &mut function);
        if let Some(filter) = self.filter {
            function = Box::new(Filtered {
                filter,
                inner: function,
            });
        }
        let takes_arcs = form.is_async() || matches!(form, Form::Batch(_) | Form::Receiver);
        let mut handler = new_handler(&core, &subscriber, hears, function);
        (handler.priority, handler.tag) = (self.priority, self.tag);
        // An event that waits long for a newer one must not keep a whole chunk of others.
        handler.needs_arc = takes_arcs || placement.settings.keeps_latest;
        let new = NewSubscription {
            handler,
            hears,
            role,
            keys: self.keys,
            placement: &placement,
            retained: self.retained.as_ref(),
        };
        let added = core
            .registry
            .add(new, |added, events| replay.queue(added, events));
        let subscription = Subscription::new(subscriber, Arc::new(control.clone()));
        let added = match added {
            Err(SubscribeError::Closed) if self.tolerates_closed => {
                return Ok((subscription, None));
            }
            added => added?,
        };
        let draw = match (form.batches(), self.concurrency) {
            (Some(batches), _) => Draw::Batches(Batches { clock, ..batches }),
            #[cfg(feature = "tokio")]
            (_, Some(calls)) => Draw::ByKey(worker::Concurrency {
                calls,
                jobs: placement.settings.capacity,
                subscriber: added.handler.id(),
            }),
            _ => Draw::OneByOne,
        };
        if let Some(workers) = &placement.workers {
            let threads = match &form {
                Form::Local(_, threads) => threads,
                _ => &core.threads,
            };
            let mut all = make_workers(&added, &draw, &control, threads).into_iter();
            let started = all.try_for_each(|worker| workers.dispatcher.start(worker));
            started.map_err(SubscribeError::Spawn)?;
        }
        replay.finish(&core);
        Ok((subscription, Some(added.handler)))
    }

    fn check(&self, form: &Form) -> Result<(), ConfigError> {
        self.retry.validate()?;
        self.identity
            .name
            .as_deref()
            .map_or(Ok(()), config::check_name)?;
        form.batches().map_or(Ok(()), |batches| batches.check())?;
        if !form.is_async() {
            only_async("timeout", self.retry.timeout)?;
            only_async("concurrency", self.concurrency)?;
        }
        #[cfg(feature = "tokio")]
        if let Some(calls) = self.concurrency {
            worker::Concurrency::check(calls, form.needs_own_worker())?;
        }
        if matches!(form, Form::Local(..)) && self.dispatcher.is_some() {
            let problem = "`subscribe_local` runs its handler on the inbox's thread";
            return Err(ConfigError::new("dispatcher", problem));
        }
        if let (Form::Receiver, Some(key)) = (form, self.handler_option) {
            let problem = "it applies only to a handler, and a receiver has none";
            return Err(ConfigError::new(key, problem));
        }
        if matches!(form, Form::Local(..)) && self.own_queue && self.priority != 0 {
            let problem = "it orders the handlers of an inbox's shared queue, which `capacity`, \
                `overflow` and `latest_per_key` take this one out of";
            return Err(ConfigError::new("priority", problem));
        }
        if self.role == Role::Responder && self.retained.is_some() {
            let problem = "`Retained::on` would replay requests that nobody waits for any more";
            return Err(ConfigError::new("respond", problem));
        }
        let longest = self.keys.iter().map(|key| key.as_bytes().len()).max();
        if self.keys.len() > MAX_KEYS || longest > Some(MAX_KEY_BYTES) {
            let problem =
                format!("expected at most {MAX_KEYS} keys, of at most {MAX_KEY_BYTES} bytes each");
            return Err(ConfigError::new("key", problem));
        }
        Ok(())
    }

    /// The dispatcher that runs the handler, and its layout. `None` if there is no handler.
    fn dispatcher(&self, form: &Form) -> Result<Option<Dispatch>, SubscribeError> {
        let own =
            |dispatcher: Arc<dyn Dispatcher>| Some((dispatcher.clone(), (*dispatcher).layout()));
        // Call `layout` on the `Arc`: its address identifies the dispatcher, so these subscriptions share queues.
        let of_bus = || Some((self.core.dispatcher.clone(), self.core.dispatcher.layout()));
        let chosen = match form {
            Form::Receiver | Form::Retainer => return Ok(None),
            Form::Local(inbox, _) => own(inbox.clone()),
            _ => self.dispatcher.clone().and_then(own),
        };
        #[cfg(feature = "tokio")]
        if form.is_async() {
            let runtime_of = |found: &Option<(_, Layout)>| found.as_ref()?.1.runtime();
            let of_bus = of_bus();
            return match tokio::runtime::Handle::try_current() {
                _ if runtime_of(&chosen).is_some() => Ok(chosen),
                Ok(current) if runtime_of(&of_bus) != Some(current.id()) => {
                    Ok(own(Arc::new(crate::dispatch::Tokio::new(current))))
                }
                _ => runtime_of(&of_bus)
                    .map(|_| of_bus)
                    .ok_or(SubscribeError::NoRuntime),
            };
        }
        let needs_queue = self.queue.keeps_latest || form.needs_own_worker();
        Ok(match chosen.or_else(of_bus) {
            Some((_, layout)) if layout.shape == Shape::Inline && needs_queue => {
                own(Arc::new(PerHandler))
            }
            found => found,
        })
    }

    fn place(&self, form: &Form) -> Result<Placement, SubscribeError> {
        let mut settings = self.queue;
        let is_plain_fn = matches!(form, Form::Fn) && self.role == Role::Subscriber;
        if settings.overflow == Overflow::CallerRuns && (!is_plain_fn || settings.keeps_latest) {
            settings.overflow = Overflow::Block;
        }
        let Some((dispatcher, layout)) = self.dispatcher(form)? else {
            check_queue(settings.capacity, Shape::PerHandler)?;
            let is_receiver = matches!(form, Form::Receiver);
            settings.reading = Reading::Receiver;
            return Ok(Placement {
                queues: usize::from(is_receiver),
                settings,
                workers: None,
                sharing: None,
                name: if is_receiver { "receiver" } else { "retained" },
                is_awaited: false,
            });
        };
        check_queue(settings.capacity, layout.shape)?;
        settings.reading = match (self.concurrency, layout.shape) {
            _ if form.batches().is_some() => Reading::Batches,
            (Some(_), _) => Reading::ByKey,
            (None, Shape::Ring(wait)) => Reading::Ring(wait),
            (None, _) => Reading::OneByOne,
        };
        let calls = self.concurrency.unwrap_or(1);
        settings.capacity = settings.capacity.saturating_mul(calls).min(MAX_EVENTS);
        let is_alone = form.needs_own_worker() || settings.needs_key();
        let (queues, sharing) = match layout.shape {
            Shape::Inline => (0, None),
            _ if is_alone => (1, None),
            Shape::Sharded(1) if self.own_queue => (1, None),
            Shape::Sharded(shards) => {
                settings.is_shard = true;
                (
                    shards,
                    Some(Sharing::Shards(layout)).filter(|_| !self.own_queue),
                )
            }
            // Sharing a log that loses nothing cannot be told from having one's own.
            _ => {
                let takes_all = self.keys.is_empty() && self.role == Role::Subscriber;
                let sharing = Sharing::Log(layout, self.hears, form.is_async());
                (
                    1,
                    Some(sharing).filter(|_| takes_all && settings.overflow.is_all_or_none()),
                )
            }
        };
        settings.stays_large =
            self.role == Role::Responder && self.keys.is_empty() && !settings.is_shard;
        let is_awaited = !matches!(form, Form::Local(..));
        let epochs = is_awaited.then(|| self.core.epochs.clone());
        Ok(Placement {
            queues,
            settings,
            sharing: sharing.filter(|_| layout.sharing.is_some()),
            name: dispatcher.name(),
            workers: Some(Workers {
                dispatcher,
                epochs,
                inbox_thread: (!is_awaited).then(graph::inbox_thread),
            }),
            is_awaited,
        })
    }
}

fn new_handler(
    core: &Arc<Core>,
    subscriber: &Arc<Subscriber>,
    hears: TypeId,
    function: Box<dyn Function>,
) -> ErasedHandler {
    ErasedHandler {
        live_id: subscriber.id.into(),
        subscriber: subscriber.clone(),
        function,
        priority: 0,
        needs_arc: false,
        hears_dead_events: hears == TypeId::of::<DeadEvent>(),
        tag: None,
        queues: None,
        owner: Arc::downgrade(core) as _,
    }
}

/// All are made before any starts, so that a failure drops the rest, which clears up after them.
fn make_workers(
    added: &Added,
    draw: &Draw,
    control: &SubscriptionControl,
    threads: &Arc<WorkerThreads>,
) -> Vec<Worker> {
    let Added { entry, readers, .. } = added;
    let shards = entry.queues.clone().filter(|_| entry.is_on_shards());
    let make = |(index, (queue, reader)): (usize, &(_, Option<_>))| {
        let mut source = QueueSource::new(Arc::clone(queue), reader.clone());
        let name = match shards {
            Some(_) => format!("shard {index}"),
            None => entry.subscriber.name.to_string(),
        };
        let (control, shards) = (control.clone(), shards.clone());
        source.on_abandon = Some(Box::new(move || control.abandon(shards.as_ref())));
        let (shared, status) = (entry.subscriber.shared.clone(), source.status.clone());
        #[cfg(feature = "tokio")]
        if let Draw::ByKey(limits) = draw {
            status
                .max_calls
                .store(limits.calls, std::sync::atomic::Ordering::Relaxed);
        }
        let work = worker::run(source, draw.clone(), shared, status.clone());
        Worker::new(&name, status, threads, work)
    };
    readers.iter().enumerate().map(make).collect()
}
