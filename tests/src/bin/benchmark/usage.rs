//! What a process costs, as the kernel counts it.

use std::time::Duration;
use std::{fs, process, thread};

use nix::time::{clock_getcpuclockid, clock_gettime};
use nix::unistd::Pid;

pub fn cores() -> usize {
    thread::available_parallelism().expect("the number of cores").get()
}

/// User and system time of all its threads so far.
pub fn cpu(pid: u32) -> Duration {
    let clock = clock_getcpuclockid(Pid::from_raw(pid.cast_signed()));
    clock.and_then(clock_gettime).expect("the process is running").into()
}

/// In MiB. `field` is one of `/proc/PID/status`, such as `VmRSS`.
pub fn memory(pid: u32, field: &str) -> f64 {
    status(pid, field) as f64 / 1024.0
}

/// How often its main thread has gone back to sleep.
pub fn wakes(pid: u32) -> u64 {
    status(pid, "voluntary_ctxt_switches")
}

fn status(pid: u32, field: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).expect("the process is running");
    let value = status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().nth(1));
    value.and_then(|value| value.parse().ok()).expect("the kernel counts that")
}

/// Waits until it and this process together use under a fifth of a core, which leaves room for
/// the keepalives of a large fleet.
pub fn wait_until_quiet(pid: u32) {
    const WINDOW: Duration = Duration::from_millis(100);
    let used = || cpu(pid) + cpu(process::id());
    crate::timing::until("all is quiet", Duration::ZERO, || {
        let before = used();
        thread::sleep(WINDOW);
        used() - before < WINDOW / 5
    });
}
