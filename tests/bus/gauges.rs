//! A recorder that comes late is shown the true depths.

use metrics_exporter_prometheus::PrometheusBuilder;
use typebus::EventBus;

use crate::rig::*;

/// Records to a new recorder, and checks the depths of the bus and of its subscriber.
#[track_caller]
fn assert_a_new_recorder_shows(bus: &EventBus, depth: u64) {
    let recorder = PrometheusBuilder::new().build_recorder();
    metrics::with_local_recorder(&recorder, || bus.record_metrics());
    let text = recorder.handle().render();
    for gauge in ["typebus_queued{", "typebus_subscriber_queued{"] {
        let line = text.lines().find(|line| line.starts_with(gauge));
        let shown = line.and_then(|line| line.rsplit(' ').next());
        assert_eq!(shown, Some(&*depth.to_string()), "{gauge} in\n{text}");
    }
}

#[test]
fn a_recorder_installed_after_the_first_recording_shows_the_true_depth() {
    // The queue has since been emptied, has shrunk, or is as it was.
    for read in [5, 2, 0] {
        let bus = EventBus::builder().name(format!("late {read}"));
        let bus = bus.build().unwrap();
        let receiver = bus.receiver::<A>();
        publish_all(&bus, 0..5);
        metrics::with_local_recorder(&metrics::NoopRecorder, || bus.record_metrics());
        assert_eq!(receiver.try_iter().take(read).count(), read);
        assert_a_new_recorder_shows(&bus, 5 - read as u64);
    }
}
