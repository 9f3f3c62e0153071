//! Finding a topic, or making it.
//!
//! Brokers hear of a change one by one, so for a moment some still show a topic that has been
//! deleted. Only the controller knows for certain, and the way to ask it is to try to make the topic.

use std::time::Instant;

use super::admin::Admin;
use super::cluster::{Cluster, Description, NOT_FOUND, PROPAGATION};
use super::settings::check_supported;
use crate::store::{Result, Settings, TopicError};

/// When a topic that exists was made.
pub(super) enum Created<'a> {
    Earlier,
    /// Just now, by a process that raced with us.
    ByAnother,
    ByUs(&'a Settings),
}

/// Whose word is enough that a topic exists with the partitions that were asked for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Trust {
    /// For the first opening, so that a program's start needs no admin client for each topic.
    AnyBroker,
    /// For a topic that is open already, and so is probably asked for because it was deleted.
    Controller,
}

pub(super) fn find_or_create<'a>(
    cluster: &Cluster,
    name: &str,
    create: Option<&'a Settings>,
    trust: Trust,
    deadline: Instant,
) -> Result<(Description, Created<'a>)> {
    let retention = create.and_then(|settings| settings.retention);
    retention.map_or(Ok(()), check_supported)?;
    let look = |timeout| cluster.describe(name, timeout);
    let shown = cluster.ask(&format!("open {name:?}"), deadline, look)?;
    let Some(settings) = create else {
        let found = shown.ok_or_else(|| TopicError::unknown_topic(name))?;
        return Ok((found, Created::Earlier));
    };

    let last_id = cluster.poll_events().topic_id(name);
    let make = |deadline| Admin::new(cluster, deadline)?.create(name, settings);
    let is_ours = match shown {
        None => make(deadline)?,
        Some(found) => {
            let is_trusted = trust == Trust::AnyBroker && found.partitions == settings.partitions;
            // A user who may not create it, or cannot reach the controller, has only the broker's word.
            if is_trusted || !make(deadline.min(Instant::now() + PROPAGATION)).unwrap_or(false) {
                return Ok((found, Created::Earlier));
            }
            true
        }
    };
    if is_ours {
        cluster.note_deleted(last_id);
    }

    // Another count is that of a deleted topic whose id we never saw, unless it lasts.
    let believe_at = Instant::now() + PROPAGATION;
    let is_new = |found: &Description| {
        !is_ours || found.partitions == settings.partitions || Instant::now() >= believe_at
    };
    let look = |timeout| look(timeout)?.filter(is_new).ok_or(NOT_FOUND);
    let found = cluster.ask(&format!("find the new {name:?}"), deadline, look)?;
    Ok(match is_ours {
        true => (found, Created::ByUs(settings)),
        false => (found, Created::ByAnother),
    })
}
