//! What a process costs, as the kernel counts it.

use std::thread;
use std::time::Duration;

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
