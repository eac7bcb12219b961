//! Taking over a key and a certificate that were in place before the agent was.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use certmine_common::certificate::Certificate;
use certmine_common::files::if_found;
use certmine_common::key::PrivateKey;
use certmine_common::material::Material;
use certmine_common::name::Handle;
use certmine_common::text::{list, printable};
use certmine_proto::AdoptRequest;
use certmine_proto::sign_reply::Outcome as Reply;
use tonic::{Code, Status};

use super::issue::accept;
use super::placeholder::is_placeholder;
use super::{Item, Pass};
use crate::config::{Certified, Facts, Place, Source, Wanted};
use crate::disk::Disk;
use crate::link::{MAX_TEXT, explain};
use crate::state::{Credential, cannot};

/// For each key or certificate, the declared files that are to hold it.
pub(super) struct Holders<'a>(HashMap<&'a Handle, BTreeSet<&'a PathBuf>>);

impl<'a> Holders<'a> {
    pub(super) fn of(items: &[Item<'a>]) -> Self {
        let mut holders: HashMap<_, BTreeSet<_>> = HashMap::new();
        let present = items.iter().map(|item| item.declaration).filter(|one| !one.is_absent);
        for output in present.flat_map(|declaration| &declaration.outputs) {
            let Place::File(path) = &output.place else { continue };
            for source in &output.sources {
                if let Source::Key(name)
                | Source::Cert(name)
                | Source::Leaf(name)
                | Source::Chain(name) = source
                {
                    holders.entry(name).or_default().insert(path);
                }
            }
        }
        Self(holders)
    }

    /// The keys and certificates in those files now. A file that holds something else gives none.
    pub(super) fn read(&self, disk: &dyn Disk, name: &Handle) -> Result<Material> {
        let mut all = Material::default();
        for path in self.0.get(name).into_iter().flatten() {
            let bytes = match if_found(disk.read(path)) {
                // What is no file of ours to read, such as a planted link, is simply replaced.
                Err(error) if error.raw_os_error().is_none() => None,
                read => read.with_context(|| cannot("use", path))?,
            };
            let bytes = bytes.filter(|bytes| !is_placeholder(bytes));
            if let Some(Ok(found)) = bytes.map(|bytes| Material::read(&bytes)) {
                all.keys.extend(found.keys);
                all.certificates.extend(found.certificates);
            }
        }
        Ok(all)
    }
}

/// A pair that is what the declaration asks for, as far as the host can tell.
struct Candidate {
    wanted: Wanted,
    key: PrivateKey,
    request: AdoptRequest,
}

impl Pass<'_> {
    /// Returns the declarations that must not ask for a new certificate in this pass.
    pub(super) async fn adopt_certificates(
        &mut self,
        items: &mut [Item<'_>],
    ) -> Result<BTreeSet<usize>> {
        let (holders, mut facts) = (Holders::of(items), Facts::of(&self.identity.id));
        let (mut undecided, mut has_adopted) = (BTreeSet::new(), false);
        for (index, item) in items.iter_mut().enumerate() {
            let (Some(certified), None, true) =
                (&item.declaration.certificate, &item.record.credential, item.is_usable())
            else {
                continue;
            };
            let Ok(wanted) = certified.template.fill(&mut facts) else { continue };
            let found = match holders.read(self.state.disk, &certified.name) {
                Ok(found) if found.certificates.is_empty() => continue,
                Ok(found) => found,
                Err(error) => {
                    item.outcome.fail(error);
                    undecided.insert(index);
                    continue;
                }
            };
            let adopted = match (candidate(certified, wanted, &found), &mut self.link.session) {
                (Err(error), _) => Err(error),
                (Ok(_), _) if self.options.is_dry => {
                    item.outcome.adopted = true;
                    undecided.insert(index);
                    continue;
                }
                (Ok(_), None) => continue,
                (Ok(candidate), Some(session)) => {
                    match session.adopt(candidate.request.clone()).await {
                        // No answer is not a no. Without a session, nothing is requested.
                        Err(status) if status.code() != Code::InvalidArgument => {
                            self.link.check(Err(status));
                            continue;
                        }
                        reply => confirm(candidate, reply.map(|reply| reply.outcome)),
                    }
                }
            };
            match adopted {
                Ok(credential) => {
                    (item.record.credential, item.record.request) = (Some(credential), None);
                    (item.outcome.adopted, has_adopted) = (true, true);
                    if let Err(error) = item.save(self.state) {
                        item.outcome.fail(error);
                    }
                }
                Err(why) => item.outcome.not_adopted = Some(printable(&why.to_string(), MAX_TEXT)),
            }
        }
        if has_adopted {
            self.catch_up(items).await?;
        }
        Ok(undecided)
    }
}

/// A subject or a key type that the declaration leaves open is no reason to disturb a service.
fn candidate(certified: &Certified, wanted: Wanted, found: &Material) -> Result<Candidate> {
    let keys = found.keys.iter().filter_map(|key| Some((key.public_key().ok()?, key)));
    let keys: HashMap<_, _> = keys.rev().collect();
    let pairs =
        found.certificates.iter().filter_map(|leaf| Some((leaf, *keys.get(&leaf.public_key)?)));
    let rank = |(leaf, _): &(&Certificate, _)| (wanted.has_names(&leaf.names), leaf.not_after);
    let (leaf, key) = pairs.max_by_key(rank).context("no usable key in place belongs to it")?;
    ensure!(leaf.is_ca == wanted.is_ca, "whether it is a CA differs from `subordinate_ca`");
    ensure!(leaf.is_ca || !leaf.names.is_empty(), "it has no alternative names");
    if !wanted.has_names(&leaf.names) {
        bail!("it is for {}, not for {}", list(&leaf.names), list(&wanted.names));
    }
    let (algorithm, subject) = (leaf.public_key.algorithm()?, leaf.subject()?);
    if certified.template.key_type.is_some_and(|declared| declared.algorithm() != algorithm) {
        bail!("its key is {algorithm}, not {}", wanted.key_type);
    }
    let has_subject = wanted.subject.0.iter().all(|attribute| subject.0.contains(attribute));
    if certified.template.subject.is_some() && !has_subject {
        bail!("its subject is {subject}, not {}", wanted.subject);
    }
    let request = request(certified, &wanted, key, leaf)?;
    Ok(Candidate { wanted, key: key.clone(), request })
}

pub(super) fn request(
    certified: &Certified,
    wanted: &Wanted,
    key: &PrivateKey,
    leaf: &Certificate,
) -> Result<AdoptRequest> {
    let own = Wanted { subject: leaf.subject()?, names: leaf.names.clone(), ..wanted.clone() };
    Ok(AdoptRequest {
        declaration: certified.name.to_string(),
        policy: wanted.policy.to_string(),
        csr: own.request(key)?.into(),
        certificate: leaf.der().to_vec().into(),
    })
}

fn confirm(candidate: Candidate, reply: Result<Option<Reply>, Status>) -> Result<Credential> {
    match reply {
        Ok(Some(Reply::Issued(issued))) if issued.revoked => bail!("it is revoked"),
        Ok(Some(Reply::Issued(issued))) => accept(&candidate.wanted, &candidate.key, issued),
        Ok(Some(Reply::Refused(why))) => bail!(why),
        Ok(_) => bail!("the master's answer is of an unknown kind"),
        Err(status) => bail!(explain(&status)),
    }
}
