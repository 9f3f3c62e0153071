//! One reader's place in a local topic, alone or as a member of a group.

use std::sync::Arc;
use std::task::Waker;

use super::group::{Flags, Group};
use super::offsets::{Offsets, shared_offsets};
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
                self.storage.save_group(name, join.start, true)?;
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
    /// The partition that was read last. The next search starts after it.
    last: u32,
    waker: Option<Waker>,
}

enum Role {
    /// With how far it has got, for retention to wait on.
    Alone(Offsets),
    Member(Arc<Group>, Arc<Flags>),
}

impl<S: Storage> LocalSession<S> {
    fn alone(log: Arc<Local<S>>, id: u64, join: Join<'_>) -> Self {
        let read = shared_offsets(join.start);
        log.track(&read);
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
            last: log.partitions - 1,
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
            group.adopt(self.id, &mut self.next);
        }
    }

    /// The next partition that has something to read, with where that starts and ends.
    fn find(&self) -> Option<(u32, u64, u64)> {
        let mut in_turn = (self.last + 1..self.log.partitions).chain(0..=self.last);
        in_turn.find_map(|partition| {
            let next = self.next[partition as usize]?;
            let end = self.log.storage.end(partition);
            (next < end).then_some((partition, next, end))
        })
    }

    fn note(&mut self, next: &[Position]) -> Option<u32> {
        let fenced = match &self.role {
            Role::Member(group, _) => group.mark(self.id, next),
            Role::Alone(read) => {
                for at in next {
                    read[at.partition as usize].store(at.offset, Relaxed);
                }
                None
            }
        };
        next.iter().for_each(|at| self.log.progressed(at.partition));
        fenced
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
        if let Role::Member(group, _) = &self.role {
            if !known {
                group.listen(self.id, waker);
            }
            if !self.pull && !self.revoked() {
                group.put_down(self.id, self.last);
            }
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

        self.last = partition;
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
        match &self.role {
            Role::Member(group, _) => group.save(&self.log.storage, false),
            Role::Alone(_) => Ok(()),
        }
    }

    #[inline]
    fn advance(&mut self, next: Position) {
        // The partition is busy until the next poll, so it is still this member's.
        if let Role::Member(group, _) = &self.role {
            group.commits[next.partition as usize].store(next.offset, Relaxed);
        }
    }

    fn commit(&mut self, next: &[Position]) -> Result<()> {
        self.log.check_live()?;
        let fenced = self.note(next);
        let Role::Member(group, _) = &self.role else {
            return Ok(());
        };
        group.save(&self.log.storage, true)?;
        if self.pull {
            // The reader may have read further than it has returned.
            let whole = |at: &&Position| self.next[at.partition as usize] == Some(at.offset);
            for at in next.iter().filter(whole) {
                group.put_down(self.id, at.partition);
            }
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
        self.move_to(to);
        Ok(())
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
            Role::Member(group, _) => group.leave(self.id),
            Role::Alone(read) => self.log.untrack(read),
        }
    }
}
