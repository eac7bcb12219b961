//! Azure DNS, where a write replaces every value of a name. Each is therefore a change to what was
//! just read, on the condition that nobody has written since.

use std::path::PathBuf;
use std::time::Duration;

use bytes::Bytes;
use certmine_common::random;
use http::header::{IF_MATCH, IF_NONE_MATCH};
use http::{HeaderValue, Method, Response, StatusCode};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{Change, Place, TTL, Values};
use crate::outside::Failure;
use crate::outside::azure::{SignIn, refusal};
use crate::outside::http::{self as https, Client, Url, escape};
use crate::outside::secret::SecretText;

const API: &str = "https://management.azure.com";
const API_VERSION: &str = "2018-05-01";
const TRIES: u32 = 8;
/// The metadata key of the record sets that we made, and so may delete.
const OURS: &str = "certmine";

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Config {
    subscription: String,
    resource_group: String,
    sign_in: SignIn,
    url: Option<Url>,
    ca_file: Option<PathBuf>,
}

impl Config {
    pub(super) async fn open(&self) -> Result<Writer<'_>, Failure> {
        let client = Client::new(self.ca_file.as_deref())?;
        let url = self.url.clone().unwrap_or_else(|| Url::known(API));
        let token = self.sign_in.token(&client, &url).await?;
        Ok(Writer { config: self, url, token, client })
    }
}

#[derive(Deserialize)]
struct RecordSet {
    etag: String,
    properties: Properties,
}

#[derive(Serialize, Deserialize)]
struct Properties {
    #[serde(rename = "TTL")]
    ttl: u32,
    #[serde(rename = "TXTRecords", default)]
    records: Vec<Record>,
    #[serde(default)]
    metadata: Option<Map<String, Value>>,
}

/// One value, in pieces of at most 255 bytes.
#[derive(Serialize, Deserialize)]
struct Record {
    value: Vec<String>,
}

impl Properties {
    fn new() -> Self {
        let metadata = Map::from_iter([(OURS.into(), "challenge".into())]);
        Self { ttl: TTL, records: Vec::new(), metadata: Some(metadata) }
    }

    /// Returns whether that changed anything.
    fn apply(&mut self, change: Change, values: &Values) -> bool {
        let before = self.records.len();
        for value in values {
            let is_same = |record: &Record| record.value.concat() == *value;
            match change {
                Change::Add if self.records.iter().any(is_same) => {}
                Change::Add => self.records.push(Record { value: vec![value.clone()] }),
                Change::Remove => self.records.retain(|record| !is_same(record)),
            }
        }
        self.records.len() != before
    }

    /// An empty set that someone else made stays: our role may be assigned on it.
    fn is_spent(&self) -> bool {
        self.records.is_empty() && self.metadata.as_ref().is_some_and(|m| m.contains_key(OURS))
    }
}

pub(super) struct Writer<'a> {
    config: &'a Config,
    url: Url,
    token: SecretText,
    client: Client,
}

impl Writer<'_> {
    pub(super) async fn write(
        &self,
        change: Change,
        place: &Place,
        values: &Values,
    ) -> Result<(), Failure> {
        let url = self.url_of(place);
        let mut tries = 0;
        while let Some(response) = self.attempt(&url, change, values).await? {
            tries += 1;
            match response.status() {
                status if status.is_success() => break,
                // Someone has written since we read, or is writing now.
                StatusCode::PRECONDITION_FAILED | StatusCode::CONFLICT if tries < TRIES => {
                    let [jitter] = random::bytes();
                    tokio::time::sleep(Duration::from_millis(50 + u64::from(jitter)) * tries).await;
                }
                _ => return Err(refusal("Azure DNS", &response)),
            }
        }
        Ok(())
    }

    /// The reply to the write, or `None` if none is needed.
    async fn attempt(
        &self,
        url: &str,
        change: Change,
        values: &Values,
    ) -> Result<Option<Response<Bytes>>, Failure> {
        let (mut properties, header, condition) = match self.read(url).await? {
            Some(RecordSet { etag, properties }) => (properties, IF_MATCH, etag),
            None => (Properties::new(), IF_NONE_MATCH, "*".into()),
        };
        if !properties.apply(change, values) {
            return Ok(None);
        }
        let (method, body) = match properties.is_spent() {
            true => (Method::DELETE, None),
            false => (Method::PUT, Some(json!({ "properties": properties }))),
        };
        let mut request = https::json_request(method, url, &self.token, body.as_ref())?;
        let condition = HeaderValue::try_from(condition)
            .map_err(|_| Failure::new("Azure DNS sent an ETag that no header can hold"))?;
        request.headers_mut().insert(header, condition);
        self.client.send_patiently(request).await.map(Some)
    }

    async fn read(&self, url: &str) -> Result<Option<RecordSet>, Failure> {
        let request = https::json_request(Method::GET, url, &self.token, None)?;
        let response = self.client.send_patiently(request).await?;
        match (response.status(), serde_json::from_slice(response.body())) {
            (StatusCode::OK, Ok(set)) => Ok(Some(set)),
            (StatusCode::NOT_FOUND, _) => Ok(None),
            _ => Err(refusal("Azure DNS", &response)),
        }
    }

    fn url_of(&self, Place { zone, name }: &Place) -> String {
        let relative = name.as_str().strip_suffix(&format!(".{zone}")).unwrap_or("@");
        self.url.join(&format!(
            "subscriptions/{}/resourceGroups/{}/providers/Microsoft.Network/dnsZones/{zone}/TXT/{relative}?api-version={API_VERSION}",
            escape(&self.config.subscription),
            escape(&self.config.resource_group),
        ))
    }
}
