//! Loads a certificate into a running HAProxy through its runtime API.

use std::fmt;
use std::io;
use std::io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, NotConnected, NotFound};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use certmine_common::files::if_found;
use certmine_common::material::Material;
use certmine_common::text::{is_printable, list, printable, quoted};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::{Instant, sleep, timeout};
use zeroize::Zeroizing;

use crate::disk::Disk;
use crate::state::cannot;

/// How long a lock, or somebody else's transaction, may stand in the way.
const PATIENCE: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_millis(50);
/// Room for the names of some 100,000 certificates.
const MAX_ANSWER: u64 = 16 << 20;
const MAX_QUOTE: usize = 300;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Haproxy {
    socket: PathBuf,
    /// The output, on this host.
    file: PathBuf,
    /// What HAProxy calls it.
    path: String,
}

impl fmt::Display for Haproxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HAProxy at {}", self.socket.display())
    }
}

impl Haproxy {
    pub(crate) fn new(socket: PathBuf, file: PathBuf, path: Option<String>) -> Result<Self> {
        let path = path.unwrap_or_else(|| file.display().to_string());
        let is_plain = path.chars().all(|character| is_printable(character) && character != '\\');
        ensure!(
            is_plain && !path.is_empty() && !path.starts_with('*') && !path.contains("<<"),
            "HAProxy's runtime API cannot name {}; use a path without control characters, \
             backslashes, `<<` or a leading `*`",
            quoted(&path)
        );
        Ok(Self { socket, file, path })
    }

    /// Succeeds once HAProxy holds what the file holds, or has let go of a file that is gone.
    pub(crate) async fn load(&self, disk: &dyn Disk, limit: Duration) -> Result<(), String> {
        let work = async {
            match if_found(disk.read(&self.file)).with_context(|| cannot("read", &self.file))? {
                Some(bytes) => self.replace(&Payload::of(&bytes)?).await,
                None => self.confirm_unused().await,
            }
        };
        let late = |_| Err(anyhow!("no answer within {limit:?}; see whether it is stuck"));
        let result = timeout(limit, work).await.unwrap_or_else(late);
        result.map_err(|error| format!("the update of {self} failed: {error:#}"))
    }

    async fn replace(&self, payload: &Payload) -> Result<()> {
        // These two also show that it is HAProxy that listens, before the key is sent.
        self.require_admin().await?;
        self.make_way().await?;
        let result = self.transact(payload).await;
        if result.is_err() {
            // The first error is the one to report, and the next attempt clears what is left.
            drop(self.ask(&command("abort", &self.path)).await);
        }
        result
    }

    async fn require_admin(&self) -> Result<()> {
        match self.ask("show cli level\n").await?.trim() {
            "admin" => Ok(()),
            level @ ("operator" | "user") => bail!(
                "the socket has the level {level}; add `level admin` to its `stats socket` line \
                 (in Kolla, set haproxy_socket_level_admin)"
            ),
            other => Err(not_the_api(other)),
        }
    }

    /// A process has one transaction, and some versions put into it whatever is set, for any path.
    async fn make_way(&self) -> Result<()> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let paths = self.paths().await?;
            ensure!(
                paths.contains(&self.path),
                "it has no certificate named {}; set `haproxy_path` to the name on its `crt` line, \
                 or reload it once if that line is new (it has: {})",
                self.path,
                quote(&list(&paths))
            );
            match paths.iter().find_map(|path| path.strip_prefix('*')) {
                None => return Ok(()),
                Some(open) if open == self.path => {
                    return self.ask(&command("abort", open)).await.map(drop);
                }
                Some(open) => ensure!(
                    Instant::now() < deadline,
                    "a transaction for another certificate is open; commit it, or send `{}`",
                    quote(&command("abort", open))
                ),
            }
            sleep(PAUSE).await;
        }
    }

    async fn transact(&self, payload: &Payload) -> Result<()> {
        let set = command("set", &self.path);
        let set = Zeroizing::new([set.trim_end(), " <<\n", &payload.pem, "\n"].concat());
        let answer = self.ask(&set).await?;
        // Most versions hang up without a word.
        if answer.trim().is_empty() || answer.contains("too big") {
            bail!(
                "it took no command of {} bytes; raise `tune.bufsize` (from HAProxy 3.4, \
                 `tune.cli.max-payload-size`) above that, or shorten the chain",
                set.len()
            );
        }
        if !answer.contains(&format!("Transaction created for certificate {}!", self.path)) {
            let updated = answer.trim().strip_prefix("Transaction updated for certificate ");
            if let Some(other) = updated.and_then(|rest| rest.strip_suffix('!')) {
                // That transaction has our pair now, and must not be committed.
                self.ask(&command("abort", other)).await?;
                bail!("another program began a transaction at the same moment; both must retry");
            }
            bail!("it refused the certificate: {}", payload.quote(&answer));
        }
        self.expect(&format!("*{}", self.path), payload).await?;
        let answer = self.ask(&command("commit", &self.path)).await?;
        ensure!(
            answer.lines().any(|line| line.ends_with("Success!")),
            "it refused the commit: {}",
            quote(&answer)
        );
        self.expect(&self.path, payload).await
    }

    async fn expect(&self, path: &str, payload: &Payload) -> Result<()> {
        let answer = self.ask(&command("show", path)).await?;
        let shown = answer.lines().find_map(|line| line.strip_prefix("SHA1 FingerPrint: "));
        ensure!(
            shown == Some(&payload.sha1),
            "it does not show the certificate that it was sent; stop any other program that \
             updates {}",
            self.path
        );
        Ok(())
    }

    async fn confirm_unused(&self) -> Result<()> {
        let is_stopped = |error: &anyhow::Error| {
            let kind = error.downcast_ref().map(io::Error::kind);
            matches!(kind, Some(NotFound | ConnectionRefused))
        };
        match self.paths().await {
            Ok(paths) if paths.contains(&self.path) => {
                bail!("it still holds {}; take that out of its configuration and reload", self.path)
            }
            Err(error) if !is_stopped(&error) => Err(error),
            _ => Ok(()),
        }
    }

    /// Of its certificates. That of an open transaction comes once more, after a `*`.
    async fn paths(&self) -> Result<Vec<String>> {
        let answer = self.ask("show ssl cert\n").await?;
        ensure!(answer.starts_with("# ") || answer.trim().is_empty(), not_the_api(&answer));
        let paths = answer.lines().filter(|line| !line.is_empty() && !line.starts_with("# "));
        Ok(paths.map(str::to_owned).collect())
    }

    async fn ask(&self, command: &str) -> Result<String> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let answer = self.exchange(command).await?;
            if !answer.contains("currently locked") {
                return Ok(answer);
            }
            ensure!(
                Instant::now() < deadline,
                "its certificates stay locked; end the other session on its runtime API"
            );
            sleep(PAUSE).await;
        }
    }

    /// HAProxy answers one line on each connection, and closes it.
    async fn exchange(&self, command: &str) -> Result<String> {
        let mut stream = UnixStream::connect(&self.socket).await.context(
            "cannot connect; start it, and see that `haproxy_socket` names its `stats socket` \
             and that the agent may write to that",
        )?;
        let mut answer = Vec::new();
        // The master socket would otherwise wait for a second command.
        let sent = stream.write_all(command.as_bytes()).await.and(stream.shutdown().await);
        let read = stream.take(MAX_ANSWER).read_to_end(&mut answer).await;
        match sent.and(read).map_err(|error| (error.kind(), error)) {
            // It hangs up on a command that is too long, perhaps after an answer.
            Ok(_) | Err((BrokenPipe | ConnectionReset | NotConnected, _)) => {
                Ok(String::from_utf8_lossy(&answer).into_owned())
            }
            Err((_, error)) => Err(error.into()),
        }
    }
}

/// A space would end the path, and a semicolon would begin another command.
fn command(verb: &str, path: &str) -> String {
    let path = path.replace('\\', r"\\").replace(' ', r"\ ").replace(';', r"\;");
    format!("{verb} ssl cert {path}\n")
}

fn quote(answer: &str) -> String {
    printable(&answer.split_whitespace().collect::<Vec<_>>().join(" "), MAX_QUOTE)
}

fn not_the_api(answer: &str) -> anyhow::Error {
    anyhow!(
        "`haproxy_socket` must name a `stats socket` of HAProxy 2.2 or later, and not its master \
         socket; this one answered: {}",
        quote(answer)
    )
}

/// A file's key and certificates, written afresh: an empty line in it would end the command.
struct Payload {
    pem: Zeroizing<String>,
    /// Of the leaf, as HAProxy shows it.
    sha1: String,
}

impl Payload {
    fn of(file: &[u8]) -> Result<Self> {
        let Material { keys, certificates, crls, .. } = Material::read(file)?;
        let ([key], [leaf, ..], []) = (&keys[..], &certificates[..], &crls[..]) else {
            bail!(
                "the runtime API loads one key with its certificates, and no CRL; \
                 for any other file, use `reload` in place of `haproxy_socket`"
            )
        };
        let chain: String = certificates.iter().map(|certificate| certificate.to_pem()).collect();
        Ok(Self {
            pem: Zeroizing::new([chain.as_str(), &key.to_pem()].concat()),
            sha1: hex::encode_upper(digest(&SHA1_FOR_LEGACY_USE_ONLY, leaf.der())),
        })
    }

    /// HAProxy repeats what it takes for an unknown command, which could be a line of the key.
    fn quote(&self, answer: &str) -> String {
        let mut runs = answer.split(|character: char| !character.is_ascii_alphanumeric());
        match runs.any(|run| run.len() >= 8 && self.pem.contains(run)) {
            true => "its answer is left out, as it repeats a part of the file".to_owned(),
            false => quote(answer),
        }
    }
}

#[cfg(test)]
mod tests;
