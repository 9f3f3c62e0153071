//! How far each group is behind, as metrics. A group that has no member is the one to watch.

use std::collections::BTreeSet;

use super::catalog::Catalog;
use crate::runtime::sync::Mutex;
use crate::store::TopicError;

/// The topic and group of each gauge that has been set.
#[derive(Default)]
pub(crate) struct LagGauges(Mutex<BTreeSet<(String, String)>>);

impl Catalog {
    pub(crate) fn record_lag(&self) {
        // As in the broker's other metrics, where an exporter would take it for an escape.
        let broker = self.state.shared.name.replace('\\', "/");
        let set = |(topic, group): (String, String), records: u64| {
            metrics::gauge!("typebus_group_lag", "bus" => broker.clone(), "topic" => topic, "group" => group)
                .set(records as f64);
        };
        let mut current = BTreeSet::new();
        for topic in self.entries() {
            // A cluster's list of groups takes a request for each of them, whoever it belongs to.
            let groups = match self.is_remote() {
                true => topic.joined_groups.lock().iter().cloned().collect(),
                false => topic.log.groups().unwrap_or_default(),
            };
            for group in groups {
                match topic.lag(&group) {
                    Ok(lag) => {
                        let gauge = (topic.name.to_string(), group);
                        set(gauge.clone(), lag.iter().map(|lag| lag.records).sum());
                        current.insert(gauge);
                    }
                    Err(TopicError::UnknownGroup { .. } | TopicError::UnknownTopic { .. }) => {}
                    Err(error) => {
                        let (topic, text) = (&*topic.name, error.to_string());
                        tracing::warn!(target: "typebus", topic, group, error = ?text, "a group's lag could not be read");
                        current.insert((topic.to_owned(), group));
                        if let TopicError::Unavailable { .. } = error {
                            // Each further group would wait out the same timeout.
                            return self.lag_gauges.0.lock().extend(current);
                        }
                    }
                }
            }
        }
        let before = std::mem::replace(&mut *self.lag_gauges.0.lock(), current.clone());
        for deleted in before.difference(&current) {
            set(deleted.clone(), 0);
        }
    }
}
