//! Handlers that take batches, and listeners.

use std::sync::Arc;

use typebus::{Commit, Listener};

use super::*;

fn note_batch(seen: &Seen<Vec<u64>>) -> impl Fn(&[Record<Order>]) + use<> {
    let seen = seen.clone();
    move |batch| seen.push(ids(batch))
}

#[test]
fn a_batch_goes_when_it_is_full_or_on_a_flush_and_is_then_committed() {
    for commit in [Commit::AfterHandling, Commit::BeforeHandling] {
        run(move |fx| {
            let (orders, seen) = (fx.orders(1), Seen::new());
            publish(&orders, 0..10);
            let member = fx.member(&orders, "g").commit(commit);
            let _member = member.subscribe_batch(4, HOUR, note_batch(&seen)).unwrap();
            assert_eq!(seen.wait_for(2), [list(0..4), list(4..8)]);
            fx.flush();
            assert_eq!(
                (&seen.get()[2..], fx.commits(&orders, "g")),
                (&[vec![8, 9]][..], vec![10])
            );
        });
    }
}

#[test]
fn a_batch_goes_after_its_linger_or_at_a_cancel() {
    run(|fx| {
        let (orders, seen) = (fx.orders(1), [Seen::new(), Seen::new()]);
        let _brief = earliest(&orders).subscribe_batch(9, BRIEF, note_batch(&seen[0]));
        let patient = earliest(&orders).subscribe_batch(9, HOUR, note_batch(&seen[1]));
        publish(&orders, [1]);
        assert_eq!(
            (seen[0].wait_for(1), seen[1].get()),
            (vec![vec![1]], vec![])
        );
        patient.unwrap().join(LONG).unwrap();
        assert_eq!(seen[1].get(), [[1]]);
    });
}

#[test]
fn a_batch_is_retried_whole_and_then_each_record_is_a_dead_letter() {
    run(|fx| {
        let (orders, seen, (_runtime, tokio)) = (fx.orders(1), Seen::new(), runtime());
        publish(&orders, 0..6);
        let (member, noted) = (fx.member(&orders, "g").attempts(2), note_batch(&seen));
        let _member = member
            .dispatcher(tokio)
            .subscribe_batch_async(3, HOUR, move |batch| {
                noted(&batch);
                async move {
                    anyhow::ensure!(batch[0].id != 0, "no");
                    Ok(())
                }
            });
        seen.wait_for(3);
        fx.flush();
        assert_eq!(seen.get(), [list(0..3), list(0..3), list(3..6)]);
        assert_eq!(
            fx.letters(&orders),
            [0, 1, 2].map(|id| (id, "no".to_owned()))
        );
        assert_eq!(fx.commits(&orders, "g"), [6]);
    });
}

#[test]
fn a_size_or_a_linger_past_its_limit_is_refused_by_name() {
    run(|fx| {
        let orders = fx.orders(1);
        for (size, linger, name) in [
            (0, HOUR, "size"),
            (1 << 21, HOUR, "size"),
            (1, Duration::MAX, "linger"),
        ] {
            let refused = orders.consumer().subscribe_batch(size, linger, |_| ());
            assert!(refused.unwrap_err().to_string().contains(name));
        }
    });
}

struct Total(u64, Seen<u64>);

impl Listener<Record<Order>> for Total {
    async fn handle(&mut self, record: Arc<Record<Order>>) -> anyhow::Result<()> {
        tokio::task::yield_now().await;
        self.0 += record.id;
        self.1.push(self.0);
        Ok(())
    }
}

#[test]
fn a_listener_keeps_its_state_and_refuses_concurrency() {
    run(|fx| {
        let (orders, seen, (_runtime, tokio)) = (fx.orders(1), Seen::new(), runtime());
        let member = || fx.member(&orders, "g").dispatcher(tokio.clone());
        let refused = member()
            .concurrency(2)
            .subscribe_listener(Total(0, seen.clone()));
        assert!(refused.unwrap_err().to_string().contains("concurrency"));
        let _member = member().subscribe_listener(Total(0, seen.clone())).unwrap();
        publish(&orders, 1..5);
        fx.flush();
        assert_eq!(seen.get(), [1, 3, 6, 10]);
    });
}
