//! `import-salt`: a pillar's `cert` and `trusted_ca_minions` as declarations.

use std::collections::{BTreeSet, HashSet};
use std::path::Path;

use anyhow::Result;
use certmine_common::Invalid;
use certmine_common::config::Sources;
use certmine_common::name::{Handle, Name};
use certmine_common::program::Exit;
use certmine_common::salt::{CA_TYPES, Import, Keys, Table, policy_name};
use certmine_common::subject::Subject;
use certmine_common::text::{list, texts};

use crate::config::Config;

const SUBJECT: [(&str, &str); 5] = [
    ("C", "country"),
    ("ST", "state"),
    ("L", "locality"),
    ("O", "organization"),
    ("O", "organization_name"),
];

pub(super) fn import(file: &Path, json: bool) -> Result<Exit> {
    Import::of(file, translate)?.print(json)?;
    Ok(Exit::Done)
}

fn translate(import: &mut Import, minion: &mut Table<'_>) -> Result<(), Invalid> {
    let ca_policies = ca_policies(minion.clone().table("ca"));
    let trusted = minion.texts("trusted_ca_minions");
    let trusted = if minion.is_off("trust_salt_ca") { Vec::new() } else { trusted };
    let (mut certs, mut authorities) = (minion.table("cert"), BTreeSet::new());
    for (name, mut cert) in certs.tables() {
        if cert.is_off("enabled") {
            import.note(&cert.path, "left out: it is not enabled");
            continue;
        }
        // Salt trusts the CAs of every minion whose ID starts with an entry.
        let host = cert.clone().text("host");
        cert.table("host");
        if trusted.iter().any(|start| host.is_none_or(|host| host.starts_with(start))) {
            let authority = cert.clone().text("authority").and_then(|name| name.parse().ok());
            authorities.extend(authority.filter(|name: &Handle| !name.is_fleet()));
        }
        let keys = declaration(&mut cert, &ca_policies).unwrap_or_default();
        import.add(cert, ("cert", name), keys, check)?;
    }
    import.leave(certs);
    if !import.toml.is_empty() {
        import.note("cert", "a pillar does not say how services reload; give each a `reload`");
    }
    if !trusted.is_empty() {
        trust(import, minion, &authorities)?;
    }
    if let Err(cause) = check(&import.toml) {
        import.note("cert", format!("settle this before use: {cause}"));
    }
    Ok(())
}

/// The policies that grant a CA, as far as this pillar shows them.
fn ca_policies(mut cas: Table<'_>) -> HashSet<String> {
    let mut names = HashSet::new();
    for (authority, mut ca) in cas.tables() {
        for (name, mut policy) in ca.table("signing_policy").tables() {
            let is_ca = policy.text("type").is_some_and(|kind| CA_TYPES.contains(&kind));
            names.extend(is_ca.then(|| policy_name(authority, name)));
        }
    }
    names
}

/// Reads every key before it gives up, so that all the faults are listed at once.
fn declaration(cert: &mut Table<'_>, ca_policies: &HashSet<String>) -> Option<Keys> {
    let [common_name, authority, policy] =
        ["common_name", "authority", "signing_policy"].map(|key| cert.required(key));
    let alternatives = cert.texts("alternative_names");
    let alternatives = alternatives.iter().flat_map(|text| text.split(',')).map(str::trim);
    let mut names: Vec<Name> =
        alternatives.filter(|name| !name.is_empty()).filter_map(|name| cert.parse(name)).collect();
    let mut subject = Subject::default();
    for (attribute, value) in SUBJECT
        .map(|(attribute, key)| (attribute, cert.text(key)))
        .into_iter()
        .chain([("CN", common_name)])
    {
        subject.0.extend(attribute.parse().ok().zip(value.map(str::to_owned)));
    }
    let [bits, key_file, cert_file, ca_file, all_file, user, group, mode] =
        ["bits", "key_file", "cert_file", "ca_file", "all_file", "user", "group", "mode"]
            .map(|key| cert.text(key));
    if subject.to_string().contains(['{', '}']) {
        cert.fault("its subject has a brace, which would start a placeholder");
    }

    let (common_name, authority) = (common_name?, authority?);
    let policy = policy_name(authority, policy?);
    let is_ca = ca_policies.contains(&policy);
    if names.is_empty() && !is_ca {
        names.extend(Name::host(common_name).ok());
    }
    let or = |path: Option<&str>, default: String| Some(path.map_or(default, str::to_owned).into());
    Some(vec![
        ("policy", Some(policy.as_str().into())),
        ("subordinate_ca", is_ca.then(|| true.into())),
        ("names", Some(texts(names).into())),
        ("subject", Some(subject.to_string().into())),
        ("key_type", Some(format!("rsa-{}", bits.unwrap_or("4096")).into())),
        ("key_file", or(key_file, format!("/etc/ssl/private/{common_name}.key"))),
        ("cert_file", or(cert_file, format!("/etc/ssl/certs/{common_name}.crt"))),
        ("ca_file", or(ca_file, format!("/etc/ssl/certs/ca-{authority}.crt"))),
        ("all_file", all_file.map(Into::into)),
        ("owner", user.map(Into::into)),
        ("group", group.map(Into::into)),
        ("mode", mode.map(|digits| format!("{digits:0>4}").into())),
    ])
}

/// Salt names minions, and we name CAs.
fn trust(
    import: &mut Import,
    minion: &mut Table<'_>,
    authorities: &BTreeSet<Handle>,
) -> Result<(), Invalid> {
    const KEY: &str = "trusted_ca_minions";
    if authorities.is_empty() {
        let advice = r#"add [trust.system] with from = ["mine:ca/NAME"]"#;
        import.note(KEY, format!("left out: the pillar does not show their CAs; {advice}"));
        return Ok(());
    }
    let names = list(authorities);
    import.note(KEY, format!("[trust.system] has the CAs that this pillar uses ({names}); check them, and add any others of those minions"));
    let from = texts(authorities.iter().map(|name| format!("mine:ca/{name}")));
    import.add(minion.table(KEY), ("trust", "system"), vec![("from", Some(from.into()))], check)
}

/// With the agent's own loader, so that whatever is printed loads.
fn check(declarations: &str) -> Result<(), Invalid> {
    let text = format!("master = [\"pki.example.com\"]\n{declarations}");
    let loaded = Config::parse(&Sources::from_texts([(text, "".into())]));
    // The line is one of this text, which the user never sees.
    let unlocated = |error: Invalid| error.0.split_once(": ").map(|(_, cause)| cause.to_owned());
    loaded.map(drop).map_err(|error| Invalid(unlocated(error).unwrap_or_default()))
}
