//! Azure's sign-in, and the TXT record sets of Azure DNS (2018-05-01). Its records appear in a BIND.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{Api, Call, Reply, has_only};
use crate::Zones;

const JWT_BEARER: &str = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer";
const MAX_RECORDS: usize = 20;

/// It knows the tenant `contoso`, the client `certmine`, the subscription `paid` and the resource
/// group `dns(live)`.
pub struct AzureDns {
    zones: Zones,
    /// Each with `etag` and `properties`, by full name.
    pub sets: BTreeMap<String, Value>,
    writes: usize,
    /// The only proof that signs in: the name of its field, and its value.
    pub credential: (&'static str, &'static str),
    /// A value that another client adds just before the next write.
    pub rival: Option<&'static str>,
    /// Whether the next write that gets past its condition finds another one under way.
    pub is_busy: bool,
}

impl AzureDns {
    pub const ACCESS_TOKEN: &str = "azure-access-token-for-tests";

    pub fn new(zones: &Zones, credential: (&'static str, &'static str)) -> Self {
        let (zones, sets) = (zones.clone(), BTreeMap::new());
        Self { zones, sets, writes: 0, credential, rival: None, is_busy: false }
    }

    /// Replaces a record set, as any client might.
    pub fn put(&mut self, name: &str, mut properties: Value) -> Value {
        let quote = |record: &Value| {
            let pieces = record["value"].as_array().into_iter().flatten();
            pieces.map(Value::to_string).collect::<Vec<_>>().join(" ")
        };
        let records = properties["TXTRecords"].as_array().into_iter().flatten();
        self.zones.set(name, "TXT", &records.map(quote).collect::<Vec<_>>());
        self.writes += 1;
        properties["fqdn"] = json!(format!("{name}."));
        properties["provisioningState"] = json!("Succeeded");
        let set = json!({ "etag": format!("etag-{}", self.writes), "properties": properties });
        self.sets.insert(name.into(), set.clone());
        set
    }

    fn sign_in(&self, call: &Call) -> Reply {
        let (field, proof) = self.credential;
        let scope = format!("https://{}/.default", call.header("host"));
        let mut expected = BTreeMap::from([
            ("grant_type", "client_credentials"),
            ("client_id", "certmine"),
            ("scope", &scope),
            (field, proof),
        ]);
        if field == "client_assertion" {
            expected.insert("client_assertion_type", JWT_BEARER);
        }
        if json!(call.form()) == json!(expected) {
            let grant = json!({ "token_type": "Bearer", "expires_in": 3599, "access_token": Self::ACCESS_TOKEN });
            return (200, grant);
        }
        let words = "AADSTS7000215: Invalid client secret provided.\r\nTrace ID: 1";
        (401, json!({ "error": "invalid_client", "error_description": words }))
    }

    fn write(&mut self, name: &str, call: &Call) -> Reply {
        if let Some(value) = self.rival.take() {
            let blank = json!({ "TTL": 300, "TXTRecords": [] });
            let mut properties = self.sets.get(name).map_or(blank, |set| set["properties"].clone());
            let records = properties["TXTRecords"].as_array_mut().expect("a list of records");
            records.push(json!({ "value": [value] }));
            self.put(name, properties);
        }
        let etag = self.sets.get(name).and_then(|set| set["etag"].as_str());
        let is_met = match (call.header("if-match"), call.header("if-none-match")) {
            ("", "*") => etag.is_none(),
            // Azure takes a write with no condition, and loses whatever it replaces.
            ("", _) => true,
            (wanted, _) => etag == Some(wanted),
        };
        if !is_met {
            return (412, error("PreconditionFailed", "The record set has changed."));
        }
        if std::mem::take(&mut self.is_busy) {
            let message = "Another operation is pending for requested object.";
            return (409, json!({ "code": "Conflict", "message": message }));
        }
        if call.method() == "DELETE" {
            self.zones.set(name, "TXT", &[]);
            return (if self.sets.remove(name).is_some() { 200 } else { 204 }, Value::Null);
        }
        match call.json() {
            body if is_record_set(&body) => {
                let status = if etag.is_some() { 200 } else { 201 };
                (status, self.put(name, body["properties"].clone()))
            }
            _ => (400, error("BadRequest", "The record set is not valid.")),
        }
    }
}

impl Api for AzureDns {
    fn answer(&mut self, call: &Call) -> Reply {
        let path = call.path().join("/").replace("%28", "(").replace("%29", ")");
        if (call.method(), path.as_str()) == ("POST", "contoso/oauth2/v2.0/token") {
            return self.sign_in(call);
        }
        if call.header("authorization") != format!("Bearer {}", Self::ACCESS_TOKEN) {
            return (401, error("InvalidAuthenticationToken", "The access token is invalid."));
        }
        if json!(call.query()) != json!({ "api-version": "2018-05-01" }) {
            return (400, error("InvalidApiVersionParameter", "The api-version is invalid."));
        }
        let zones =
            "subscriptions/paid/resourceGroups/dns(live)/providers/Microsoft.Network/dnsZones/";
        let name = match path.strip_prefix(zones).and_then(|rest| rest.split_once("/TXT/")) {
            Some((zone, relative)) if Zones::NAMES.contains(&zone) => format!("{relative}.{zone}"),
            _ => return (404, error("ParentResourceNotFound", "The zone was not found.")),
        };
        match (call.method(), self.sets.get(&name)) {
            ("GET", Some(set)) => (200, set.clone()),
            ("GET", None) => (404, json!({ "code": "NotFound", "message": "No such record set." })),
            ("PUT" | "DELETE", _) => self.write(&name, call),
            _ => (405, error("MethodNotAllowed", "The method is not supported.")),
        }
    }

    fn throttled() -> Value {
        error("TooManyRequests", "The number of requests exceeded the limit.")
    }
}

fn is_record_set(body: &Value) -> bool {
    let properties = &body["properties"];
    let is_piece = |piece: &Value| piece.as_str().is_some_and(|text| text.len() <= 255);
    let is_record = |record: &Value| {
        has_only(record, &["value"])
            && record["value"].as_array().is_some_and(|pieces| pieces.iter().all(is_piece))
    };
    has_only(body, &["properties", "etag"])
        && has_only(properties, &["TTL", "TXTRecords", "metadata"])
        && properties["TTL"].is_u64()
        && properties["TXTRecords"].as_array().is_some_and(|records| {
            let is_new = |(index, record)| !records[..index].contains(record);
            records.len() <= MAX_RECORDS
                && records.iter().all(is_record)
                && records.iter().enumerate().all(is_new)
        })
}

fn error(code: &str, message: &str) -> Value {
    json!({ "error": { "code": code, "message": message } })
}
