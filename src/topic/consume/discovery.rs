//! The topics behind a subscription to a pattern.

use std::collections::{HashSet, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::pin::Pin;
use std::sync::Arc;
use std::task::Context;
use std::time::Duration;

use super::control::Matches;
use super::cursor::TopicCursor;
use crate::event::Event;
use crate::runtime::time::Instant;
use crate::runtime::wait::{self, Listener, Signal};
use crate::store::{Result, TopicError};
use crate::topic::broker::catalog::{Catalog, Request, Typing};
use crate::topic::log::TypedLog;
use crate::topic::names::{self, Glob};
use crate::topic::{Codec, Pattern, Start};

/// How long the other topics are read before one that was unavailable is tried again.
const RETRY: Duration = Duration::from_millis(250);

/// Finds a subscription's topics as they appear.
pub(crate) struct TopicDiscovery<E> {
    catalog: Arc<Catalog>,
    glob: Glob,
    codec: Option<Arc<dyn Codec<E>>>,
    group: Option<String>,
    /// The ids of the topics that have a cursor, or cannot have one.
    known: HashSet<u64>,
    /// The id of the catalog's newest topic at the last look.
    newest: u64,
    /// Names that match, and may need a cursor.
    found: VecDeque<String>,
    opened: Listener<Arc<Signal>>,
    must_look: bool,
    /// When to ask the store for topics that other processes have made.
    rescan: Option<Instant>,
    /// When to go on with `found`, after a failure that may pass.
    retry: Option<Instant>,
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
        let mut this = Self {
            catalog: catalog.clone(),
            glob,
            codec: pattern.codec.clone(),
            group: group.map(str::to_owned),
            known: HashSet::new(),
            newest: 0,
            found: VecDeque::new(),
            opened: Listener::new(catalog.opened.clone()),
            must_look: false,
            rescan: None,
            retry: None,
            timer: wait::sleep_until(None),
        };
        this.scan()?;
        let mut logs = Vec::new();
        while let Some(name) = this.found.pop_front() {
            logs.extend(this.log(&name)?);
        }

        let group_at_latest = group.filter(|_| start == Start::Latest);
        let start = match group_at_latest {
            Some(group) if this.has_started(group, &logs)? => Start::Earliest,
            _ => start,
        };
        let mut cursors = Vec::new();
        for log in &logs {
            cursors.extend(this.cursor(log, start)?);
        }
        if let Some(group) = group_at_latest {
            this.note_start(group);
        }
        if group.is_some() && cursors.len() > 1 {
            // Members that each stay for a few records must not all begin with the same topic.
            let first = RandomState::new().hash_one(()) as usize % cursors.len();
            cursors.rotate_left(first);
        }
        Ok((this, cursors))
    }

    /// Whether the group has read this pattern before. If so, a topic in which it has no commit was
    /// made since then, and all of that topic's records are owed to it.
    fn has_started(&self, group: &str, logs: &[TypedLog<E>]) -> Result<bool> {
        match self.catalog.entry(&names::start_marker(group, &self.glob)) {
            Ok(_) => return Ok(true),
            Err(error @ TopicError::Unavailable { .. }) => return Err(error),
            Err(_) => {}
        }
        // The store may have refused the marker, or an earlier release began the group.
        for log in logs {
            match log.entry.log.committed(group) {
                Ok(commits) if commits.iter().any(Option::is_some) => return Ok(true),
                Ok(_) | Err(TopicError::UnknownTopic { .. }) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(false)
    }

    /// Commits alone would leave no trace while no topic matches, so an empty topic marks the start.
    fn note_start(&self, group: &str) {
        let marker = names::start_marker(group, &self.glob);
        if let Err(error) = self.catalog.create_marker(&marker) {
            let (pattern, error) = (self.glob.as_str(), error.to_string());
            tracing::warn!(target: "typebus", group, pattern, marker, ?error, "the group's start could not be stored: if it restarts with no commit in any topic, it starts at the latest again");
        }
    }

    pub(crate) fn matches(&self) -> Matches {
        let (catalog, glob) = (Arc::downgrade(&self.catalog), self.glob.clone());
        Box::new(move || {
            let mut topics = catalog.upgrade()?.entries();
            topics.retain(|topic| glob.matches(&topic.name));
            Some(topics)
        })
    }

    pub(crate) fn look_again(&mut self) {
        self.must_look = true;
    }

    /// Has a deleted topic found again. On Kafka one that is made again keeps its entry.
    pub(crate) fn forget(&mut self, topic: u64) {
        self.known.remove(&topic);
    }

    /// How many matching topics have yet to be opened.
    pub(crate) fn unopened(&self) -> u64 {
        self.found.len() as u64
    }

    /// Whether it is time to `look`, and then to `open_next`.
    pub(crate) fn is_due(&self) -> bool {
        self.must_look || self.opened.is_ready() || has_come(self.rescan) || self.may_open()
    }

    fn may_open(&self) -> bool {
        !self.found.is_empty() && (self.retry.is_none() || has_come(self.retry))
    }

    /// As `is_due`. If it is not, the task is woken when it is.
    pub(crate) fn poll_due(&mut self, cx: &mut Context<'_>) -> bool {
        let retry = self.retry.filter(|_| !self.found.is_empty());
        self.timer = wait::sleep_until(self.rescan.into_iter().chain(retry).min());
        Pin::new(&mut self.opened).poll(cx).is_ready()
            || Pin::new(&mut self.timer).poll(cx).is_ready()
            || self.is_due()
    }

    /// Notes the names that have appeared.
    pub(crate) fn look(&mut self) -> Result<()> {
        (self.opened, self.must_look) = (Listener::new(self.catalog.opened.clone()), false);
        for topic in self.catalog.entries_after(self.newest) {
            self.newest = topic.id;
            if self.glob.matches(&topic.name) && !self.known.contains(&topic.id) {
                self.found.push_back(topic.name.to_string());
            }
        }
        if has_come(self.rescan) {
            self.scan()?;
        }
        Ok(())
    }

    fn scan(&mut self) -> Result<()> {
        let names = self.catalog.names();
        self.rescan = self.catalog.rescan().and_then(wait::deadline);
        let waiting: HashSet<_> = self.found.iter().cloned().collect();
        let is_new = |name: &String| self.glob.matches(name) && !waiting.contains(name);
        self.found.extend(names?.into_iter().filter(is_new));
        Ok(())
    }

    /// A cursor at the first record of the next new topic. An error is about that topic alone.
    pub(crate) fn open_next(&mut self) -> Option<Result<TopicCursor<E>>> {
        while self.may_open() {
            let name = self.found.pop_front()?;
            let opened = self.log(&name).and_then(|log| match log {
                Some(log) => self.cursor(&log, Start::Earliest),
                None => Ok(None),
            });
            if let Err(TopicError::Unavailable { .. }) = opened {
                self.found.push_back(name);
                self.retry = wait::deadline(RETRY);
            }
            if let Some(opened) = opened.transpose() {
                return Some(opened);
            }
        }
        None
    }

    /// The topic, unless it is known already, holds another type, or is gone.
    fn log(&self, name: &str) -> Result<Option<TypedLog<E>>> {
        let request = Request {
            codec: self.codec.as_ref(),
            create: None,
            partitions: None,
            typing: Typing::Guess,
        };
        let log = unless_unmatched(name, self.catalog.open(name, request))?;
        Ok(log.filter(|log| !self.known.contains(&log.entry.id)))
    }

    fn cursor(&mut self, log: &TypedLog<E>, start: Start) -> Result<Option<TopicCursor<E>>> {
        let cursor = TopicCursor::open(&self.catalog, log, self.group.as_deref(), start);
        if !matches!(
            cursor,
            Err(TopicError::Unavailable { .. } | TopicError::UnknownTopic { .. })
        ) {
            self.known.insert(log.entry.id);
        }
        unless_unmatched(&log.entry.name, cursor)
    }
}

fn has_come(time: Option<Instant>) -> bool {
    time.is_some_and(|time| Instant::now() >= time)
}

fn unless_unmatched<T>(name: &str, opened: Result<T>) -> Result<Option<T>> {
    match opened {
        Err(TopicError::WrongType { topic, .. } | TopicError::UnknownTopic { topic })
            if topic == name =>
        {
            Ok(None)
        }
        opened => opened.map(Some),
    }
}
