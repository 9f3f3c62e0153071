//! The two rules that keep an event from going round.
//!
//! A forwarded record carries its *route*: the mark of each bus that its event has been on. A feed
//! passes over a record that has its own bus's mark. And a feed publishes to all but the forwarders
//! that carry the *tag* of the topic that the record came from.

use std::hash::{BuildHasher, RandomState};
use std::num::NonZeroU64;
use std::sync::LazyLock;

use crate::bus::EventBus;
use crate::runtime::sync::HAS_THREADS;
use crate::store::Headers;

/// The header with the mark of the bus that a record was forwarded from.
pub(super) const LAST_BUS: &str = "bridge.bus";
/// The header with the marks of the buses before that, with commas between.
const EARLIER_BUSES: &str = "bridge.via";
const MAX_BUSES: usize = 64;

/// What the forwarders to a topic carry. A feed can work it out before any of them subscribes.
pub(super) fn tag(broker: u64, topic: &str) -> NonZeroU64 {
    static KEYS: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    NonZeroU64::MIN | KEYS.hash_one((broker, topic))
}

/// No other bus has this mark, in another process or after a restart.
pub(super) fn mark(bus: &EventBus) -> String {
    static PROCESS: LazyLock<u64> =
        LazyLock::new(|| RandomState::new().hash_one(HAS_THREADS.then(std::process::id)));
    format!("{:016x}-{:x}", *PROCESS, bus.core().shared.id)
}

/// The route of a record, or `None` if the bus with this `mark` is on it.
pub(super) fn route_to(mark: &str, headers: &Headers) -> Option<String> {
    let parts = [EARLIER_BUSES, LAST_BUS].map(|name| headers.get_str(name));
    let route = parts.into_iter().flatten().collect::<Vec<_>>().join(",");
    route.split(',').all(|bus| bus != mark).then_some(route)
}

/// The headers that pass an event's route on, beside [`LAST_BUS`].
pub(super) fn headers(route: &str) -> anyhow::Result<Headers> {
    if route.is_empty() {
        return Ok(Headers::new());
    }
    anyhow::ensure!(
        route.split(',').count() < MAX_BUSES,
        "the event has been forwarded from {MAX_BUSES} buses; look for a cycle"
    );
    Ok(Headers::new().with(EARLIER_BUSES, route))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_route_grows_by_each_bus_up_to_its_limit() {
        let mut route = String::new();
        for bus in 0..MAX_BUSES {
            let headers = headers(&route).unwrap().with(LAST_BUS, bus.to_string());
            assert_eq!(route_to("0", &headers), None);
            route = route_to("new", &headers).unwrap();
        }
        assert!(headers(&route).unwrap_err().to_string().contains("cycle"));
    }
}
