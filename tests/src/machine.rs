//! What a master and a host have in common: a directory, a program and its daemon.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};

use nix::sys::signal::Signal;
use tempfile::TempDir;

use crate::{Outcome, Process, binary};

/// A temporary directory in which commands run. Relative paths are relative to it, and `$DIR` in
/// a command or a configuration stands for it.
pub struct Machine {
    pub name: String,
    program: Program,
    wrapper: Mutex<Vec<String>>,
    daemon: Mutex<Option<Process>>,
    dir: TempDir,
}

pub(crate) struct Program {
    pub(crate) name: &'static str,
    pub(crate) config_variable: &'static str,
    pub(crate) config: &'static str,
    pub(crate) daemon: &'static str,
}

impl Machine {
    pub(crate) fn new(name: &str, program: Program) -> Self {
        // Services that drop their privileges must get in.
        let open = Permissions::from_mode(0o755);
        let dir = tempfile::Builder::new().prefix("certmine-").permissions(open).tempdir();
        let dir = dir.expect("a temporary directory");
        Self {
            name: name.into(),
            program,
            wrapper: Mutex::default(),
            daemon: Mutex::default(),
            dir,
        }
    }

    /// Runs `certmine` or `certmine-agent`. The arguments are split as a shell would split them.
    #[track_caller]
    pub fn run(&self, arguments: &str) -> Outcome {
        self.spawn(arguments).finish()
    }

    /// Like [`Self::run`], in the background.
    #[track_caller]
    pub fn spawn(&self, arguments: &str) -> Process {
        let mut words = vec![binary(self.program.name).display().to_string()];
        words.extend(self.split(arguments));
        self.launch(&format!("{} {arguments}", self.program.name), words)
    }

    /// Runs a shell script that stops at the first failure. Our programs are on its `PATH`.
    #[track_caller]
    pub fn sh(&self, script: &str) -> Outcome {
        self.launch(script, vec!["/bin/sh".into(), "-ec".into(), self.expand(script)]).finish()
    }

    /// Starts some other program, such as a web server, which must stay in the foreground.
    #[track_caller]
    pub fn service(&self, command: &str) -> Process {
        self.launch(command, self.split(command))
    }

    /// Puts a command such as `strace -D` before everything that starts from now on. It has to
    /// `exec` what follows it. An empty one ends that.
    pub fn wrap(&self, command: &str) {
        *lock(&self.wrapper) = self.split(command);
    }

    #[track_caller]
    fn launch(&self, title: &str, words: Vec<String>) -> Process {
        Process::spawn(format!("{}$ {title}", self.name), &mut self.prepare(words))
    }

    /// For a caller that starts the program and waits for it by itself.
    pub fn command(&self, program: impl AsRef<Path>, arguments: &str) -> Command {
        self.prepare([vec![program.as_ref().display().to_string()], self.split(arguments)].concat())
    }

    fn prepare(&self, words: Vec<String>) -> Command {
        let words = [lock(&self.wrapper).clone(), words].concat();
        let inherited = std::env::var("PATH").unwrap_or_default();
        let mut command = Command::new(&words[0]);
        command
            .args(&words[1..])
            .current_dir(self.dir.path())
            .env(
                "PATH",
                format!("{}:{inherited}:/usr/local/sbin:/usr/sbin:/sbin", binary("").display()),
            )
            .env(self.program.config_variable, self.path(self.program.config));
        command
    }

    fn split(&self, line: &str) -> Vec<String> {
        shlex::split(line)
            .expect("quotes are closed")
            .iter()
            .map(|word| self.expand(word))
            .collect()
    }

    pub fn expand(&self, text: &str) -> String {
        text.replace("$DIR", &self.dir.path().to_string_lossy())
    }

    #[track_caller]
    pub(crate) fn start_daemon(&self) {
        assert!(!self.is_running(), "{} is running already", self.name);
        *lock(&self.daemon) = Some(self.spawn(self.program.daemon));
    }

    pub fn is_running(&self) -> bool {
        lock(&self.daemon).as_mut().is_some_and(Process::is_running)
    }

    /// Stops the daemon as a service manager would, and expects a clean exit.
    #[track_caller]
    pub fn stop(&self) {
        self.end(Signal::SIGTERM).succeeds();
    }

    /// `kill -9`.
    #[track_caller]
    pub fn kill(&self) {
        assert!(self.is_running(), "{} has ended by itself", self.name);
        let _ = self.end(Signal::SIGKILL);
    }

    #[track_caller]
    fn end(&self, signal: Signal) -> Outcome {
        self.signal(signal);
        let daemon = lock(&self.daemon).take();
        daemon.expect("the daemon was started").finish()
    }

    #[track_caller]
    pub fn signal(&self, signal: Signal) {
        lock(&self.daemon).as_mut().expect("the daemon was started").signal(signal);
    }

    #[track_caller]
    pub fn pid(&self) -> u32 {
        lock(&self.daemon).as_ref().expect("the daemon was started").id()
    }

    /// What the daemon has logged since it last started.
    #[track_caller]
    pub fn log(&self) -> String {
        lock(&self.daemon).as_ref().expect("the daemon was started").output()
    }

    /// Replaces the scenario's own part of the configuration, a drop-in beside the main file.
    pub fn configure(&self, toml: &str) {
        let drop_in = Path::new(self.program.config).with_extension("d").join("scenario.toml");
        self.write(drop_in, self.expand(toml));
    }

    pub fn path(&self, file: impl AsRef<Path>) -> PathBuf {
        self.dir.path().join(file)
    }

    pub fn has(&self, file: &str) -> bool {
        self.path(file).exists()
    }

    #[track_caller]
    pub fn read(&self, file: &str) -> String {
        match fs::read_to_string(self.path(file)) {
            Ok(text) => text,
            Err(error) => panic!("cannot read {file} on {}: {error}", self.name),
        }
    }

    /// Whether the file exists and has `text` in it.
    pub fn holds(&self, file: &str, text: &str) -> bool {
        fs::read_to_string(self.path(file)).is_ok_and(|content| content.contains(text))
    }

    /// The number of lines, or 0 if there is no such file. A `reload` that appends a line to a
    /// file is counted this way.
    pub fn lines(&self, file: &str) -> usize {
        fs::read_to_string(self.path(file)).map_or(0, |text| text.lines().count())
    }

    /// Replaces a file at once, so that no daemon sees half of it.
    pub fn write(&self, file: impl AsRef<Path>, content: impl AsRef<[u8]>) {
        let path = self.path(file);
        let draft = path.with_added_extension("draft");
        fs::create_dir_all(path.parent().expect("a file has a directory")).expect("mkdir");
        fs::write(&draft, content).expect("the file is writable");
        fs::rename(draft, path).expect("rename");
    }

    #[track_caller]
    pub fn remove(&self, file: &str) {
        fs::remove_file(self.path(file)).expect("the file can be removed");
    }

    /// The permission bits.
    #[track_caller]
    pub fn mode(&self, file: &str) -> u32 {
        fs::metadata(self.path(file)).expect("the file exists").mode() & 0o7777
    }

    /// The regular files at or beneath a path, which must have some.
    #[track_caller]
    pub fn files(&self, path: &str) -> Vec<PathBuf> {
        let (mut files, mut unseen) = (Vec::new(), vec![self.path(path)]);
        while let Some(path) = unseen.pop() {
            match fs::read_dir(&path) {
                Ok(entries) => unseen.extend(entries.flatten().map(|entry| entry.path())),
                Err(_) => files.extend(path.is_file().then_some(path)),
            }
        }
        assert!(!files.is_empty(), "{} has no files in {path}", self.name);
        files
    }

    /// Whether any file at or beneath a path has these bytes in it.
    #[track_caller]
    pub fn stores(&self, path: &str, bytes: &[u8]) -> bool {
        let mut contents = self.files(path).into_iter().flat_map(fs::read);
        contents.any(|content| content.windows(bytes.len()).any(|window| window == bytes))
    }

    #[track_caller]
    pub fn snapshot(&self, path: &str) -> Snapshot {
        let stamp = |file: PathBuf| {
            let status = fs::metadata(&file).expect("the file exists");
            (file, (status.ino(), status.ctime(), status.ctime_nsec()))
        };
        Snapshot(self.files(path).into_iter().map(stamp).collect())
    }
}

/// Two are equal if no file was added, removed, replaced, written or given another owner or mode.
#[derive(Debug, PartialEq, Eq)]
pub struct Snapshot(BTreeMap<PathBuf, (u64, i64, i64)>);

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
