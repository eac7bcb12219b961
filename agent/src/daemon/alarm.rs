//! A timer on the wall clock, which keeps its time through a suspend and notices a step.

use std::io;
use std::os::fd::AsFd;

use certmine_common::time::Timestamp;
use nix::errno::Errno;
use nix::sys::time::TimeSpec;
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe::Receiver;

pub(super) enum Rang {
    OnTime,
    ClockStepped,
}

pub(super) struct Alarm {
    timer: TimerFd,
    rings: Receiver,
}

impl Alarm {
    pub(super) fn new() -> io::Result<Self> {
        let flags = TimerFlags::TFD_NONBLOCK | TimerFlags::TFD_CLOEXEC;
        let timer = TimerFd::new(ClockId::CLOCK_REALTIME, flags)?;
        Ok(Self { rings: readiness(&timer)?, timer })
    }

    pub(super) async fn wait(&mut self, until: Option<Timestamp>) -> io::Result<Rang> {
        // A time of zero would disarm the timer.
        let seconds = until.map_or(i64::from(u32::MAX), |time| time.0.max(1));
        let flags =
            TimerSetTimeFlags::TFD_TIMER_ABSTIME | TimerSetTimeFlags::TFD_TIMER_CANCEL_ON_SET;
        let rang = async {
            self.timer.set(Expiration::OneShot(TimeSpec::new(seconds, 0)), flags)?;
            self.rings.read(&mut [0; 8]).await
        };
        match rang.await {
            Err(error) if error.raw_os_error() == Some(Errno::ECANCELED as i32) => {
                Ok(Rang::ClockStepped)
            }
            other => other.map(|_| Rang::OnTime),
        }
    }
}

/// Lets tokio wait on a non-blocking descriptor. Its `AsyncFd` would need `unsafe`.
pub(super) fn readiness(source: &impl AsFd) -> io::Result<Receiver> {
    Receiver::from_owned_fd_unchecked(source.as_fd().try_clone_to_owned()?)
}

#[cfg(test)]
mod tests {
    use certmine_common::time::Span;

    use super::*;

    #[tokio::test]
    async fn rings_for_times_past_and_to_come() {
        let mut alarm = Alarm::new().unwrap();
        for time in [Timestamp(0), Timestamp::now() + Span(1)] {
            assert!(matches!(alarm.wait(Some(time)).await, Ok(Rang::OnTime)));
            assert!(Timestamp::now() >= time);
        }
    }
}
