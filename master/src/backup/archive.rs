//! The backup file.
//!
//! It is a line with the format's version, a salt of 32 bytes, and then frames: four bytes of
//! length and one `BackupPart` under AES-256-GCM. The key is PBKDF2-HMAC-SHA256 of the secret, the
//! nonce is the frame's number, and the last part says that it is the last, so no frame can be
//! changed, moved or dropped unnoticed.

use std::io::{Read, Write};
use std::num::NonZeroU32;

use anyhow::{Context, Result, anyhow, bail};
use aws_lc_rs::aead::nonce_sequence::{Counter64, Counter64Builder};
use aws_lc_rs::aead::{AES_256_GCM, Aad, BoundKey, OpeningKey, SealingKey, UnboundKey};
use aws_lc_rs::pbkdf2;
use certmine_common::random;
use certmine_proto::BackupPart;
use prost::Message;
use zeroize::Zeroizing;

pub const MAGIC: &[u8] = b"certmine-backup-";
const VERSION: &[u8; 2] = b"1\n";
/// OWASP's figure for this hash.
const ROUNDS: NonZeroU32 = NonZeroU32::new(600_000).unwrap();
const MAX_FRAME: u32 = 64 << 20;

fn key<K: BoundKey<Counter64>>(secret: &[u8], salt: &[u8; 32]) -> Result<K> {
    let mut key = Zeroizing::new([0; 32]);
    pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, ROUNDS, salt, secret, &mut *key);
    Ok(K::new(UnboundKey::new(&AES_256_GCM, &*key)?, Counter64Builder::new().build()))
}

pub struct Writer<W>(W, SealingKey<Counter64>);

impl<W: Write> Writer<W> {
    pub fn new(mut file: W, secret: &[u8]) -> Result<Self> {
        let salt = random::bytes();
        file.write_all(&[MAGIC, VERSION, &salt].concat())?;
        Ok(Self(file, key(secret, &salt)?))
    }

    pub fn add(&mut self, part: &BackupPart) -> Result<()> {
        let mut frame = part.encode_to_vec();
        self.1.seal_in_place_append_tag(Aad::from(VERSION), &mut frame)?;
        let length = u32::try_from(frame.len())
            .ok()
            .filter(|length| *length <= MAX_FRAME)
            .context("a record is too large")?;
        self.0.write_all(&length.to_be_bytes())?;
        Ok(self.0.write_all(&frame)?)
    }
}

pub struct Reader<R> {
    file: R,
    key: OpeningKey<Counter64>,
    has_begun: bool,
    has_ended: bool,
}

impl<R: Read> Reader<R> {
    pub fn new(mut file: R, secret: &[u8]) -> Result<Self> {
        if !take::<{ MAGIC.len() }>(&mut file).is_ok_and(|magic| magic == MAGIC) {
            bail!("it is not a certmine backup");
        }
        if take(&mut file)? != *VERSION {
            bail!("its format needs a newer certmine");
        }
        let key = key(secret, &take(&mut file)?)?;
        Ok(Self { file, key, has_begun: false, has_ended: false })
    }

    pub fn next(&mut self) -> Result<Option<BackupPart>> {
        if self.has_ended {
            return Ok(None);
        }
        let length = u32::from_be_bytes(take(&mut self.file)?);
        let mut frame = Zeroizing::new(Vec::new());
        (&mut self.file).take(length.min(MAX_FRAME).into()).read_to_end(&mut frame)?;
        let is_whole = frame.len() == length as usize;
        let plain = self.key.open_in_place(Aad::from(VERSION), &mut frame).map_err(|_| {
            match self.has_begun || !is_whole {
                true => anyhow!("it is damaged or cut short"),
                false => anyhow!("the passphrase or key file is wrong, or the backup is damaged"),
            }
        })?;
        let part = BackupPart::decode(&*plain)?;
        (self.has_begun, self.has_ended) = (true, part.last);
        Ok(Some(part))
    }
}

fn take<const N: usize>(file: &mut impl Read) -> Result<[u8; N]> {
    let mut bytes = [0; N];
    file.read_exact(&mut bytes).context("it is cut short")?;
    Ok(bytes)
}
