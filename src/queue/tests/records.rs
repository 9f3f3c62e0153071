//! Chunks and records on their own, with no queue around them.

use std::mem::MaybeUninit;
use std::sync::LazyLock;
use std::thread;

use super::{MANY, Mortal, Notes, Plain, up_to};
use crate::event::{Event, Kind, TypeIndex, Unsent, UnsentOf, View};
use crate::queue::record::{
    Batch, Cursor, EPOCH_STRIDE, Header, ITEM_STRIDE, POINTER_STRIDE, Tail, event_stride,
};
use crate::queue::{EventRef, Item, Recipients, Storage};

fn with_unsent<E: Event, R>(event: E, action: impl FnOnce(Unsent<'_>) -> R) -> R {
    static INDEX: LazyLock<TypeIndex<()>> = LazyLock::new(TypeIndex::new);
    let (kind, ()) = INDEX.get::<E, ()>(&(), |_, _| ());
    action(UnsentOf::new(&mut MaybeUninit::uninit(), event).erase(kind))
}

/// Writes the event to `tail`, and a pointer to it to `second`.
fn write<E: Event>(tail: &mut Tail, event: E, second: Option<&mut Tail>) {
    with_unsent(event, |event| {
        let prepare = |tail: &mut Tail, is_pointer, stride| {
            let header = tail.header(Kind::of::<E>(), is_pointer, Recipients::None);
            tail.make_room(stride);
            header
        };
        let header = prepare(tail, false, event_stride(&event));
        let mut second = second.map(|tail| (prepare(tail, true, POINTER_STRIDE), tail));
        let second = second
            .as_mut()
            .map(|(header, tail)| (&mut **tail, &**header));
        // SAFETY: the headers were just made by their tails, for `E` and with no recipients.
        #[allow(unsafe_code)]
        unsafe {
            tail.write_event(&header, event, second)
        };
    });
}

fn write_item(tail: &mut Tail, event: EventRef) {
    tail.make_room(ITEM_STRIDE);
    tail.write_item(Item::new(event, None, Recipients::None));
}

fn number(event: View<'_>) -> u32 {
    let plain = event.get::<Plain>(None).map(|plain| plain.0);
    plain.unwrap_or_else(|| *event.get::<Mortal>(None).unwrap().number)
}

/// Passes all that has been written, three records at a time.
fn read<T>(cursor: &mut Cursor, mut each: impl FnMut(&Batch) -> T) -> Vec<T> {
    let (mut batch, mut results) = (Batch::new(), Vec::new());
    while cursor.take(&mut batch, 3) > 0 {
        while batch.len() > 0 {
            results.push(each(&batch));
            batch.pop(true);
        }
    }
    results
}

fn event(batch: &Batch) -> View<'_> {
    batch.first().unwrap().contents().0
}

fn read_numbers(cursor: &mut Cursor) -> Vec<u32> {
    read(cursor, |batch| number(event(batch)))
}

#[test]
fn each_cursor_reads_what_was_written_while_it_was_open() {
    let mut tail = Tail::new(None);
    let [mut whole, mut early] = [(); 2].map(|()| tail.open(0));
    (0..MANY).for_each(|n| write(&mut tail, Plain(n), None));
    tail.close(&mut early);
    let mut late = tail.open(0);
    tail.shrink();
    (MANY..2 * MANY).for_each(|n| write(&mut tail, Plain(n), None));
    drop(tail);
    assert_eq!(read_numbers(&mut whole), up_to(2 * MANY));
    assert_eq!(read_numbers(&mut early), up_to(MANY));
    assert_eq!(read_numbers(&mut late), Vec::from_iter(MANY..2 * MANY));
}

#[test]
fn a_lone_reader_follows_the_tail_between_small_and_large_chunks() {
    for preallocated in [None, Some(100)] {
        let mut tail = Tail::new(preallocated);
        let mut cursor = tail.open(0);
        for _ in 0..3 {
            (0..MANY).for_each(|n| write(&mut tail, Plain(n), None));
            tail.shrink();
            assert_eq!(read_numbers(&mut cursor), up_to(MANY));
        }
    }
}

#[test]
fn a_batch_ends_with_its_epoch() {
    let mut tail = Tail::new(None);
    let mut cursor = tail.open(0);
    for n in 0..MANY {
        if n % 2 == 1 {
            tail.make_room(EPOCH_STRIDE);
            tail.write_epoch(n.div_ceil(2).into());
        }
        write(&mut tail, Plain(n), None);
    }
    let epochs = read(&mut cursor, |batch| batch.epoch() as u32);
    assert_eq!(epochs, Vec::from_iter((0..MANY).map(|n| n.div_ceil(2))));
}

/// Writes events 0 to 3, in each form of record. Returns two cursors of one tail and one of another.
fn write_every_form(dropped: &Notes) -> [Cursor; 3] {
    let (mut first, mut second) = (Tail::new(None), Tail::new(None));
    let cursors = [first.open(0), first.open(0), second.open(0)];
    let mut storage = Storage::default();
    (0..2).for_each(|n| write(&mut first, Mortal::new(n, dropped), Some(&mut second)));
    for event in [
        with_unsent(Mortal::new(2, dropped), |event| storage.store(event)),
        with_unsent(Mortal::new(3, dropped), EventRef::in_arc),
    ] {
        write_item(&mut first, event.clone());
        write_item(&mut second, event);
    }
    cursors
}

#[test]
fn whichever_reader_is_last_drops_the_event() {
    for last in 0..3 {
        let dropped = Notes::default();
        let mut cursors = write_every_form(&dropped);
        cursors.swap(last, 2);
        for mut cursor in cursors {
            assert_eq!(dropped.read(), up_to(0));
            assert_eq!(read_numbers(&mut cursor), up_to(4));
        }
        assert_eq!(dropped.read(), up_to(4));
    }
}

#[test]
fn an_item_from_any_form_of_record_keeps_its_own_event_and_no_other() {
    for (keeper, kept) in [(0, 1), (2, 1), (0, 2), (2, 3)] {
        let dropped = Notes::default();
        let to_item = |batch: &Batch| batch.first().unwrap().to_item();
        let items = write_every_form(&dropped).map(|mut cursor| read(&mut cursor, to_item));
        let item = items[keeper][kept as usize].clone();
        drop(items);
        assert_eq!(number(item.event.view()), kept);
        assert_eq!(dropped.read().len(), 3);
        drop(item);
        assert_eq!(dropped.sorted(), up_to(4));
    }
}

#[test]
fn readers_on_other_threads_see_whole_records() {
    let (mut first, mut second, dropped) = (Tail::new(None), Tail::new(None), Notes::default());
    thread::scope(|scope| {
        for mut cursor in [first.open(0), first.open(0), second.open(0)] {
            scope.spawn(move || {
                let mut seen = Vec::new();
                while seen.len() < MANY as usize {
                    seen.extend(read_numbers(&mut cursor));
                    thread::yield_now();
                }
                assert_eq!(seen, up_to(MANY));
            });
        }
        (0..MANY).for_each(|n| write(&mut first, Mortal::new(n, &dropped), Some(&mut second)));
        drop((first, second));
    });
    assert_eq!(dropped.sorted(), up_to(MANY));
}

/// Bytes with no alignment, which check themselves when they are dropped.
struct Bytes<const N: usize>([u8; N]);
impl<const N: usize> Event for Bytes<N> {}

impl<const N: usize> Drop for Bytes<N> {
    fn drop(&mut self) {
        assert_eq!(self.0, [0xff; N]);
    }
}

#[test]
fn the_count_of_owners_fits_behind_an_event_of_any_length() {
    fn fill<const N: usize>() {
        let mut tail = Tail::new(None);
        let cursors = [tail.open(0), tail.open(0)];
        (0..9).for_each(|_| write(&mut tail, Bytes([0xff; N]), None));
        for mut cursor in cursors {
            let bytes = read(&mut cursor, |b| event(b).get::<Bytes<N>>(None).unwrap().0);
            assert_eq!(bytes, [[0xff; N]; 9]);
        }
    }
    for fill in [fill::<0>, fill::<1>, fill::<8>, fill::<15>, fill::<17>] {
        fill();
    }
    // The longest for a small chunk, the shortest that is not, and the longest of all.
    for fill in [fill::<192>, fill::<193>, fill::<2032>] {
        fill();
    }
    assert!(!Header::fits(Kind::of::<Bytes<2033>>()));
}

#[test]
fn storage_takes_back_only_a_plain_event_of_its_current_chunk() {
    struct Wide([u8; 2040]);
    impl Event for Wide {}

    let (mut storage, dropped) = (Storage::default(), Notes::default());
    let [old, new] = [0, 1].map(|n| with_unsent(Plain(n), |event| storage.store(event)));
    let copy = new.clone();
    assert!(storage.take_back(new).is_none());
    let mortal = with_unsent(Mortal::new(7, &dropped), |event| storage.store(event));
    drop(storage.take_back(mortal).unwrap());
    assert_eq!(dropped.read(), [7]);

    let wide = [(); 4].map(|()| with_unsent(Wide([9; _]), |event| storage.store(event)));
    let old = storage.take_back(old).unwrap();
    drop(storage);
    assert_eq!([old, copy].map(|event| number(event.view())), [0, 1]);
    assert_eq!(wide[3].view().get::<Wide>(None).unwrap().0[2039], 9);
}
