//! Metrics and health, and the rules and the dashboard that are built on them.

use std::collections::BTreeSet;
use std::fs;

use certmine_tests::{Client, Master, Port, wait_for, wait_until, workspace};
use serde_json::Value;

use crate::declarations::{WEB, reviewed, web};

fn monitored() -> (Master, Port) {
    let port = Port::reserve();
    (Master::start_with(&format!("metrics_listen = '{port}'")), port)
}

fn shipped(file: &str) -> String {
    workspace().join("packaging/monitoring").join(file).display().to_string()
}

fn get(master: &Master, url: &str) -> String {
    master.sh(&format!("curl -sS --noproxy '*' {url}")).text()
}

#[test]
fn the_metrics_follow_the_fleet_and_name_no_host() {
    let (master, port) = monitored();
    let (host, other) = (master.enrol("web1.example.com"), master.enrol("web2.example.com"));
    host.apply(WEB).succeeds();
    other.apply(&web("names = ['bank.test']")).fails();
    other.apply(&reviewed("shop.test")).exits(3);
    Client::anonymous(&master).call("/certmine.v1.Operators/GetStatus").unwrap_err();
    let expected = [
        "certmine_agents{state=\"accepted\"} 2",
        "certmine_certificates_in_place 1",
        "certmine_attention{kind=\"request_pending\"} 1",
        "certmine_attention{kind=\"group_halted\"} 0",
        "certmine_sign_requests_total{outcome=\"issued\"} 1",
        "certmine_sign_requests_total{outcome=\"refused\"} 1",
        "certmine_denied_calls_total 1",
    ];
    let page = wait_for("the metrics are current", || {
        Some(get(&master, &format!("http://{port}/metrics")))
            .filter(|page| expected.iter().all(|line| page.lines().any(|own| own == *line)))
    });
    assert!(!page.contains("example.com") && !page.contains(&host.serial("ssl/web.crt")));

    assert_eq!(get(&master, &format!("http://{port}/health")), "ok");
    assert_eq!(get(&master, &format!("http://{port}/ca/main")), "404 Not Found");
    assert!(Client::anonymous(&master).is_serving());
}

#[test]
fn a_master_whose_fleet_ca_has_expired_is_not_healthy() {
    let (master, port) = monitored();
    master.run("ca rotate fleet --lifetime 20s --auto-continue --wait").succeeds();
    let client = wait_for("the master has its new root", || Client::connect(&master, None).ok());
    wait_until("gRPC says so", || !client.is_serving());
    assert!(get(&master, &format!("http://{port}/health")).starts_with("500"));
}

#[test]
fn promtool_accepts_the_rules_and_their_tests_pass() {
    let machine = Master::blank();
    machine.sh(&format!("promtool check rules '{}'", shipped("alerts.yml"))).succeeds();
    machine.sh(&format!("promtool test rules '{}'", shipped("alerts.test.yml"))).succeeds();
    let tests = fs::read_to_string(shipped("alerts.test.yml")).unwrap();
    let rules = fs::read_to_string(shipped("alerts.yml")).unwrap();
    for alert in rules.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert!(tests.contains(&format!("alertname=\"{alert}\"")), "{alert} has no test");
    }
}

/// Each of our metrics in an expression, with the labels that select among its series.
fn selectors(expression: &str) -> impl Iterator<Item = &str> {
    expression.match_indices("certmine_").map(|(start, _)| {
        let rest = &expression[start..];
        let name = rest.find(|c: char| !c.is_ascii_lowercase() && c != '_').unwrap_or(rest.len());
        &rest[..if rest[name..].starts_with('{') { rest.find('}').unwrap() + 1 } else { name }]
    })
}

#[test]
fn prometheus_finds_every_series_that_the_rules_and_the_dashboard_name() {
    let ((master, port), api) = (monitored(), Port::reserve());
    master.write(
        "prometheus.yml",
        format!(
            "scrape_configs: [{{job_name: certmine, scrape_interval: 2s, static_configs: [{{targets: ['{port}']}}]}}]"
        ),
    );
    let _prometheus = master.service(&format!(
        "prometheus --config.file prometheus.yml --storage.tsdb.path tsdb --web.listen-address {api}"
    ));
    api.wait_until_open();
    let query = |expression: &str| -> Value {
        let url = format!("http://{api}/api/v1/query --data-urlencode 'query={expression}'");
        serde_json::from_str(&get(&master, &url)).unwrap_or_default()
    };
    let has_series = |selector: &str| query(selector)["data"]["result"][0].is_object();
    wait_until("Prometheus has scraped", || has_series("certmine_survey_timestamp_seconds"));

    let dashboard: Value =
        serde_json::from_str(&fs::read_to_string(shipped("dashboard.json")).unwrap()).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let mut expressions = fs::read_to_string(shipped("alerts.yml")).unwrap();
    for target in panels.flat_map(|panel| panel["targets"].as_array().unwrap()) {
        let expression = target["expr"].as_str().unwrap();
        let expression = expression.replace("$job", "certmine").replace("$__rate_interval", "1m");
        assert_eq!(query(&expression)["status"], "success", "{expression}");
        expressions += &format!("{expression}\n");
    }
    let named: BTreeSet<_> = selectors(&expressions).collect();
    assert!(named.len() > 10);
    for selector in named {
        assert!(has_series(selector), "nothing exports {selector}");
    }
}
