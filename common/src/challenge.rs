//! The answer to an HTTP-01 challenge (RFC 8555, section 8.3).

use std::str::FromStr;

use crate::Invalid;
use crate::text::quoted;

/// Where on a web server a CA looks for it.
pub const DIRECTORY: &str = ".well-known/acme-challenge";

checked_string! {
    /// A key authorisation: a token, a dot and a SHA-256 thumbprint, both in base64url.
    Challenge
}

impl Challenge {
    /// The name to serve it under. It is safe as a file's name.
    pub fn token(&self) -> &str {
        self.0.split('.').next().unwrap_or_default()
    }
}

impl FromStr for Challenge {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let is_base64url =
            |part: &str| part.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_".contains(&it));
        match text.split_once('.') {
            // A token has at least 128 bits.
            Some((token, thumbprint))
                if (22..=128).contains(&token.len())
                    && thumbprint.len() == 43
                    && is_base64url(token)
                    && is_base64url(thumbprint) =>
            {
                Ok(Self(text.into()))
            }
            _ => Err(invalid!("{} is not the answer to an ACME challenge", quoted(text))),
        }
    }
}

#[test]
fn only_a_token_and_a_thumbprint_pass() {
    let (token, thumbprint) = ("t-_0".repeat(6), "k".repeat(43));
    assert_eq!(format!("{token}.{thumbprint}").parse::<Challenge>().unwrap().token(), token);
    for text in [
        format!("../{token}.{thumbprint}"),
        format!("a/{token}.{thumbprint}"),
        format!("index.{thumbprint}"),
        format!("{token}.php"),
        format!("{token}.{thumbprint}\n"),
        format!("{token}.<{}", &thumbprint[1..]),
        format!("{}.{thumbprint}", token.repeat(6)),
        token,
    ] {
        assert!(text.parse::<Challenge>().is_err(), "{text}");
    }
}
