//! When to renew, and when to try again.

use certmine_common::certificate::Certificate;
use certmine_common::fingerprint::Fingerprint;
use certmine_common::time::{Span, Timestamp};
use serde::{Deserialize, Serialize};

const LONGEST_PAUSE: Span = Span::minutes(15);

/// A certificate's life, without the backdating of its start.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Life {
    issued_at: Timestamp,
    length: u64,
    /// From the serial, so that a restart keeps the same times.
    jitter: u8,
}

impl Life {
    pub(crate) fn of(certificate: &Certificate, issued_at: Timestamp) -> Self {
        let jitter = Fingerprint::of(certificate.serial.as_str().as_bytes()).0[0];
        Self { issued_at, length: certificate.not_after.since(issued_at).0, jitter }
    }

    /// Two thirds through, less up to a twentieth.
    pub(crate) fn renews_at(self) -> Timestamp {
        let early = self.length * u64::from(self.jitter) / 256 / 20;
        self.issued_at + Span((self.length * 2 / 3 - early).max(1))
    }

    pub(crate) fn urgent_at(self) -> Timestamp {
        last_sixth(self.issued_at, self.issued_at + Span(self.length))
    }
}

/// From when the replacement of a certificate or a CRL waits for nobody.
pub(crate) fn last_sixth(start: Timestamp, end: Timestamp) -> Timestamp {
    start + Span(end.since(start).0 * 5 / 6)
}

/// A pause that doubles with each failure.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Retry {
    pause: Span,
    pub(crate) at: Timestamp,
}

impl Retry {
    /// After a failure at `now`. One that came ahead of its time leaves the schedule as it is.
    pub(crate) fn after(last: Option<Self>, first_pause: Span, now: Timestamp) -> Self {
        let pause = match last {
            Some(last) if !last.is_due(now) => return last,
            Some(last) => Span(last.pause.0.saturating_mul(2)).min(LONGEST_PAUSE),
            None => first_pause,
        };
        Self { pause, at: now + pause }
    }

    /// Also when the clock has gone back to before the failure.
    pub(crate) fn is_due(self, now: Timestamp) -> bool {
        !(self.at - self.pause..self.at).contains(&now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn renewal_comes_before_urgency_for_any_lifetime() {
        for length in [3, 10, 3_600, Span::days(30).0, Span::days(36_525).0] {
            for jitter in [0, 128, 255] {
                let life = Life { issued_at: Timestamp(0), length, jitter };
                let share = life.renews_at().0 as f64 / length as f64;
                assert!((0.6..0.67).contains(&share), "{life:?}");
                assert!(life.renews_at() <= life.urgent_at());
            }
        }
        assert_eq!(
            Life { issued_at: Timestamp(7), length: 0, jitter: 9 }.renews_at(),
            Timestamp(8)
        );
    }

    #[test]
    fn pauses_double_up_to_a_limit() {
        let first = Retry::after(None, Span(5), Timestamp(100));
        assert_eq!(Retry::after(Some(first), Span(5), Timestamp(102)), first);
        assert!(first.is_due(Timestamp(105)) && first.is_due(Timestamp(50)));
        let next = |last: &Retry| Some(Retry::after(Some(*last), Span(5), last.at));
        let pauses = std::iter::successors(Some(first), next).map(|retry| retry.pause.0);
        assert!(pauses.take(10).eq([5, 10, 20, 40, 80, 160, 320, 640, 900, 900]));
    }
}
