//! Timing commands and conditions more closely than the scenarios' waits do.

use std::path::Path;
use std::process::Stdio;
use std::thread;
use std::time::{Duration, Instant};

use certmine_tests::{Machine, binary};

use crate::figures::median;

const PATIENCE: Duration = Duration::from_secs(600);

/// From its start to its end, and its output. It must succeed.
pub fn run(machine: &Machine, program: impl AsRef<Path>, line: &str) -> (Duration, String) {
    let mut command = machine.command(program, line);
    let start = Instant::now();
    let output = command.stdin(Stdio::null()).output().expect("the program starts");
    let elapsed = start.elapsed();
    let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "`{line:.200}` failed:\n{stdout:.2000}\n{stderr:.2000}");
    (elapsed, stdout)
}

pub fn certmine(master: &Machine, arguments: &str) -> (Duration, String) {
    run(master, binary("certmine"), &format!("{arguments} --yes"))
}

pub fn agent(host: &Machine, arguments: &str) -> Duration {
    run(host, binary("certmine-agent"), arguments).0
}

/// The median time of a command that changes nothing and must print `expected`.
pub fn reading(master: &Machine, arguments: &str, expected: &str, rounds: usize) -> Duration {
    median((0..rounds).map(|_| {
        let (time, output) = certmine(master, arguments);
        assert!(output.contains(expected), "`{arguments}` printed {output:.2000}");
        time
    }))
}

pub fn until(what: &str, pause: Duration, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        thread::sleep(pause);
    }
}

pub fn of(work: impl FnOnce()) -> Duration {
    let start = Instant::now();
    work();
    start.elapsed()
}
