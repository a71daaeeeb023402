//! A connection that breaks after its script has run, and before the answer is back.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use penstock::ErrorKind;
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy};
use tokio::net::{TcpListener, TcpStream};

use crate::server::{Server, cluster};
use crate::{builder, failure};

/// A port that leads to `server`, and a switch that makes it hang up in place of the next reply.
async fn relay(server: &Server) -> (u16, Arc<AtomicBool>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (port, target) = (listener.local_addr().unwrap().port(), server.port);
    let switch = Arc::new(AtomicBool::new(false));
    let hang_up = switch.clone();
    tokio::spawn(async move {
        while let Ok((near, _)) = listener.accept().await {
            let far = TcpStream::connect(("127.0.0.1", target)).await.unwrap();
            tokio::spawn(carry(near, far, hang_up.clone()));
        }
    });
    (port, switch)
}

async fn carry(mut near: TcpStream, mut far: TcpStream, hang_up: Arc<AtomicBool>) {
    let ((mut calls, mut to_client), (mut replies, mut to_server)) = (near.split(), far.split());
    let back = async {
        let mut buffer = [0; 4_096];
        while let Ok(length @ 1..) = replies.read(&mut buffer).await
            && !hang_up.swap(false, Relaxed)
            && to_client.write_all(&buffer[..length]).await.is_ok()
        {}
    };
    tokio::select! {
        _ = copy(&mut calls, &mut to_server) => {}
        () = back => {}
    }
}

async fn each_call_counts_once(server: &Server) {
    let (port, hang_up) = relay(server).await;
    server.run(&format!("CONFIG SET cluster-announce-port {port}"));
    let url = format!("redis://127.0.0.1:{port}");
    let limiter = builder("100/day").url(&url).unwrap();
    let left = async || {
        let mut left = None;
        crate::eventually("it reconnects", async || {
            left = limiter.available("a").await.ok();
            left.is_some()
        })
        .await;
        left.unwrap()
    };
    limiter.try_acquire("a", 50).await.unwrap();

    hang_up.store(true, Relaxed);
    let refund = limiter.refund("a", 10).await;
    assert_eq!(left().await, 60);
    assert_eq!(refund.unwrap_err().kind(), ErrorKind::Unavailable);

    hang_up.store(true, Relaxed);
    let take = limiter.try_acquire("a", 5).await;
    assert_eq!(left().await, 55);
    assert_eq!(failure(take), ErrorKind::Unavailable);

    // The first makes the connection on which settlements go.
    for (breaks, expected) in [(false, 52), (true, 49)] {
        let receipt = limiter.try_acquire_refundable("a", 1).await.unwrap();
        hang_up.store(breaks, Relaxed);
        assert_eq!(limiter.settle("a", receipt, 3).await.is_err(), breaks);
        limiter.flush().await.unwrap();
        assert_eq!(left().await, expected);
    }
}

#[tokio::test]
async fn one_server_gets_no_call_twice() {
    each_call_counts_once(&Server::start()).await;
}

#[tokio::test]
async fn a_cluster_gets_no_call_twice() {
    each_call_counts_once(&cluster(1, 0)[0]).await;
}
