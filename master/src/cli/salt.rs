//! `import-salt`: a pillar's `ca` as policies.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use certmine_common::Invalid;
use certmine_common::salt::{CA_TYPES, Import, Table, policy_name};
use certmine_common::text::quoted;

use crate::policy::Policy;
use crate::policy::pattern::IdPattern;

pub(super) fn import(file: &Path, json: bool) -> Result<()> {
    Import::of(file, translate)?.print(json)
}

fn translate(import: &mut Import, minion: &mut Table<'_>) -> Result<(), Invalid> {
    let mut cas = minion.table("ca");
    for (name, ca) in cas.tables() {
        authority(import, name, ca)?;
    }
    import.leave(cas);
    if !import.toml.is_empty() {
        import.note(
            "signing_policy",
            "Salt signs any name that a minion asks for, so here each request waits for \
             `certmine request approve`; to sign unattended, put `names`, `ips` and `subject` in \
             the place of `approval` and `any_name`",
        );
    }
    Ok(())
}

fn authority(import: &mut Import, name: &str, mut ca: Table<'_>) -> Result<(), Invalid> {
    let [cert, key] = [("ca_file", "crt"), ("ca_key_file", "key")].map(|(key, extension)| {
        ca.text(key).map_or_else(|| format!("/etc/pki/ca/{name}/ca.{extension}"), str::to_owned)
    });
    match shlex::try_join(["certmine", "ca", "import", name, "--cert", &cert, "--key", &key]) {
        Ok(command) => import.note(&ca.path, format!("bring the CA in with `{command}`")),
        Err(cause) => ca.fault(cause),
    }

    let mut days_valid = ca.table("days_valid");
    let lifetime = days_valid.required("certificate").map(|days| format!("{days}d"));
    if lifetime.is_none() {
        days_valid.fault("its policies get the default `lifetime`");
    }
    let mut policies = ca.table("signing_policy");
    for (policy_key, mut policy) in policies.tables() {
        let (usages, is_ca) = match policy.required("type") {
            Some("v3_edge_cert_server") => (Some(vec!["server"]), false),
            Some("v3_edge_cert_client") => (Some(vec!["client"]), false),
            Some("v3_edge_cert_open") | None => (None, false),
            Some(kind) if CA_TYPES.contains(&kind) => {
                if kind == "v3_intermediate_ca" {
                    import.note(&policy.path, "its CAs get path length 0, and so sign only leaves");
                }
                (None, true)
            }
            Some(kind) => {
                policy.fault(format!("{} is not a type that the formula has", quoted(kind)));
                (None, false)
            }
        };
        let agents = policy.required("minions").and_then(|glob| {
            let (patterns, caveat) = agents(glob);
            caveat.inspect(|caveat| {
                import.note(&policy.path, format!("`minions` is {}, {caveat}", quoted(glob)))
            });
            patterns
        });
        let keys = vec![
            ("ca", Some(name.into())),
            ("agents", agents.map(Into::into)),
            ("approval", Some("manual".into())),
            ("any_name", Some(true.into())),
            ("subordinate_ca", is_ca.then(|| true.into())),
            ("usages", usages.map(Into::into)),
            ("lifetime", lifetime.clone().map(Into::into)),
        ];
        import.add(policy, ("policy", &policy_name(name, policy_key)), keys, check)?;
    }
    [policies, days_valid, ca].into_iter().for_each(|table| import.leave(table));
    Ok(())
}

/// Patterns that never admit more than the glob, whose `*` also crosses dots. `None` admits all.
fn agents(glob: &str) -> (Option<Vec<String>>, Option<&'static str>) {
    if glob == "*" {
        return (None, None);
    }
    if glob.contains("**") || glob.parse::<IdPattern>().is_err() {
        let caveat =
            "which no pattern here can say; the policy admits nobody until you fill in `agents`";
        return (Some(Vec::new()), Some(caveat));
    }
    let mut patterns =
        vec![glob.strip_prefix("*.").map_or(glob.to_owned(), |rest| format!("**.{rest}"))];
    if glob.ends_with('*') {
        patterns.push(format!("{}.**", patterns[0]));
    }
    let inner = glob.strip_prefix("*.").unwrap_or(glob).trim_end_matches('*');
    let caveat = "but here that `*` stops at a dot; add to `agents` if IDs have more labels";
    (Some(patterns), inner.contains('*').then_some(caveat))
}

/// As the master would load it.
fn check(table: &str) -> Result<(), Invalid> {
    let kinds: BTreeMap<String, BTreeMap<String, Policy>> =
        toml::from_str(table).map_err(|error| Invalid(error.message().to_owned()))?;
    kinds.values().flat_map(BTreeMap::values).try_for_each(Policy::check)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_admit_no_more_than_the_glob_and_say_when_they_admit_less() {
        let ids =
            ["ctl", "ctl01", "ctl01.a.com", "ctl01.b.a.com", "cmp01.a.com", "a.com", "x.ctl.org"];
        for glob in
            ["ctl*", "*.a.com", "ctl*.a.com", "*ctl*", "*.a.*", "ctl01.a.com", "ctl0?", "ctl0[12]*"]
        {
            let (Some(patterns), caveat) = agents(glob) else { panic!("{glob} admits all") };
            for id in ids {
                let admits = |text: &String| text.parse::<IdPattern>().unwrap().0.matches(id, None);
                let salt = glob::Pattern::new(glob).unwrap().matches(id);
                let ours = patterns.iter().any(admits);
                assert!(ours == salt || (salt && caveat.is_some()), "{glob} and {id}");
            }
        }
    }
}
