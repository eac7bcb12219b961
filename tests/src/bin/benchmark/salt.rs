//! A Salt master, a minion that holds a P-256 CA, and minions that ask it through `x509_v2`.

use std::time::Duration;

use certmine_tests::{Host, Machine, Port, Process};
use nix::sys::signal::Signal;
use nix::unistd::{User, geteuid};
use serde_json::{Value, json};

use crate::timing::{self, until};

const CERTIFICATE: &str = r#"
{% set ssl = opts['root_dir'] ~ '/ssl' %}
{{ ssl }}/web.key:
  x509.private_key_managed:
    - algo: ec
    - keysize: 256
{{ ssl }}/web.crt:
  x509.certificate_managed:
    - ca_server: ca
    - signing_policy: host
    - private_key: {{ ssl }}/web.key
    - CN: {{ opts['id'] }}
    - subjectAltName: ["DNS:{{ opts['id'] }}"]
    - days_remaining: 10
{{ ssl }}/web.pem:
  file.append:
    - sources: [{{ ssl }}/web.key, {{ ssl }}/web.crt]
"#;
const PARTNERS: &str = "
{{ opts['root_dir'] }}/ssl/partners.pem:
  file.managed:
    - source: salt://partner.crt
";
const REACTION: &str = "
spread:
  local.state.apply:
    - tgt: host-*
    - args:
      - mods: partners
";

pub struct Salt {
    daemons: Vec<Process>,
    pub minions: Vec<Host>,
    /// Its root is `ca.crt`.
    pub ca: Host,
    /// Its directory is the file server's root.
    pub master: Host,
    /// The publisher's and the request server's.
    ports: [Port; 2],
}

impl Salt {
    pub fn start() -> Self {
        let (master, ca) = (Host::new("salt"), Host::new("ca"));
        let ports = [Port::reserve(), Port::reserve()];
        master.write("certificate.sls", CERTIFICATE);
        master.write("partners.sls", PARTNERS);
        master.write("reaction.sls", REACTION);
        let settings = json!({
            "interface": "127.0.0.1",
            "publish_port": ports[0].number(),
            "ret_port": ports[1].number(),
            "auto_accept": true,
            // The default five stall when ten minions ask at once.
            "worker_threads": 15,
            "file_roots": {"base": [master.path("")]},
            "peer": {".*": ["x509.sign_remote_certificate"]},
            "reactor": [{"partners/changed": [master.path("reaction.sls")]}],
        });
        configure(&master, "master", settings);
        let daemon = master.service("salt-master -c etc");
        until("the Salt master listens", Duration::from_millis(200), || ports[1].is_open());

        ca.make_root("ca");
        let usage = "-addext keyUsage=critical,keyCertSign";
        ca.sh(&format!("openssl req -x509 -key ca.key -subj /CN=ca {usage} -out ca.crt"))
            .succeeds();
        let policy = json!({
            "signing_private_key": ca.path("ca.key"),
            "signing_cert": ca.path("ca.crt"),
            "days_valid": 30,
            "basicConstraints": "critical, CA:false",
            "keyUsage": "critical, digitalSignature",
            "extendedKeyUsage": "serverAuth, clientAuth",
            "subjectKeyIdentifier": "hash",
            "authorityKeyIdentifier": "keyid",
        });
        let mut salt = Self { daemons: vec![daemon], minions: Vec::new(), ca, master, ports };
        salt.daemons.push(salt.minion(&salt.ca, json!({"host": policy})));
        salt
    }

    pub fn add_minions(&mut self, count: usize) {
        for _ in 0..count {
            let host = Host::new(&format!("host-{}.example.com", self.minions.len()));
            self.daemons.push(self.minion(&host, json!({})));
            self.minions.push(host);
        }
        self.wait_until_idle();
    }

    fn minion(&self, host: &Machine, policies: Value) -> Process {
        let settings = json!({
            "id": host.name,
            "master": "127.0.0.1",
            "publish_port": self.ports[0].number(),
            "master_port": self.ports[1].number(),
            // There is no DNS to ask.
            "enable_fqdns_grains": false,
            "x509_signing_policies": policies,
        });
        configure(host, "minion", settings);
        host.service("salt-minion -c etc")
    }

    /// Until every minion answers and has no job.
    pub fn wait_until_idle(&self) {
        until("the minions are idle", Duration::from_millis(200), || {
            let ask = "-c etc --static --out json * saltutil.running";
            let output = self.master.command("salt", ask).output().expect("Salt is installed");
            let jobs: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
            self.minions.iter().chain([&self.ca]).all(|minion| jobs[&minion.name] == json!([]))
        });
    }

    pub fn call(minion: &Machine, arguments: &str) -> Duration {
        timing::run(minion, "salt-call", &format!("-c etc --retcode-passthrough {arguments}")).0
    }
}

impl Drop for Salt {
    /// Each takes seconds to end, so all begin at once.
    fn drop(&mut self) {
        self.daemons.iter_mut().for_each(|daemon| daemon.signal(Signal::SIGTERM));
    }
}

fn configure(machine: &Machine, file: &str, mut settings: Value) {
    let user = User::from_uid(geteuid()).ok().flatten().expect("this user has a name");
    settings["user"] = user.name.into();
    settings["root_dir"] = machine.expand("$DIR").into();
    settings["features"] = json!({"x509_v2": true});
    machine.write(format!("etc/{file}"), settings.to_string());
}
