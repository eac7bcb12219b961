//! The files of a CA that was made elsewhere, for `ca import` and `ca rotate`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use certmine_common::material::Material;
use certmine_common::program::{Exit, note};
use certmine_proto::{CaFiles, NewCa};

use super::console::{Console, read_input, read_password};

#[derive(clap::Args)]
pub(super) struct Files {
    /// The CA's certificate and those above it, in any order: PEM, DER, PKCS#7, or PKCS#12 with the key
    #[arg(long = "cert", value_name = "FILE")]
    certs: Vec<PathBuf>,
    /// Its private key, unless that is in --cert or came from --csr
    #[arg(long, value_name = "FILE", requires = "certs")]
    key: Option<PathBuf>,
    /// A file whose first line is the key's password
    #[arg(long, value_name = "FILE", requires = "certs")]
    password_file: Option<PathBuf>,
    /// Its latest CRL, so that what it has revoked stays revoked
    #[arg(long, value_name = "FILE", requires = "certs")]
    crl: Option<PathBuf>,
}

impl Files {
    /// The key is decrypted here, so the password goes nowhere.
    pub(super) fn read(&self) -> Result<Option<CaFiles>> {
        if self.certs.is_empty() {
            return Ok(None);
        }
        let password = self.password_file.as_deref().map(read_password).transpose()?;
        let read = |file: &Path| {
            Material::unlock(&read_input(file)?, password.as_deref().map(String::as_str))
                .with_context(|| format!("cannot read {}", file.display()))
        };
        let mut all = Material::default();
        for file in self.certs.iter().chain(&self.key).chain(&self.crl) {
            let material = read(file)?;
            let shown = file.display();
            ensure!(
                material.requests.is_empty(),
                "{shown} holds a request; give the certificate that was signed for it"
            );
            ensure!(
                Some(file) != self.key.as_ref() || !material.keys.is_empty(),
                "{shown} holds no private key"
            );
            ensure!(
                Some(file) != self.crl.as_ref() || !material.crls.is_empty(),
                "{shown} holds no CRL"
            );
            all.certificates.extend(material.certificates);
            all.crls.extend(material.crls);
            all.keys.extend(material.keys);
        }
        all.keys.dedup();
        ensure!(!all.certificates.is_empty(), "{} holds no certificates", self.certs[0].display());
        ensure!(
            all.keys.len() <= 1,
            "there are {} private keys; give only the CA's own",
            all.keys.len()
        );
        let key = all.keys.first().map(|key| key.der().to_vec()).unwrap_or_default();
        Ok(Some(CaFiles { public_pem: all.public_pem(), key: key.into() }))
    }
}

/// `next` is the subcommand that takes the certificate.
pub(super) async fn print_request(console: &mut Console, new: NewCa, next: &str) -> Result<Exit> {
    let name = new.name.clone();
    let request = console.master.request_ca(new).await?.into_inner();
    note(format_args!(
        "The key stays with the master. Have this signed, then run `certmine ca {next} {name} --cert SIGNED --cert ROOT`."
    ));
    console.show(&request, |request| request.pem.clone())
}
