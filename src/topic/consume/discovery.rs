//! The topics behind a subscription to a pattern.

use std::collections::HashSet;
use std::pin::Pin;
use std::sync::Arc;
use std::task::Context;
use std::time::Instant;

use super::control::{ConsumerControl, Matches};
use super::cursor::TopicCursor;
use super::failure::Failures;
use crate::event::Event;
use crate::runtime::wait::{self, Listener, Signal};
use crate::store::{Result, TopicError};
use crate::topic::broker::catalog::{Catalog, Request, Typing};
use crate::topic::names::Glob;
use crate::topic::{Codec, Pattern, Start};

/// Finds a subscription's topics as they appear.
pub(crate) struct TopicDiscovery<E> {
    catalog: Arc<Catalog>,
    glob: Glob,
    codec: Option<Arc<dyn Codec<E>>>,
    /// The topics that have been looked at.
    known: HashSet<u64>,
    opened: Listener<Arc<Signal>>,
    /// Whether the last look failed or may be out of date, and must be repeated.
    behind: bool,
    /// When to ask the store for topics that other processes have made.
    rescan: Option<Instant>,
    timer: wait::Sleep,
}

impl<E: Event> TopicDiscovery<E> {
    /// With a cursor for each topic that matches now.
    pub(crate) fn open(
        pattern: &Pattern<E>,
        group: Option<&str>,
        start: Start,
    ) -> Result<(Self, Vec<TopicCursor<E>>)> {
        let (catalog, glob) = (pattern.broker.catalog(), Glob::new(&pattern.pattern)?);
        catalog.check_codec(glob.as_str(), pattern.codec.as_ref())?;
        if let Start::At(_) = start {
            return Err(TopicError::invalid(
                "start",
                "a pattern has many topics, and a position is in one",
            ));
        }
        let mut watch = Self {
            catalog: catalog.clone(),
            glob,
            codec: pattern.codec.clone(),
            known: HashSet::new(),
            opened: Listener::new(catalog.opened.clone()),
            behind: false,
            rescan: None,
            timer: wait::sleep_until(None),
        };
        let mut cursors = Vec::new();
        for name in watch.scan()? {
            cursors.extend(watch.cursor(&name, group, start)?);
        }
        Ok((watch, cursors))
    }

    pub(crate) fn matches(&self) -> Matches {
        let (catalog, glob) = (Arc::downgrade(&self.catalog), self.glob.clone());
        Box::new(move || {
            let mut topics = catalog.upgrade()?.entries();
            topics.retain(|topic| glob.matches(&topic.name));
            Some(topics)
        })
    }

    /// Has the next `refresh` look, since a topic can be published to before it is announced.
    pub(crate) fn look_again(&mut self) {
        self.behind = true;
    }

    /// Adds a cursor for each topic that has appeared, from its first record.
    pub(crate) fn refresh(
        &mut self,
        control: &ConsumerControl,
        failures: &Failures<E>,
        cursors: &mut Vec<TopicCursor<E>>,
    ) -> Result<()> {
        let due = self.rescan.is_some_and(|due| Instant::now() >= due);
        if !(due || self.behind || self.opened.is_ready()) {
            return Ok(());
        }
        (self.opened, self.behind) = (Listener::new(self.catalog.opened.clone()), true);
        let names = if due {
            self.scan()?
        } else {
            let new = self
                .catalog
                .entries()
                .into_iter()
                .filter(|topic| !self.known.contains(&topic.id));
            new.map(|topic| topic.name.to_string()).collect()
        };
        for name in names {
            match self.cursor(&name, control.group.as_deref(), Start::Earliest) {
                Ok(None) => {}
                Ok(Some(cursor)) => {
                    control.add_topic(cursor.progress.clone());
                    cursors.push(cursor);
                }
                Err(error @ TopicError::Unavailable { .. }) => return Err(error),
                // One topic that cannot be read is no reason to stop reading the others.
                Err(error) => failures.store_failed(error),
            }
        }
        self.behind = false;
        Ok(())
    }

    /// Whether it is time to `refresh`. If not, the task is woken when it is.
    pub(crate) fn poll_changed(&mut self, cx: &mut Context<'_>) -> bool {
        Pin::new(&mut self.opened).poll(cx).is_ready()
            || Pin::new(&mut self.timer).poll(cx).is_ready()
    }

    fn scan(&mut self) -> Result<Vec<String>> {
        let names = self.catalog.names()?;
        self.rescan = self.catalog.rescan().and_then(wait::deadline);
        self.timer = wait::sleep_until(self.rescan);
        Ok(names)
    }

    fn cursor(
        &mut self,
        name: &str,
        group: Option<&str>,
        start: Start,
    ) -> Result<Option<TopicCursor<E>>> {
        if !self.glob.matches(name) {
            return Ok(None);
        }
        let request = Request {
            codec: self.codec.as_ref(),
            create: None,
            partitions: None,
            typing: Typing::Guess,
        };
        let cursor = self.catalog.open(name, request).and_then(|log| {
            if self.known.contains(&log.entry.id) {
                return Ok(None);
            }
            let cursor = TopicCursor::open(&self.catalog, &log, group, start);
            if !matches!(cursor, Err(TopicError::Unavailable { .. })) {
                self.known.insert(log.entry.id);
            }
            cursor.map(Some)
        });
        match cursor {
            Err(TopicError::WrongType { topic, .. } | TopicError::UnknownTopic { topic })
                if topic == name =>
            {
                Ok(None)
            }
            cursor => cursor,
        }
    }
}
