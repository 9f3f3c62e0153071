//! A route's handler list, in the form that a publish needs. It is never changed, only replaced.

use std::any::TypeId;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::Roll;
use crate::event::{DeadEvent, Event, Kind};
use crate::queue::Target;
use crate::runtime::lease::Leased;
use crate::runtime::wait::Hold;
use crate::worker::{Member, Phase, ThreadState};

/// One concrete event type on one bus.
pub(in crate::bus) struct Route {
    pub(in crate::bus) kind: &'static Kind,
    /// `None` when stale. The next publish makes it again, so many changes in a row cost one copy.
    pub(in crate::bus) plan: Leased<Plan, ThreadState>,
    pub(in crate::bus) logged_as_dead: AtomicBool,
}

pub(in crate::bus) struct Plan {
    pub(in crate::bus) path: Path,
    pub(in crate::bus) inline: Arc<[Member]>,
    pub(in crate::bus) targets: Box<[Target]>,
    /// Whether the key chooses between lanes.
    pub(in crate::bus) keyed: bool,
    /// False if these are dead events.
    pub(in crate::bus) heard: bool,
    /// Whether the event must go in an `Arc`.
    pub(in crate::bus) shares: bool,
    /// Whether the publisher may have to run user code.
    pub(in crate::bus) may_run_inline: bool,
    pub(in crate::bus) phase: Phase,
    /// Shutdown waits for this, and so for every publish that began before it.
    _open: Option<Hold>,
}

/// The shortest way that serves a plan.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::bus) enum Path {
    OnlyInline,
    OneTarget,
    TwoTargets,
    General,
}

impl Roll {
    pub(super) fn plan(&mut self, kind: &'static Kind) -> Plan {
        let is_tap = |id| id == TypeId::of::<dyn Event>();
        let has_members = |id| {
            self.interests
                .get(&id)
                .is_some_and(|interest| !interest.places.is_empty())
        };
        let heard = kind.heard_as().any(|id| !is_tap(id) && has_members(id));
        let dead = Some(TypeId::of::<DeadEvent>()).filter(|&dead| !heard && dead != kind.id());

        let (mut groups, mut shares) = (BTreeMap::new(), !heard);
        for id in kind.heard_as().chain(dead) {
            let interest = self.interests.entry(id).or_default();
            interest.routes.insert(kind.id());
            for (&group_id, place) in &interest.places {
                let (_, members) = groups
                    .entry(group_id)
                    .or_insert_with(|| (place.group.clone(), Vec::new()));
                // One member of a shared lane speaks for all, which keeps this O(1) in their number.
                let needed = if place.group.needs_members() {
                    usize::MAX
                } else {
                    1
                };
                for (&rank, member) in place.members.iter().take(needed) {
                    shares |= member.shares;
                    members.push((rank, member.clone()));
                }
            }
        }

        let (mut inline, mut targets) = (Arc::default(), Vec::new());
        for (group, mut members) in groups.into_values() {
            members.sort_by_key(|(rank, _)| *rank);
            let members: Arc<[_]> = members.into_iter().map(|(_, member)| member).collect();
            match group.lanes.is_empty() {
                true => inline = members,
                false => targets.push(group.target(members)),
            }
        }
        let path = match (inline.len(), targets.len()) {
            _ if !heard || self.phase != Phase::Open => Path::General,
            (_, 0) => Path::OnlyInline,
            (0, 1) => Path::OneTarget,
            (0, 2) if !shares => Path::TwoTargets,
            _ => Path::General,
        };
        Plan {
            path,
            keyed: targets.iter().any(|target| target.stops.len() > 1),
            may_run_inline: !heard
                || !inline.is_empty()
                || targets.iter().any(|target| target.callees.is_some()),
            inline,
            targets: targets.into(),
            heard,
            shares,
            phase: self.phase,
            _open: self.open.clone(),
        }
    }
}
