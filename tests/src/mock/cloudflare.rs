//! The zones and TXT records of Cloudflare's API v4. Its records appear in a BIND.

use serde_json::{Value, json};

use super::{Api, Call, Reply, has_only};
use crate::Zones;

/// Smaller than anything a client asks for, so that a few records need several pages.
const PAGE_SIZE: usize = 2;

pub struct Cloudflare {
    zones: Zones,
    records: Vec<Value>,
    made: usize,
    /// Makes the next new record a duplicate, as if an earlier try had lost only its reply.
    pub repeats_next: bool,
}

impl Cloudflare {
    pub const TOKEN: &str = "cloudflare-token-for-tests";

    pub fn new(zones: &Zones) -> Self {
        Self { zones: zones.clone(), records: Vec::new(), made: 0, repeats_next: false }
    }

    /// `content` has its quotes.
    pub fn add(&mut self, name: &str, content: &str) -> Value {
        self.made += 1;
        let id = format!("{:032x}", self.made);
        let record =
            json!({ "id": id, "type": "TXT", "name": name, "content": content, "ttl": 60 });
        self.records.push(record.clone());
        self.publish(name);
        record
    }

    fn publish(&self, name: &str) {
        let records = self.records.iter().filter(|record| record["name"] == name);
        let contents = records.filter_map(|record| Some(record["content"].as_str()?.to_owned()));
        self.zones.set(name, "TXT", &contents.collect::<Vec<_>>());
    }

    fn create(&mut self, zone: &str, record: &Value) -> Reply {
        let text = |key: &str| record[key].as_str().unwrap_or_default();
        let (name, content) = (text("name"), text("content"));
        let is_valid = has_only(record, &["type", "name", "content", "ttl", "comment"])
            && text("type") == "TXT"
            && name.ends_with(&format!(".{zone}"))
            && content.starts_with('"')
            && content.ends_with('"')
            && matches!(record["ttl"].as_u64(), Some(1 | 60..=86_400));
        if !is_valid {
            return error(400, 1004, "DNS Validation Error");
        }
        if std::mem::take(&mut self.repeats_next) {
            self.add(name, content);
        }
        match self.records.iter().any(|old| old["name"] == name && old["content"] == content) {
            true => error(400, 81058, "An identical record already exists."),
            false => success(self.add(name, content)),
        }
    }

    fn delete(&mut self, id: &str) -> Reply {
        let Some(index) = self.records.iter().position(|record| record["id"] == id) else {
            return error(404, 81044, "Record does not exist.");
        };
        let record = self.records.remove(index);
        self.publish(record["name"].as_str().expect("a record has a name"));
        success(json!({ "id": id }))
    }
}

impl Api for Cloudflare {
    fn answer(&mut self, call: &Call) -> Reply {
        if call.header("authorization") != format!("Bearer {}", Self::TOKEN) {
            return error(403, 9109, "Invalid access token");
        }
        let no_route = error(404, 7003, "Could not route to that path");
        let (id, rest) = match &call.path()[..] {
            ["client", "v4", "zones"] if call.method() == "GET" => {
                let zone =
                    |name| json!({ "id": hex::encode(name), "name": name, "status": "active" });
                return list(call, &Zones::NAMES.map(zone), &["name", "status"]);
            }
            ["client", "v4", "zones", id, "dns_records", rest @ ..] => (*id, rest.to_vec()),
            _ => return no_route,
        };
        let zone = Zones::NAMES.into_iter().find(|name| hex::encode(name) == id);
        match (zone, call.method(), &rest[..]) {
            (Some(_), "GET", []) => list(call, &self.records, &["name", "type"]),
            (Some(zone), "POST", []) => self.create(zone, &call.json()),
            (Some(_), "DELETE", [id]) => self.delete(id),
            _ => no_route,
        }
    }

    fn throttled() -> Value {
        error(429, 971, "Please wait and consider throttling your request speed").1
    }
}

fn list(call: &Call, items: &[Value], filters: &[&str]) -> Reply {
    let mut query = call.query();
    let mut number = |key| query.remove(key).map_or(Ok(1), |text| text.parse::<usize>());
    let (Ok(page @ 1..), Ok(1..)) = (number("page"), number("per_page")) else {
        return error(400, 1004, "Invalid paging");
    };
    if !query.keys().all(|key| filters.contains(&key.as_str())) {
        return error(400, 1004, "Unknown filter");
    }
    let matches = |item: &&Value| query.iter().all(|(key, value)| item[key] == *value);
    let found: Vec<_> = items.iter().filter(matches).collect();
    let shown = found.chunks(PAGE_SIZE).nth(page - 1).unwrap_or_default();
    let (status, mut body) = success(json!(shown));
    body["result_info"] = json!({
        "page": page,
        "per_page": PAGE_SIZE,
        "count": shown.len(),
        "total_count": found.len(),
        "total_pages": found.len().div_ceil(PAGE_SIZE),
    });
    (status, body)
}

fn success(result: Value) -> Reply {
    (200, json!({ "success": true, "errors": [], "messages": [], "result": result }))
}

fn error(status: u16, code: u32, message: &str) -> Reply {
    let errors = json!([{ "code": code, "message": message }]);
    (status, json!({ "success": false, "errors": errors, "messages": [], "result": null }))
}
