//! `cargo demo`: a real master and three real agents in temporary directories, with no privileges.

use std::io::{BufRead, BufReader, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

use certmine_common::certificate::Certificate;
use certmine_common::tls;
use certmine_tests::{Host, Machine, Master, Outcome, certificates, wait_until};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection, StreamOwned,
};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const DECLARATIONS: &str = r#"[cert.host]
key_file = "$DIR/ssl/host.key"
cert_file = "$DIR/ssl/host.crt"

[bundle.peers]
file = "$DIR/ssl/peers.pem"
from = ["mine:ca/main", "mine:trusted/*"]
"#;

fn main() -> Result {
    // Builds the programs before the story starts.
    certmine_tests::binary("certmine");

    heading("Start a master");
    let master = Master::blank();
    show(&master, &master.init_command()).succeeds();
    println!("master$ certmine serve &");
    master.serve();

    heading("A host asks to join, and an operator approves it");
    let hosts = ["web1.example.com", "web2.example.com", "db1.example.com"].map(Host::new);
    let [web1, web2, db1] = &hosts;
    print!("{}", web1.join(&master, &format!("--pin {}", master.pin())).exits(3));
    show(&master, "agent list").succeeds();
    show(&master, "agent accept web1.example.com").succeeds();

    heading("Two more join with a token, which needs no approval");
    let token = show(&master, "token create --id '*.example.com' --uses 2").text();
    for host in [web2, db1] {
        host.write("token", &token);
        print!("{}", host.join(&master, "--token-file token").succeeds());
    }

    heading("Each host declares what it wants, and gets it");
    println!("{DECLARATIONS}");
    for host in &hosts {
        host.configure(DECLARATIONS);
        println!("{}$ certmine-agent run &", host.name);
        host.start();
    }
    wait_until("every host has reported its certificate", || {
        master.column("cert list", "state") == ["installed"; 3]
            && hosts.iter().all(|host| host.has("ssl/peers.pem"))
    });
    show(&master, "cert list").succeeds();

    heading("Two hosts shake hands, each verifying the other with those files");
    handshake(web1, db1)?;

    heading("A new CA reaches every bundle");
    show_bundles(&hosts);
    show(&master, "ca create lab").succeeds();
    let lab = master.mine("ca/lab");
    master.write("lab.crt", &lab);
    println!("master$ certmine mine get ca/lab > lab.crt");
    show(&master, "mine put trusted/lab lab.crt --wait").succeeds();
    assert!(hosts.iter().all(|host| host.holds("ssl/peers.pem", &lab)), "a bundle lacks the CA");
    show_bundles(&hosts);

    heading("How things stand");
    show(&master, "status").succeeds();

    drop((hosts, master));
    println!("\nAll of it is stopped and removed again.");
    Ok(())
}

fn heading(text: &str) {
    println!("\n# {text}\n");
}

fn show(machine: &Machine, arguments: &str) -> Outcome {
    let outcome = machine.run(arguments);
    print!("{outcome}");
    outcome
}

fn show_bundles(hosts: &[Host]) {
    for host in hosts {
        let count = certificates(&host.read("ssl/peers.pem")).len();
        println!("CAs in peers.pem on {}: {count}", host.name);
    }
}

/// Mutual TLS over loopback. It uses rustls, so that the demo needs no other program.
fn handshake(client: &Host, server: &Host) -> Result {
    let (chain, key, roots) = credentials(server)?;
    let verifier =
        WebPkiClientVerifier::builder_with_provider(roots.into(), tls::provider()).build()?;
    let config = ServerConfig::builder_with_provider(tls::provider())
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(verifier)
        .with_single_cert(chain, key)?;
    let serving = ServerConnection::new(Arc::new(config))?;

    let (chain, key, roots) = credentials(client)?;
    let config = ClientConfig::builder_with_provider(tls::provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_client_auth_cert(chain, key)?;
    let calling = ClientConnection::new(Arc::new(config), server.name.clone().try_into()?)?;

    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let socket = TcpStream::connect(listener.local_addr()?)?;
    let answer = thread::spawn(move || -> Result {
        let mut stream = StreamOwned::new(serving, listener.accept()?.0);
        stream.conn.complete_io(&mut stream.sock)?;
        let caller = peer(stream.conn.peer_certificates())?;
        Ok(writeln!(stream, "hello, {caller}")?)
    });
    let mut stream = BufReader::new(StreamOwned::new(calling, socket));
    let mut greeting = String::new();
    stream.read_line(&mut greeting)?;
    let callee = peer(stream.get_ref().conn.peer_certificates())?;
    print!("{} calls {callee}, which answers: {greeting}", client.name);
    answer.join().expect("the server does not panic")
}

fn credentials(
    host: &Host,
) -> Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>, RootCertStore)> {
    let read = |file| -> Result<Vec<_>> {
        CertificateDer::pem_file_iter(host.path(file))?.map(|item| Ok(item?)).collect()
    };
    let roots = tls::root_store(read("ssl/peers.pem")?.iter().map(AsRef::as_ref))?;
    Ok((read("ssl/host.crt")?, PrivateKeyDer::from_pem_file(host.path("ssl/host.key"))?, roots))
}

fn peer(chain: Option<&[CertificateDer<'_>]>) -> Result<String> {
    let leaf = chain.and_then(<[_]>::first).ok_or("the peer sent no certificate")?;
    Ok(Certificate::from_der(leaf.to_vec())?.describe())
}
