//! Seeing who has subscribed, as a list and as a diagram.

use std::any::TypeId;
use std::collections::HashMap;
use std::fmt::Write;
use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

use crate::bus::core::Core;
use crate::bus::routing::Entry;
use crate::worker::SubscriptionStats;

/// One subscriber at one moment, from [`EventBus::subscribers`](crate::EventBus::subscribers).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SubscriberInfo {
    /// The name that it was given, or else the file and line that subscribed.
    pub name: String,
    /// The type that it subscribed to.
    pub event_type: String,
    /// Its dispatcher's name, or `receiver`, `inbox` or `retained`.
    pub dispatcher: &'static str,
    /// Where in the source it subscribed.
    pub location: &'static Location<'static>,
    /// Its queue's depth, and its failures and drops.
    pub stats: SubscriptionStats,
    /// How long its oldest current call has run, to within a few milliseconds; `None` if it is idle.
    ///
    /// It counts from when the thread took up the event, so it includes retries, and handlers that
    /// ran before it on that thread for the same event. A call that began in a burst of more than 16
    /// events within those milliseconds counts from the first time that it is looked at.
    pub running_for: Option<Duration>,
}

impl Core {
    pub(in crate::bus) fn survey(&self) -> Vec<(Arc<Entry>, SubscriberInfo)> {
        let (entries, groups) = (self.registry.entries(), self.registry.groups());
        let mut on_shards = HashMap::<u64, u64>::new();
        let queues = groups.iter().flat_map(|queues| queues.iter());
        for (list, events) in queues.flat_map(|queue| queue.ops().unfinished_by_list()) {
            list.iter()
                .for_each(|handler| *on_shards.entry(handler.id()).or_default() += events);
        }
        let statuses = self.registry.statuses();
        let mut running = HashMap::<u64, Duration>::new();
        for (id, time) in statuses
            .iter()
            .filter_map(|status| status.activity.current())
            .chain(self.shared.inline_calls())
        {
            let longest = running.entry(id).or_default();
            *longest = time.max(*longest);
        }
        let describe = |entry: Arc<Entry>| {
            let subscriber = &entry.subscriber;
            let queued = entry.own_backlog() + on_shards.get(&subscriber.id).unwrap_or(&0);
            let info = SubscriberInfo {
                name: subscriber.name.to_string(),
                event_type: subscriber.hears.to_string(),
                dispatcher: entry.dispatcher,
                location: subscriber.site,
                stats: subscriber.stats(queued),
                running_for: running.get(&subscriber.id).copied(),
            };
            (entry, info)
        };
        entries.into_iter().map(describe).collect()
    }

    pub(in crate::bus) fn subscribers(&self) -> Vec<SubscriberInfo> {
        self.survey().into_iter().map(|(_, info)| info).collect()
    }

    #[cfg(feature = "metrics")]
    pub(in crate::bus) fn record_metrics(&self) {
        self.shared.record_metrics(|| self.shared.stats());
        for (entry, info) in self.survey() {
            entry.subscriber.record_metrics(info.stats.queued);
        }
    }

    pub(in crate::bus) fn diagram(&self) -> String {
        let mut chart = Chart {
            text: "flowchart LR\n".into(),
            types: HashMap::new(),
        };
        for (number, (entry, info)) in self.survey().into_iter().enumerate() {
            let from = chart.event_type(entry.hears, &info.event_type);
            let (name, dispatcher) = (Plain(&info.name), Plain(info.dispatcher));
            let SubscriptionStats {
                queued,
                failed,
                dropped,
                ..
            } = info.stats;
            let state = format_args!("queued {queued}, failed {failed}, dropped {dropped}");
            let _ = writeln!(
                chart.text,
                "    e{from} -->|\"{dispatcher}\"| s{number}[\"{name}<br/>{state}\"]"
            );
        }
        let mut kinds = self.registry.kinds();
        kinds.sort_by_key(|kind| kind.name());
        for kind in kinds {
            let from = chart.event_type(kind.id(), kind.name());
            for to in kind
                .heard_as()
                .skip(1)
                .filter_map(|id| chart.types.get(&id))
            {
                let _ = writeln!(chart.text, "    e{from} -.-> e{to}");
            }
        }
        chart.text
    }
}

struct Chart {
    text: String,
    types: HashMap<TypeId, usize>,
}

impl Chart {
    /// The number of the type's node, which is drawn the first time.
    fn event_type(&mut self, id: TypeId, name: &str) -> usize {
        let next = self.types.len();
        *self.types.entry(id).or_insert_with(|| {
            let _ = writeln!(self.text, "    e{next}([\"{}\"])", Plain(name));
            next
        })
    }
}

/// Text that Mermaid shows as it is. Even spaces are encoded, as it finds keywords inside quotes.
struct Plain<'a>(&'a str);

impl std::fmt::Display for Plain<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.chars().try_for_each(|c| match c {
            _ if c.is_alphanumeric() || matches!(c, '.' | '/') => f.write_char(c),
            _ if c.is_control() => f.write_str("#32;"),
            _ => write!(f, "#{};", u32::from(c)),
        })
    }
}
