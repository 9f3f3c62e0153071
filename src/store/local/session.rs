//! One reader's place in a local topic, alone or as a member of a group.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::task::Waker;

use super::group::{Flags, Group};
use super::growth::IdleBlocks;
use super::offsets::Offsets;
use super::{Local, Read, Storage};
use crate::runtime::sync::atomic::Ordering::{Relaxed, SeqCst};
use crate::store::{Join, Polled, Position, Result, Session, TopicError};

impl<S: Storage> Local<S> {
    pub(crate) fn session(self: Arc<Self>, join: Join<'_>) -> Result<Box<dyn Session<S::Sink>>> {
        self.check_live()?;
        let id = self.next_id.fetch_add(1, Relaxed);
        let Some(name) = join.group else {
            return Ok(Box::new(LocalSession::alone(self, id, join)));
        };
        // Held until the member is in, so that the group cannot be reset or deleted under it.
        let mut groups = self.groups.lock();
        let group = match groups.get(name) {
            Some(group) => group.clone(),
            None => {
                self.storage.save_group(name, join.start)?;
                let group = self.new_group(name, join.start);
                groups.entry(name.to_owned()).or_insert(group).clone()
            }
        };
        let (flags, moved) = group.join(id);
        drop(groups);
        moved.wake();
        self.wake_publishers();
        let session = LocalSession::member(self, id, join, group, flags);
        Ok(Box::new(session))
    }
}

struct LocalSession<S: Storage> {
    log: Arc<Local<S>>,
    id: u64,
    pull: bool,
    role: Role,
    cursor: S::Cursor,
    /// The next offset to read, in each partition that this session has.
    next: Vec<Option<u64>>,
    paused: BTreeSet<u32>,
    idle: IdleBlocks,
    /// Where the search for records starts.
    turn: u32,
    /// Whether `advance` may have moved a commit that was not marked.
    has_advanced: bool,
    waker: Option<Waker>,
}

enum Role {
    /// With how far it has got, for retention to wait on.
    Alone(Offsets),
    Member(Arc<Group>, Arc<Flags>),
}

impl<S: Storage> LocalSession<S> {
    fn alone(log: Arc<Local<S>>, id: u64, join: Join<'_>) -> Self {
        let read = Offsets::new(join.start);
        log.backlog.track(&read);
        log.wake_publishers();
        let next = join.start.iter().copied().map(Some).collect();
        Self::new(log, id, join, Role::Alone(read), next)
    }

    fn member(
        log: Arc<Local<S>>,
        id: u64,
        join: Join<'_>,
        group: Arc<Group>,
        flags: Arc<Flags>,
    ) -> Self {
        let next = vec![None; join.start.len()];
        Self::new(log, id, join, Role::Member(group, flags), next)
    }

    fn new(log: Arc<Local<S>>, id: u64, join: Join, role: Role, next: Vec<Option<u64>>) -> Self {
        Self {
            idle: log.growth.idle_blocks(),
            paused: BTreeSet::new(),
            turn: 0,
            has_advanced: false,
            log,
            id,
            pull: join.pull,
            role,
            cursor: S::Cursor::default(),
            next,
            waker: None,
        }
    }

    fn adopt(&mut self) {
        if let Role::Member(group, flags) = &self.role
            && flags.granted.load(SeqCst)
        {
            let end = |partition| self.log.storage.end(partition);
            let longest_waiting = group.adopt(self.id, &mut self.next, end);
            self.turn = longest_waiting.unwrap_or(self.turn);
            self.idle.forget_all();
        }
    }

    /// The next partition that has something to read, with where that starts and ends.
    fn find(&mut self) -> Option<(u32, u64, u64)> {
        self.log
            .growth
            .find(&mut self.idle, self.turn, |partition| {
                let next = self.next[partition as usize]?;
                let end = self.log.storage.end(partition);
                (next < end && !self.paused.contains(&partition)).then_some((partition, next, end))
            })
    }

    fn note(&mut self, next: &[Position]) -> Option<u32> {
        let (offsets, fenced) = match &self.role {
            Role::Member(group, _) => (&group.commits, group.mark(self.id, next)),
            Role::Alone(read) => {
                for at in next {
                    read.next[at.partition as usize].store(at.offset, Relaxed);
                }
                (read, None)
            }
        };
        let Local {
            backlog, storage, ..
        } = &*self.log;
        for at in next {
            backlog.moved(storage, offsets, at.partition);
        }
        fenced
    }

    /// Stores and counts the commits that `advance` moved and no `mark` has followed.
    fn mark_advanced(&self, group: &Group) {
        let Local {
            backlog, storage, ..
        } = &*self.log;
        let Offsets { next, counted } = &group.commits;
        let differs =
            |&at: &u32| next[at as usize].load(Relaxed) != counted[at as usize].load(Relaxed);
        let unmarked: Vec<_> = (0..self.log.partitions).filter(differs).collect();
        if unmarked.is_empty() || self.log.check_live().is_err() {
            return;
        }
        if let Err(error) = group.save(storage, unmarked.iter().copied(), false) {
            let topic = &self.log.name;
            tracing::warn!(target: "typebus", topic, %error, "a member's last commit was not stored");
        }
        for partition in unmarked {
            backlog.moved(storage, &group.commits, partition);
        }
    }

    /// Lets the partitions move of which it has read no further than `next`.
    fn put_down(&self, group: &Group, next: &[Position]) {
        let whole = |at: &&Position| self.next[at.partition as usize] == Some(at.offset);
        for at in next.iter().filter(whole) {
            group.put_down(self.id, at.partition);
        }
    }

    fn move_to(&mut self, to: Position) {
        self.next[to.partition as usize] = Some(to.offset);
        if self.pull && matches!(self.role, Role::Alone(_)) {
            self.note(&[to]);
        }
    }
}

impl<S: Storage> Session<S::Sink> for LocalSession<S> {
    fn poll(&mut self, out: &mut S::Sink, max: usize, waker: &Waker) -> Result<Polled> {
        let known = self.waker.as_ref().is_some_and(|w| w.will_wake(waker));
        if !known && let Some(old) = self.waker.replace(waker.clone()) {
            self.log.grew.forget(&old);
        }
        if let (Role::Member(group, _), false) = (&self.role, known) {
            group.listen(self.id, waker);
        }
        self.adopt();
        let found = self.find().or_else(|| {
            self.log.grew.listen(waker);
            self.find()
        });
        self.log.check_live()?;
        let Some((partition, from, end)) = found else {
            return Ok(Polled::Idle);
        };
        if let Role::Member(group, _) = &self.role
            && !group.pick_up(self.id, partition)
        {
            return Ok(Polled::Idle);
        }

        self.turn = (partition + 1) % self.log.partitions;
        let wanted = from..end.min(from.saturating_add(max as u64));
        let storage = &self.log.storage;
        let (offset, polled) = match storage.read(&mut self.cursor, partition, wanted, out)? {
            Read::Records { next } => (next, Polled::Records),
            Read::Gone { start } => {
                let missed = from..start;
                (start, Polled::Gap { partition, missed })
            }
        };
        self.move_to(Position { partition, offset });
        Ok(polled)
    }

    #[inline]
    fn revoked(&self) -> bool {
        matches!(&self.role, Role::Member(_, flags) if flags.revoked.load(SeqCst))
    }

    fn release(&mut self) -> Result<Vec<u32>> {
        let Role::Member(group, _) = &self.role else {
            return Ok(Vec::new());
        };
        let lost = group.release(self.id);
        for &partition in &lost {
            self.next[partition as usize] = None;
        }
        Ok(lost)
    }

    fn mark(&mut self, next: &[Position]) -> Result<()> {
        self.log.check_live()?;
        self.note(next);
        let Role::Member(group, _) = &self.role else {
            return Ok(());
        };
        group.save(&self.log.storage, partitions(next), false)?;
        if !self.pull && !self.revoked() {
            self.put_down(group, next);
        }
        Ok(())
    }

    #[inline]
    fn advance(&mut self, next: Position) {
        // The partition is busy until it is marked, so it is still this member's.
        if let Role::Member(group, _) = &self.role {
            group.commits.next[next.partition as usize].store(next.offset, Relaxed);
            self.has_advanced = true;
        }
    }

    fn commit(&mut self, next: &[Position]) -> Result<()> {
        self.log.check_live()?;
        let fenced = self.note(next);
        let Role::Member(group, _) = &self.role else {
            return Ok(());
        };
        group.save(&self.log.storage, partitions(next), true)?;
        if self.pull {
            self.put_down(group, next);
        }
        fenced.map_or(Ok(()), |partition| Err(TopicError::Fenced { partition }))
    }

    fn seek(&mut self, to: Position) -> Result<()> {
        self.log.check_live()?;
        self.adopt();
        if self.next[to.partition as usize].is_none() {
            let partition = to.partition;
            return Err(TopicError::NotAssigned { partition });
        }
        self.idle.forget(to.partition);
        self.move_to(to);
        Ok(())
    }

    fn set_paused(&mut self, partition: u32, is_paused: bool) {
        match is_paused {
            true => self.paused.insert(partition),
            false => self.paused.remove(&partition),
        };
        self.idle.forget(partition);
    }

    fn assignment(&self) -> Vec<u32> {
        match &self.role {
            Role::Member(group, _) => group.assignment(self.id),
            Role::Alone(_) => (0..self.log.partitions).collect(),
        }
    }

    fn unread(&mut self, ends: &[u64]) -> u64 {
        if let Role::Member(group, _) = &self.role {
            return group.unread(self.id, &self.next, ends);
        }
        let places = self.next.iter().flatten().zip(ends);
        places.map(|(next, end)| end.saturating_sub(*next)).sum()
    }
}

impl<S: Storage> Drop for LocalSession<S> {
    fn drop(&mut self) {
        if let Some(waker) = &self.waker {
            self.log.grew.forget(waker);
        }
        match &self.role {
            Role::Member(group, _) => {
                if self.has_advanced {
                    self.mark_advanced(group);
                }
                group.leave(self.id);
            }
            Role::Alone(read) => self.log.backlog.untrack(&self.log.storage, read),
        }
    }
}

fn partitions(positions: &[Position]) -> impl Iterator<Item = u32> {
    positions.iter().map(|at| at.partition)
}
