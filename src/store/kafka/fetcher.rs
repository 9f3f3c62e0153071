//! Reads partitions from given offsets. It knows nothing of groups, and once it is made it never
//! waits for the network.

use std::collections::{BTreeSet, VecDeque};
use std::hint::black_box;
use std::mem;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::message::{BorrowedHeaders, Headers as _};
use rdkafka::{Message, TopicPartitionList};

use super::assignment::{SessionWaker, grown_to};
use super::client::{self, DropInBackground};
use super::cluster::FIRST_TIMEOUT;
use super::diagnostics::{self, Diagnostics};
use super::log::{Generation, KafkaLog};
use crate::store::{
    Headers, Log, Polled, Position, RawRecord, Result, Sink, Timestamp, TopicError,
};

/// A poll ends once it has this much, so that large records are not decoded a thousand at a time.
const POLL_BYTES: usize = 4 << 20;

pub(super) struct Fetcher {
    client: DropInBackground<Arc<BaseConsumer<Diagnostics>>>,
    /// How many partitions the client knows of. It cannot read another until it has asked again.
    client_partitions: u32,
    log: Arc<KafkaLog>,
    generation: Generation,
    waker: Arc<SessionWaker>,
    /// By partition, for those that are being read.
    cursors: Vec<Option<Cursor>>,
    /// These keep their cursors, but are not assigned to the client.
    paused: BTreeSet<u32>,
    pause_changes: VecDeque<(u32, bool)>,
    /// Partitions whose cursor has moved since `moved` was last called.
    moved: Vec<u32>,
    gaps: VecDeque<(u32, Range<u64>)>,
    /// The client cannot read a partition, and may not say which, so all must start again.
    stalled: bool,
    /// The bounds that a stalled fetcher waits for, from another thread.
    bounds: Option<mpsc::Receiver<Result<Vec<Range<u64>>>>>,
    /// Kept until the records before it have been handed out.
    failure: Option<TopicError>,
}

#[derive(Clone, Copy)]
pub(super) struct Cursor {
    pub(super) next: u64,
    /// One past the last record. From here to `next` are only offsets that hold none.
    pub(super) after_record: u64,
    listed: bool,
}

impl Fetcher {
    pub(super) fn new(
        log: Arc<KafkaLog>,
        generation: Generation,
        group: Option<&str>,
        waker: Arc<SessionWaker>,
    ) -> Result<Self> {
        let (cluster, woken) = (&log.cluster, waker.clone());
        let mut client: BaseConsumer<_> = cluster.client(&cluster.properties.fetcher(group))?;
        client.set_nonempty_callback(move || woken.wake());
        // Left to itself, the client may take a second to look for the leaders.
        let found = client::partitions(client.client(), &log.name, FIRST_TIMEOUT);
        Ok(Self {
            client: cluster.threads.drop_in_background(Arc::new(client)),
            client_partitions: found.ok().flatten().unwrap_or(log.partitions()),
            log,
            generation,
            waker,
            cursors: Vec::new(),
            paused: BTreeSet::new(),
            pause_changes: VecDeque::new(),
            moved: Vec::new(),
            gaps: VecDeque::new(),
            stalled: false,
            bounds: None,
            failure: None,
        })
    }

    pub(super) fn cursor(&self, partition: u32) -> Option<Cursor> {
        *self.cursors.get(partition as usize)?
    }

    /// For a fetcher that reads every partition: starts on any that were added, at their beginning.
    pub(super) fn start_added(&mut self) -> Result<()> {
        let added = self.cursors.len() as u32..self.log.partitions();
        let beginning = |partition| Position {
            partition,
            offset: 0,
        };
        self.start(&added.map(beginning).collect::<Vec<_>>())
    }

    /// Reads these partitions from these offsets, whether or not it was reading them.
    pub(super) fn start(&mut self, from: &[Position]) -> Result<()> {
        if from.is_empty() {
            return Ok(());
        }
        // Bounds that are on their way may be older than these offsets.
        self.bounds = None;
        // Unlike a seek, this works on a partition that has yet to start, or has stalled.
        self.stop(from.iter().map(|at| at.partition))?;
        self.tell_client(from, Consumer::incremental_assign)?;
        for &Position { partition, offset } in from {
            self.stalled |= partition >= self.client_partitions;
            *grown_to(&mut self.cursors, partition) = Some(Cursor {
                next: offset,
                after_record: offset,
                listed: false,
            });
        }
        Ok(())
    }

    /// Stops reading these partitions, and discards what was fetched from them.
    pub(super) fn stop(&mut self, partitions: impl Iterator<Item = u32>) -> Result<()> {
        let take = |partition: u32| {
            let offset = self.cursors.get_mut(partition as usize)?.take()?.next;
            Some(Position { partition, offset })
        };
        let stopped: Vec<_> = partitions.filter_map(take).collect();
        if stopped.is_empty() {
            return Ok(());
        }
        self.gaps
            .retain(|(partition, _)| self.cursors[*partition as usize].is_some());
        self.tell_client(&stopped, Consumer::incremental_unassign)
    }

    /// It takes effect at the next `poll`, since the client makes its caller wait for another thread.
    pub(super) fn set_paused(&mut self, partition: u32, is_paused: bool) {
        self.pause_changes.push_back((partition, is_paused));
    }

    /// A paused partition is unassigned, and later assigned again at its cursor, as by `start`.
    fn apply_pause_changes(&mut self) -> Result<()> {
        while let Some((partition, is_paused)) = self.pause_changes.pop_front() {
            let offset = self.cursor(partition).map(|cursor| cursor.next);
            let place = offset.map(|offset| Position { partition, offset });
            if is_paused {
                self.tell_client(place.as_slice(), Consumer::incremental_unassign)?;
                self.paused.insert(partition);
            } else if self.paused.remove(&partition) {
                self.tell_client(place.as_slice(), Consumer::incremental_assign)?;
            }
        }
        Ok(())
    }

    /// Changes the client's assignment, for those of `places` that are not paused.
    fn tell_client(
        &self,
        places: &[Position],
        change: fn(&BaseConsumer<Diagnostics>, &TopicPartitionList) -> KafkaResult<()>,
    ) -> Result<()> {
        let mut places = places.to_vec();
        places.retain(|at| !self.paused.contains(&at.partition));
        if places.is_empty() {
            return Ok(());
        }
        change(&self.client, &client::positions(&self.log.name, &places)).map_err(TopicError::other)
    }

    pub(super) fn poll(&mut self, out: &mut dyn Sink, max: usize) -> Result<Polled> {
        self.apply_pause_changes()?;
        loop {
            if let Some(failure) = &self.failure {
                return Err(failure.clone());
            }
            if self.stalled && !self.recover()? {
                return Ok(Polled::Idle);
            }
            if let Some((partition, missed)) = self.gaps.pop_front() {
                return Ok(Polled::Gap { partition, missed });
            }
            if self.drain(out, max) > 0 {
                return Ok(Polled::Records);
            }
            if !self.stalled && self.failure.is_none() {
                return Ok(Polled::Idle);
            }
        }
    }

    /// Hands over what the client has fetched, up to the first error that stops it.
    fn drain(&mut self, out: &mut dyn Sink, max: usize) -> usize {
        let (client, mut count, mut at_an_end) = (&**self.client, 0, false);
        let mut bytes = 0;
        while count < max
            && bytes < POLL_BYTES
            && let Some(event) = diagnostics::next_event(client, client.context())
        {
            if client
                .context()
                .last_topic_id()
                .contradicts(self.generation.id)
            {
                // Either the topic was made again, or the client asked a broker that lags.
                self.stalled = true;
                return count;
            }
            let record = match event {
                Ok(record) => record,
                Err(KafkaError::PartitionEOF(_)) => {
                    at_an_end = true;
                    continue;
                }
                Err(error) => {
                    self.stalled = stalls(client::code(&error));
                    self.failure = failure(&self.log.name, &error, client.context());
                    if self.stalled || self.failure.is_some() {
                        break;
                    }
                    continue;
                }
            };
            let (partition, offset) = (record.partition() as u32, record.offset() as u64);
            let Some(Some(cursor)) = self.cursors.get_mut(partition as usize) else {
                continue;
            };
            (cursor.next, cursor.after_record) = (offset + 1, offset + 1);
            if !mem::replace(&mut cursor.listed, true) {
                self.moved.push(partition);
            }
            let millis = record.timestamp().to_millis().unwrap_or(0).max(0) as u64;
            count += 1;
            prefetch(record.payload().unwrap_or_default());
            bytes += record.key_len() + record.payload_len();
            out.record(RawRecord {
                position: Position { partition, offset },
                time: Timestamp(millis.saturating_mul(client::NANOS_PER_MILLI)),
                key: record.key(),
                headers: record.headers().map(headers).unwrap_or_default(),
                value: record.payload(),
            });
        }
        if at_an_end {
            self.pass_markers();
        }
        count
    }

    /// Moves past the transaction markers and aborted records that the client has passed.
    fn pass_markers(&mut self) {
        let places = self.client.position();
        let places = places.and_then(|list| client::offsets_in(&list, self.cursors.len() as u32));
        for (partition, place) in (0..).zip(places.unwrap_or_default()) {
            if let (Some(cursor), Some(place)) = (&mut self.cursors[partition as usize], place)
                && cursor.next < place
            {
                cursor.next = place;
                if !mem::replace(&mut cursor.listed, true) {
                    self.moved.push(partition);
                }
            }
        }
    }

    /// Asks for the topic's bounds on another thread, which wakes the session when it has them.
    fn ask_for_bounds(&mut self) -> Result<()> {
        let (log, client, waker) = (
            self.log.clone(),
            Arc::clone(&self.client),
            self.waker.clone(),
        );
        let (sender, receiver) = mpsc::channel();
        self.log.cluster.threads.spawn("bounds", move || {
            let bounds = log.bounds().and_then(|bounds| {
                let (cluster, count) = (&log.cluster, bounds.len() as u32);
                cluster.await_partitions(client.client(), &log.name, count, cluster.deadline())?;
                Ok(bounds)
            });
            if sender.send(bounds).is_ok() {
                waker.wake();
            }
        })?;
        self.bounds = Some(receiver);
        Ok(())
    }

    /// Starts every partition again within its bounds, and notes what retention has taken. Returns
    /// `false` while the bounds have yet to arrive.
    fn recover(&mut self) -> Result<bool> {
        let Some(receiver) = &self.bounds else {
            return self.ask_for_bounds().map(|()| false);
        };
        let Ok(bounds) = receiver.try_recv() else {
            return Ok(false);
        };
        self.bounds = None;
        self.log.check_current(self.generation)?;
        let bounds = bounds?;
        self.client_partitions = bounds.len() as u32;
        let (mut from, mut gaps) = (Vec::new(), self.gaps.clone());
        for (partition, kept) in (0..).zip(bounds) {
            let Some(Cursor { next, .. }) = self.cursor(partition) else {
                continue;
            };
            if next < kept.start {
                gaps.push_back((partition, next..kept.start));
            } else if next > kept.end {
                let (topic, end) = (&*self.log.name, kept.end);
                tracing::warn!(target: "typebus",
                    topic,
                    partition,
                    next,
                    end,
                    "an offset is past the end, and is clamped"
                );
            }
            let offset = next.clamp(kept.start, kept.end);
            from.push(Position { partition, offset });
        }
        self.start(&from)?;
        (self.gaps, self.stalled) = (gaps, false);
        Ok(true)
    }

    /// The partitions that have advanced since the last call.
    pub(super) fn moved(&mut self) -> impl Iterator<Item = (u32, Cursor)> {
        self.moved.drain(..).filter_map(|partition| {
            let cursor = self.cursors[partition as usize].as_mut()?;
            cursor.listed = false;
            Some((partition, *cursor))
        })
    }

    /// How far `partition` is from `end`, if it is being read. A gap to report counts as one.
    pub(super) fn unread(&self, partition: u32, end: u64) -> Option<u64> {
        let has_gap = self.gaps.iter().any(|(of, _)| *of == partition);
        Some(end.saturating_sub(self.cursor(partition)?.next) + u64::from(has_gap))
    }
}

/// Whether an offset has left the log, or the topic has gone. Its bounds will tell which.
fn stalls(code: Code) -> bool {
    client::is_unknown_topic(code)
        || matches!(
            code,
            Code::AutoOffsetReset | Code::OffsetOutOfRange | Code::LogTruncation
        )
}

/// The errors after which reading on would skip records, or get none. The client mends the rest.
fn failure(topic: &str, error: &KafkaError, diagnostics: &Diagnostics) -> Option<TopicError> {
    let code = client::code(error);
    let stops = matches!(
        code,
        Code::TopicAuthorizationFailed
            | Code::BadCompression
            | Code::BadMessage
            | Code::InvalidMessage
            | Code::NotImplemented
            | Code::UnsupportedCompressionType
            | Code::Fatal
    );
    stops.then(|| TopicError::other(diagnostics.explain(format!("cannot read {topic:?}: {code}"))))
}

/// Loads the last cache lines of a value, which another thread has written, all at once. Otherwise
/// parsing the headers that follow it waits for one miss, and decoding then waits for the others.
#[inline]
fn prefetch(value: &[u8]) {
    let lines = value.iter().rev().step_by(64).take(8);
    black_box(lines.fold(0, |all, byte| all | byte));
}

fn headers(headers: &BorrowedHeaders) -> Headers {
    // rdkafka panics at a name that is not UTF-8. That must cost the header, not the subscription.
    let get = |index| catch_unwind(AssertUnwindSafe(|| headers.get(index))).ok();
    let all = (0..headers.count()).filter_map(get);
    all.map(|header| (header.key, header.value.unwrap_or_default()))
        .collect()
}
