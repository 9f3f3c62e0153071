//! An HTTP service whose requests publish, and whose async handlers react. Ctrl-C drains them.
//!
//! ```sh
//! cargo run --example axum_service -- 3000      # the port; 0 picks a free one
//! curl localhost:3000/orders --json '{"id": 7, "cents": 1250}'
//! curl localhost:3000/metrics
//! ```

use std::net::Ipv4Addr;
use std::time::Duration;

use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use metrics_exporter_prometheus::PrometheusBuilder;
use typebus::{Event, EventBus, Key};

#[derive(serde::Deserialize)]
struct OrderPlaced {
    id: u64,
    cents: u64,
}
struct ReceiptSent {
    order: u64,
}

impl Event for OrderPlaced {
    fn key(&self) -> Option<Key<'_>> {
        Some(self.id.into())
    }
}
impl Event for ReceiptSent {}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let port = std::env::args()
        .nth(1)
        .map_or(Ok(3000), |port| port.parse())?;
    let prometheus = PrometheusBuilder::new().install_recorder()?;
    let bus = EventBus::builder()
        .name("shop")
        .attempts(3)
        .backoff(Duration::from_millis(100))
        .build()?;

    let receipts = bus.publisher();
    let mailing = bus
        .on::<OrderPlaced>()
        .name("mailer")
        .concurrency(8)
        .timeout(Duration::from_secs(5));
    let _mailer = mailing.subscribe_async(move |order| {
        let receipts = receipts.clone();
        async move {
            tokio::time::sleep(Duration::from_millis(200)).await; // The mail server.
            println!("mailed order {}: {} cents", order.id, order.cents);
            Ok(receipts
                .publish_async(ReceiptSent { order: order.id })
                .await?)
        }
    })?;
    let _audit = bus
        .on::<ReceiptSent>()
        .name("audit")
        .subscribe_async(|receipt| async move {
            println!("audited order {}", receipt.order);
        })?;

    let (orders, observed) = (bus.publisher::<OrderPlaced>(), bus.clone());
    let place = move |Json(order)| async move {
        match orders.publish_async(order).await {
            Ok(()) => StatusCode::ACCEPTED,
            Err(_) => StatusCode::SERVICE_UNAVAILABLE,
        }
    };
    let scrape = move || async move {
        observed.record_metrics();
        prometheus.render()
    };
    let app = Router::new()
        .route("/orders", post(place))
        .route("/metrics", get(scrape));

    let ctrl_c = tokio::spawn(tokio::signal::ctrl_c());
    let listener = tokio::net::TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await?;
    println!("listening on {}", listener.local_addr()?);
    axum::serve(listener, app)
        .with_graceful_shutdown(async { drop(ctrl_c.await) })
        .await?;

    bus.shutdown_async(Duration::from_secs(10)).await?;
    println!("drained: {} deliveries", bus.stats().delivered);
    Ok(())
}
