//! SHA-256 fingerprints of keys, certificates and content.

use std::fmt;
use std::str::FromStr;

use aws_lc_rs::digest::{Context, SHA256};

use crate::Invalid;
use crate::text::quoted;

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Fingerprint(pub [u8; 32]);

serde_as_text!(Fingerprint);

impl Fingerprint {
    pub fn of(bytes: &[u8]) -> Self {
        let mut context = Context::new(&SHA256);
        context.update(bytes);
        Self::finish(context)
    }

    /// Of a list, such that no other list gives the same.
    pub fn of_parts(parts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        let mut context = Context::new(&SHA256);
        for part in parts {
            context.update(&(part.as_ref().len() as u64).to_be_bytes());
            context.update(part.as_ref());
        }
        Self::finish(context)
    }

    fn finish(context: Context) -> Self {
        let mut fingerprint = Self::default();
        fingerprint.0.copy_from_slice(context.finish().as_ref());
        fingerprint
    }

    /// The first `bytes` bytes in hex, for IDs and file names.
    pub fn hex(&self, bytes: usize) -> String {
        hex::encode(&self.0[..bytes])
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut digits = [0; 64];
        hex::encode_to_slice(self.0, &mut digits).map_err(|_| fmt::Error)?;
        write!(f, "sha256:{}", str::from_utf8(&digits).map_err(|_| fmt::Error)?)
    }
}

impl fmt::Debug for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Fingerprint {
    type Err = Invalid;

    /// Also takes OpenSSL's upper case and colons.
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let mut fingerprint = Self::default();
        // As it is stored, which is read far more often than anything is typed.
        if text
            .strip_prefix("sha256:")
            .is_some_and(|digits| hex::decode_to_slice(digits, &mut fingerprint.0).is_ok())
        {
            return Ok(fingerprint);
        }
        let lower = text.trim().to_ascii_lowercase();
        hex::decode_to_slice(
            lower.trim_start_matches("sha256:").replace(':', ""),
            &mut fingerprint.0,
        )
        .map_err(|_| {
            // Only its start is quoted, as it may be a token given in the wrong place.
            let start: String = text.chars().take(12).collect();
            invalid!("{}… is not a fingerprint: expected sha256: and 64 hex digits", quoted(&start))
        })?;
        Ok(fingerprint)
    }
}
