//! A chat server with server-sent events. Each connection is a receiver of its room's key, and
//! begins with the room's last message. Ctrl-C writes what is left of the transcript.
//!
//! ```sh
//! cargo run --example chat_rooms -- 3000 chat.log     # the port (0 picks a free one), and the transcript
//! curl -N localhost:3000/rooms/rust                   # listens
//! curl localhost:3000/rooms/rust -d 'hello'           # speaks
//! curl localhost:3000/rooms/rust -d '/rooms'          # a command; the other is /last
//! ```

use std::convert::Infallible;
use std::fs::File;
use std::io::Write;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use axum::Router;
use axum::extract::{self, Path, State};
use axum::http::StatusCode;
use axum::middleware::{self, Next};
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use futures_lite::StreamExt;
use tracing::Instrument;
use typebus::{Event, EventBus, Key, Overflow, Request, RequestError, Retained};

const ROOMS: usize = 10_000;
const PATIENCE: Duration = Duration::from_secs(5);

struct Message {
    room: String,
    text: String,
}
struct Command {
    room: String,
    name: String,
}

impl Event for Message {
    fn key(&self) -> Option<Key<'_>> {
        Some(self.room.as_str().into())
    }
}
impl Event for Command {}
impl Request for Command {
    type Reply = String;
}

#[derive(Clone)]
struct Chat {
    bus: EventBus,
    last: Retained<Message>,
}

type Refusal = (StatusCode, String);

fn unavailable(error: impl ToString) -> Refusal {
    (StatusCode::SERVICE_UNAVAILABLE, error.to_string())
}

async fn listen(State(chat): State<Chat>, Path(room): Path<String>) -> Result<Response, Refusal> {
    // A client that stops reading loses its oldest messages, and holds up nobody.
    let lossy = chat.last.on().capacity(64).overflow(Overflow::DropOldest);
    let messages = lossy.key(room).receiver().map_err(unavailable)?;
    let events = messages
        .into_stream()
        .map(|message| Ok::<_, Infallible>(sse::Event::default().data(&message.text)));
    Ok(Sse::new(events)
        .keep_alive(KeepAlive::default())
        .into_response())
}

async fn speak(
    State(chat): State<Chat>,
    Path(room): Path<String>,
    text: String,
) -> Result<String, Refusal> {
    if room.contains(char::is_control) || text.contains(char::is_control) {
        return Err((
            StatusCode::BAD_REQUEST,
            "a room or a message is one line of text".into(),
        ));
    }
    let Some(name) = text.strip_prefix('/').map(str::to_owned) else {
        let published = chat.bus.publish_async(Message { room, text }).await;
        return published.map(|()| String::new()).map_err(unavailable);
    };
    let reply = chat
        .bus
        .request_async(Command { room, name }, PATIENCE)
        .await;
    reply.map_err(|error| match error {
        RequestError::Failed(error) => (StatusCode::BAD_REQUEST, error.to_string()),
        other => unavailable(other),
    })
}

fn answer(last: &Retained<Message>, command: &Command) -> Result<String> {
    tracing::info!(command = command.name, "answering");
    match &*command.name {
        "last" => Ok(last
            .get(&command.room)
            .context("nobody has spoken here")?
            .text
            .clone()),
        "rooms" => {
            let rooms: Vec<_> = last.snapshot().iter().map(|m| m.room.clone()).collect();
            Ok(rooms.join(", "))
        }
        _ => bail!("the commands are /last and /rooms"),
    }
}

fn write(mut transcript: &File, batch: &[Arc<Message>]) -> Result<()> {
    let lines = batch.iter().map(|m| format!("{}\t{}\n", m.room, m.text));
    transcript.write_all(lines.collect::<String>().as_bytes())?;
    transcript.sync_data()?;
    tracing::info!(messages = batch.len(), "written");
    Ok(())
}

/// Under `handler_spans = "inherit"`, this span is on the log lines of the request's handlers too.
async fn with_id(request: extract::Request, next: Next) -> Response {
    static IDS: AtomicU64 = AtomicU64::new(1);
    let span = tracing::info_span!("request", id = IDS.fetch_add(1, Relaxed));
    next.run(request).instrument(span).await
}

#[tokio::main]
async fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let port = arguments.next().map_or(Ok(3000), |port| port.parse())?;
    let path = arguments.next().unwrap_or("chat.log".into());
    let transcript = File::options().append(true).create(true).open(&path);
    let transcript = transcript.with_context(|| format!("could not open {path}"))?;
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .init();

    let bus = EventBus::from_config(toml::from_str(
        "dispatcher = 'pool'\nhandler_spans = 'inherit'",
    )?)?;
    let chat = Chat {
        last: bus.retain(ROOMS),
        bus: bus.clone(),
    };
    let last = chat.last.clone();
    let _commands = bus
        .on::<Command>()
        .respond(move |command| answer(&last, command))?;
    let linger = Duration::from_millis(200);
    let _writer = bus
        .on::<Message>()
        .subscribe_batch(500, linger, move |batch| write(&transcript, batch))?;

    let app = Router::new()
        .route("/rooms/{room}", get(listen).post(speak))
        .layer(middleware::from_fn(with_id))
        .with_state(chat);
    let listener = tokio::net::TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await?;
    println!("listening on {}", listener.local_addr()?);
    // Event streams never end by themselves, so the server does not wait for its connections.
    tokio::select! {
        served = axum::serve(listener, app) => served?,
        signal = tokio::signal::ctrl_c() => signal?,
    }

    bus.shutdown_async(PATIENCE).await?;
    println!(
        "closed: slow clients missed {} messages",
        bus.stats().dropped
    );
    Ok(())
}
