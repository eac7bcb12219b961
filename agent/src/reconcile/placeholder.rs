//! A self-signed pair that lets a service start before its first certificate.
//!
//! No record mentions it, so it is never reported or rolled back to. Each file proves by its own
//! first line that it is a placeholder, and stops being one when anybody edits it.

use anyhow::{Context, Result};
use certmine_common::files::Found;
use certmine_common::fingerprint::Fingerprint;
use certmine_common::key::{KeyType, PrivateKey};
use certmine_common::material::Material;
use certmine_common::name::Name;
use certmine_common::time::{Span, Timestamp};
use certmine_common::{pem, random};
use rcgen::{CertificateParams, DnType};
use zeroize::Zeroizing;

use super::target::Accounts;
use super::{Item, Pass, install};
use crate::config::{Facts, Place};
use crate::state::{File, Files, cannot};

const LIFETIME: Span = Span::days(1);

pub(super) fn is_placeholder(bytes: &[u8]) -> bool {
    let mut parts = bytes.splitn(2, |byte| *byte == b'\n');
    parts.next().zip(parts.next()).is_some_and(|(first, rest)| first == heading(rest).as_bytes())
}

fn heading(body: &[u8]) -> String {
    format!("# certmine placeholder {}", Fingerprint::of(body))
}

impl Pass<'_> {
    /// Keeps a placeholder in the files of a declaration that wants one and has nothing better.
    pub(super) fn stand_in(&self, item: &mut Item<'_>) -> Result<()> {
        let Item { declaration, record, outcome, .. } = item;
        let certified = declaration.certificate.as_ref().filter(|own| own.has_placeholder);
        let (Some(certified), None) = (certified, &record.credential) else { return Ok(()) };

        let (mut outputs, mut previous) = (Vec::new(), Files::new());
        let mut accounts = Accounts::default();
        for output in declaration.outputs.iter().filter(|one| one.has_key() || one.has_leaf()) {
            let Place::File(path) = &output.place else { continue };
            let found = self.state.disk.inspect(path).with_context(|| cannot("use", path))?;
            match &found {
                Found::Nothing => {}
                Found::File(bytes, _) if is_placeholder(bytes) => {}
                _ => return Ok(()),
            }
            outputs.push((path, output, accounts.access(&output.ownership, output.has_key())?));
            previous.insert(path.clone(), File::found(found));
        }

        let now = Timestamp::now();
        let is_whole = outputs.iter().all(|(path, _, access)| {
            previous[*path].as_ref().is_some_and(|file| access.is_met_by(&file.access))
        });
        let end = end_of(&previous).filter(|end| is_whole && now < *end);
        if end.is_none() {
            let names = certified.template.fill(&mut Facts::of(&self.identity.id))?.names;
            let (key, leaf) = self_signed(&names, now)?;
            let files = outputs.into_iter().map(|(path, output, access)| {
                let key = if output.has_key() { key.as_str() } else { "" };
                let leaf = if output.has_leaf() { leaf.as_str() } else { "" };
                let body = Zeroizing::new([key, leaf].concat().into_bytes());
                let bytes = [heading(&body).as_bytes(), b"\n", &body].concat().into();
                (path.clone(), Some(File { bytes, access }))
            });
            if !self.options.is_dry {
                install::replace(self.state.disk, &files.collect(), &previous, || Ok(()))?;
            }
            outcome.files = previous.into_keys().collect();
        }
        outcome.placeholder = true;
        outcome.wake_by(end.unwrap_or(now + LIFETIME));
        Ok(())
    }
}

/// When the placeholder in `files` expires, unless a crash has left parts of two.
fn end_of(files: &Files) -> Option<Timestamp> {
    let (mut keys, mut end) = (Vec::new(), None);
    for file in files.values().flatten() {
        let material = Material::read(&file.bytes).ok()?;
        for key in &material.keys {
            keys.push(key.public_key().ok()?);
        }
        for leaf in &material.certificates {
            keys.push(leaf.public_key.clone());
            end = Some(leaf.not_after);
        }
    }
    end.filter(|_| keys.iter().all(|key| *key == keys[0]))
}

/// A key and its certificate, as PEM.
fn self_signed(names: &[Name], now: Timestamp) -> Result<(Zeroizing<String>, String)> {
    let key = PrivateKey::generate(KeyType::default())?;
    let hosts = names.iter().filter(|name| !matches!(name, Name::Uri(_)));
    let mut params = CertificateParams::new(hosts.map(Name::to_string).collect::<Vec<_>>())?;
    params.distinguished_name.push(DnType::CommonName, "certmine placeholder");
    params.serial_number = Some(random::bytes::<16>().to_vec().into());
    (params.not_before, params.not_after) = (now.date_time(), (now + LIFETIME).date_time());
    let leaf = params.self_signed(&*key.pair()?)?;
    Ok((key.to_pem(), pem::encode("CERTIFICATE", leaf.der())))
}
