//! Every call of the protocol, made by every kind of caller.

use std::collections::BTreeSet;

use certmine_common::certificate::Certificate;
use certmine_tests::{Client, Master, workspace};
use tonic::Code;

/// Nobody, an agent, a viewer, an approver and an admin.
type Callers = [bool; 5];
const STRANGERS: Callers = [true, false, false, false, false];
const HOSTS: Callers = [true, true, false, false, false];
const AGENTS: Callers = [false, true, false, false, false];
const VIEWERS: Callers = [false, false, true, true, true];
const APPROVERS: Callers = [false, false, false, true, true];
const ADMINS: Callers = [false, false, false, false, true];

const TABLE: [(&str, Callers, &str); 6] = [
    ("Logins", STRANGERS, "Login"),
    ("Enrolment", HOSTS, "Enrol"),
    ("Agents", AGENTS, "Sync Sign Adopt Publish TakeTurn EndTurn"),
    (
        "Operators",
        VIEWERS,
        "GetStatus Wait ListAgents GetAgent ListTokens ListRequests GetRequest ListCertificates
         GetCertificate ListCas GetCa PlanRotation ListMine GetEntry ListGroups ListEvents
         VerifyEvents TestPolicy ListOperators",
    ),
    (
        "Operators",
        APPROVERS,
        "AcceptAgents RejectAgents ApproveRequests DenyRequests WithdrawRequests",
    ),
    (
        "Operators",
        ADMINS,
        "RevokeAgents ForgetAgents LabelAgents CreateToken RevokeTokens SignCertificate
         RevokeCertificates RenewCertificates CreateCa RotateCa PutEntry DeleteEntry SettleEntries
         RequestCa ImportCa Backup ConfirmBackup ResumeGroup AppointOperator RevokeOperators",
    ),
];

fn table() -> impl Iterator<Item = (String, Callers)> {
    TABLE.into_iter().flat_map(|(service, callers, calls)| {
        calls
            .split_whitespace()
            .map(move |call| (format!("/certmine.v1.{service}/{call}"), callers))
    })
}

fn calls_in_the_protocol() -> BTreeSet<String> {
    let root = workspace().join("proto");
    let files = root.join("certmine/v1").read_dir().unwrap().map(|file| file.unwrap().path());
    let mut calls = BTreeSet::new();
    for file in protox::compile(files, [&root]).unwrap().file {
        for service in &file.service {
            let prefix = format!("/{}.{}", file.package(), service.name());
            calls.extend(service.method.iter().map(|call| format!("{prefix}/{}", call.name())));
        }
    }
    calls
}

fn is_let_in(client: &Client, path: &str) -> bool {
    match client.call(path).map_err(|status| status.code()) {
        Err(Code::Unauthenticated | Code::PermissionDenied) => false,
        Ok(()) | Err(Code::InvalidArgument | Code::NotFound | Code::FailedPrecondition) => true,
        Err(code) => panic!("{path} ended with {code:?}"),
    }
}

#[test]
fn every_call_is_open_to_exactly_those_in_the_table() {
    let (listed, defined) = (table().map(|row| row.0).collect(), calls_in_the_protocol());
    let odd: Vec<_> = defined.symmetric_difference(&listed).collect();
    assert!(odd.is_empty(), "the table and the protocol differ in {odd:?}");

    let master = Master::start();
    // They share a name, so that only the mark tells the agent from the admin.
    let callers = [
        Client::anonymous(&master),
        Client::agent(&master, "ada"),
        Client::operator(&master, "vera", "viewer"),
        Client::operator(&master, "abe", "approver"),
        Client::operator(&master, "ada", "admin"),
    ];
    let unlisted = ("/certmine.v1.Operators/Unlisted".into(), [false; 5]);
    let health = ("/grpc.health.v1.Health/Check".into(), [true; 5]);
    for (path, expected) in table().chain([unlisted, health]) {
        assert_eq!(callers.each_ref().map(|client| is_let_in(client, &path)), expected, "{path}");
    }
}

#[test]
fn one_key_and_name_as_agent_and_as_admin_stay_apart() {
    let (master, key) = (Master::start(), Client::new_key());
    let admin = Client::operator_with(&master, &key, "ada", "admin");
    let enrolled = Client::anonymous(&master).enrol(&key, "ada", &master.token("--id ada"));
    let identity = Certificate::from_der(enrolled.unwrap().certificate.into()).unwrap();
    let agent = Client::connect(&master, Some((&key, &identity))).unwrap();
    let (status, sign) = ("/certmine.v1.Operators/GetStatus", "/certmine.v1.Agents/Sign");
    assert!(is_let_in(&admin, status) && !is_let_in(&admin, sign));
    assert!(is_let_in(&agent, sign) && !is_let_in(&agent, status));
}

#[test]
fn an_open_connection_follows_its_operators_record() {
    let master = Master::start();
    let client = Client::operator(&master, "ada", "admin");
    let (status, backup) = ("/certmine.v1.Operators/GetStatus", "/certmine.v1.Operators/Backup");
    assert!(is_let_in(&client, backup));
    master.run("operator role ada viewer").succeeds();
    assert!(is_let_in(&client, status) && !is_let_in(&client, backup));
    master.run("operator revoke ada").succeeds();
    assert!(!is_let_in(&client, status));
    // The name comes back with another key.
    assert!(is_let_in(&Client::operator(&master, "ada", "admin"), status));
    assert!(!is_let_in(&client, status));
}

#[test]
fn a_call_that_was_held_open_cannot_be_finished_after_a_revocation() {
    let master = Master::start();
    let client = Client::operator(&master, "ada", "viewer");
    let [before, after] = [(); 2].map(|()| client.begin_call("/certmine.v1.Operators/GetStatus"));
    master.run("operator list").succeeds();
    before().unwrap();
    master.run("operator revoke ada").succeeds();
    after().unwrap_err();
}

#[test]
fn a_full_list_of_claims_grows_no_more_and_keeps_nobody_out() {
    let master = Master::start();
    let stranger = Client::anonymous(&master);
    for number in 0..40 {
        stranger.login(&Client::new_key(), &format!("guest{number}")).unwrap();
    }
    assert_eq!(master.list("operator list").len(), 32);
    let kinds = master.column("events", "kind");
    assert_eq!(kinds.iter().filter(|kind| *kind == "operator.pending").count(), 32);
    let admin = Client::operator(&master, "ada", "admin");
    assert!(is_let_in(&admin, "/certmine.v1.Operators/GetStatus"));
}
