//! Dynamic updates (RFC 2136), signed with TSIG (RFC 8945).

use std::error::Error;
use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD, Engine};
use certmine_common::endpoint::Endpoint;
use certmine_common::time::clock;
use certmine_common::{Invalid, invalid};
use hickory_proto::op::{Message, ResponseCode, update_message};
use hickory_proto::rr::rdata::TXT;
use hickory_proto::rr::rdata::tsig::{TsigAlgorithm, TsigError};
use hickory_proto::rr::{Name, RData, RecordSet, RecordType, TSigner};
use serde::Deserialize;

use super::{Change, Place, TTL, Values, wire};
use crate::outside::Failure;
use crate::outside::secret::Secret;

/// How many seconds the two clocks may differ, as RFC 8945 recommends.
const FUDGE: u16 = 300;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Table {
    server: String,
    key_file: Option<PathBuf>,
    key_env: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Table")]
pub(super) struct Config {
    server: Endpoint,
    key: Secret,
}

impl TryFrom<Table> for Config {
    type Error = Invalid;

    fn try_from(table: Table) -> Result<Self, Invalid> {
        Ok(Self {
            server: Endpoint::parse(&table.server, wire::PORT)?,
            key: Secret::named("key", table.key_file, table.key_env)?,
        })
    }
}

impl Config {
    pub(super) fn open(&self) -> Result<Writer<'_>, Invalid> {
        let signer = read_key(self.key.read()?.expose())
            .map_err(|why| invalid!("{} is not a usable TSIG key: {why}", self.key))?;
        Ok(Writer { server: &self.server, signer })
    }
}

/// Takes what `tsig-keygen` prints, or the `ALGORITHM:NAME:SECRET` of `nsupdate -y`.
fn read_key(text: &str) -> Result<TSigner, &'static str> {
    let words: Vec<_> = text
        .lines()
        .filter(|line| !["#", "//"].iter().any(|mark| line.trim_start().starts_with(mark)))
        .flat_map(|line| line.split(|c: char| c.is_whitespace() || "{};:\"".contains(c)))
        .filter(|word| !word.is_empty())
        .collect();
    let (["key", name, "algorithm", algorithm, "secret", secret]
    | ["key", name, "secret", secret, "algorithm", algorithm]
    | [algorithm, name, secret]) = words[..]
    else {
        return Err("give one key as tsig-keygen prints it, or as hmac-sha256:NAME:SECRET");
    };
    let unsupported = "its algorithm must be hmac-sha256, hmac-sha384 or hmac-sha512";
    let algorithm = match algorithm.to_ascii_lowercase().as_str() {
        "hmac-sha256" => TsigAlgorithm::HmacSha256,
        "hmac-sha384" => TsigAlgorithm::HmacSha384,
        "hmac-sha512" => TsigAlgorithm::HmacSha512,
        _ => return Err(unsupported),
    };
    let name = Name::from_ascii(name).map_err(|_| "its name is not a DNS name")?;
    let secret = BASE64_STANDARD.decode(secret).map_err(|_| "its secret is not base64")?;
    TSigner::new(secret, algorithm, name.to_lowercase(), FUDGE).map_err(|_| unsupported)
}

pub(super) struct Writer<'a> {
    server: &'a Endpoint,
    signer: TSigner,
}

impl Writer<'_> {
    pub(super) async fn write(
        &self,
        change: Change,
        place: &Place,
        values: &Values,
    ) -> Result<(), Failure> {
        let updated = self.update(change, place, values).await;
        updated.map_err(|cause| Failure::new(format!("{}: {cause}", self.server)))
    }

    async fn update(
        &self,
        change: Change,
        place: &Place,
        values: &Values,
    ) -> Result<(), Box<dyn Error + Send + Sync>> {
        let zone = wire::absolute(place.zone.as_str())?;
        let name = wire::absolute(place.name.as_str())?;
        let mut records = RecordSet::with_ttl(name, RecordType::TXT, TTL);
        for value in values {
            records.add_rdata(RData::TXT(TXT::try_new([value.as_bytes()].into_iter())?));
        }
        let mut update = match change {
            Change::Add => update_message::append(records, zone, false, false),
            Change::Remove => update_message::delete_by_rdata(records, zone, false),
        };
        let verifier = update.finalize(&self.signer, clock().as_secs())?;

        let reply = wire::over_tcp((self.server.host.as_str(), self.server.port), &update).await?;
        // A server cannot sign its refusal of a key, so only a success has to be signed.
        if let Some(refusal) = self.refusal(&wire::decode(&reply)?, place) {
            return Err(refusal.into());
        }
        match verifier.map(|mut verifier| verifier.verify(&reply)) {
            Some(Ok(_)) => Ok(()),
            _ => Err("its reply is not signed with our key".into()),
        }
    }

    fn refusal(&self, reply: &Message, Place { zone, .. }: &Place) -> Option<String> {
        let key = self.signer.signer_name();
        let complaint = reply.signature().and_then(|signature| signature.data.error);
        Some(match (reply.response_code, complaint) {
            (_, Some(TsigError::BadKey)) => format!("it has no key {key} of that algorithm"),
            (_, Some(TsigError::BadSig)) => format!("it has another secret for the key {key}"),
            (_, Some(TsigError::BadTime)) => format!("its clock is over {FUDGE}s from ours"),
            (ResponseCode::NoError, _) => return None,
            (ResponseCode::Refused, _) => {
                format!("it refuses the update; let the key {key} change that name in {zone}")
            }
            (ResponseCode::NotAuth, _) => format!("it is not the primary server of {zone}"),
            (code, _) => format!("it answers \"{code}\""),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_read_as_the_tools_write_it() {
        for text in [
            "key \"certmine\" {\n\talgorithm hmac-sha384;\n\tsecret \"//8=\";\n};",
            "# ours\r\nkey Certmine. { secret \"//8=\"; algorithm HMAC-SHA384; };",
            "hmac-sha384:certmine://8=",
        ] {
            let key = read_key(text).unwrap();
            assert_eq!(key.signer_name().to_ascii(), "certmine.");
            assert_eq!((key.algorithm(), key.key()), (&TsigAlgorithm::HmacSha384, &[255; 2][..]));
        }
        for (text, cause) in
            [("c2VjcmV0", "NAME"), ("hmac-md5:a:AA==", "algorithm"), ("hmac-sha256:a:!", "base64")]
        {
            assert!(read_key(text).err().unwrap().contains(cause), "{text}");
        }
    }
}
