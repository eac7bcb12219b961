//! Against servers that misbehave as a real one cannot be made to.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use hickory_proto::op::{Message, OpCode};
use hickory_proto::rr::rdata::{CNAME, NS, TXT};
use hickory_proto::rr::{RData, Record, RecordType};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, UdpSocket};

use super::*;

const NAME: &str = "_acme-challenge.example.test";

/// Gives TXT records only over TCP, and says yes to any update without signing or making it.
#[derive(Clone, Default)]
struct Server(Arc<Mutex<Vec<Record>>>);

impl Server {
    /// The two servers of example.test, on 127.0.0.1 and 127.0.0.2, and their port.
    async fn pair() -> ([Self; 2], u16) {
        let servers = [Self::default(), Self::default()];
        for number in [1, 2] {
            let host = format!("ns{number}.example.test");
            servers[0].add("example.test", RData::NS(NS(wire::absolute(&host).unwrap())));
            servers[0].add(&host, RData::A(Ipv4Addr::new(127, 0, 0, number).into()));
        }
        loop {
            let port = fastrand::u16(10_000..30_000);
            if servers[0].listen(([127, 0, 0, 1], port).into()).await.is_ok()
                && servers[1].listen(([127, 0, 0, 2], port).into()).await.is_ok()
            {
                return (servers, port);
            }
        }
    }

    fn add(&self, name: &str, data: RData) {
        self.0.lock().push(Record::from_rdata(wire::absolute(name).unwrap(), TTL, data));
    }

    fn add_text(&self, value: &str) {
        self.add(NAME, RData::TXT(TXT::try_new([value.as_bytes()].into_iter()).unwrap()));
    }

    async fn listen(&self, address: SocketAddr) -> std::io::Result<()> {
        let (tcp, udp) = (TcpListener::bind(address).await?, UdpSocket::bind(address).await?);
        let server = self.clone();
        tokio::spawn(async move {
            let mut buffer = [0; 1024];
            loop {
                tokio::select! {
                    Ok((length, peer)) = udp.recv_from(&mut buffer) => {
                        udp.send_to(&server.answer(&buffer[..length], true), peer).await.unwrap();
                    }
                    Ok((mut stream, _)) = tcp.accept() => {
                        let mut query = vec![0; stream.read_u16().await.unwrap().into()];
                        stream.read_exact(&mut query).await.unwrap();
                        let reply = server.answer(&query, false);
                        stream.write_u16(reply.len() as u16).await.unwrap();
                        stream.write_all(&reply).await.unwrap();
                    }
                }
            }
        });
        Ok(())
    }

    fn answer(&self, query: &[u8], is_udp: bool) -> Vec<u8> {
        let query = wire::decode(query).unwrap();
        let mut reply = Message::response(query.id, query.op_code);
        reply.metadata.truncation = is_udp && query.queries[0].query_type() == RecordType::TXT;
        if query.op_code == OpCode::Query && !reply.truncation {
            reply.answers = self.0.lock().clone();
        }
        reply.queries = query.queries;
        reply.to_vec().unwrap()
    }
}

async fn present_two(port: u16, settings: &str) -> Result<(), String> {
    let config =
        format!("resolvers = ['127.0.0.1:{port}']\nauthoritative_port = {port}\n{settings}");
    let records =
        ["one", "two"].map(|value| Txt { name: NAME.parse().unwrap(), value: value.into() });
    present(&toml::from_str(&config).unwrap(), &records).await.map_err(|failure| failure.message)
}

const NO_WRITES: &str = "provider = 'exec'\ncommand = ['true']\npropagation_timeout = '1s'";

#[tokio::test]
async fn every_server_must_have_every_value() {
    let ([primary, secondary], port) = Server::pair().await;
    primary.add_text("one");
    primary.add_text("two");
    secondary.add_text("one");
    let error = present_two(port, NO_WRITES).await.unwrap_err();
    assert!(error.contains(&format!("ns2.example.test (127.0.0.2:{port}) lacks")), "{error}");
    assert!(!error.contains("ns1"), "{error}");

    secondary.add_text("two");
    present_two(port, NO_WRITES).await.unwrap();

    // Nothing listens there.
    let third = RData::A(Ipv4Addr::new(127, 0, 0, 3).into());
    primary.add("ns2.example.test", third.clone());
    primary.add("ns3.example.test", third);
    primary.add("example.test", RData::NS(NS(wire::absolute("ns3.example.test").unwrap())));
    let error = present_two(port, NO_WRITES).await.unwrap_err();
    assert!(
        error.contains("ns3.example.test cannot be asked") && !error.contains("ns2"),
        "{error}"
    );
    present_two(port, &format!("{NO_WRITES}\nfixed_wait = '1s'")).await.unwrap();
}

#[tokio::test]
async fn a_loop_of_cnames_ends() {
    let ([primary, _], port) = Server::pair().await;
    for (from, to) in [(NAME, "back.example.test"), ("back.example.test", NAME)] {
        primary.add(from, RData::CNAME(CNAME(wire::absolute(to).unwrap())));
    }
    assert!(present_two(port, NO_WRITES).await.unwrap_err().contains("form a loop"));
}

#[tokio::test]
async fn an_unsigned_success_is_not_believed() {
    let (_, port) = Server::pair().await;
    let key = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&key, "hmac-sha256:certmine:AAAA").unwrap();
    let settings =
        format!("provider = 'rfc2136'\nserver = '127.0.0.1:{port}'\nkey_file = {:?}", key.path());
    assert!(present_two(port, &settings).await.unwrap_err().contains("not signed with our key"));
}

#[test]
fn mistakes_in_the_table_are_named_and_secrets_are_not() {
    let azure = "provider = 'azure', subscription = 's', resource_group = 'g'";
    for (table, cause) in [
        ("provider = 'cloudflare', token = 'hunter2'", "unknown field `token`"),
        ("provider = 'cloudflare'", "`token_file` or `token_env` is missing"),
        ("provider = 'route53'", "unknown variant `route53`"),
        ("provider = 'exec', command = 'hook.sh'", "a list of words"),
        ("provider = 'exec', command = ['x'], resolver = []", "unknown field `resolver`"),
        ("provider = 'exec', command = ['x'], resolvers = ['dns.test']", "not an address"),
        (azure, "missing field `sign_in`"),
        (&format!("{azure}, sign_in = {{ method = 'managed' }}"), "`workload_identity`"),
    ] {
        let error = toml::from_str::<BTreeMap<String, Config>>(&format!("dns = {{ {table} }}"));
        let error = error.unwrap_err().message().to_owned();
        assert!(error.contains(cause) && !error.contains("hunter2"), "{table}: {error}");
    }
}
