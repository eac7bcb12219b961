//! Join tokens.

use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use zeroize::Zeroizing;

use crate::fingerprint::Fingerprint;
use crate::{Invalid, random};

const PREFIX: &str = "certmine1.";

/// The master's pin and a secret, so that one string lets each side recognise the other.
#[derive(Clone)]
pub struct Token {
    pub pin: Fingerprint,
    secret: Zeroizing<[u8; 32]>,
}

impl Token {
    pub fn generate(pin: Fingerprint) -> Self {
        Self { pin, secret: Zeroizing::new(random::bytes()) }
    }

    /// All that the master stores of it.
    pub fn hash(&self) -> Fingerprint {
        Fingerprint::of(&*self.secret)
    }

    pub fn expose(&self) -> String {
        format!(
            "{PREFIX}{}",
            BASE64_URL_SAFE_NO_PAD.encode([self.pin.0, *self.secret].as_flattened())
        )
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(..)")
    }
}

impl FromStr for Token {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let encoded = text.trim().strip_prefix(PREFIX).ok_or_else(|| {
            invalid!("that is not a join token: one starts with {PREFIX} and comes from `certmine token create`")
        })?;
        let bytes = Zeroizing::new(BASE64_URL_SAFE_NO_PAD.decode(encoded).unwrap_or_default());
        match bytes.as_chunks() {
            ([pin, secret], []) => {
                Ok(Self { pin: Fingerprint(*pin), secret: Zeroizing::new(*secret) })
            }
            _ => Err(invalid!("the join token is cut short or altered; copy it again")),
        }
    }
}
