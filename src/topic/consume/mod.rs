//! Reading a topic: subscriptions, patterns and readers.

pub(super) mod consumer;
pub(super) mod control;
pub(super) mod cursor;
pub(super) mod dead_letters;
pub(super) mod discovery;
pub(super) mod failure;
pub(super) mod offsets;
mod pace;
pub(super) mod pattern;
pub(super) mod policy;
pub(super) mod reader;
mod reader_state;
mod retry;
pub(super) mod runner;
mod source;
