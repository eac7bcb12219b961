//! Pebble, Let's Encrypt's CA for tests, on loopback and with validation on.

use std::ops::Deref;

use serde_json::{Value, json};

use crate::{Host, Machine, Master, Port, Process, wait_for};

/// Its directory has `https.crt`, which its HTTPS leads to, and `root.crt`, which its
/// certificates do.
pub struct Pebble {
    pub port: Port,
    /// Where it looks for the answers to HTTP-01 challenges.
    pub http: Port,
    management: Port,
    process: Process,
    _dns: Option<(Process, [Port; 2])>,
    machine: Host,
}

impl Pebble {
    /// Every name resolves to 127.0.0.1.
    #[track_caller]
    pub fn start() -> Self {
        Self::start_with(None, json!({}))
    }

    /// `dns` is the port of a server to ask instead, and `more` adds to Pebble's configuration.
    #[track_caller]
    pub fn start_with(dns: Option<&Port>, more: Value) -> Self {
        let machine = Host::new("pebble");
        machine.make_root("https");
        machine
            .sh("openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=pebble \
                 -CA https.crt -CAkey https.key -keyout server.key -out server.crt \
                 -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1")
            .succeeds();
        let own_dns = dns.is_none().then(|| {
            let [dns, management] = [Port::reserve(), Port::reserve()];
            let server = machine.service(&format!(
                "pebble-challtestsrv -dns01 {dns} -management {management} -defaultIPv4 127.0.0.1 \
                 -defaultIPv6 '' -http01 '' -https01 '' -tlsalpn01 ''"
            ));
            dns.wait_until_open();
            (server, [dns, management])
        });
        let dns = dns.or(own_dns.as_ref().map(|own| &own.1[0])).expect("there is a DNS server");

        let [port, http, management] = std::array::from_fn(|_| Port::reserve());
        let mut config = json!({
            "listenAddress": port.to_string(),
            "managementListenAddress": management.to_string(),
            "certificate": "server.crt",
            "privateKey": "server.key",
            "httpPort": http.number(),
            "tlsPort": http.number(),
        });
        more.as_object().into_iter().flatten().for_each(|(key, value)| config[key] = value.clone());
        machine.write("pebble.json", json!({ "pebble": config }).to_string());
        // By default it sleeps, refuses nonces and skips validations at random.
        let process = machine.service(&format!(
            "env PEBBLE_VA_NOSLEEP=1 PEBBLE_WFE_NONCEREJECT=0 PEBBLE_AUTHZREUSE=0 \
             pebble -config pebble.json -dnsserver {dns}"
        ));
        let pebble = Self { port, http, management, process, _dns: own_dns, machine };
        pebble.write("root.crt", wait_for("Pebble has a root", || pebble.ask("roots/0")));
        pebble.port.wait_until_open();
        pebble
    }

    /// `[ca.public]` with `more` keys, and `[policy.public]`, which grants all of example.com.
    /// `$DIR` in `more` is Pebble's.
    pub fn ca(&self, more: &str) -> String {
        self.ca_at(&self.port, more)
    }

    /// The same, for something that stands in front of Pebble.
    pub fn ca_at(&self, port: &Port, more: &str) -> String {
        self.expand(&format!(
            "[ca.public]
             type = 'acme'
             directory = 'https://{port}/dir'
             contact = 'ops@example.com'
             accept_terms = true
             ca_file = '$DIR/https.crt'
             roots_file = '$DIR/root.crt'
             {more}
             [policy.public]
             ca = 'public'
             names = ['example.com', '**.example.com']
             wildcards = ['*.example.com', '*.apps.example.com']
             "
        ))
    }

    /// A master with [`Self::ca`], whose `http_listen` is where Pebble looks.
    #[track_caller]
    pub fn master(&self, more: &str) -> Master {
        Master::start_with(&format!("http_listen = '{}'\n{}", self.http, self.ca(more)))
    }

    pub fn root(&self) -> String {
        self.read("root.crt")
    }

    /// How many orders it has taken.
    pub fn orders(&self) -> usize {
        self.process.output().matches("Added order").count()
    }

    pub fn accounts(&self) -> usize {
        self.process.output().matches("accounts in memory").count()
    }

    #[track_caller]
    pub fn has_revoked(&self, serial: &str) -> bool {
        let status = self.ask(&format!("cert-status-by-serial/{serial}"));
        status.expect("Pebble knows the serial").contains("Revoked")
    }

    fn ask(&self, path: &str) -> Option<String> {
        let url = format!("https://{}/{path}", self.management);
        let outcome = self.sh(&format!("curl -sf --noproxy '*' --cacert https.crt {url}"));
        outcome.succeeded().then_some(outcome.stdout)
    }
}

impl Deref for Pebble {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        &self.machine
    }
}
