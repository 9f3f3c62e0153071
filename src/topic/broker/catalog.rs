//! The topics that a broker has open, and the rules for opening one.

use std::any::{Any, TypeId, type_name};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::entry::Entry;
use super::state::BrokerState;
use crate::event::Event;
use crate::runtime::sync::Mutex;
use crate::runtime::sync::atomic::AtomicBool;
use crate::runtime::wait::Signal;
use crate::store::memory::{AnyMemoryLog, MemoryLog};
use crate::store::{ByteLog, ByteStore, Log, Result, Settings, TopicError};
use crate::topic::codec::coded::Coded;
use crate::topic::log::{Backend, TypedLog};
use crate::topic::{Codec, names};

pub(crate) struct Catalog {
    /// `None` is the memory store, whose topics are just those in `open`.
    pub(crate) store: Option<Arc<dyn ByteStore>>,
    pub(crate) state: Arc<BrokerState>,
    max_record_bytes: usize,
    /// By lower-case name, since names that differ only by case would be one file on some systems.
    open: Mutex<BTreeMap<String, Open>>,
    /// The topics in `open` by id, which is the order in which they were opened.
    by_id: Mutex<BTreeMap<u64, Arc<Entry>>>,
    /// Held to add or remove a topic, so that `open` is never held while the store is asked.
    changing: Mutex<()>,
    /// Notified when a topic is added to `open`, for patterns to notice.
    pub(crate) opened: Arc<Signal>,
    /// The last handle is gone, and the store has yet to be released.
    pub(crate) leaving: AtomicBool,
    #[cfg(feature = "metrics")]
    pub(super) lag_gauges: super::lag_gauges::LagGauges,
}

#[derive(Clone)]
struct Open {
    entry: Arc<Entry>,
    held: OpenLog,
    /// The event type, once this process has named one.
    event: Option<(TypeId, &'static str)>,
}

#[derive(Clone)]
enum OpenLog {
    Memory(Arc<dyn AnyMemoryLog>),
    Bytes(Arc<dyn ByteLog>),
}

/// What is asked for, beside a name.
pub(crate) struct Request<'a, E> {
    pub(crate) codec: Option<&'a Arc<dyn Codec<E>>>,
    pub(crate) create: Option<&'a Settings>,
    pub(crate) partitions: Option<u32>,
    pub(crate) typing: Typing,
}

/// How `E` bears on the topic's type in this process.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Typing {
    /// It must match, and becomes the type if there is none yet.
    Claim,
    /// It must match, but is only a pattern's guess.
    Guess,
    /// On a store of bytes any type will do: a dead-letter topic may be open as raw bytes.
    Loose,
}

impl Catalog {
    pub(crate) fn new(
        store: Option<Arc<dyn ByteStore>>,
        state: BrokerState,
        max_record_bytes: usize,
    ) -> Self {
        Self {
            store,
            state: Arc::new(state),
            max_record_bytes,
            open: Mutex::default(),
            by_id: Mutex::default(),
            changing: Mutex::default(),
            opened: Arc::default(),
            leaving: AtomicBool::new(false),
            #[cfg(feature = "metrics")]
            lag_gauges: Default::default(),
        }
    }

    pub(crate) fn rescan(&self) -> Option<Duration> {
        self.store.as_ref()?.rescan()
    }

    /// Whether even a question about offsets may wait for a network.
    pub(crate) fn is_remote(&self) -> bool {
        self.rescan().is_some()
    }

    pub(crate) fn open<E: Event>(&self, name: &str, request: Request<E>) -> Result<TypedLog<E>> {
        names::check(name)?;
        self.check_codec(name, request.codec)?;
        self.find::<E, _>(name, request.create, |found| self.typed(found, &request))
    }

    pub(crate) fn check_codec<C>(&self, topic: &str, codec: Option<C>) -> Result<()> {
        if self.store.is_some() && codec.is_none() {
            let topic = topic.to_owned();
            return Err(TopicError::MissingCodec { topic });
        }
        Ok(())
    }

    /// Calls [`Log::refresh`] on the topic, if this broker has it open.
    pub(crate) fn refresh(&self, name: &str, create: Option<&Settings>) -> Result<()> {
        let key = name.to_ascii_lowercase();
        let entry = self.open.lock().get(&key).map(|open| open.entry.clone());
        let entry = entry.filter(|entry| &*entry.name == name);
        entry.map_or(Ok(()), |entry| entry.log.refresh(create))
    }

    /// The topic whatever its type, if it exists.
    pub(crate) fn entry(&self, name: &str) -> Result<Arc<Entry>> {
        self.find::<(), _>(name, None, |found| Ok(found.entry.clone()))
    }

    /// Calls `then` with the topic, which is loaded first if it is new to this broker.
    fn find<E: Send + Sync + 'static, T>(
        &self,
        name: &str,
        create: Option<&Settings>,
        then: impl Fn(&mut Open) -> Result<T>,
    ) -> Result<T> {
        let key = name.to_ascii_lowercase();
        let known = || {
            let mut open = self.open.lock();
            open.get_mut(&key)
                .map(|found| match &*found.entry.name == name {
                    true => then(found),
                    false => Err(twin(name, &found.entry.name, create)),
                })
        };
        if let Some(found) = known() {
            return found;
        }
        let changing = self.changing.lock();
        if let Some(found) = known() {
            return found;
        }
        let mut loaded = self.load::<E>(name, create)?;
        let found = then(&mut loaded);
        let entry = loaded.entry.clone();
        let mut open = self.open.lock();
        open.insert(key, loaded);
        self.by_id.lock().insert(entry.id, entry);
        drop(open);
        drop(changing);
        self.opened.notify();
        found
    }

    fn load<E: Send + Sync + 'static>(
        &self,
        name: &str,
        create: Option<&Settings>,
    ) -> Result<Open> {
        let name: Arc<str> = name.into();
        let (log, held, event): (Arc<dyn Log>, _, _) = match (&self.store, create) {
            (None, None) => return Err(TopicError::unknown_topic(&name)),
            (None, Some(settings)) => {
                let log = MemoryLog::<E>::in_memory(&name, settings);
                let event = (TypeId::of::<E>(), type_name::<E>());
                (log.clone(), OpenLog::Memory(log), Some(event))
            }
            (Some(store), _) => {
                if let Some(other) = create.map_or(Ok(None), |_| store.twin_of(&name))? {
                    return Err(twin(&name, &other, create));
                }
                let log = store.open(&name, create)?;
                (log.clone(), OpenLog::Bytes(log), None)
            }
        };
        let entry = Arc::new(Entry::new(name, log));
        Ok(Open { entry, held, event })
    }

    fn typed<E: Event>(&self, found: &mut Open, request: &Request<E>) -> Result<TypedLog<E>> {
        let topic = || found.entry.name.to_string();
        let (id, asked) = (TypeId::of::<E>(), type_name::<E>());
        let any_type = request.typing == Typing::Loose && self.store.is_some();
        if let Some((_, holds)) = found.event.filter(|(known, _)| *known != id && !any_type) {
            let topic = topic();
            return Err(TopicError::WrongType {
                topic,
                holds,
                asked,
            });
        }
        let has = found.entry.partitions();
        if let Some(asked) = request.partitions.filter(|&asked| asked != has) {
            let topic = topic();
            return Err(TopicError::PartitionCount { topic, has, asked });
        }
        if request.typing == Typing::Claim {
            found.event = Some((id, asked));
        }
        let backend = match &found.held {
            OpenLog::Memory(log) => {
                let log: Arc<dyn Any + Send + Sync> = log.clone();
                Backend::Memory(log.downcast().expect("the types match"))
            }
            OpenLog::Bytes(log) => Backend::Bytes(Coded {
                log: log.clone(),
                codec: request.codec.expect("the codec was checked").clone(),
                max_record_bytes: self.max_record_bytes,
                checks: true,
            }),
        };
        Ok(TypedLog {
            entry: found.entry.clone(),
            state: self.state.clone(),
            backend,
        })
    }

    /// The topics that this process has opened.
    pub(crate) fn entries(&self) -> Vec<Arc<Entry>> {
        self.entries_after(0)
    }

    /// The topics that were opened after the one with this id, oldest first.
    pub(crate) fn entries_after(&self, id: u64) -> Vec<Arc<Entry>> {
        let by_id = self.by_id.lock();
        by_id.range(id + 1..).map(|(_, e)| e.clone()).collect()
    }

    /// Makes an empty topic, unless it exists.
    pub(crate) fn create_marker(&self, name: &str) -> Result<()> {
        self.find::<(), _>(name, Some(&Settings::default()), |_| Ok(()))
    }

    /// Lets each pattern that the group has read start afresh.
    pub(crate) fn delete_start_markers(&self, group: &str) -> Result<()> {
        let prefix = names::start_markers(group);
        for name in self.names()?.iter().filter(|n| n.starts_with(&prefix)) {
            match self.delete(name) {
                Ok(()) | Err(TopicError::UnknownTopic { .. }) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    pub(crate) fn wait_for_appends_in_memory(&self) {
        for open in self.open.lock().values() {
            if let OpenLog::Memory(log) = &open.held {
                log.wait_for_appends();
            }
        }
    }

    pub(crate) fn names(&self) -> Result<Vec<String>> {
        let mut names = match &self.store {
            Some(store) => store.topics()?,
            None => self.entries().iter().map(|e| e.name.to_string()).collect(),
        };
        names.sort();
        Ok(names)
    }

    pub(crate) fn delete(&self, name: &str) -> Result<()> {
        names::check(name)?;
        let changing = self.changing.lock();
        let key = name.to_ascii_lowercase();
        let is_open = self
            .open
            .lock()
            .get(&key)
            .is_some_and(|open| &*open.entry.name == name);
        match &self.store {
            Some(store) => store.delete(name)?,
            None if !is_open => return Err(TopicError::unknown_topic(name)),
            None => {}
        }
        let removed = is_open.then(|| self.open.lock().remove(&key)).flatten();
        drop(changing);
        if let Some(removed) = removed {
            self.by_id.lock().remove(&removed.entry.id);
            removed.entry.log.retire();
        }
        Ok(())
    }
}

fn twin(name: &str, other: &str, create: Option<&Settings>) -> TopicError {
    match create {
        Some(_) => names::refused(name, format!("it differs only by case from {other:?}")),
        None => TopicError::unknown_topic(name),
    }
}
