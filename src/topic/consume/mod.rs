//! Reading a topic: subscriptions, patterns and readers.

pub(super) mod consumer;
pub(super) mod control;
pub(super) mod cursor;
mod cursors;
pub(super) mod dead_letters;
pub(super) mod discovery;
pub(super) mod failure;
mod job;
pub(super) mod offsets;
pub(super) mod pattern;
pub(super) mod policy;
pub(super) mod reader;
mod reader_state;
pub(super) mod relay;
mod review;
mod runner;
mod window;
