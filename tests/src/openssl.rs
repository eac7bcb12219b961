//! Makes and reads certificates with OpenSSL, which shares no code with what it checks.

use crate::{Machine, Outcome, Port};

const NEW_KEY: &str = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";

impl Machine {
    /// Makes `NAME.key` and the root `NAME.crt`, and returns the root's PEM.
    #[track_caller]
    pub fn make_root(&self, name: &str) -> String {
        let files = format!("-keyout {name}.key -out {name}.crt");
        self.sh(&format!("openssl req -x509 {NEW_KEY} -subj /CN={name} {files}")).succeeds();
        self.read(&format!("{name}.crt"))
    }

    /// Makes `NAME.key` and `NAME.csr` with more options for `openssl req`, and returns the DER.
    #[track_caller]
    pub fn make_csr(&self, name: &str, options: &str) -> Vec<u8> {
        self.sh(&format!(
            "openssl req -new {NEW_KEY} {options} -keyout {name}.key -out {name}.csr
             openssl req -in {name}.csr -outform DER -out {name}.der"
        ))
        .succeeds();
        std::fs::read(self.path(format!("{name}.der"))).expect("OpenSSL wrote the request")
    }

    /// What `openssl x509` prints with these options about the first certificate in a file.
    #[track_caller]
    pub fn x509(&self, file: &str, options: &str) -> String {
        self.sh(&format!("openssl x509 -noout -nameopt RFC2253 -in {file} {options}")).text()
    }

    /// As `cert list` shows it.
    #[track_caller]
    pub fn serial(&self, file: &str) -> String {
        self.x509(file, "-serial").trim_start_matches("serial=").to_lowercase()
    }

    /// The serial of the certificate at a port, with more options for `openssl s_client`.
    #[track_caller]
    pub fn served_at(&self, port: &Port, options: &str) -> String {
        self.sh(&format!("openssl s_client -connect {port} {options} > served || :")).succeeds();
        self.serial("served")
    }

    /// The alternative names, such as `DNS:web1.example.com`, sorted.
    #[track_caller]
    pub fn names(&self, file: &str) -> Vec<String> {
        let text = self.x509(file, "-ext subjectAltName");
        let list = text.lines().nth(1).unwrap_or_default();
        let mut names: Vec<_> = list.trim().split(", ").map(String::from).collect();
        names.sort();
        names
    }

    #[track_caller]
    pub fn is_pair(&self, key: &str, certificate: &str) -> bool {
        self.sh(&format!("openssl pkey -pubout -in {key}")).text()
            == self.x509(certificate, "-pubkey")
    }

    /// Verifies a leaf, with the intermediates in its file, against these anchors alone.
    #[track_caller]
    pub fn verify(&self, file: &str, anchors: &str, options: &str) -> Outcome {
        self.sh(&format!(
            "openssl verify -x509_strict -trusted {anchors} -untrusted {file} {options} {file}"
        ))
    }
}

/// The certificates in PEM text, in order, each with its final newline.
pub fn certificates(pem: &str) -> Vec<&str> {
    let blocks = pem.split_inclusive("-----END CERTIFICATE-----\n");
    blocks.filter_map(|block| Some(&block[block.find("-----BEGIN CERTIFICATE-----")?..])).collect()
}
