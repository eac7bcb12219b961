//! Waiting on conditions.

use std::thread;
use std::time::{Duration, Instant};

/// Only a failing scenario waits this long. It allows for a dead link's keepalives on a busy machine.
pub(crate) const DEADLINE: Duration = Duration::from_secs(75);

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

/// Returns the first value that `look` finds.
#[track_caller]
pub fn wait_for<T>(what: &str, look: impl FnMut() -> Option<T>) -> T {
    let Some(found) = poll(DEADLINE, look) else { panic!("gave up waiting until {what}") };
    found
}

pub(crate) fn poll<T>(limit: Duration, mut look: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        let found = look();
        if found.is_some() || start.elapsed() > limit {
            return found;
        }
        let pause = start.elapsed() / 4;
        thread::sleep(pause.clamp(Duration::from_millis(2), Duration::from_millis(200)));
    }
}
