//! Single faults, each with the exact outcome that it should have.

use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use super::support::{Latch, eventually, within_deadline};
use super::{ROOT, append, append_at, open, open_topic, partition_dir, read_from, values};
use crate::store::disk::handles::Files;
use crate::store::disk::sim::{Fault, Keep, Op, Sim};
use crate::store::disk::{DiskStore, Repair, layout, salvage, verify};
use crate::store::{ByteLog, ByteStore, Fsync, Retention, Settings, Timestamp, TopicError};

const FULL: Fault = Fault::Fail(ErrorKind::StorageFull);

/// Fails the next step of each of these kinds.
fn fail_next<const N: usize>(sim: &Sim, ops: [Op; N], fault: Fault) {
    let mut left = ops.to_vec();
    sim.plan(move |_, op| {
        left.remove(left.iter().position(|&planned| planned == op)?);
        Some(fault)
    });
}

fn die(sim: &Sim, open: (DiskStore, Arc<dyn ByteLog>), power_cut: Option<Keep>) {
    sim.machine().dead = true;
    drop(open);
    sim.restart(power_cut);
}

#[test]
fn an_append_that_fails_half_way_is_taken_back_and_later_ones_work() {
    for seed in 0..20 {
        let sim = Sim::new(seed);
        let (store, log) = open_topic(&sim, Fsync::Always);
        append(&log, "a").unwrap();
        fail_next(&sim, [Op::Write], FULL);
        let refused = append(&log, [7; 3_000]).unwrap_err();
        let TopicError::Io { path, error, .. } = refused else {
            panic!("{refused}");
        };
        assert_eq!(error.kind(), ErrorKind::StorageFull);
        assert_eq!(path, layout::segment(&partition_dir(), 0));
        assert_eq!(append(&log, "c").unwrap(), 1);
        assert_eq!(append(&log, "d").unwrap(), 2);
        die(&sim, (store, log), Some(Keep::Torn));

        let (store, log) = open_topic(&sim, Fsync::Always);
        assert_eq!(values(&log), [b"a", b"c", b"d"]);
        assert_eq!(store.repairs(), []);
    }
}

#[test]
fn an_append_that_cannot_be_taken_back_stops_the_partition() {
    let sim = Sim::new(0);
    let (_store, log) = open_topic(&sim, Fsync::Always);
    fail_next(&sim, [Op::Write, Op::Trim], FULL);
    let (first, second) = (append(&log, "a"), append(&log, "b"));
    assert!(matches!(first, Err(TopicError::Indeterminate { .. })));
    assert!(matches!(second, Err(TopicError::NeedsReopen { .. })));
}

#[test]
fn a_failed_fsync_is_never_retried_and_the_partition_refuses_writes_until_reopened() {
    let sim = Sim::new(0);
    let (store, log) = open_topic(&sim, Fsync::Always);
    append(&log, "a").unwrap();
    fail_next(&sim, [Op::Sync], Fault::Fail(ErrorKind::Other));
    let syncs = sim.machine().syncs;
    let (doubtful, refused) = (append(&log, [1; 2_000]), append(&log, "c"));
    assert!(matches!(doubtful, Err(TopicError::Indeterminate { .. })));
    assert!(matches!(refused, Err(TopicError::NeedsReopen { .. })));
    assert_eq!(values(&log), [b"a"], "readers see only what is synced");
    assert!(store.close(Instant::now()).is_err());
    drop((store, log));
    assert_eq!(sim.machine().syncs, syncs);

    // The cache still shows the record that the device never got. If reopening took its word,
    // the power cut would leave a hole before `d`.
    let (store, log) = open_topic(&sim, Fsync::Always);
    append(&log, "d").unwrap();
    die(&sim, (store, log), Some(Keep::Nothing));
    let (_store, log) = open_topic(&sim, Fsync::Always);
    assert_eq!(values(&log), [&b"a"[..], &[1; 2_000], b"d"]);
}

#[cfg(unix)]
#[test]
fn running_out_of_descriptors_does_not_stop_the_partition() {
    let sim = Sim::new(0);
    let (store, log) = open_topic(&sim, Fsync::Always);
    fail_next(&sim, [Op::SyncDir], Fault::NoDescriptors);
    let doubtful = append(&log, "a");
    assert!(matches!(doubtful, Err(TopicError::Indeterminate { .. })));
    append(&log, "b").unwrap();
    die(&sim, (store, log), Some(Keep::Nothing));
    assert_eq!(values(&open_topic(&sim, Fsync::Always).1), [b"a", b"b"]);
}

#[test]
fn publishers_that_arrive_during_an_fsync_share_the_next() {
    within_deadline(|| {
        let sim = Sim::new(0);
        let (_store, log) = open_topic(&sim, Fsync::Always);
        let (segment, fs) = (layout::segment(&partition_dir(), 0), sim.fs());
        let empty = fs.len(&segment).unwrap();
        append(&log, "x").unwrap();
        let frame = fs.len(&segment).unwrap() - empty;

        let (entered, leave) = (Latch::new(), Latch::new());
        let (enter, left) = (entered.clone(), leave.clone());
        let syncs = sim.machine().syncs;
        sim.machine().after_sync = Some(Arc::new(move || {
            enter.open();
            left.wait();
        }));
        thread::scope(|scope| {
            scope.spawn(|| append(&log, "x").unwrap());
            entered.wait();
            for _ in 0..15 {
                scope.spawn(|| append(&log, "x").unwrap());
            }
            let written = || fs.len(&segment).unwrap() == empty + 17 * frame;
            eventually("all have written", written);
            assert_eq!(values(&log).len(), 1, "a record is shown before its fsync");
            leave.open();
        });
        // The last to write may not yet have taken its ticket when the second fsync begins.
        assert!((2..=3).contains(&(sim.machine().syncs - syncs)));
        assert_eq!(values(&log).len(), 17);
    });
}

#[test]
fn a_period_syncs_with_no_further_call() {
    let sim = Sim::new(0);
    let (store, log) = open_topic(&sim, Fsync::Every(Duration::from_millis(1)));
    append(&log, "a").unwrap();
    let index = layout::index(&partition_dir(), 0);
    eventually("a checkpoint", || sim.fs().len(&index).is_ok());
    let syncs = sim.machine().syncs;
    append(&log, "b").unwrap();
    eventually("another fsync", || sim.machine().syncs > syncs);
    die(&sim, (store, log), Some(Keep::Nothing));
    assert_eq!(values(&open_topic(&sim, Fsync::Never).1), [b"a", b"b"]);
}

#[test]
fn a_read_only_file_system_is_named_as_such() {
    let sim = Sim::new(0);
    drop(open_topic(&sim, Fsync::Always));
    sim.plan(|_, op| (op != Op::Look).then_some(Fault::Fail(ErrorKind::ReadOnlyFilesystem)));
    let refused = open(&sim, Fsync::Always).err();
    assert!(matches!(refused, Some(TopicError::ReadOnly { .. })));
}

/// Three records, a crash, and then a sector of the second turns to zeros.
fn hole_after_a_crash(fsync: Fsync) -> Sim {
    let sim = Sim::new(0);
    let (store, log) = open_topic(&sim, fsync);
    for value in [&b"a"[..], &[1; 2_000], b"c"] {
        append(&log, value).unwrap();
    }
    die(&sim, (store, log), None);
    let segment = layout::segment(&partition_dir(), 0);
    sim.edit(&segment, |bytes| bytes[512..1024].fill(0));
    sim
}

#[test]
fn a_hole_in_what_was_never_synced_is_a_torn_tail() {
    let (store, log) = open_topic(&hole_after_a_crash(Fsync::Never), Fsync::Never);
    assert_eq!(values(&log), [b"a"]);
    assert!(matches!(
        store.repairs(),
        [Repair::Trimmed { byte: 77, .. }]
    ));
}

#[test]
fn a_hole_in_what_a_later_frame_knows_was_synced_is_damage() {
    let refused = open(&hole_after_a_crash(Fsync::Always), Fsync::Always).err();
    assert!(matches!(
        refused,
        Some(TopicError::Damaged { byte: 77, .. })
    ));
}

#[test]
fn a_hole_in_what_only_the_checkpoint_knows_was_synced_is_damage() {
    let sim = Sim::new(0);
    let (store, log) = open_topic(&sim, Fsync::Never);
    append(&log, "a").unwrap();
    append(&log, [1; 2_000]).unwrap();
    drop((store, log));
    let segment = layout::segment(&partition_dir(), 0);
    sim.edit(&segment, |bytes| bytes[512..1024].fill(0));
    let refused = open(&sim, Fsync::Never).err();
    assert!(matches!(
        refused,
        Some(TopicError::Damaged { byte: 77, .. })
    ));
}

#[test]
fn no_flipped_bit_in_an_unsynced_tail_passes_for_a_tear() {
    let sim = Sim::new(0);
    let (store, log) = open_topic(&sim, Fsync::Never);
    append(&log, "a").unwrap();
    append(&log, [0; 4]).unwrap();
    die(&sim, (store, log), None);
    let segment = layout::segment(&partition_dir(), 0);
    for bit in 0..8 * sim.fs().len(&segment).unwrap() as usize {
        let flip = || sim.edit(&segment, |bytes| bytes[bit / 8] ^= 1 << (bit % 8));
        flip();
        let refused = open(&sim, Fsync::Never).err();
        assert!(matches!(refused, Some(TopicError::Damaged { .. })), "{bit}");
        flip();
    }
}

#[test]
fn salvage_can_lose_power_at_any_step_and_be_run_again() {
    let (root, segment) = (Path::new(ROOT), layout::segment(&partition_dir(), 0));
    for step in 0.. {
        let sim = hole_after_a_crash(Fsync::Always);
        let damaged = sim.fs().read(&segment, usize::MAX).unwrap();
        sim.plan(move |now, _| (now == step).then_some(Fault::Die));
        let finished = salvage::store(sim.fs(), root).is_ok();
        sim.restart(Some(Keep::Torn));
        salvage::store(sim.fs(), root).unwrap();

        let kept = sim.fs().read(&layout::kept(&segment, 1), usize::MAX);
        assert_eq!(kept.unwrap(), damaged);
        let (_store, log) = open_topic(&sim, Fsync::Always);
        let (records, gaps) = read_from(&log, &[0], usize::MAX).unwrap();
        assert!(records.iter().map(|it| &it.value).eq([b"a", b"c"]));
        assert!(matches!(&gaps[..], [gap] if *gap == (1..2)));
        if finished {
            break;
        }
    }
}

#[test]
fn a_power_cut_does_not_bring_back_a_batch_that_was_refused() {
    for seed in 0..50 {
        let sim = Sim::new(seed);
        let (store, log) = open_topic(&sim, Fsync::Never);
        fail_next(&sim, [Op::Write], FULL);
        let frames = vec![vec![1; 33_000]; 3];
        assert!(append_at(&*log, 0, &frames, Timestamp(0)).1.is_err());
        die(&sim, (store, log), Some(Keep::Torn));
        assert_eq!(values(&open_topic(&sim, Fsync::Never).1).len(), 0);
    }
}

#[test]
fn a_segment_does_not_grow_once_its_successor_may_exist() {
    let sim = Sim::new(0);
    let store = open(&sim, Fsync::Always).unwrap();
    let log = store.open("t", Some(&Settings::default())).unwrap();
    let now = Timestamp::now();
    let next_week = Timestamp(now.0 + 7 * 86_400_000_000_000);
    let append = |value: &str, time| append_at(&*log, 0, &[value.into()], time).1;
    append("a", now).unwrap();
    fail_next(&sim, [Op::Write, Op::Write], FULL);
    append("b", next_week).unwrap_err();
    // The clock is set right again, so the old segment would do.
    append("c", now).unwrap();
    die(&sim, (store, log), None);
    let (_store, log) = open_topic(&sim, Fsync::Always);
    assert_eq!(values(&log), [b"a", b"c"]);
    assert_eq!(log.bounds().unwrap()[0], 0..2);
}

#[test]
fn a_power_cut_after_retention_leaves_no_hole() {
    let settings = Settings {
        segment_records: Some(1),
        retention: Some(Retention {
            records: Some(1),
            ..Retention::default()
        }),
        ..Settings::default()
    };
    for seed in 0..20 {
        let sim = Sim::new(seed);
        let store = open(&sim, Fsync::Never).unwrap();
        let log = store.open("t", Some(&settings)).unwrap();
        let appended = append_at(&*log, 0, &vec![vec![1]; 6], Timestamp(0));
        assert_eq!(
            (appended.0[5], log.bounds().unwrap()[0].start),
            (Some(5), 5)
        );
        die(&sim, (store, log), Some(Keep::Torn));
        let files = Files::new(sim.fs(), false);
        assert!(verify::store(&files, Path::new(ROOT)).unwrap().is_empty());
    }
}

#[test]
fn a_new_store_is_durable_even_if_nobody_synced_the_directories_above_it() {
    let sim = Sim::new(0);
    for dir in ["/var", ROOT] {
        sim.fs().create_dir(Path::new(dir)).unwrap();
    }
    let (store, log) = open_topic(&sim, Fsync::Always);
    append(&log, "a").unwrap();
    die(&sim, (store, log), Some(Keep::Nothing));
    assert_eq!(values(&open_topic(&sim, Fsync::Always).1), [b"a"]);
}
