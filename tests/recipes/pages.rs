//! Runs the samples in the page of recipes, and gives their hidden lines a server and a client.

use std::net::SocketAddr;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

#[path = "../redis/server.rs"]
pub mod redis_server;

/// The status of a request for `/`, with these lines among its headers.
pub async fn status(server: SocketAddr, headers: &str) -> u16 {
    let mut stream = TcpStream::connect(server).await.unwrap();
    let request = format!("GET / HTTP/1.1\r\nHost: test\r\nConnection: close\r\n{headers}\r\n");
    stream.write_all(request.as_bytes()).await.unwrap();
    let mut reply = String::new();
    stream.read_to_string(&mut reply).await.unwrap();
    reply["HTTP/1.1 ".len()..][..3].parse().unwrap()
}

#[cfg(doctest)]
#[doc = include_str!("../../docs/recipes.md")]
struct Page;
