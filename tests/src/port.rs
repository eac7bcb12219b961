//! Loopback ports that nothing else can take.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr, TcpStream};

use socket2::{Domain, Socket, Type};

use crate::wait_until;

/// A port on 127.0.0.1, which displays as `127.0.0.1:PORT`.
///
/// It stays bound without listening. The kernel therefore hands it to nobody else, even while its
/// server restarts, yet a server that sets `SO_REUSEADDR`, as servers do, can listen on it.
pub struct Port {
    address: SocketAddr,
    _reservation: Socket,
}

impl Port {
    pub fn reserve() -> Self {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).expect("a socket");
        socket.set_reuse_address(true).expect("SO_REUSEADDR");
        socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into()).expect("a free port");
        let address = socket.local_addr().ok().and_then(|address| address.as_socket());
        Self { address: address.expect("a bound address"), _reservation: socket }
    }

    pub fn number(&self) -> u16 {
        self.address.port()
    }

    pub fn is_open(&self) -> bool {
        TcpStream::connect(self.address).is_ok()
    }

    #[track_caller]
    pub fn wait_until_open(&self) {
        wait_until(&format!("something listens on {self}"), || self.is_open());
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address.fmt(f)
    }
}
