//! The opt-in threads that look at the bus from time to time: for alerts, and for metrics.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use super::SubscriberInfo;
use crate::bus::core::Core;
use crate::config::ConfigError;
use crate::dispatch::{Dispatcher, PerHandler, Worker};
use crate::runtime::time::Instant;
use crate::runtime::{unwind, wait};
use crate::worker::WorkerStatus;

/// A subscriber that has been in trouble for [`alert_after`](crate::BusConfig::alert_after).
///
/// There is one alert for each spell of trouble.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Alert {
    /// What the trouble is.
    pub kind: AlertKind,
    /// How long it has lasted.
    pub lasted: Duration,
    /// The subscriber, as it is now.
    pub subscriber: SubscriberInfo,
}

/// What an [`Alert`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AlertKind {
    /// One call of the handler is still running.
    SlowHandler,
    /// The queue has stayed above [`alert_queue_above`](crate::BusConfig::alert_queue_above).
    LongQueue,
}

type AlertHook = Box<dyn Fn(&Alert) + Send + Sync>;

#[derive(Default)]
pub(in crate::bus) struct Watch {
    pub(in crate::bus) on_alert: Option<AlertHook>,
    #[cfg(feature = "metrics")]
    pub(in crate::bus) metrics_every: Option<Duration>,
}

impl Watch {
    pub(in crate::bus) fn start(self, core: &Arc<Core>) -> Result<(), ConfigError> {
        #[cfg(feature = "metrics")]
        if let Some(period) = self.metrics_every {
            crate::bus::config::check_period("metrics_every", period)?;
            repeat(core, "metrics_every", period, Core::record_metrics)?;
        }
        match core.config.alert_after {
            Some(after) => {
                let mut alerts = Alerts {
                    after,
                    hook: self.on_alert,
                    spells: HashMap::new(),
                };
                repeat(core, "alert_after", after / 4, move |core| {
                    alerts.look(core)
                })
            }
            None if self.on_alert.is_some() => Err(ConfigError::new(
                "alert_after",
                "`on_alert` needs it to be set",
            )),
            None => Ok(()),
        }
    }
}

/// Has a thread `look` at every `period`, and once more when the bus has closed.
fn repeat(
    core: &Arc<Core>,
    key: &str,
    period: Duration,
    mut look: impl FnMut(&Core) + Send + 'static,
) -> Result<(), ConfigError> {
    let watched = core.clone();
    let job = async move {
        let mut closed = false;
        while !closed {
            closed = wait::until(wait::deadline(period), watched.registry.closed.opened())
                .await
                .is_some();
            watched
                .shared
                .inside(|| unwind::contain("watching the bus", || look(&watched)));
        }
        watched.shared.discard([look]);
    };
    let started = PerHandler.start(Worker::new(
        "watch",
        WorkerStatus::new(),
        &core.threads,
        job,
    ));
    started.map_err(|error| ConfigError::new(key, format!("its thread cannot start: {error}")))
}

struct Alerts {
    after: Duration,
    hook: Option<AlertHook>,
    spells: HashMap<(u64, AlertKind), Spell>,
}

#[derive(Clone, Copy)]
struct Spell {
    since: Instant,
    reported: bool,
}

impl Alerts {
    fn look(&mut self, core: &Core) {
        let long = core
            .config
            .alert_queue_above
            .unwrap_or(core.config.capacity / 2) as u64;
        let (now, earlier) = (Instant::now(), std::mem::take(&mut self.spells));
        for (entry, subscriber) in core.survey() {
            let slow = subscriber
                .running_for
                .filter(|&running| running >= self.after);
            let troubles = [
                slow.map(|running| (AlertKind::SlowHandler, Some(running))),
                (subscriber.stats.queued > long).then_some((AlertKind::LongQueue, None)),
            ];
            for (kind, lasted) in troubles.into_iter().flatten() {
                let key = (entry.subscriber.id, kind);
                let mut spell = earlier.get(&key).copied().unwrap_or(Spell {
                    since: now,
                    reported: false,
                });
                let lasted = lasted.unwrap_or(now - spell.since);
                if lasted >= self.after && !std::mem::replace(&mut spell.reported, true) {
                    self.raise(&Alert {
                        kind,
                        lasted,
                        subscriber: subscriber.clone(),
                    });
                }
                self.spells.insert(key, spell);
            }
        }
    }

    fn raise(&self, alert: &Alert) {
        let Alert {
            kind,
            lasted,
            subscriber: SubscriberInfo { name, stats, .. },
        } = alert;
        tracing::warn!(target: "typebus", subscriber = ?name, ?kind, ?lasted, queued = stats.queued, "a subscriber is falling behind");
        if let Some(hook) = &self.hook {
            unwind::contain("the alert hook", || hook(alert));
        }
    }
}
