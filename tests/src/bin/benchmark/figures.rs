//! The results, printed as they come.

use std::time::Duration;

use serde_json::Value;

pub struct Figures {
    all: Vec<(String, f64)>,
    prefix: String,
    /// Standard output is kept for the JSON.
    is_json: bool,
}

impl Figures {
    pub fn new(is_json: bool) -> Self {
        Self { all: Vec::new(), prefix: String::new(), is_json }
    }

    /// The keys from here on start with `prefix`.
    pub fn begin(&mut self, prefix: &str) {
        self.prefix = prefix.into();
    }

    pub fn add(&mut self, key: &str, value: f64, unit: &str) {
        let key = format!("{}{key}", self.prefix);
        assert!(value.is_finite(), "{key} was not measured");
        let line = format!("{key:<50} {:>9} {unit}", rounded(value));
        if self.is_json {
            eprintln!("{line}");
        } else {
            println!("{line}");
        }
        self.all.push((key, value));
    }

    pub fn add_time(&mut self, key: &str, time: Duration) {
        self.add(&format!("{key}_ms"), time.as_secs_f64() * 1e3, "ms");
    }

    pub fn get(&self, key: &str) -> Option<f64> {
        self.all.iter().find(|(known, _)| known == key).map(|(_, value)| *value)
    }

    pub fn to_json(&self) -> Value {
        self.all.iter().map(|(key, value)| (key, rounded(*value))).collect()
    }
}

/// To three digits, but no coarser than a whole number.
pub fn rounded(value: f64) -> f64 {
    let scale = 10f64.powf((2.0 - value.abs().log10().floor()).clamp(0.0, 6.0));
    (value * scale).round() / scale
}

pub fn median<T: PartialOrd>(values: impl IntoIterator<Item = T>) -> T {
    percentile(values, 50)
}

pub fn percentile<T: PartialOrd>(values: impl IntoIterator<Item = T>, percent: usize) -> T {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(|a, b| a.partial_cmp(b).expect("measurements compare"));
    values.swap_remove(values.len() * percent / 100)
}
