//! Child processes and how they ended.

use std::fmt;
use std::fs;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::NamedTempFile;

use crate::wait::{DEADLINE, poll};

/// A running program. Dropping it ends it and, after a panic, prints what it wrote.
pub struct Process {
    title: String,
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Process {
    /// `title` stands for the command in messages.
    #[track_caller]
    pub fn spawn(title: String, command: &mut Command) -> Self {
        let file = || NamedTempFile::new().expect("a temporary file");
        let (stdout, stderr) = (file(), file());
        let writer = |file: &NamedTempFile| file.reopen().expect("the temporary file opens");
        let child =
            command.stdin(Stdio::null()).stdout(writer(&stdout)).stderr(writer(&stderr)).spawn();
        match child {
            Ok(child) => Self { title, child, stdout, stderr },
            Err(error) => panic!("cannot start `{title}`: {error}; tests/run installs the tools"),
        }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn is_running(&mut self) -> bool {
        self.status().is_none()
    }

    pub fn signal(&mut self, signal: Signal) {
        // Once it has been waited for, its ID may be another process's.
        if self.is_running() {
            kill(Pid::from_raw(self.id().cast_signed()), signal).expect("our child takes signals");
        }
    }

    /// Standard output so far.
    pub fn stdout(&self) -> String {
        text(self.stdout.path())
    }

    /// Standard output so far, then standard error.
    pub fn output(&self) -> String {
        self.stdout() + &text(self.stderr.path())
    }

    /// Waits for it to end.
    #[track_caller]
    pub fn finish(mut self) -> Outcome {
        let Some(status) = poll(DEADLINE, || self.status()) else {
            panic!("`{}` does not end", self.title)
        };
        let (stdout, stderr) = (self.stdout(), text(self.stderr.path()));
        Outcome { title: self.title.clone(), code: status.code(), stdout, stderr }
    }

    fn status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().expect("our child can be waited for")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if thread::panicking() {
            let output = self.output();
            let lines: Vec<_> = output.lines().collect();
            let tail = lines[lines.len().saturating_sub(60)..].join("\n");
            eprintln!("---- {}\n{tail}", self.title);
        }
        // A server that is asked first takes its workers with it.
        self.signal(Signal::SIGTERM);
        self.signal(Signal::SIGCONT);
        if poll(Duration::from_secs(5), || self.status()).is_none() {
            self.signal(Signal::SIGKILL);
            let _ = self.child.wait();
        }
    }
}

fn text(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).expect("the output is readable")).into()
}

/// What a command did. Its methods assert, and show the whole of it when they fail.
#[must_use = "check how the command ended"]
pub struct Outcome {
    title: String,
    /// None after a signal.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    pub fn succeeded(&self) -> bool {
        self.code == Some(0)
    }

    #[track_caller]
    pub fn exits(&self, code: i32) -> &Self {
        assert!(self.code == Some(code), "expected exit {code}, got {:?} from\n{self}", self.code);
        self
    }

    #[track_caller]
    pub fn succeeds(&self) -> &Self {
        self.exits(0)
    }

    #[track_caller]
    pub fn fails(&self) -> &Self {
        self.exits(1)
    }

    /// Whether either stream has `text`.
    pub fn has(&self, text: &str) -> bool {
        self.stdout.contains(text) || self.stderr.contains(text)
    }

    #[track_caller]
    pub fn says(&self, text: &str) -> &Self {
        assert!(self.has(text), "expected {text:?} from\n{self}");
        self
    }

    #[track_caller]
    pub fn never_says(&self, text: &str) -> &Self {
        assert!(!self.has(text), "did not expect {text:?} from\n{self}");
        self
    }

    /// Standard output, trimmed, of a command that must have succeeded.
    #[track_caller]
    pub fn text(&self) -> String {
        self.succeeds().stdout.trim().into()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        let Ok(value) = serde_json::from_str(&self.stdout) else { panic!("no JSON from\n{self}") };
        value
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n{}{}", self.title, self.stdout, self.stderr)
    }
}
