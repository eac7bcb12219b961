//! Runs configured commands: no shell, a time limit, and the end of their output in the error.

use std::collections::HashMap;
use std::fmt;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use serde::Deserialize;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe::Receiver;

/// How much of a failed command's output is kept.
const TAIL: usize = 600;
/// What a pipe holds, and so the most that can be unread when a command ends.
const PIPE_SIZE: usize = 64 << 10;

/// A program and its arguments.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Command {
    program: String,
    arguments: Vec<String>,
}

impl TryFrom<toml::Value> for Command {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        let words: Vec<String> = value.try_into().unwrap_or_default();
        match words.split_first() {
            Some((program, arguments)) if !program.is_empty() => Ok(Self::new(program, arguments)),
            _ => Err(r#"a command is a list of words, such as ["systemctl", "reload", "nginx"]"#),
        }
    }
}

impl fmt::Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.program)?;
        self.arguments.iter().try_for_each(|argument| write!(f, " {argument}"))
    }
}

impl Command {
    pub fn new(program: &str, arguments: &[impl ToString]) -> Self {
        let arguments = arguments.iter().map(ToString::to_string).collect();
        Self { program: program.to_owned(), arguments }
    }

    /// The same command with more arguments at its end.
    pub fn with(&self, more: &[&str]) -> Self {
        let mut longer = self.clone();
        longer.arguments.extend(more.iter().map(ToString::to_string));
        longer
    }

    fn process(&self) -> tokio::process::Command {
        let mut process = tokio::process::Command::new(&self.program);
        process.args(&self.arguments);
        for name in crate::systemd::VARIABLES {
            process.env_remove(name);
        }
        process
    }

    /// Runs a tool that starts no other process, and returns all of its standard output.
    pub async fn ask(
        &self,
        prepare: impl FnOnce(&mut tokio::process::Command),
        input: &[u8],
        limit: Duration,
    ) -> Result<String> {
        let mut process = self.process();
        process.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        prepare(process.kill_on_drop(true));
        let mut child =
            process.spawn().with_context(|| format!("`{self}` could not be started"))?;
        let ended = tokio::time::timeout(limit, async {
            if let Some(mut stdin) = child.stdin.take() {
                // If it has ended without reading, its status says why.
                drop(stdin.write_all(input).await);
            }
            child.wait_with_output().await
        });
        let Ok(output) = ended.await else {
            bail!("`{self}` timed out after {limit:?} and was killed")
        };
        let std::process::Output { status, stdout, stderr } = output?;
        if !status.success() {
            let mut tail = Tail::default();
            tail.push(&[stdout, stderr].concat());
            bail!("`{self}` failed ({status}): {}", tail.text());
        }
        Ok(String::from_utf8_lossy(&stdout).into_owned())
    }

    /// Runs to the end, and returns the end of what it printed.
    pub async fn run(&self, limit: Duration) -> Result<String> {
        let (reader, writer) = io::pipe()?;
        let mut child = self
            .process()
            .stdin(Stdio::null())
            .stdout(writer.try_clone()?)
            .stderr(writer)
            .process_group(0)
            .spawn()
            .with_context(|| format!("`{self}` could not be started"))?;
        let mut pipe = Receiver::from_owned_fd(OwnedFd::from(reader))?;
        let mut tail = Tail::default();

        // The end of the output says nothing: a server that the command starts keeps the pipe open.
        let ended = tokio::time::timeout(limit, async {
            tokio::select! {
                status = child.wait() => status,
                () = tail.follow(&mut pipe) => child.wait().await,
            }
        })
        .await;
        if let (Err(_), Some(id)) = (&ended, child.id()) {
            // The child is not yet reaped, so its number still names our group.
            let _ = killpg(Pid::from_raw(id.cast_signed()), Signal::SIGKILL);
        }
        tail.finish(pipe);

        let output = tail.text();
        let said = if output.is_empty() { String::new() } else { format!(": {output}") };
        match ended {
            Ok(Ok(status)) if status.success() => Ok(output),
            Ok(status) => bail!("`{self}` failed ({}){said}", status?),
            Err(_) => bail!("`{self}` timed out after {limit:?} and was killed{said}"),
        }
    }
}

#[derive(Default)]
struct Tail(Vec<u8>);

impl Tail {
    async fn follow(&mut self, pipe: &mut Receiver) {
        let mut buffer = vec![0; PIPE_SIZE];
        while let Ok(length @ 1..) = pipe.read(&mut buffer).await {
            self.push(&buffer[..length]);
        }
    }

    /// Takes what is left, then keeps the pipe open for any process that still writes to it.
    fn finish(&mut self, mut pipe: Receiver) {
        let mut buffer = vec![0; PIPE_SIZE];
        match nix::unistd::read(&pipe, &mut buffer).map_err(io::Error::from) {
            Ok(0) => return,
            Ok(length) => self.push(&buffer[..length]),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(_) => return,
        }
        tokio::spawn(async move { tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await });
    }

    fn push(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
        self.0.drain(..self.0.len().saturating_sub(TAIL));
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.0).split_whitespace().collect::<Vec<_>>().join(" ")
    }
}

/// Runs each distinct command once, and gives later askers the same result.
#[derive(Default)]
pub struct Once(HashMap<Command, Result<(), String>>);

impl Once {
    pub async fn run(&mut self, command: &Command, limit: Duration) -> Result<(), String> {
        if let Some(result) = self.0.get(command) {
            return result.clone();
        }
        let result = command.run(limit).await.map(drop).map_err(|error| format!("{error:#}"));
        self.0.insert(command.clone(), result.clone());
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn shell(script: &str, limit: Duration) -> Result<String> {
        Command::new("sh", &["-c", script]).run(limit).await
    }

    #[tokio::test]
    async fn a_failure_ends_with_the_last_output() {
        let error = shell("seq 100000; echo last >&2; exit 4", Duration::from_secs(60)).await;
        let error = error.unwrap_err().to_string();
        assert!(error.contains("exit status: 4") && error.ends_with("100000 last"), "{error}");
        assert!(error.len() < 2 * TAIL);
    }

    #[tokio::test]
    async fn a_command_that_hangs_is_killed() {
        let error = shell("sleep 600", Duration::from_millis(50)).await.unwrap_err();
        assert!(error.to_string().contains("timed out"));
    }

    #[tokio::test]
    async fn a_process_left_running_is_not_waited_for() {
        let id = shell("sleep 600 & echo $!", Duration::from_secs(60)).await.unwrap();
        nix::sys::signal::kill(Pid::from_raw(id.parse().unwrap()), Signal::SIGKILL).unwrap();
    }
}
