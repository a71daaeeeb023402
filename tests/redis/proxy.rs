//! Proxies on loopback: one of our own that delays, and twemproxy.

// The benchmark uses its own part of this.
#![allow(dead_code)]

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{fs, thread};

use crate::server::{Server, free_port, wait_until};

/// The URL of a port that leads to `server`, with `round_trip` added to each exchange. A node of a
/// cluster announces that port in place of its own.
pub fn delayed(server: &Server, round_trip: Duration) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (port, target) = (listener.local_addr().unwrap().port(), server.port);
    server.run(&format!("CONFIG SET cluster-announce-port {port}"));
    thread::spawn(move || {
        for near in listener.incoming().map_while(Result::ok) {
            if let Ok(far) = TcpStream::connect(("127.0.0.1", target)) {
                carry(&near, &far, round_trip / 2);
                carry(&far, &near, round_trip / 2);
            }
        }
    });
    format!("redis://127.0.0.1:{port}")
}

fn carry(from: &TcpStream, to: &TcpStream, delay: Duration) {
    let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
    to.set_nodelay(true).unwrap();
    let (sender, on_the_way) = mpsc::channel();
    thread::spawn(move || {
        let mut buffer = vec![0; 65_536];
        while let Ok(length @ 1..) = from.read(&mut buffer)
            && sender
                .send((Instant::now() + delay, buffer[..length].to_vec()))
                .is_ok()
        {}
    });
    thread::spawn(move || {
        for (due, bytes) in on_the_way {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            if to.write_all(&bytes).is_err() {
                break;
            }
        }
        let _ = to.shutdown(Shutdown::Both);
    });
}

pub struct Twemproxy {
    pub url: String,
    child: Child,
}

impl Twemproxy {
    pub fn over(shards: &[Server]) -> Self {
        let (port, file) = (free_port(), shards[0].folder.join("twemproxy.yml"));
        let mut pool = format!(
            "pool:\n  listen: 127.0.0.1:{port}\n  hash: md5\n  distribution: ketama\n  \
             hash_tag: \"{{}}\"\n  redis: true\n  servers:\n"
        );
        pool.extend(
            shards
                .iter()
                .map(|shard| format!("   - 127.0.0.1:{}:1\n", shard.port)),
        );
        fs::write(&file, pool).unwrap();
        let debians = Path::new("/usr/sbin/nutcracker");
        let child = Command::new(if debians.exists() {
            debians
        } else {
            "nutcracker".as_ref()
        })
        .args(["-a", "127.0.0.1", "-s", &free_port().to_string(), "-c"])
        .arg(file)
        .stderr(Stdio::null())
        .spawn()
        .expect("cannot run nutcracker; tests/run installs it");
        let proxy = Self {
            url: format!("redis://127.0.0.1:{port}"),
            child,
        };
        wait_until("twemproxy listens", || {
            TcpStream::connect(("127.0.0.1", port)).is_ok()
        });
        proxy
    }
}

impl Drop for Twemproxy {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
