//! Reading a topic: subscriptions, patterns and readers.

pub(super) mod consumer;
pub(super) mod dead_letters;
pub(super) mod failure;
pub(super) mod feed;
pub(super) mod finder;
pub(super) mod link;
pub(super) mod pace;
pub(super) mod pattern;
pub(super) mod policy;
pub(super) mod reader;
pub(super) mod runner;
