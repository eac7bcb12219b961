//! One DNS message and its reply.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use hickory_proto::op::{DEFAULT_MAX_PAYLOAD_LEN, Edns, Message, MessageType, Query, ResponseCode};
use hickory_proto::rr::{Name, RData, RecordType};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, ToSocketAddrs, UdpSocket};
use tokio::time::timeout;

pub(super) const PORT: u16 = 53;
const UDP_TRIES: usize = 3;
const UDP_TIMEOUT: Duration = Duration::from_secs(2);
const TCP_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Recursion {
    Desired,
    Off,
}

pub(super) fn absolute(name: &str) -> io::Result<Name> {
    Name::from_ascii(format!("{name}.")).map_err(io::Error::other)
}

/// The records of one type at the name itself, and so none that a CNAME leads to.
pub(super) async fn ask(
    server: SocketAddr,
    name: &str,
    kind: RecordType,
    recursion: Recursion,
) -> io::Result<Vec<RData>> {
    let name = absolute(name)?;
    let mut query = Message::query();
    query.metadata.recursion_desired = recursion == Recursion::Desired;
    query.add_query(Query::query(name.clone(), kind));
    query.edns.insert(Edns::new()).set_max_payload(DEFAULT_MAX_PAYLOAD_LEN);

    let mut reply = over_udp(server, &query).await?;
    if reply.truncation {
        reply = decode(&over_tcp(server, &query).await?)?;
    }
    match reply.response_code {
        ResponseCode::NoError | ResponseCode::NXDomain => Ok(reply
            .answers
            .into_iter()
            .filter(|record| record.name == name && record.record_type() == kind)
            .map(|record| record.data)
            .collect()),
        code => Err(io::Error::other(format!("it answers \"{code}\""))),
    }
}

async fn over_udp(server: SocketAddr, query: &Message) -> io::Result<Message> {
    let any: IpAddr =
        if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(server).await?;
    let is_ours = |reply: &Message| {
        (reply.id, reply.message_type) == (query.id, MessageType::Response)
            && (reply.queries == query.queries || reply.response_code != ResponseCode::NoError)
    };
    let mut buffer = vec![0; usize::from(u16::MAX)];
    for _ in 0..UDP_TRIES {
        socket.send(&query.to_vec().map_err(io::Error::other)?).await?;
        let reply = async {
            loop {
                let length = socket.recv(&mut buffer).await?;
                if let Some(reply) = decode(&buffer[..length]).ok().filter(is_ours) {
                    return Ok(reply);
                }
            }
        };
        if let Ok(reply) = timeout(UDP_TIMEOUT, reply).await {
            return reply;
        }
    }
    Err(io::ErrorKind::TimedOut.into())
}

/// Returns the reply's own bytes, which a signature covers.
pub(super) async fn over_tcp(server: impl ToSocketAddrs, message: &Message) -> io::Result<Vec<u8>> {
    let message = message.to_vec().map_err(io::Error::other)?;
    let length = u16::try_from(message.len()).map_err(io::Error::other)?;
    let exchange = async {
        let mut stream = TcpStream::connect(server).await?;
        stream.write_all(&[&length.to_be_bytes()[..], &message].concat()).await?;
        let mut reply = vec![0; stream.read_u16().await?.into()];
        stream.read_exact(&mut reply).await?;
        Ok(reply)
    };
    timeout(TCP_TIMEOUT, exchange).await?
}

pub(super) fn decode(reply: &[u8]) -> io::Result<Message> {
    Message::from_vec(reply).map_err(io::Error::other)
}
