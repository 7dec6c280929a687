//! A client that speaks HTTP by hand, and so can stop at any point.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::{Value, json};

use crate::api::{COMPLETIONS, greedy, with};
use crate::binaries::Server;

pub const LONG_CONTEXT: [&str; 2] = ["--context", "262144"];

/// Left to run in the long context, it would take far longer than any test.
pub fn endless(is_streamed: bool) -> Value {
    with(greedy("def", 262_000), json!({ "stream": is_streamed }))
}

pub fn connect(server: &Server) -> TcpStream {
    let client = TcpStream::connect(server.url.trim_start_matches("http://")).unwrap();
    client.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
    client
}

pub fn head(route: &str, body_bytes: usize) -> String {
    format!("POST {route} HTTP/1.1\r\nHost: test\r\nContent-Length: {body_bytes}\r\n\r\n")
}

/// Asks for a completion.
pub fn send(mut client: TcpStream, body: &Value) -> TcpStream {
    let body = body.to_string();
    client.write_all((head(COMPLETIONS, body.len()) + &body).as_bytes()).unwrap();
    client
}

/// Waits for the start of a reply.
pub fn status(client: &mut TcpStream) -> u16 {
    let mut start = [0; "HTTP/1.1 200".len()];
    client.read_exact(&mut start).unwrap();
    str::from_utf8(&start["HTTP/1.1 ".len()..]).unwrap().parse().unwrap()
}
