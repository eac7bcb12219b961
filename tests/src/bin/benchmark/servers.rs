//! Vault and cfssl, each with a P-256 CA behind TLS, and wrk to load them.

use std::time::Duration;

use certmine_common::certificate::Certificate;
use certmine_common::pem;
use certmine_tests::{Host, Port, Process, wait_until};
use serde_json::{Deserializer, Value, json};

use crate::answers::{self, Answers};
use crate::load::{Run, Signers};

pub struct Server {
    pub name: &'static str,
    pub process: Process,
    pub ca: Certificate,
    /// wrk's last arguments.
    target: String,
    /// Where its JSON has the certificate.
    pointer: &'static str,
    machine: Host,
}

impl Server {
    /// One raft node that stores what it signs, with no audit device, and a token that may only
    /// sign.
    pub fn vault(signers: &Signers) -> Self {
        let machine = prepare("vault", signers, "csr");
        let (port, cluster) = (Port::reserve(), Port::reserve());
        let config = json!({
            "disable_mlock": true,
            "log_level": "warn",
            "api_addr": format!("https://{port}"),
            "cluster_addr": format!("https://{cluster}"),
            "storage": {"raft": {"path": machine.path("ssl"), "node_id": "only"}},
            "listener": [{"tcp": {
                "address": port.to_string(),
                "cluster_address": cluster.to_string(),
                "tls_cert_file": "tls.crt",
                "tls_key_file": "tls.key",
            }}],
        });
        machine.write("vault.json", config.to_string());
        let process = machine.service("vault server -config vault.json");
        port.wait_until_open();

        let client = format!("env VAULT_ADDR=https://{port} VAULT_CACERT=tls.crt");
        machine.wrap(&client);
        let keys = machine.sh("vault operator init -key-shares 1 -key-threshold 1 -format json");
        let keys = keys.succeeds().json();
        machine.sh(&format!("vault operator unseal {}", keys["unseal_keys_hex"][0])).succeeds();
        machine.wrap(&format!("{client} VAULT_TOKEN={}", keys["root_token"]));
        wait_until("Vault leads its cluster", || {
            machine.sh("vault secrets enable -max-lease-ttl 87600h pki").succeeded()
        });
        let token = machine.sh(r#"
            vault write -field certificate pki/root/generate/internal \
                common_name=CA key_type=ec key_bits=256 ttl=87600h > ca.crt
            vault write pki/roles/host allowed_domains=example.com allow_subdomains=true \
                key_type=ec key_bits=256 ttl=720h >&2
            echo 'path "pki/sign/host" { capabilities = ["update"] }' | vault policy write sign - >&2
            vault token create -policy sign -field token"#);
        let target =
            format!("-H 'X-Vault-Token: {}' https://{port}/v1/pki/sign/host", token.text());
        let ca = answers::certificate(&machine.read("ca.crt"));
        Self { name: "vault", process, ca, target, pointer: "/data/certificate", machine }
    }

    /// With no authentication, no record and no log.
    pub fn cfssl(signers: &Signers) -> Self {
        let machine = prepare("cfssl", signers, "certificate_request");
        let ca = answers::certificate(&machine.make_root("ca"));
        let port = Port::reserve();
        let process = machine.service(&format!(
            "cfssl serve -address 127.0.0.1 -port {} -ca ca.crt -ca-key ca.key \
             -tls-cert tls.crt -tls-key tls.key -loglevel 3",
            port.number()
        ));
        port.wait_until_open();
        let target = format!("https://{port}/api/v1/cfssl/sign");
        Self { name: "cfssl", process, ca, target, pointer: "/result/certificate", machine }
    }

    pub fn sign(&self, run: Run) -> Answers {
        let (connections, seconds) = (run.connections, run.time.as_secs());
        let summary = self.machine.sh(&format!(
            "wrk -t 1 -c {connections} -d {seconds} --timeout 60 -s wrk.lua {} | tail -n 1",
            self.target
        ));
        let summary = summary.succeeds().json();
        let certificate = |answer: serde_json::Result<Value>| {
            let answer = answer.expect("an answer in JSON");
            let pem = answer.pointer(self.pointer).and_then(Value::as_str);
            answers::der(pem.unwrap_or_else(|| panic!("{} did not sign: {answer}", self.name)))
        };
        let text = self.machine.read("answers");
        let certificates: Vec<_> =
            Deserializer::from_str(&text).into_iter().map(certificate).collect();
        assert_eq!(summary["answers"], certificates.len(), "wrk lost answers");
        let time = |key: &str| Duration::from_micros(summary[key].as_u64().expect("a time"));
        Answers { certificates, elapsed: time("elapsed"), p99: time("p99") }
    }
}

/// A directory with a server's certificate, and with requests that have the same CSRs as ours.
fn prepare(name: &str, signers: &Signers, field: &str) -> Host {
    let machine = Host::new(name);
    let body = |csr| format!("{}\n", json!({field: pem::encode("CERTIFICATE REQUEST", csr)}));
    machine.write("bodies", signers.csrs().map(body).collect::<String>());
    machine.write("wrk.lua", include_str!("wrk.lua"));
    machine.make_csr("tls", "-subj /CN=server -addext subjectAltName=IP:127.0.0.1");
    let sign = "openssl x509 -req -in tls.csr -key tls.key -copy_extensions copy -out tls.crt";
    machine.sh(sign).succeeds();
    machine
}
