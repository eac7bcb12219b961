//! Points in time and lengths of time, in whole seconds like X.509's.

use std::fmt;
use std::ops::{Add, Sub};
use std::str::FromStr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use crate::Invalid;
use crate::text::quoted;

/// Seconds since the Unix epoch. It is shown in RFC 3339.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Timestamp(pub i64);

/// The time since the Unix epoch, for what needs more than seconds.
pub fn clock() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

impl Timestamp {
    pub fn now() -> Self {
        Self(clock().as_secs() as i64)
    }

    /// Zero when `earlier` is later.
    pub fn since(self, earlier: Self) -> Span {
        Span(self.0.saturating_sub(earlier.0).max(0) as u64)
    }

    /// Kept within the years 0 to 9999, which X.509 and RFC 3339 can write.
    pub fn date_time(self) -> OffsetDateTime {
        OffsetDateTime::UNIX_EPOCH
            + time::Duration::seconds(self.0.clamp(-62_167_219_200, 253_402_300_799))
    }

    /// "in 3d", "5m ago".
    pub fn relative_to(self, now: Self) -> String {
        match self > now {
            true => format!("in {}", self.since(now).rounded()),
            false => format!("{} ago", now.since(self).rounded()),
        }
    }
}

impl Add<Span> for Timestamp {
    type Output = Self;

    fn add(self, span: Span) -> Self {
        Self(self.0.saturating_add_unsigned(span.0))
    }
}

impl Sub<Span> for Timestamp {
    type Output = Self;

    fn sub(self, span: Span) -> Self {
        Self(self.0.saturating_sub_unsigned(span.0))
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.date_time().format(&Rfc3339).map_err(|_| fmt::Error)?)
    }
}

impl FromStr for Timestamp {
    type Err = Invalid;

    /// RFC 3339, or a date alone for its midnight in UTC.
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let full =
            if text.len() == "2030-01-31".len() { &format!("{text}T00:00:00Z") } else { text };
        OffsetDateTime::parse(full, &Rfc3339).map(|time| Self(time.unix_timestamp())).map_err(
            |_| {
                invalid!(
                    "{} is not a time such as 2030-01-31 or 2030-01-31T12:00:00Z",
                    quoted(text)
                )
            },
        )
    }
}

/// A number of seconds, written as `90s`, `12h`, `30d` or `10y`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Span(pub u64);

serde_as_text!(Span);

const UNITS: [(u64, char); 4] = [(86_400, 'd'), (3_600, 'h'), (60, 'm'), (1, 's')];

impl Span {
    pub const fn minutes(minutes: u64) -> Self {
        Self(minutes * 60)
    }

    pub const fn hours(hours: u64) -> Self {
        Self(hours * 3_600)
    }

    pub const fn days(days: u64) -> Self {
        Self(days * 86_400)
    }

    pub const fn duration(self) -> Duration {
        Duration::from_secs(self.0)
    }

    /// To the nearest of the largest unit that fits twice.
    pub fn rounded(self) -> Self {
        let unit = UNITS.iter().map(|unit| unit.0).find(|unit| self.0 >= 2 * unit).unwrap_or(1);
        Self(self.0.saturating_add(unit / 2) / unit * unit)
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fits = |(size, _): &(u64, char)| self.0 >= *size && self.0.is_multiple_of(*size);
        let (size, unit) = UNITS.into_iter().find(fits).unwrap_or((1, 's'));
        f.pad(&format!("{}{unit}", self.0 / size))
    }
}

impl FromStr for Span {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match humantime::parse_duration(text.trim()).map(|duration| Self(duration.as_secs())) {
            Ok(span) if (Self(1)..=Self::days(36_525)).contains(&span) => Ok(span),
            Ok(_) => {
                Err(invalid!("{} is out of range: a duration is from 1s to 100y", quoted(text)))
            }
            Err(_) => Err(invalid!(
                "{} is not a duration such as 90s, 15m, 12h, 30d or 10y",
                quoted(text)
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_read_back_as_written() {
        for text in ["1s", "90s", "15m", "36h", "30d"] {
            assert_eq!(text.parse::<Span>().unwrap().to_string(), text);
        }
        for text in ["30", "0s", "-1d", "101y", "soon"] {
            assert!(text.parse::<Span>().is_err(), "{text}");
        }
    }

    #[test]
    fn times_are_shown_in_utc() {
        let time: Timestamp = "2030-01-31T13:00:00+01:00".parse().unwrap();
        assert_eq!(time.to_string(), "2030-01-31T12:00:00Z");
        assert_eq!(time.relative_to("2030-01-31".parse().unwrap()), "in 12h");
    }
}
