//! Accepting connections. tonic's own server can neither swap its TLS settings nor wait calmly
//! when file descriptors run out.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::unix::fs::PermissionsExt;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use certmine_common::certificate::Certificate;
use certmine_common::channel::{KEEPALIVE_INTERVAL, KEEPALIVE_TIMEOUT};
use certmine_common::endpoint::MASTER_PORT;
use certmine_common::files;
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use socket2::{Domain, Socket, Type};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream, UnixListener};
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use super::tls::Credentials;
use crate::api::Api;
use crate::api::access::Caller;
use crate::state_dir::StateDir;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(20);
/// When a whole fleet connects at once, the rest wait in the kernel's queue and cost no memory.
const HANDSHAKES_AT_ONCE: usize = 256;
/// One that takes longer gives up its place, so that stalled clients do not keep others out.
const SLOW_HANDSHAKE: Duration = Duration::from_millis(500);
const MAX_CALLS_PER_CONNECTION: u32 = 128;

/// With no address, the master's port on every address: by one socket for both families, or by
/// IPv4 alone where IPv6 is off.
pub(super) fn bind(address: Option<SocketAddr>) -> Result<TcpListener> {
    let open = |address: SocketAddr| {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.set_reuse_address(true)?;
        socket.set_tcp_nodelay(true)?;
        socket.bind(&address.into())?;
        // The kernel lowers this to its own limit. A whole fleet may connect at once.
        socket.listen(i32::from(u16::MAX))?;
        TcpListener::from_std(socket.into())
    };
    let named = |address| open(address).with_context(|| format!("cannot listen on {address}"));
    match address {
        Some(address) => named(address),
        None => open((Ipv6Addr::UNSPECIFIED, MASTER_PORT).into())
            .or_else(|_| named((Ipv4Addr::UNSPECIFIED, MASTER_PORT).into())),
    }
}

/// The store's lock is held by now, so a socket that is there is a dead master's.
pub(super) fn bind_socket(dir: StateDir<'_>) -> io::Result<UnixListener> {
    dir.socket(|path| {
        files::if_found(std::fs::remove_file(path))?;
        let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
        socket.bind(&socket2::SockAddr::unix(path)?)?;
        // Whoever connects is an admin, so it listens only once nobody else can.
        std::fs::set_permissions(path, PermissionsExt::from_mode(0o600))?;
        socket.listen(1024)?;
        UnixListener::from_std(socket.into())
    })
}

/// The next connection, after a pause for each failure.
pub(super) async fn accepted<T, F: Future<Output = io::Result<T>>>(accept: impl Fn() -> F) -> T {
    loop {
        match accept().await {
            Ok(connection) => return connection,
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(500)).await;
            }
        }
    }
}

pub(super) async fn serve_agents(listener: TcpListener, api: Api, credentials: Arc<Credentials>) {
    let room = Arc::new(Semaphore::new(HANDSHAKES_AT_ONCE));
    while let Ok(place) = room.clone().acquire_owned().await {
        let (tcp, address) = accepted(|| listener.accept()).await;
        let (api, acceptor) = (api.clone(), credentials.acceptor());
        tokio::spawn(async move {
            let mut handshake = pin!(handshake(acceptor, tcp, address));
            let prompt = tokio::time::timeout(SLOW_HANDSHAKE, &mut handshake).await;
            drop(place);
            let result = match prompt {
                Ok(result) => result,
                Err(_) => handshake.await,
            };
            match result {
                // A task of its own, so that the handshake's memory is not held for the connection's life.
                Ok((tls, caller)) => drop(tokio::spawn(serve_connection(tls, api, caller))),
                Err(error) => tracing::debug!(%address, "no TLS handshake: {error}"),
            }
        });
    }
}

async fn handshake(
    acceptor: TlsAcceptor,
    tcp: TcpStream,
    address: SocketAddr,
) -> Result<(Box<TlsStream<TcpStream>>, Caller)> {
    let tls = tokio::time::timeout(HANDSHAKE_TIMEOUT, acceptor.accept(tcp)).await??;
    let leaf = tls.get_ref().1.peer_certificates().and_then(<[_]>::first);
    let leaf = leaf.map(|der| Certificate::from_der(der.to_vec())).transpose()?;
    Ok((Box::new(tls), Caller::from_tls(leaf.as_ref(), address.ip().to_canonical())))
}

pub(super) async fn serve_operators(listener: UnixListener, api: Api) {
    loop {
        let (socket, _) = accepted(|| listener.accept()).await;
        let Ok(peer) = socket.peer_cred() else { continue };
        let actor = crate::actor::local(peer.uid(), peer.pid());
        tokio::spawn(serve_connection(socket, api.clone(), Caller::Local(actor.into())));
    }
}

async fn serve_connection(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    api: Api,
    caller: Caller,
) {
    let service = hyper::service::service_fn(move |request| {
        Box::pin(api.clone().call(caller.clone(), request))
    });
    let connection = http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .auto_date_header(false)
        .max_concurrent_streams(MAX_CALLS_PER_CONNECTION)
        // A live client pings first, so this costs nothing until one has died.
        .keep_alive_interval(KEEPALIVE_INTERVAL + KEEPALIVE_TIMEOUT)
        .keep_alive_timeout(KEEPALIVE_TIMEOUT)
        .serve_connection(TokioIo::new(stream), service);
    if let Err(error) = connection.await {
        tracing::debug!("a connection ended: {error}");
    }
}
