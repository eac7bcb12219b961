//! `certmine cert`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use certmine_common::material::Material;
use certmine_common::name::{Handle, Name};
use certmine_common::program::{Exit, note};
use certmine_common::serial::Serial;
use certmine_common::text::{list, texts};
use certmine_common::time::Span;
use certmine_proto::goal::What;
use certmine_proto::{
    Certificate, CertificateDetails, CertificateFilter, ForeignRequest, Names, Revocation,
};

use super::console::{Console, named, read_input, text};
use super::table::{Table, both, fields, or_dash, relative};
use super::wait::{self, Wait};
use crate::authority::publish::Reason;
use crate::issuance::inventory::State;
use crate::selection::Selection;

pub(super) const EXAMPLES: &str = "\
Examples:
  certmine cert list --expiring 14d
  certmine cert list --agent 'web*' --json
  certmine cert sign printer.csr --lifetime 1y > printer.crt
  certmine cert renew --ca main --wait
  certmine cert revoke 406b5f2c91… --reason key-compromise";

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// List the certificates and what has become of them
    #[command(after_help = EXAMPLES)]
    List {
        /// Only those in use that end within this time
        #[arg(long, value_name = "D")]
        expiring: Option<Span>,
        /// Only these agents'
        #[arg(long, value_name = "GLOB")]
        agent: Option<Selection>,
        /// Only this CA's
        #[arg(long, value_name = "NAME")]
        ca: Option<Handle>,
        /// Only those in these states
        #[arg(long = "state", value_name = "STATE", value_delimiter = ',')]
        states: Vec<State>,
    },
    /// Show a certificate
    Show { serial: Serial },
    /// Sign someone else's request, and print the certificate and its intermediates
    #[command(after_help = EXAMPLES)]
    Sign {
        /// The request, in PEM or DER; - is standard input
        file: PathBuf,
        /// The CA that signs [default: the policy's]
        #[arg(long, value_name = "NAME")]
        ca: Option<Handle>,
        /// The policy that must grant its names
        #[arg(long, default_value = "reviewed", value_name = "NAME")]
        policy: Handle,
        /// How long it lasts [default: as the policy says]
        #[arg(long, value_name = "D")]
        lifetime: Option<Span>,
        /// A name to add to the request's own
        #[arg(long = "name", value_name = "NAME")]
        names: Vec<Name>,
    },
    /// Have agents replace their certificates now
    #[command(after_help = EXAMPLES)]
    Renew {
        #[command(flatten)]
        which: Renewable,
        #[command(flatten)]
        wait: Wait,
    },
    /// Put certificates on their CA's CRL; their agents make new keys
    Revoke {
        #[arg(required = true, value_name = "SERIAL")]
        serials: Vec<Serial>,
        /// The reason in the CRL; a compromised key is never certified again
        #[arg(long, default_value_t, ignore_case = true, value_name = "R")]
        reason: Reason,
    },
}

#[derive(clap::Args)]
#[group(required = true)]
pub(super) struct Renewable {
    #[arg(value_name = "SERIAL", conflicts_with_all = ["agent", "ca", "all"])]
    serials: Vec<Serial>,
    /// These agents' certificates
    #[arg(long, value_name = "GLOB")]
    agent: Option<Selection>,
    /// This CA's certificates
    #[arg(long, value_name = "NAME")]
    ca: Option<Handle>,
    /// Every agent's certificates
    #[arg(long, conflicts_with_all = ["agent", "ca"])]
    all: bool,
}

impl Command {
    pub(super) async fn run(self, console: &mut Console) -> Result<Exit> {
        match self {
            Self::List { expiring, agent, ca, states } => {
                let filter = CertificateFilter {
                    agent: text(agent),
                    ca: text(ca),
                    expiring: text(expiring),
                    states: texts(states),
                    renewable: false,
                };
                let mut pages = console.master.list_certificates(filter).await?.into_inner();
                let mut table = Table::new(
                    console.json,
                    "certificates",
                    ["SERIAL", "AGENT", "CA", "STATE", "EXPIRES", "NAMES"],
                    row,
                );
                while let Some(page) = pages.message().await? {
                    table.add(&page.certificates)?;
                }
                table.finish()
            }
            Self::Show { serial } => {
                let details = console.master.get_certificate(named(serial)).await?.into_inner();
                console.show(&details, describe)
            }
            Self::Sign { file, ca, policy, lifetime, names } => {
                let cannot = || format!("cannot sign {}", file.display());
                let csr = read_request(&file).with_context(cannot)?.into();
                let request = ForeignRequest {
                    csr,
                    policy: policy.to_string(),
                    ca: text(ca),
                    lifetime: text(lifetime),
                    names: texts(names),
                };
                let details = console
                    .master
                    .sign_certificate(request)
                    .await
                    .with_context(cannot)?
                    .into_inner();
                if let Some(signed) = details.certificate.as_ref().filter(|_| !console.json) {
                    note(format_args!(
                        "signed {} for {}, until {}",
                        signed.serial,
                        list(&signed.names),
                        signed.not_after
                    ));
                }
                console.show(&details, |details| details.pem.clone())
            }
            Self::Renew { which, wait } => {
                let names = which.serials(console).await?;
                let changes =
                    console.master.renew_certificates(Names { names }).await?.into_inner();
                let names = changes
                    .changes
                    .iter()
                    .filter(|change| !change.failed)
                    .map(|change| change.id.clone())
                    .collect();
                let exit = console.changes(changes)?;
                let waited = wait::conclude(
                    wait.until(console, What::Renewal(Names { names })).await?.as_ref(),
                    "certificate",
                );
                Ok(if exit == Exit::Done { waited } else { exit })
            }
            Self::Revoke { serials, reason } => {
                let changes = console
                    .master
                    .revoke_certificates(Revocation {
                        serials: texts(serials),
                        reason: reason.to_string(),
                    })
                    .await?;
                console.changes(changes.into_inner())
            }
        }
    }
}

impl Renewable {
    async fn serials(self, console: &mut Console) -> Result<Vec<String>> {
        if !self.serials.is_empty() {
            return Ok(texts(self.serials));
        }
        if let Some(agent) = &self.agent {
            super::agent::select(console, std::slice::from_ref(agent)).await?;
        }
        let is_bulk = !matches!(self.agent, Some(Selection::Id(_)));
        let filter = CertificateFilter {
            agent: text(self.agent),
            ca: text(self.ca),
            renewable: true,
            ..CertificateFilter::default()
        };
        let (mut pages, mut found) =
            (console.master.list_certificates(filter).await?.into_inner(), Vec::new());
        while let Some(page) = pages.message().await? {
            found.extend(page.certificates);
        }
        if is_bulk {
            console.confirm(
                "renew",
                "certificate",
                found.iter().map(|certificate| row(certificate).join("  ")),
            )?;
        }
        Ok(found.into_iter().map(|certificate| certificate.serial).collect())
    }
}

/// Only the request goes to the master, whatever else is in the file.
fn read_request(file: &Path) -> Result<Vec<u8>> {
    let mut material = Material::read(&read_input(file)?)?;
    match material.requests.len() {
        1 => Ok(material.requests.remove(0)),
        0 if !material.certificates.is_empty() => bail!("it holds a certificate, not a request"),
        0 if !material.keys.is_empty() => {
            bail!("it holds a private key, not a request; make one with `openssl req -new`")
        }
        0 => bail!("it holds no certificate request"),
        number => bail!("it holds {number} requests; put each in a file of its own"),
    }
}

fn row(certificate: &Certificate) -> [String; 6] {
    let Certificate { serial, agent, ca, state, not_after, names, .. } = certificate;
    [serial.clone(), or_dash(agent), ca.clone(), state.clone(), relative(not_after), list(names)]
}

fn describe(details: &CertificateDetails) -> String {
    let (details, certificate) = (details.clone(), details.certificate.clone().unwrap_or_default());
    let owner = certificate
        .agent
        .zip(certificate.declaration)
        .map(|(agent, name)| format!("{agent} (cert.{name})"));
    let revoked = certificate
        .revoked_at
        .zip(certificate.revocation_reason)
        .map(|(at, reason)| format!("{}, {reason}", both(&at)));
    let record = fields([
        ("serial", certificate.serial),
        ("state", certificate.state),
        ("revoked", revoked.unwrap_or_default()),
        ("agent", owner.unwrap_or_default()),
        ("names", list(certificate.names)),
        ("subject", details.subject),
        ("issuer", details.issuer),
        ("ca", certificate.ca),
        ("policy", certificate.policy),
        ("key", details.key_type),
        ("issued", both(&certificate.issued_at)),
        ("expires", both(&certificate.not_after)),
        ("fingerprint", details.fingerprint),
    ]);
    format!("{record}\n\n{}", details.pem)
}
