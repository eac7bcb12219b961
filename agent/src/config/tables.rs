//! The tables as users write them, and their translation into the model.

use std::ops::Range;

use anyhow::{Result, bail, ensure};
use certmine_common::Invalid;
use certmine_common::config::{Sources, Tables};
use certmine_common::endpoint::Endpoint;
use certmine_common::key::KeyType;
use certmine_common::name::{AgentId, DnsName, Handle};
use certmine_common::time::Span;
use serde::Deserialize;

use super::format::{FormatName, Inline, password};
use super::stores::StoreKeys;
use super::values::{AbsolutePath, Account, Address, FilePath, Mode};
use super::{
    Certified, Config, DEFAULT_STATE_DIR, Declaration, Facts, Format, Output, Ownership, Place,
    Source, Template, relate,
};
use crate::service::{Command, Protocol, Service, Verify};
use crate::trust::Store;

const PRIVATE: u32 = 0o600;
const PUBLIC: u32 = 0o644;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Top {
    master: Vec<Endpoint>,
    id: Option<AgentId>,
    state_dir: Option<AbsolutePath>,
    #[serde(default)]
    cert: Tables<Handle, CertTable>,
    #[serde(default)]
    keypair: Tables<Handle, keys::KeypairTable>,
    #[serde(default)]
    publish: Tables<Handle, keys::PublishTable>,
    #[serde(default)]
    bundle: Tables<Handle, BundleTable>,
    #[serde(default)]
    trust: Tables<Handle, TrustTable>,
}

/// A table with the keys that every declaration has. serde's `flatten` would let typos through.
macro_rules! table {
    ($name:ident { $($key:ident: $type:ty,)* }) => {
        #[derive(Default, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub(super) struct $name {
            $($key: $type,)*
            absent: bool,
            check: Option<Command>,
            reload: Option<Command>,
            timeout: Option<Span>,
            reload_group: Option<Handle>,
            verify: Option<Address>,
            verify_name: Option<DnsName>,
            verify_protocol: Option<Protocol>,
            verify_timeout: Option<Span>,
            verify_interval: Option<Span>,
        }

        impl $name {
            /// The declaration, as yet without outputs.
            fn declare(&mut self, name: String) -> Result<Declaration> {
                let is_tuned = self.verify_name.is_some()
                    || self.verify_protocol.is_some()
                    || self.verify_timeout.or(self.verify_interval).is_some();
                ensure!(self.verify.is_some() || !is_tuned, "add `verify`, or drop the `verify_` keys");
                let verify = self.verify.take().filter(|_| !self.absent).map(|address| Verify {
                    address: address.0,
                    name: self.verify_name.as_ref().map(DnsName::to_string),
                    protocol: self.verify_protocol.unwrap_or_default(),
                    patience: self.verify_timeout.unwrap_or(Span(10)).duration(),
                    interval: self.verify_interval.unwrap_or(Span::minutes(5)),
                });
                let service = Service {
                    check: self.check.take(),
                    reload: self.reload.take(),
                    haproxy: None,
                    timeout: self.timeout.unwrap_or(Span(60)).duration(),
                    verify,
                    group: self.reload_group.take(),
                };
                let is_absent = self.absent;
                let (certificate, keypair, publication, outputs) = Default::default();
                Ok(Declaration { name, is_absent, certificate, keypair, publication, outputs, service })
            }
        }
    };
}

// After the macro, which they use.
mod haproxy;
mod keys;

table!(CertTable {
    policy: Option<Handle>,
    names: Option<Vec<String>>,
    subject: Option<String>,
    key_type: Option<KeyType>,
    reuse_key: bool,
    web_root: Option<AbsolutePath>,
    subordinate_ca: bool,
    key_file: Option<FilePath>,
    cert_file: Option<FilePath>,
    leaf_file: Option<FilePath>,
    chain_file: Option<FilePath>,
    ca_file: Option<FilePath>,
    all_file: Option<FilePath>,
    ca_from: Option<Vec<Source>>,
    placeholder: bool,
    haproxy_socket: Option<FilePath>,
    haproxy_path: Option<String>,
    owner: Option<Account>,
    group: Option<Account>,
    mode: Option<Mode>,
});

table!(BundleTable {
    file: Option<FilePath>,
    from: Vec<Source>,
    format: FormatName,
    password: Option<Inline>,
    password_file: Option<FilePath>,
    alias: Option<String>,
    haproxy_socket: Option<FilePath>,
    haproxy_path: Option<String>,
    owner: Option<Account>,
    group: Option<Account>,
    mode: Option<Mode>,
});

table!(TrustTable {
    r#type: Option<String>,
    from: Vec<Source>,
    dir: Option<AbsolutePath>,
    registry: Option<String>,
    java_home: Option<AbsolutePath>,
    keystore: Option<FilePath>,
    password: Option<Inline>,
    password_file: Option<FilePath>,
});

pub(super) fn read(sources: &Sources) -> Result<Config, Invalid> {
    let top: Top = sources.parse()?;
    if top.master.is_empty() {
        return Err(sources.error(0..0, "`master` needs at least one address"));
    }
    let mut facts = Facts::examples(top.id.as_ref());
    let (mut declarations, mut places) = (Vec::new(), Vec::new());
    let mut add = |kind: &str, name: &Handle, place: Range<usize>, read: Result<Declaration>| {
        let locate = |error| sources.error(place.clone(), format!("[{kind}.{name}]: {error:#}"));
        declarations.push(read.map_err(locate)?);
        places.push(place);
        Ok(())
    };
    for (name, table) in top.cert {
        add("cert", &name, table.span(), cert(&name, table.into_inner(), &mut facts))?;
    }
    for (name, table) in top.keypair {
        add("keypair", &name, table.span(), keys::keypair(&name, table.into_inner()))?;
    }
    for (name, table) in top.publish {
        add("publish", &name, table.span(), keys::publish(&name, table.into_inner()))?;
    }
    for (name, table) in top.bundle {
        add("bundle", &name, table.span(), bundle(&name, table.into_inner()))?;
    }
    for (name, table) in top.trust {
        add("trust", &name, table.span(), trust(&name, table.into_inner()))?;
    }
    relate::relate(&mut declarations).map_err(|(index, error)| {
        sources.error(places[index].clone(), format!("[{}]: {error:#}", declarations[index].name))
    })?;
    let state_dir = top.state_dir.map_or(DEFAULT_STATE_DIR.into(), |path| path.0);
    Ok(Config { masters: top.master, id: top.id, state_dir, declarations })
}

fn cert(name: &Handle, mut table: CertTable, facts: &mut Facts) -> Result<Declaration> {
    let mut declaration = table.declare(format!("cert.{name}"))?;
    let anchors = table.ca_from.unwrap_or_else(|| vec![Source::Anchors(name.clone())]);
    let (key, chain) = (Source::Key(name.clone()), Source::Cert(name.clone()));
    let ownership = Ownership::of_pair(table.owner, table.group, table.mode);
    for (path, sources) in [
        (table.key_file, vec![key.clone()]),
        (table.cert_file, vec![chain.clone()]),
        (table.leaf_file, vec![Source::Leaf(name.clone())]),
        (table.chain_file, vec![Source::Chain(name.clone())]),
        (table.ca_file, anchors.clone()),
        (table.all_file, [vec![key, chain], anchors.clone()].concat()),
    ] {
        let output = |path: FilePath| output(Place::File(path.0), sources, ownership.clone());
        declaration.outputs.extend(path.map(output));
    }
    haproxy::connect(&mut declaration, table.haproxy_socket, table.haproxy_path)?;
    if !declaration.is_absent {
        anchors_only("ca_from", &anchors)?;
        if table.placeholder {
            haproxy::check_placeholder(&declaration)?;
        }
        let template = Template {
            policy: table.policy.map_or_else(|| "host".parse(), Ok)?,
            names: table.names.unwrap_or_else(|| vec!["{id}".to_owned()]),
            subject: table.subject,
            key_type: table.key_type,
            is_ca: table.subordinate_ca,
        };
        template.fill(facts)?;
        let web_root = table.web_root.map(|path| path.0);
        let (name, reuse_key, has_placeholder) = (name.clone(), table.reuse_key, table.placeholder);
        declaration.certificate =
            Some(Certified { name, template, reuse_key, web_root, has_placeholder, anchors });
    }
    Ok(declaration)
}

fn bundle(name: &Handle, mut table: BundleTable) -> Result<Declaration> {
    let mut declaration = table.declare(format!("bundle.{name}"))?;
    let mut format = Format::Pem;
    if !declaration.is_absent {
        let password = password(table.password, table.password_file)?;
        format = table.format.with(name, password, table.alias)?;
        ensure!(table.file.is_some(), "it needs `file`, the path to write");
        ensure!(!table.from.is_empty(), r#"it needs sources, as in from = ["mine:ca/main"]"#);
    }
    // A mode chosen for certificates must not expose a key that later turns up in a source file.
    let names_a_key = table.from.iter().any(|source| matches!(source, Source::Key(_)));
    let names_a_file = table.from.iter().any(|source| matches!(source, Source::File(_)));
    let allowed = if names_a_key && !names_a_file { 0o777 } else { 0o770 };
    let ownership = Ownership {
        owner: table.owner,
        group: table.group,
        mode_with_key: match table.mode {
            Some(Mode(mode)) if mode & !allowed == 0 => mode,
            _ => PRIVATE,
        },
        mode_without_key: table.mode.map_or(PUBLIC, |mode| mode.0),
    };
    let output =
        |path: FilePath| Output { format, ..output(Place::File(path.0), table.from, ownership) };
    declaration.outputs.extend(table.file.map(output));
    haproxy::connect(&mut declaration, table.haproxy_socket, table.haproxy_path)?;
    Ok(declaration)
}

fn trust(name: &Handle, mut table: TrustTable) -> Result<Declaration> {
    let mut declaration = table.declare(format!("trust.{name}"))?;
    let keys = StoreKeys {
        dir: table.dir.map(|path| path.0),
        registry: table.registry,
        java_home: table.java_home.map(|path| path.0),
        keystore: table.keystore.map(|path| path.0),
        password: password(table.password, table.password_file)?,
    };
    let store = keys.store(table.r#type.as_deref().unwrap_or(name.as_str()))?;
    if !declaration.is_absent {
        anchors_only("from", &table.from)?;
        let is_circular = store == Store::System && table.from.contains(&Source::System);
        ensure!(!is_circular, "the system trusts `system` already");
    }
    let ownership =
        Ownership { owner: None, group: None, mode_with_key: PRIVATE, mode_without_key: PUBLIC };
    declaration.outputs.push(output(Place::Trust(store), table.from, ownership));
    Ok(declaration)
}

impl Ownership {
    /// `mode` is that of the files that hold the key.
    fn of_pair(owner: Option<Account>, group: Option<Account>, mode: Option<Mode>) -> Self {
        let mode_with_key = mode.map_or(PRIVATE, |mode| mode.0);
        Self { owner, group, mode_with_key, mode_without_key: PUBLIC }
    }
}

fn output(place: Place, sources: Vec<Source>, ownership: Ownership) -> Output {
    Output { place, sources, format: Format::Pem, ownership, is_shared: false }
}

fn anchors_only(key: &str, sources: &[Source]) -> Result<()> {
    ensure!(!sources.is_empty(), r#"`{key}` needs a source, as in {key} = ["mine:ca/main"]"#);
    match sources.iter().find(|source| source.is_of_pair()) {
        Some(source) => bail!("`{key}` takes CA certificates, and {source} is none"),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::super::example;

    #[test]
    fn mistakes_name_their_line_and_their_cause() {
        for (text, line, cause) in [
            ("[cert.a]\nkeyfile = '/k'", 3, "did you mean `key_file`"),
            ("[cert.a]\nkey_file = 'k'", 3, "must be absolute"),
            ("[cert.a]\nkey_file = '/etc/'", 3, "is a directory"),
            ("[cert.a]\nmode = 640", 3, "in quotes"),
            ("[cert.a]\nreload = 'nginx -s reload'", 3, "list of words"),
            ("[cert.a]\nverify = 'localhost'", 3, "HOST:PORT"),
            ("[cert.a]\nnames = ['{fdqn}']", 2, "not a placeholder"),
            ("[bundle.a]\nfile = '/b'", 2, "needs sources"),
            ("[bundle.a]\nfrom = ['ca/main']", 3, "not a source"),
        ] {
            let error = example(text).unwrap_err().0;
            let is_clear =
                error.starts_with(&format!("agent.toml:{line}:")) && error.contains(cause);
            assert!(is_clear, "{error}");
        }
    }

    #[test]
    fn absent_needs_no_other_key() {
        let config =
            example("cert.a.absent = true\nbundle.b.absent = true\ntrust.system.absent = true");
        assert!(config.unwrap().declarations.iter().map(|one| one.is_absent).eq([true; 3]));
    }

    #[test]
    fn a_public_mode_never_reaches_a_key_from_a_file() {
        for from in ["'file:/b'", "'key:a', 'file:/b'"] {
            let text = format!("[cert.a]\n[bundle.a]\nfile = '/a'\nfrom = [{from}]\nmode = '0444'");
            let config = example(&text).unwrap();
            let ownership = &config.declarations[1].outputs[0].ownership;
            assert_eq!((ownership.mode_without_key, ownership.mode_with_key), (0o444, 0o600));
        }
    }
}
