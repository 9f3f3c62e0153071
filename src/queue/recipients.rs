//! The handler list: copy-on-write, in calling order, and quick to change however long it is.
//!
//! A long list is a B-tree whose versions share their nodes. So a change copies one path, not the
//! list, and an event that keeps an old version keeps little memory.

use std::slice;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use super::handler::{ErasedHandler, Rank};

const MAX_WIDTH: usize = 32;

#[derive(Clone, Default)]
pub(crate) enum Recipients {
    #[default]
    None,
    One(Arc<ErasedHandler>),
    Many(Arc<Node>),
}

/// Invariant: no node is empty.
#[derive(Clone)]
pub(crate) enum Node {
    Leaf(Vec<Arc<ErasedHandler>>),
    /// How many handlers are below, and the children.
    Branch(usize, Vec<Arc<Node>>),
}

impl From<Arc<ErasedHandler>> for Recipients {
    fn from(handler: Arc<ErasedHandler>) -> Self {
        Self::One(handler)
    }
}

impl Recipients {
    pub(crate) fn are_inline(&self) -> bool {
        self.iter().all(|handler| handler.queues.is_none())
    }

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        matches!(self, Self::None)
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::None => 0,
            Self::One(_) => 1,
            Self::Many(root) => root.len(),
        }
    }

    /// The handlers, unless there are so many that they are in a tree.
    #[inline(always)]
    pub(super) fn as_slice(&self) -> Result<&[Arc<ErasedHandler>], &[Arc<Node>]> {
        match self {
            Self::One(handler) => Ok(slice::from_ref(handler)),
            Self::Many(root) => root.split(),
            Self::None => Ok(&[]),
        }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Arc<ErasedHandler>> {
        let (mut leaf, mut above) = ([].iter(), SmallVec::<[_; 3]>::new());
        let mut node = Some(self.as_slice());
        std::iter::from_fn(move || {
            loop {
                match node.take() {
                    Some(Ok(handlers)) => leaf = handlers.iter(),
                    Some(Err(children)) => above.push(children.iter()),
                    None => {}
                }
                if let Some(handler) = leaf.next() {
                    return Some(handler);
                }
                node = above.last_mut()?.next().map(|child| child.split());
                if node.is_none() {
                    above.pop();
                }
            }
        })
    }

    pub(crate) fn first(&self) -> Option<&Arc<ErasedHandler>> {
        let mut node = self.as_slice();
        loop {
            match node {
                Ok(handlers) => return handlers.first(),
                Err(children) => node = children[0].split(),
            }
        }
    }

    /// As `iter().for_each`, with no iterator for a short list.
    #[inline(always)]
    pub(super) fn for_each(&self, action: impl FnMut(&Arc<ErasedHandler>)) {
        match self.as_slice() {
            Ok(handlers) => handlers.iter().for_each(action),
            Err(_) => self.iter().for_each(action),
        }
    }

    /// These or, if there are none, `others`.
    #[inline(always)]
    pub(super) fn or<'a>(&'a self, others: &'a Self) -> &'a Self {
        if self.is_empty() { others } else { self }
    }

    pub(crate) fn get(&self, rank: Rank) -> Option<&Arc<ErasedHandler>> {
        let mut node = self.as_slice();
        loop {
            match node {
                Ok(handlers) => return handlers.iter().find(|handler| handler.rank() == rank),
                Err(children) => node = children[child_for(children, rank)].split(),
            }
        }
    }

    pub(crate) fn insert(&mut self, handler: Arc<ErasedHandler>) {
        let mut root = match std::mem::take(self) {
            Self::None => return *self = Self::One(handler),
            Self::One(only) => Arc::new(Node::Leaf(vec![only])),
            Self::Many(root) => root,
        };
        if let Some(sibling) = Arc::make_mut(&mut root).insert(handler) {
            root = Arc::new(Node::branch(vec![root, sibling]));
        }
        *self = Self::Many(root);
    }

    /// The caller gets the handler, so none is dropped here.
    pub(crate) fn remove(&mut self, rank: Rank) -> Option<Arc<ErasedHandler>> {
        let removed = self.get(rank)?.clone();
        if let Self::Many(root) = self {
            Arc::make_mut(root).remove(rank);
        } else {
            *self = Self::None;
        }
        while let Self::Many(root) = self {
            *self = match root.split() {
                Ok([only]) => Self::One(only.clone()),
                Err([only]) => Self::Many(only.clone()),
                _ => break,
            };
        }
        Some(removed)
    }

    /// Adds the handlers of `other`, in time that depends on the shorter of the two lists.
    pub(crate) fn merge(&mut self, other: &Self) {
        let mut shorter = other.clone();
        if shorter.len() > self.len() {
            std::mem::swap(self, &mut shorter);
        }
        shorter
            .iter()
            .for_each(|handler| self.insert(handler.clone()));
    }

    /// Counts an item that names these recipients as waiting for them, or as no longer waiting.
    #[inline]
    pub(super) fn count_addressed(&self, is_waiting: bool) {
        if !self.is_empty() {
            let change = if is_waiting { 1 } else { u64::MAX };
            for handler in self.iter() {
                handler.subscriber.addressed.fetch_add(change, Relaxed);
            }
        }
    }

    #[inline(always)]
    pub(crate) fn only(&self) -> Option<&ErasedHandler> {
        match self {
            Self::One(handler) => Some(handler),
            _ => None,
        }
    }

    /// The handlers as a list of their own, if they are few.
    pub(crate) fn flatten(&self) -> Option<Box<[Arc<ErasedHandler>]>> {
        self.as_slice().ok().map(Box::from)
    }
}

/// The child that has `rank`, or that should get it.
fn child_for(children: &[Arc<Node>], rank: Rank) -> usize {
    let after = children.partition_point(|child| child.first_rank() <= rank);
    after.saturating_sub(1)
}

impl Node {
    fn branch(children: Vec<Arc<Self>>) -> Self {
        Self::Branch(children.iter().map(|child| child.len()).sum(), children)
    }

    fn len(&self) -> usize {
        match self {
            Self::Leaf(handlers) => handlers.len(),
            Self::Branch(len, _) => *len,
        }
    }

    #[inline(always)]
    fn split(&self) -> Result<&[Arc<ErasedHandler>], &[Arc<Self>]> {
        match self {
            Self::Leaf(handlers) => Ok(handlers),
            Self::Branch(_, children) => Err(children),
        }
    }

    fn first_rank(&self) -> Rank {
        match self {
            Self::Leaf(handlers) => handlers[0].rank(),
            Self::Branch(_, children) => children[0].first_rank(),
        }
    }

    /// Returns its upper half, if it has grown too wide.
    fn insert(&mut self, handler: Arc<ErasedHandler>) -> Option<Arc<Self>> {
        let upper = match self {
            Self::Leaf(handlers) => {
                let at = handlers.partition_point(|other| other.rank() < handler.rank());
                handlers.reserve_exact(1);
                handlers.insert(at, handler);
                (handlers.len() > MAX_WIDTH)
                    .then(|| Self::Leaf(handlers.split_off(MAX_WIDTH / 2)))?
            }
            Self::Branch(len, children) => {
                *len += 1;
                let at = child_for(children, handler.rank());
                let sibling = Arc::make_mut(&mut children[at]).insert(handler)?;
                children.insert(at + 1, sibling);
                let upper = (children.len() > MAX_WIDTH)
                    .then(|| Self::branch(children.split_off(MAX_WIDTH / 2)))?;
                *len -= upper.len();
                upper
            }
        };
        Some(Arc::new(upper))
    }

    /// Removes a handler that is there. Nodes are not merged: a thin tree costs only a few steps.
    fn remove(&mut self, rank: Rank) {
        match self {
            Self::Leaf(handlers) => handlers.retain(|handler| handler.rank() != rank),
            Self::Branch(len, children) => {
                *len -= 1;
                let at = child_for(children, rank);
                if children[at].len() == 1 {
                    children.remove(at);
                } else {
                    Arc::make_mut(&mut children[at]).remove(rank);
                }
            }
        }
    }
}
