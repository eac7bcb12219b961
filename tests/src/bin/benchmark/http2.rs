//! Just enough HTTP/2 (RFC 9113) for one small gRPC call at a time.
//!
//! The load shares its cores with the server. The peers get theirs from wrk, which does little
//! more than write and read, and a whole gRPC client costs several times as much.

use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;

use prost::Message;
use rustls::ClientConfig;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;
const PING: u8 = 6;
const GOAWAY: u8 = 7;
const WINDOW_UPDATE: u8 = 8;

const END_STREAM: u8 = 1;
const ACK: u8 = 1;
const END_HEADERS: u8 = 4;

/// gRPC puts a flag and a length before each message.
const PREFIX: usize = 5;

pub struct Caller {
    tls: TlsStream<TcpStream>,
    headers: Vec<u8>,
    outgoing: Vec<u8>,
    next_stream: u32,
}

impl Caller {
    /// Every call goes to `path`.
    pub async fn connect(port: u16, tls: Arc<ClientConfig>, path: &str) -> io::Result<Self> {
        let tcp = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?;
        tcp.set_nodelay(true)?;
        let tls = TlsConnector::from(tls).connect(Ipv4Addr::LOCALHOST.into(), tcp).await?;
        let mut outgoing = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec();
        frame(&mut outgoing, SETTINGS, 0, 0, &[]);
        // Room for a million answers.
        frame(&mut outgoing, WINDOW_UPDATE, 0, 0, &(1u32 << 30).to_be_bytes());
        Ok(Self { tls, headers: headers(path), outgoing, next_stream: 1 })
    }

    pub async fn call<T: Message + Default>(&mut self, request: &impl Message) -> io::Result<T> {
        let mut body = vec![0];
        body.extend((request.encoded_len() as u32).to_be_bytes());
        request.encode(&mut body)?;
        frame(&mut self.outgoing, HEADERS, END_HEADERS, self.next_stream, &self.headers);
        frame(&mut self.outgoing, DATA, END_STREAM, self.next_stream, &body);
        self.next_stream += 2;
        self.tls.write_all(&self.outgoing).await?;
        self.tls.flush().await?;
        self.outgoing.clear();

        let mut reply = Vec::new();
        loop {
            let mut head = [0; 9];
            self.tls.read_exact(&mut head).await?;
            let [a, b, c, kind, flags, ..] = head;
            body.resize(u32::from_be_bytes([0, a, b, c]) as usize, 0);
            self.tls.read_exact(&mut body).await?;
            match kind {
                DATA => reply.extend(&body),
                HEADERS if flags & END_STREAM != 0 => break,
                SETTINGS if flags & ACK == 0 => frame(&mut self.outgoing, SETTINGS, ACK, 0, &[]),
                PING if flags & ACK == 0 => frame(&mut self.outgoing, PING, ACK, 0, &body),
                RST_STREAM | GOAWAY => return Err(io::Error::other("the master broke off")),
                _ => {}
            }
        }
        // A call that fails has a status and no message.
        let message = reply.get(PREFIX..).ok_or_else(|| io::Error::other("the call failed"))?;
        Ok(T::decode(message)?)
    }
}

fn frame(out: &mut Vec<u8>, kind: u8, flags: u8, stream: u32, payload: &[u8]) {
    out.extend(&(payload.len() as u32).to_be_bytes()[1..]);
    out.extend([kind, flags]);
    out.extend(stream.to_be_bytes());
    out.extend(payload);
}

/// In HPACK (RFC 7541): entries of its static table, or literals that are not indexed.
fn headers(path: &str) -> Vec<u8> {
    const POST_HTTPS: &[u8] = &[0x83, 0x87];
    let literals: [(&[u8], &str); 4] = [
        (b"\x01", "certmine"),             // :authority
        (b"\x04", path),                   // :path
        (b"\x0f\x10", "application/grpc"), // content-type
        (b"\x00\x02te", "trailers"),
    ];
    let mut block = POST_HTTPS.to_vec();
    for (name, value) in literals {
        block.extend([name, &[value.len() as u8], value.as_bytes()].concat());
    }
    block
}
