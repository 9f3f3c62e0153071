//! Finding a type's route with no lock and no write: an append-only trie in front of the registry.

use std::any::TypeId;
use std::hash::{Hash, Hasher};
use std::sync::OnceLock;

const ROOT_BITS: u32 = 6;
const NODE_BITS: u32 = 2;

pub(super) struct TypeIndex<V>(Box<[Link<V>; 1 << ROOT_BITS]>);

type Link<V> = OnceLock<Box<Node<V>>>;

struct Node<V> {
    id: TypeId,
    value: V,
    below: [Link<V>; 1 << NODE_BITS],
}

impl<V> TypeIndex<V> {
    pub(super) fn new() -> Self {
        Self(Box::new([const { OnceLock::new() }; _]))
    }

    /// The value of `id`. `make` runs with no lock held, perhaps on several threads at once.
    #[inline(always)]
    pub(super) fn get_or_insert(&self, id: TypeId, make: impl FnOnce() -> V) -> &V {
        let mut bits = bits(id);
        let mut link = &self.0[bits as usize % (1 << ROOT_BITS)];
        bits = bits.rotate_right(ROOT_BITS);
        while let Some(node) = link.get() {
            if node.id == id {
                return &node.value;
            }
            (link, bits) = node.next(bits);
        }
        insert(link, bits, id, make)
    }
}

impl<V> Node<V> {
    #[inline(always)]
    fn next(&self, bits: u64) -> (&Link<V>, u64) {
        (
            &self.below[bits as usize % (1 << NODE_BITS)],
            bits.rotate_right(NODE_BITS),
        )
    }
}

#[cold]
fn insert<V>(mut link: &Link<V>, mut bits: u64, id: TypeId, make: impl FnOnce() -> V) -> &V {
    let mut new = Some(Box::new(Node {
        id,
        value: make(),
        below: Default::default(),
    }));
    loop {
        let node = link.get_or_init(|| new.take().expect("the search ends once it is placed"));
        if node.id == id {
            return &node.value;
        }
        (link, bits) = node.next(bits);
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
