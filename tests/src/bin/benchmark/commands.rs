//! An operator's other commands, on a master whose fleet is connected.

use certmine_tests::{Client, Master};

use crate::figures::Figures;
use crate::simulator::Simulator;
use crate::timing::{certmine, reading};
use crate::usage::wait_until_quiet;

pub const CONFIGURATION: &str = "[group.all]\nagents = ['*.example.com']";

/// Each has its key, its arguments, and something that it must print.
const READS: &[(&str, &str, &str)] = &[
    ("status", "status", "connected"),
    ("pin", "pin", "sha256:"),
    ("agent_list", "agent list", "$ID"),
    ("agent_list_json", "agent list --json", "$ID"),
    ("agent_show", "agent show $ID", "cert.host"),
    ("cert_list", "cert list", "$SERIAL"),
    ("cert_list_agent", "cert list --agent $ID", "$SERIAL"),
    ("cert_list_expiring", "cert list --expiring 60d", "$SERIAL"),
    ("cert_show", "cert show $SERIAL", "$ID"),
    ("request_list", "request list", "asker"),
    ("token_list", "token list", "spare"),
    ("operator_list", "operator list --json", "["),
    ("ca_list", "ca list", "main"),
    ("ca_show", "ca show main", "main"),
    ("ca_rotate_dry_run", "ca rotate main --dry-run", "peers.pem"),
    ("mine_list", "mine list", "partners/one"),
    ("mine_get", "mine get ca/main", "CERTIFICATE"),
    ("group_list", "group list", "all"),
    ("policy_test", "policy test --agent $ID $ID", "$ID"),
    ("events", "events", "$SERIAL"),
    ("events_since", "events --since 1s --json", "["),
    ("events_verify", "events verify --json", "sha256:"),
];

/// These run once, in order.
const CHANGES: &[(&str, &str)] = &[
    ("token_create", "token create --id another.example.com"),
    ("request_approve", "request approve --all"),
    ("cert_sign", "cert sign foreign.csr"),
    ("cert_revoke", "cert revoke $SERIAL"),
    ("cert_renew_one", "cert renew --agent $ID --wait"),
    ("ca_create", "ca create second"),
    ("agent_label_all", "agent label * role=web"),
    ("mine_delete", "mine delete partners/one --wait"),
    ("backup", "backup backup --key-file foreign.key"),
    // It has no daemon, so the rotation would wait for it.
    ("agent_forget_one", "agent forget asker.example.com"),
    ("ca_rotate_fleet", "ca rotate fleet --auto-continue --rate 0 --wait"),
    ("agent_revoke_one", "agent revoke $ID"),
    ("agent_revoke_all", "agent revoke host-*"),
    ("agent_forget_all", "agent forget host-*"),
];

pub fn run(master: &Master, rounds: usize, figures: &mut Figures) {
    let id = Simulator::id(0);
    let serial = &master.column(&format!("cert list --agent {id} --state installed"), "serial")[0];
    let expand = |text: &str| text.replace("$ID", &id).replace("$SERIAL", serial);
    master.token("--id spare.example.com");
    let csr = master.make_csr("foreign", "-subj /CN=printer.example.com");
    let asker = Client::agent(master, "asker.example.com");
    asker.sign(&Client::sign_request("reviewed", csr)).expect("the request is taken");

    for (key, arguments, expected) in READS {
        figures.add_time(key, reading(master, &expand(arguments), &expand(expected), rounds));
    }
    for (key, arguments) in CHANGES {
        figures.add_time(key, certmine(master, &expand(arguments)).0);
        // A fleet that has been turned away keeps asking for minutes.
        if !["agent_revoke_all", "agent_forget_all"].contains(key) {
            wait_until_quiet(master.pid());
        }
    }
}
