//! `certmine ca`.

use anyhow::Result;
use certmine_common::name::Handle;
use certmine_common::program::Exit;
use certmine_common::text::list;
use certmine_proto::{Ca, CaImport, Empty, NewCa};

use super::console::{Console, named, text};
use super::import::{Files, print_request};
use super::rotate::{KeyOptions, Rotate};
use super::table::{both, fields, or_dash, relative};

pub(super) const EXAMPLES: &str = "\
Examples:
  certmine ca create internal --subject 'CN=Example Internal CA,O=Example'
  certmine ca create web --parent internal --key-type ecdsa-p384
  certmine ca import corp --cert ca.crt --key ca.key --crl ca.crl
  certmine ca create issuing --csr --permit example.com > issuing.csr
  certmine ca import issuing --cert issuing.crt --cert offline-root.crt
  certmine ca rotate main --dry-run";

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// List the CAs
    List,
    /// Show a CA and its certificate
    Show { name: Handle },
    /// Make a root or an intermediate, and publish it at ca/NAME
    #[command(after_help = EXAMPLES)]
    Create {
        name: Handle,
        /// The CA that signs it; without one it is a root
        #[arg(long, value_name = "CA")]
        parent: Option<Handle>,
        /// Print a request for a CA elsewhere to sign; `ca import` then takes its certificate
        #[arg(long, conflicts_with_all = ["parent", "lifetime"])]
        csr: bool,
        #[command(flatten)]
        options: KeyOptions,
    },
    /// Take over a root or an intermediate, or finish `ca create --csr`
    #[command(after_help = EXAMPLES, mut_arg("certs", |certs| certs.required(true)))]
    Import {
        name: Handle,
        #[command(flatten)]
        files: Files,
    },
    /// Replace a CA's key, step by step as the hosts confirm
    #[command(after_help = super::rotate::EXAMPLES)]
    Rotate(Rotate),
}

impl Command {
    pub(super) async fn run(self, console: &mut Console) -> Result<Exit> {
        match self {
            Self::List => {
                let cas = console.master.list_cas(Empty {}).await?.into_inner().cas;
                console.list(
                    &cas,
                    "CAs",
                    ["NAME", "TYPE", "PARENT", "KEY", "EXPIRES", "ROTATION", "SUBJECT"],
                    |ca| {
                        [
                            ca.name.clone(),
                            ca.r#type.clone(),
                            or_dash(&ca.parent),
                            ca.key_type.clone(),
                            relative(&ca.not_after),
                            or_dash(&ca.rotation),
                            ca.subject.clone(),
                        ]
                    },
                )
            }
            Self::Show { name } => {
                let ca = console.master.get_ca(named(name)).await?.into_inner();
                console.show(&ca, |ca| format!("{}\n\n{}", describe(ca), ca.pem))
            }
            Self::Create { name, parent, csr, options } => {
                let new = NewCa {
                    name: name.to_string(),
                    parent: text(parent),
                    options: Some(options.into()),
                    successor: false,
                };
                if csr {
                    return print_request(console, new, "import").await;
                }
                let ca = console.master.create_ca(new).await?.into_inner();
                console.show(&ca, describe_new)
            }
            Self::Import { name, files } => {
                let ca = console
                    .master
                    .import_ca(CaImport { name: name.to_string(), files: files.read()? })
                    .await?
                    .into_inner();
                console.show(&ca, describe_new)
            }
            Self::Rotate(rotate) => rotate.run(console).await,
        }
    }
}

fn describe_new(ca: &Ca) -> String {
    format!(
        "{}\n\nIts anchors are at ca/{name} in the mine. A policy with ca = \"{name}\" issues from it.",
        describe(ca),
        name = ca.name
    )
}

fn describe(ca: &Ca) -> String {
    let ca = ca.clone();
    fields([
        ("name", ca.name),
        ("type", ca.r#type),
        ("url", ca.url.unwrap_or_default()),
        ("parent", ca.parent.unwrap_or_default()),
        ("subject", ca.subject),
        ("key", ca.key_type),
        ("expires", if ca.not_after.is_empty() { ca.not_after } else { both(&ca.not_after) }),
        ("fingerprint", ca.fingerprint),
        ("rotation", ca.rotation.unwrap_or_default()),
        ("permits", list(ca.permitted)),
        ("excludes", list(ca.excluded)),
        ("policies", list(ca.policies)),
        ("warning", list(ca.warnings)),
    ])
}
