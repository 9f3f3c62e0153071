//! Lists a topic's groups, all of them or none.
//!
//! The client asks every broker and merges the answers, but keeps only the last one's error. So a
//! broker that is down, or still loading its groups, looks like one that has none. And one that has
//! just taken over lists only the groups below its high watermark, which can lack the newest.
//! Asking for one group's offsets waits for both, so each partition of the offsets topic is asked
//! about a group before the list is trusted.

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::time::Instant;

use rdkafka::consumer::Consumer;

use super::cluster::OFFSETS_TOPIC;
use super::log::KafkaLog;
use crate::store::{Result, TopicError};

/// How many clients ask at once.
const AT_ONCE: usize = 16;

/// The groups that have offsets in the topic.
pub(super) fn groups_of(log: &KafkaLog) -> Result<Vec<String>> {
    let (deadline, mut groups) = (log.cluster.deadline(), Vec::new());
    let all = Vec::from_iter(all_groups(log, deadline)?);
    for_each_commits(log, &all, deadline, |group, commits| {
        if commits?.iter().any(Option::is_some) {
            groups.push(group.to_owned());
        }
        Ok(ControlFlow::Continue(()))
    })?;
    Ok(groups)
}

/// Every group that this user may describe.
fn all_groups(log: &KafkaLog, deadline: Instant) -> Result<BTreeSet<String>> {
    let cluster = &*log.cluster;
    let list = || -> Result<Vec<String>> {
        let fetch = |timeout| cluster.query_client.fetch_group_list(None, timeout);
        let all = cluster.ask("list groups", deadline, fetch)?;
        Ok(all
            .groups()
            .iter()
            .map(|group| group.name().into())
            .collect())
    };
    let (mut groups, mut leaders) = (BTreeSet::new(), coordinators(log, deadline)?);
    loop {
        // Listing before the wait as well finds the groups of a broker that fails during it.
        groups.extend(list()?);
        await_loaded(log, leaders.len(), deadline)?;
        groups.extend(list()?);
        let before = std::mem::replace(&mut leaders, coordinators(log, deadline)?);
        if before == leaders {
            return Ok(groups);
        }
    }
}

/// The leader of each partition of the offsets topic. Empty if the user may not describe that.
fn coordinators(log: &KafkaLog, deadline: Instant) -> Result<Vec<i32>> {
    let cluster = &*log.cluster;
    let fetch = |timeout| {
        cluster
            .query_client
            .fetch_metadata(Some(OFFSETS_TOPIC), timeout)
    };
    let metadata = cluster.ask("find the groups' coordinators", deadline, fetch)?;
    let partitions = metadata
        .topics()
        .iter()
        .flat_map(|topic| topic.partitions());
    let mut leaders: Vec<_> = partitions.map(|p| (p.id(), p.leader())).collect();
    leaders.sort_unstable();
    Ok(leaders.into_iter().map(|(_, leader)| leader).collect())
}

/// Waits until each of the offsets topic's `count` partitions is served, up to its end.
fn await_loaded(log: &KafkaLog, count: usize, deadline: Instant) -> Result<()> {
    let group_in = |partition| {
        let mut names = (0u64..).map(|number| format!("typebus-{number}"));
        names.find(|name| partition_of(name, count) == Some(partition))
    };
    let groups: Vec<_> = (0..count).filter_map(group_in).collect();
    for_each_commits(log, &groups, deadline, |_, commits| match commits {
        Ok(_) => Ok(ControlFlow::Continue(())),
        Err(error @ (TopicError::Unavailable { .. } | TopicError::UnknownTopic { .. })) => {
            Err(error)
        }
        // Any other error is a refusal, and a user with few rights cannot expect every group.
        // A refusal takes a timeout to show, so the first one ends the asking.
        Err(_) => Ok(ControlFlow::Break(())),
    })
}

/// Each group needs a client of its own. Connecting takes most of the time, so many do so at once.
fn for_each_commits(
    log: &KafkaLog,
    groups: &[String],
    deadline: Instant,
    mut visit: impl FnMut(&str, Result<Vec<Option<u64>>>) -> Result<ControlFlow<()>>,
) -> Result<()> {
    for some in groups.chunks(AT_ONCE) {
        let clients = some.iter().map(|group| log.offset_client(group));
        for (group, client) in some.iter().zip(clients.collect::<Result<Vec<_>>>()?) {
            if visit(group, log.commits(&client, deadline))?.is_break() {
                return Ok(());
            }
        }
    }
    Ok(())
}

/// Where Kafka keeps a group among `count` partitions: by the hash that Java gives its name.
fn partition_of(group: &str, count: usize) -> Option<usize> {
    let step = |hash: i32, unit: u16| hash.wrapping_mul(31).wrapping_add(unit.into());
    let hash = group.encode_utf16().fold(0, step);
    (hash.checked_abs().unwrap_or(0) as usize).checked_rem(count)
}
