//! Serial numbers of certificates.

use std::str::FromStr;

use crate::Invalid;
use crate::text::quoted;

checked_string! {
    /// Whole bytes in lower-case hex, without leading zero bytes.
    Serial
}

impl Serial {
    pub fn from_bytes(bytes: &[u8]) -> Self {
        let zeros = bytes.iter().take_while(|&&byte| byte == 0).count();
        Self(hex::encode(&bytes[zeros.min(bytes.len().saturating_sub(1))..]).into())
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        hex::decode(&*self.0).expect("a serial is hex")
    }
}

impl FromStr for Serial {
    type Err = Invalid;

    /// Also takes OpenSSL's upper case, colons and `serial=`.
    fn from_str(text: &str) -> Result<Self, Invalid> {
        // As it is stored, which is read far more often than anything is typed.
        let is_digit = |byte: u8| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
        if (2..=128).contains(&text.len())
            && text.len().is_multiple_of(2)
            && !text.starts_with("00")
            && text.bytes().all(is_digit)
        {
            return Ok(Self(text.into()));
        }
        let lower = text.trim().to_ascii_lowercase().replace(':', "");
        let digits = lower.trim_start_matches("serial=").trim_start_matches("0x");
        match hex::decode(format!("{}{digits}", "0".repeat(digits.len() % 2))) {
            Ok(bytes) if (1..=64).contains(&bytes.len()) => Ok(Self::from_bytes(&bytes)),
            _ => Err(invalid!("{} is not a serial number in hex", quoted(text))),
        }
    }
}
