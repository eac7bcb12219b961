//! Cloudflare's API, where each value is a record of its own.

use std::path::PathBuf;

use certmine_common::Invalid;
use certmine_common::text::list;
use http::{Method, StatusCode};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};

use super::{Change, Place, TTL, Values};
use crate::outside::Failure;
use crate::outside::http::{self as https, Client, Url, escape};
use crate::outside::secret::{Secret, SecretText};

const API: &str = "https://api.cloudflare.com/client/v4";
/// "The record already exists" and "An identical record already exists".
const DUPLICATE: [u32; 2] = [81057, 81058];
const PAGE_SIZE: u32 = 100;
const MAX_PAGES: u32 = 50;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Table {
    token_file: Option<PathBuf>,
    token_env: Option<String>,
    url: Option<Url>,
    ca_file: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Table")]
pub(super) struct Config {
    token: Secret,
    url: Url,
    ca_file: Option<PathBuf>,
}

impl TryFrom<Table> for Config {
    type Error = Invalid;

    fn try_from(table: Table) -> Result<Self, Invalid> {
        Ok(Self {
            token: Secret::named("token", table.token_file, table.token_env)?,
            url: table.url.unwrap_or_else(|| Url::known(API)),
            ca_file: table.ca_file,
        })
    }
}

impl Config {
    pub(super) fn open(&self) -> Result<Writer<'_>, Failure> {
        let client = Client::new(self.ca_file.as_deref())?;
        Ok(Writer { url: &self.url, token: self.token.read()?, client })
    }
}

/// What every reply comes in.
#[derive(Deserialize)]
struct Envelope<T> {
    success: bool,
    #[serde(default)]
    errors: Vec<Problem>,
    result: Option<T>,
    result_info: Option<Paging>,
}

#[derive(Deserialize)]
struct Problem {
    code: u32,
    message: String,
}

#[derive(Deserialize)]
struct Paging {
    total_pages: u32,
}

#[derive(Deserialize)]
struct Zone {
    id: String,
}

#[derive(Deserialize)]
struct Record {
    id: String,
    content: String,
}

pub(super) struct Writer<'a> {
    url: &'a Url,
    token: SecretText,
    client: Client,
}

impl Writer<'_> {
    pub(super) async fn write(
        &self,
        change: Change,
        Place { zone, name }: &Place,
        values: &Values,
    ) -> Result<(), Failure> {
        let zones: Vec<Zone> = self.list(&format!("zones?name={zone}&status=active")).await?;
        let Some(Zone { id }) = zones.first() else {
            return Err(Failure::new(format!(
                "Cloudflare shows this token no active zone {zone}; give it Zone:Read and DNS:Edit there"
            )));
        };
        let records = format!("zones/{}/dns_records", escape(id));
        if change == Change::Add {
            for value in values {
                let content = format!("\"{value}\"");
                let record = json!({ "type": "TXT", "name": name, "content": content, "ttl": TTL });
                self.call::<IgnoredAny>(Method::POST, &records, Some(&record)).await?;
            }
            return Ok(());
        }
        let query = format!("{records}?type=TXT&name={name}&per_page={PAGE_SIZE}");
        for Record { id, content } in self.list(&query).await? {
            if values.contains(content.trim_matches('"')) {
                let record = format!("{records}/{}", escape(&id));
                self.call::<IgnoredAny>(Method::DELETE, &record, None).await?;
            }
        }
        Ok(())
    }

    async fn list<T: DeserializeOwned>(&self, query: &str) -> Result<Vec<T>, Failure> {
        let mut items = Vec::new();
        for page in 1..=MAX_PAGES {
            let reply: Envelope<Vec<T>> =
                self.call(Method::GET, &format!("{query}&page={page}"), None).await?;
            items.extend(reply.result.unwrap_or_default());
            if reply.result_info.is_none_or(|paging| page >= paging.total_pages) {
                return Ok(items);
            }
        }
        Err(Failure::new(format!("Cloudflare's list is longer than {MAX_PAGES} pages")))
    }

    /// A change that somebody has made already counts as a success.
    async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: Option<&Value>,
    ) -> Result<Envelope<T>, Failure> {
        let request = https::json_request(method.clone(), &self.url.join(path), &self.token, body)?;
        let response = self.client.send_patiently(request).await?;
        let Ok(reply) = serde_json::from_slice::<Envelope<T>>(response.body()) else {
            return Err(https::refusal("Cloudflare", &response, "the reply is not the API's"));
        };
        let is_gone = method == Method::DELETE && response.status() == StatusCode::NOT_FOUND;
        let is_there = reply.errors.iter().any(|problem| DUPLICATE.contains(&problem.code));
        if reply.success || is_gone || is_there {
            return Ok(reply);
        }
        let problems =
            reply.errors.iter().map(|Problem { code, message }| format!("{message} ({code})"));
        Err(https::refusal("Cloudflare", &response, &list(problems)))
    }
}
