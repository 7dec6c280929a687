//! Just enough HTTP for a test to play another engine's server.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::thread;
use std::time::Duration;

use serde_json::Value;

pub struct Request {
    /// The request's line and headers are in lower case.
    pub head: String,
    pub body: Value,
}

impl Request {
    pub fn read(stream: &TcpStream) -> Self {
        let mut reader = BufReader::new(stream);
        let mut head = String::new();
        while reader.read_line(&mut head).unwrap() > 2 {}
        head.make_ascii_lowercase();
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")).unwrap();
        Self { body: serde_json::from_reader(reader.take(length.parse().unwrap())).unwrap(), head }
    }
}

/// It pauses after each part. The body ends when the stream is dropped.
pub fn respond(stream: &mut TcpStream, parts: impl IntoIterator<Item = String>, pause: Duration) {
    stream.write_all(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n").unwrap();
    for part in parts {
        stream.write_all(part.as_bytes()).unwrap();
        thread::sleep(pause);
    }
}
