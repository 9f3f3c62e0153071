//! From a bus into a topic, by a forwarder, and from a topic into a bus, by a feed.

mod echo;
mod feed;
mod forwarder;
