//! A stand-in for a firewall or NAT between a host and its master.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use crate::Port;

/// Forwards TCP connections on loopback, until the scenarios end.
pub struct Relay {
    pub address: SocketAddr,
    counts: Arc<Counts>,
}

#[derive(Default)]
struct Counts {
    accepted: AtomicUsize,
    forgotten: AtomicUsize,
}

impl Relay {
    pub fn to(target: &Port) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("a free port");
        let address = listener.local_addr().expect("a bound address");
        let (target, counts) = (target.to_string(), Arc::<Counts>::default());
        let relay = Self { address, counts: counts.clone() };
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let number = counts.accepted.fetch_add(1, Ordering::SeqCst);
                let Ok(far) = TcpStream::connect(&target) else { continue };
                let (near, far) = (Arc::new(near), Arc::new(far));
                for (from, to) in [(near.clone(), far.clone()), (far, near)] {
                    let counts = counts.clone();
                    let is_known = move || number >= counts.forgotten.load(Ordering::SeqCst);
                    thread::spawn(move || forward(&from, &to, is_known));
                }
            }
        });
        relay
    }

    /// From now on, drops what the present connections carry and tells neither end.
    pub fn forget_connections(&self) {
        self.counts.forgotten.store(self.counts.accepted.load(Ordering::SeqCst), Ordering::SeqCst);
    }
}

fn forward(
    mut from: &TcpStream,
    mut to: &TcpStream,
    is_known: impl Fn() -> bool,
) -> io::Result<()> {
    let mut buffer = [0; 16 * 1024];
    loop {
        match (from.read(&mut buffer).unwrap_or(0), is_known()) {
            (0, true) => return to.shutdown(Shutdown::Both),
            (0, false) => return Ok(()),
            (length, true) => to.write_all(&buffer[..length])?,
            (_, false) => {}
        }
    }
}
