//! The unsafe modules: what is in use is alive, and what is not is dropped, once.

use std::sync::Arc;

use super::{Notes, check};
use crate::event::{Cells, Envelope, Kind, Parcel, free_spares};
use crate::runtime::lease::{Leased, Threads};
use crate::runtime::sync::thread;
use crate::{Event, Supertypes};

/// Notes its number when it is dropped.
struct Mortal(u32, Notes);

impl Drop for Mortal {
    fn drop(&mut self) {
        self.1.push(self.0);
    }
}

trait Numbered: Event {
    fn number(&self) -> u32;
}

impl Numbered for Mortal {
    fn number(&self) -> u32 {
        self.0
    }
}

impl Event for Mortal {
    fn supertypes(supertypes: &mut Supertypes<Self>) {
        supertypes.add::<dyn Numbered>(|event| event);
    }
}

fn parcel(number: u32, dropped: &Notes) -> Parcel {
    Parcel::new(Mortal(number, dropped.clone()), Kind::of::<Mortal>())
}

/// Lets others run while `value` is in use.
fn use_slowly(value: &dyn Numbered, dropped: &Notes) {
    let number = value.number();
    thread::yield_now();
    assert!(!dropped.read().contains(&number), "dropped while in use");
}

fn join_all<const N: usize>(threads: [thread::JoinHandle<()>; N]) {
    threads.into_iter().for_each(|t| t.join().unwrap());
}

/// Guards the second load in `Leased::lease`, and `collect` in the drop of a `Lease`.
#[test]
fn a_replaced_value_lives_until_its_last_lease_ends_and_no_longer() {
    check(3_000, || {
        let (threads, dropped) = (Threads::<()>::new(), Notes::default());
        let cell = Arc::new(Leased::empty(&threads));
        let value = |number| Some(Arc::new(Mortal(number, dropped.clone())));
        cell.replace(value(0));
        let readers = [(); 2].map(|()| {
            let (cell, dropped) = (cell.clone(), dropped.clone());
            thread::spawn(move || {
                if let Some(lease) = cell.lease() {
                    // A second lease would end the first one's note.
                    drop(cell.lease());
                    use_slowly(&*lease, &dropped);
                }
            })
        });
        for number in 1..=2 {
            cell.replace(value(number));
            threads.collect();
        }
        join_all(readers);
        assert_eq!(dropped.sorted(), [0, 1]);
    });
}

/// Guards the count of `owners` and `arena::share` in `Parcel::clone`.
#[test]
fn the_last_owner_of_a_parcel_drops_its_event_and_frees_its_chunk() {
    check(2_000, || {
        free_spares();
        let dropped = Notes::default();
        let noted = dropped.clone();
        // The arena ends with its thread, at any moment of the owners' work.
        let publisher = thread::spawn(move || {
            let parcels = [0, 1].map(|number| parcel(number, &noted));
            [parcels.clone(), parcels].map(|parcels| {
                let dropped = noted.clone();
                thread::spawn(move || {
                    let kept = parcels[0].clone();
                    Parcel::drop_all(parcels.into_iter());
                    use_slowly(kept.view().get::<Mortal>().unwrap(), &dropped);
                    assert_eq!(free_spares(), 0, "a chunk was spare while in use");
                })
            })
        });
        join_all(publisher.join().unwrap());
        assert_eq!((dropped.sorted(), free_spares()), (vec![0, 1], 1));
    });
}

/// Guards the check of the lap in `filling`.
#[test]
fn a_collector_takes_each_parcel_once() {
    check(1_000, || {
        let (cells, mut collector) = Cells::new(2);
        let (cells, dropped) = (Arc::new(cells), Notes::default());
        // The second lap must not take what the first one left in the cells.
        for lap in [[0, 1], [2, 3]] {
            let fillers = lap.map(|number| {
                let (cells, dropped) = (cells.clone(), dropped.clone());
                thread::spawn(move || cells.put(number.into(), parcel(number, &dropped)))
            });
            for number in lap {
                let taken = loop {
                    match collector.take() {
                        Some(taken) => break taken,
                        None => thread::yield_now(),
                    }
                };
                assert!(!cells.is_filled(u64::from(number) + 2), "on the next lap");
                assert_eq!(taken.view().get::<Mortal>().unwrap().0, number);
            }
            join_all(fillers);
        }
        assert_eq!(dropped.read(), [0, 1, 2, 3]);
    });
}

/// Guards the clone of the event's `Arc` in `View::share`.
#[test]
fn a_shared_view_keeps_its_event_after_the_parcel_has_gone() {
    check(1_000, || {
        let dropped = Notes::default();
        let envelope = Envelope::new(Arc::new(Mortal(7, dropped.clone())));
        let parcel = Parcel::enveloped(envelope, Kind::of::<Mortal>());
        let shares: [fn(&Parcel) -> Arc<dyn Numbered>; 2] = [
            |parcel| parcel.view().share::<Mortal>().unwrap(),
            |parcel| parcel.view().share::<dyn Numbered>().unwrap(),
        ];
        let owners = shares.map(|share| {
            let (parcel, dropped) = (parcel.clone(), dropped.clone());
            thread::spawn(move || {
                let shared = share(&parcel);
                drop(parcel);
                assert_eq!(shared.number(), 7);
                use_slowly(&*shared, &dropped);
            })
        });
        drop(parcel);
        join_all(owners);
        assert_eq!(dropped.read(), [7]);
    });
}
