//! A group's reader that meets a record which does not decode.

use crate::suite::*;
use crate::support::Seen;

#[test]
fn a_readers_dead_letter_counts_as_failed_and_reaches_on_error() {
    run(|fx| {
        let (orders, told) = (super::picky(fx), Seen::new());
        let noted = told.clone();
        fx.broker
            .on_error(move |letter| noted.push(letter.subscriber().to_owned()));
        publish(&orders, 12..15);
        let mut reader = fx.member(&orders, "g").reader().unwrap();
        assert_eq!(ids(&take(&mut reader, 2)), [12, 14]);
        assert_eq!(
            (fx.broker.stats().failed, told.get()),
            (1, vec![fx.name("g")])
        );
    });
}
