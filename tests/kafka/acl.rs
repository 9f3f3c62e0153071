//! Grants rights in Kafka's own protocol. rdkafka has no call for that, and Kafka's tool takes
//! seconds to start.

use std::io::{Read, Write};
use std::net::TcpStream;

use crate::harness::{ask_until, bootstrap};
use crate::support::LONG;

const DESCRIBE_ACLS: u8 = 29;
const CREATE_ACLS: u8 = 30;

#[derive(Clone, Copy)]
pub enum Resource<'a> {
    Topic(&'a str),
    /// Every topic whose name begins so.
    Topics(&'a str),
    Group(&'a str),
}

#[derive(Clone, Copy)]
pub enum Operation {
    Read = 3,
    Write = 4,
    Create = 5,
    Delete = 6,
    Describe = 8,
    DescribeConfigs = 10,
    AlterConfigs = 11,
}

/// Returns once every broker knows of the rights.
pub fn grant(user: &str, resource: Resource<'_>, operations: &[Operation]) {
    let (kind, name, pattern) = match resource {
        Resource::Topic(name) => (2, name, 3),
        Resource::Topics(prefix) => (2, prefix, 4),
        Resource::Group(name) => (3, name, 3),
    };
    let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
    let (servers, user) = (bootstrap(), text(&format!("User:{user}")));
    let servers: Vec<_> = servers.split(',').collect();
    for &operation in operations {
        // It is for any host, and it allows. The same bytes are a filter that finds it.
        let allow = [operation as u8, 3];
        let rule = [
            &[kind][..],
            &text(name),
            &[pattern],
            &user,
            &text("*"),
            &allow,
        ]
        .concat();
        let reply = ask(servers[0], CREATE_ACLS, &[&[0, 0, 0, 1], &*rule].concat());
        assert_eq!(reply[12..14], [0, 0], "the error code in {reply:?}");
        for server in &servers {
            ask_until("the broker has the rule", || {
                ask(server, DESCRIBE_ACLS, &rule).ends_with(&allow)
            });
        }
    }
}

/// Sends version 1 of a request, with no client id, to a plain listener.
fn ask(server: &str, request: u8, body: &[u8]) -> Vec<u8> {
    let head = [0, request, 0, 1, 0, 0, 0, 1, 0xff, 0xff];
    let size = ((head.len() + body.len()) as u32).to_be_bytes();
    let mut stream = TcpStream::connect(server).unwrap();
    stream.set_read_timeout(Some(LONG)).unwrap();
    stream
        .write_all(&[&size, &head[..], body].concat())
        .unwrap();
    let mut size = [0; 4];
    stream.read_exact(&mut size).unwrap();
    let mut reply = vec![0; u32::from_be_bytes(size) as usize];
    stream.read_exact(&mut reply).unwrap();
    reply
}
