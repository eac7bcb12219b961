//! Clocks of a machine's own, from libfaketime.

use crate::{Machine, Master};

impl Machine {
    /// Sets the wall clock to the real time plus an offset such as `+20d` or `-2h`.
    ///
    /// What was started before the first call keeps the real time. Later calls step the clock of
    /// running programs too, though the kernel's timers do not learn of it.
    #[track_caller]
    pub fn set_clock(&self, offset: &str) {
        self.write("clock", format!("{offset}\n"));
        self.wrap(
            "env LD_PRELOAD=/usr/$LIB/faketime/libfaketimeMT.so.1 FAKETIME_TIMESTAMP_FILE=$DIR/clock
             FAKETIME_NO_CACHE=1 FAKETIME_DONT_FAKE_MONOTONIC=1 FAKETIME_DISABLE_SHM=1 NO_FAKE_STAT=1",
        );
        self.sh("date").succeeds().never_says("LD_PRELOAD");
    }
}

impl Master {
    /// Starts the server again with its clock set.
    #[track_caller]
    pub fn restart_at(&self, offset: &str) {
        self.stop();
        self.set_clock(offset);
        self.serve();
    }
}
