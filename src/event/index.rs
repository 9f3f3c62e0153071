//! Finding an event type's value with no lock and no write: an append-only trie.

use std::any::TypeId;
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;

use once_cell::race::OnceBox;

use super::{Event, Kind, KindOf};

const ROOT_BITS: u32 = 9;
const NODE_BITS: u32 = 2;

pub(crate) struct TypeIndex<V>([OnceBox<Node<V>>; 1 << ROOT_BITS]);

struct Node<V> {
    /// A copy of the kind's, to spare a look-up one load.
    id: TypeId,
    kind: &'static Kind,
    value: V,
    below: [OnceBox<Self>; 1 << NODE_BITS],
}

impl<V> TypeIndex<V> {
    pub(crate) fn new() -> Self {
        Self([const { OnceBox::new() }; _])
    }

    /// The value of `E`. `make` gets `owner`, and runs with no lock held, perhaps on several threads at once.
    pub(crate) fn get<E: Event, O>(
        &self,
        owner: &O,
        make: fn(&O, &'static Kind) -> V,
    ) -> (KindOf<E>, &V) {
        let node = self.search(
            TypeId::of::<E>(),
            &(Kind::of::<E> as fn() -> _),
            owner,
            make,
        );
        (KindOf(node.kind, PhantomData), &node.value)
    }

    /// The value of `E`, if it is in the first place to look. For most types it is.
    #[inline(always)]
    pub(crate) fn peek<E: Event>(&self) -> Option<(KindOf<E>, &V)> {
        let id = TypeId::of::<E>();
        let node = self.root(id).get().filter(|node| node.id == id)?;
        Some((KindOf(node.kind, PhantomData), &node.value))
    }

    /// As `get`, for the concrete type of `event`.
    pub(crate) fn get_dyn<O>(
        &self,
        event: &dyn Event,
        owner: &O,
        make: fn(&O, &'static Kind) -> V,
    ) -> &V {
        let kind = || event.__typebus_kind();
        &self.search(event.__typebus_id(), &kind, owner, make).value
    }

    #[inline(always)]
    fn root(&self, id: TypeId) -> &OnceBox<Node<V>> {
        &self.0[bits(id) as usize % (1 << ROOT_BITS)]
    }

    #[inline(never)]
    fn search<O>(
        &self,
        id: TypeId,
        kind: &dyn Fn() -> &'static Kind,
        owner: &O,
        make: fn(&O, &'static Kind) -> V,
    ) -> &Node<V> {
        let (mut link, mut bits) = (self.root(id), bits(id).rotate_right(ROOT_BITS));
        loop {
            let node = link.get_or_init(|| {
                let (kind, below) = (kind(), Default::default());
                Box::new(Node {
                    id: kind.id(),
                    kind,
                    value: make(owner, kind),
                    below,
                })
            });
            if node.id == id {
                return node;
            }
            link = &node.below[bits as usize % (1 << NODE_BITS)];
            bits = bits.rotate_right(NODE_BITS);
        }
    }
}

/// A `TypeId` is a hash already, and for a known type this is a constant.
#[inline(always)]
pub(super) fn bits(id: TypeId) -> u64 {
    struct Bits(u64);
    impl Hasher for Bits {
        fn write(&mut self, bytes: &[u8]) {
            bytes
                .iter()
                .for_each(|&byte| self.0 = self.0.rotate_left(8) ^ u64::from(byte));
        }

        #[inline(always)]
        fn write_u64(&mut self, word: u64) {
            self.0 ^= word;
        }

        fn finish(&self) -> u64 {
            self.0
        }
    }
    let mut bits = Bits(0);
    id.hash(&mut bits);
    bits.0
}
