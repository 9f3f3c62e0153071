use typebus::TopicError;

use super::*;

fn note_topic(seen: &Seen<(String, u64)>) -> impl Fn(&Record<Order>) + use<> {
    let seen = seen.clone();
    move |record| seen.push((record.topic().to_owned(), record.id))
}

#[test]
fn a_pattern_hears_matching_topics_and_those_created_later_from_their_start() {
    run(|fx| {
        let create = |name| fx.builder(name).create().unwrap();
        let placed = create("orders.placed");
        publish(&placed, [0]);
        let (one, rest) = (Seen::new(), Seen::new());
        let pattern = |text| fx.broker.matching::<Order>(fx.name(text)).json();
        let _one = pattern("orders.*").subscribe(note_topic(&one)).unwrap();
        let _rest = pattern("orders.>").subscribe(note_topic(&rest)).unwrap();

        publish(&placed, [1]);
        for (name, id) in [("orders.paid", 2), ("orders.eu.paid", 3), ("orders", 4)] {
            publish(&create(name), [id]);
        }
        let text = fx.broker.topic::<String>(fx.name("orders.notes")).json();
        text.create()
            .unwrap()
            .publish("another type".into())
            .unwrap();
        fx.flush();

        let heard = |name, id| (fx.name(name), id);
        let mut expected = vec![heard("orders.paid", 2), heard("orders.placed", 1)];
        assert_eq!(sorted(one.get()), expected);
        expected.insert(0, heard("orders.eu.paid", 3));
        assert_eq!(sorted(rest.get()), expected);
    });
}

#[test]
fn a_pattern_in_a_group_commits_each_topic_and_never_hears_its_dead_letters() {
    run(|fx| {
        let pattern = fx.broker.matching::<Order>(fx.name("orders.>")).json();
        let member = pattern.consumer().group(fx.name("g")).attempts(1);
        let sub = member.subscribe(|_| anyhow::bail!("no")).unwrap();
        let topics = ["orders.a", "orders.b"].map(|name| fx.builder(name).create().unwrap());
        topics.iter().for_each(|topic| drop(publish(topic, [1])));
        fx.flush();
        assert_eq!(sub.stats().failed, 2);
        assert!(topics.iter().all(|topic| fx.commits(topic, "g") == [1]));
    });
}

#[test]
fn a_malformed_pattern_is_refused() {
    run(|fx| {
        let pattern = fx.broker.matching::<Order>("orders.>.paid").json();
        assert_fails!(pattern.subscribe(|_| ()), TopicError::InvalidName { .. });
    });
}
