//! Public certificates by DNS-01. Whoever writes the records, a real Pebble reads them from a real BIND.

use certmine_tests::{AzureDns, Bind, Cloudflare, Host, Master, Mock, Pebble, wait_until};
use serde_json::json;

use crate::acme::{WEB, wait_for_request};

const APEX: &str = "_acme-challenge.example.com";
const WILDCARD_AND_APEX: [&str; 2] = ["*.example.com", "example.com"];
/// Where [`Scene::delegate`] leads the challenges of `*.apps.example.com`.
const DELEGATE: &str = "apps.acme.example.net";

struct Scene<'a> {
    host: Host,
    master: Master,
    pebble: Pebble,
    bind: &'a Bind,
}

impl<'a> Scene<'a> {
    /// `provider` has the keys of the `dns` table, where `$DIR` is BIND's.
    fn start(bind: &'a Bind, provider: &str) -> Self {
        let pebble = Pebble::start_with(Some(&bind.port), json!({}));
        let dns = bind.expand(&format!("{provider}\n{}", bind.settings()));
        let master = pebble.master(&format!("backoff = '1s'\n[ca.public.dns]\n{dns}"));
        Self { host: master.enrol("web1.example.com"), master, pebble, bind }
    }

    fn with_rfc2136(bind: &'a Bind) -> Self {
        let server = format!("server = '{}'", bind.port);
        Self::start(
            bind,
            &format!("provider = 'rfc2136'\n{server}\nkey_file = '$DIR/certmine.key'"),
        )
    }

    fn delegate(&self) {
        self.bind.zones.set("_acme-challenge.apps.example.com", "CNAME", &[format!("{DELEGATE}.")]);
    }

    fn declare(&self, names: &[&str]) {
        self.host.configure(&format!("{WEB}names = {names:?}"));
    }

    /// The first order must succeed.
    #[track_caller]
    fn obtain(&self, names: &[&str]) {
        self.declare(names);
        self.obtain_at_last();
        assert_eq!(self.pebble.orders(), 1);
        let shown = self.host.x509("ssl/web.crt", "-ext subjectAltName");
        assert!(names.iter().all(|name| shown.contains(&format!("DNS:{name}"))), "{shown}");
    }

    /// An order may have failed before the scenario mended its cause.
    #[track_caller]
    fn obtain_at_last(&self) {
        wait_until("the host has its certificate", || self.host.run("apply").succeeded());
        assert_eq!(self.host.read("ssl/ca.crt"), self.pebble.root());
        self.host.verify("ssl/web.crt", "ssl/ca.crt", "").succeeds();
    }

    /// Orders, and waits until the request shows this cause.
    #[track_caller]
    fn runs_into(&self, cause: &str) {
        wait_until(&format!("a request says {cause:?}"), || {
            // It starts another order if the last one has failed.
            let _apply = self.host.run("apply --timeout 1s");
            self.master.run("request list --json").has(cause)
        });
    }

    #[track_caller]
    fn wait_until_only(&self, name: &str, values: &[&str]) {
        wait_until(&format!("{name} has only {values:?}"), || {
            self.bind.zones.texts(name) == values
        });
    }

    #[track_caller]
    fn never_shows(&self, secret: &str) {
        assert!(!self.master.log().contains(secret));
        assert!(!self.master.stores("state", secret.as_bytes()));
    }
}

#[test]
fn a_wildcard_and_its_apex_are_proved_beside_someone_elses_value() {
    let bind = Bind::start();
    bind.zones.set(APEX, "TXT", &["theirs".into()]);
    let scene = Scene::with_rfc2136(&bind);
    scene.obtain(&WILDCARD_AND_APEX);
    scene.wait_until_only(APEX, &["theirs"]);
}

#[test]
fn a_cname_delegates_a_challenge_and_a_wildcard_record_does_not() {
    let bind = Bind::start();
    bind.zones.set("*.example.com", "CNAME", &["balancer.example.org.".into()]);
    let scene = Scene::with_rfc2136(&bind);
    scene.delegate();
    scene.obtain(&["*.apps.example.com", "apps.example.com", "example.com"]);
    scene.wait_until_only(DELEGATE, &[]);
    scene.wait_until_only(APEX, &[]);
}

#[test]
fn an_order_that_fails_halfway_takes_its_values_back() {
    let bind = Bind::start();
    let scene = Scene::with_rfc2136(&bind);
    // The key may write the apex's challenge, and not the other.
    scene.declare(&["www.example.com", "example.com"]);
    let _apply = scene.host.spawn("apply");
    wait_for_request(&scene.master, "failed: cannot add the TXT record at _acme-challenge.www.");
    scene.master.run("request list --json").says("let the key certmine. change that name");
    assert!(bind.log().contains(&format!("adding an RR at '{APEX}' TXT \"")));
    scene.wait_until_only(APEX, &[]);
    assert!(!scene.host.has("ssl/web.crt"));
}

#[test]
fn a_wrong_tsig_key_is_named_and_the_right_one_needs_no_reload() {
    let bind = Bind::start();
    let (scene, right) = (Scene::with_rfc2136(&bind), bind.read("certmine.key"));
    scene.declare(&WILDCARD_AND_APEX);
    for (name, cause) in [("other", "it has no key other."), ("certmine", "it has another secret")]
    {
        bind.write("certmine.key", bind.sh(&format!("tsig-keygen {name}")).text());
        scene.runs_into(cause);
    }
    bind.write("certmine.key", &right);
    scene.obtain_at_last();
    scene.never_shows(right.split('"').nth(3).unwrap());
}

#[test]
fn a_command_writes_the_records_and_the_master_waits_for_them() {
    let bind = Bind::start();
    // Like many a DNS service, it answers before the name servers have the change.
    let hook = format!(
        r#"echo "$1 $2" >> $DIR/calls
        case $1 in present) change="add $2 60" ;; cleanup) change="delete $2" ;; esac
        (sleep 1; echo "{}$change TXT \"$3\"
        send" | nsupdate -v -k $DIR/admin.key) &"#,
        bind.zones.preamble(APEX)
    );
    bind.write("my hook", bind.expand(&hook));
    let scene = Scene::start(&bind, "provider = 'exec'\ncommand = ['sh', '$DIR/my hook']");
    scene.obtain(&WILDCARD_AND_APEX);
    scene.wait_until_only(APEX, &[]);
    let calls = ["present", "present", "cleanup", "cleanup"].map(|it| format!("{it} {APEX}.\n"));
    assert_eq!(bind.read("calls"), calls.concat());
}

fn cloudflare(bind: &Bind) -> (Scene<'_>, Mock<Cloudflare>) {
    let mock = Mock::start(bind, Cloudflare::new(&bind.zones));
    bind.write("token", format!("{}\n", Cloudflare::TOKEN));
    let provider = format!(
        "provider = 'cloudflare'
         token_file = '$DIR/token'
         url = 'https://{}/client/v4'
         ca_file = '$DIR/mock.crt'",
        mock.port
    );
    (Scene::start(bind, &provider), mock)
}

#[test]
fn cloudflare_is_used_through_pages_a_duplicate_and_a_throttle() {
    let bind = Bind::start();
    let (scene, mock) = cloudflare(&bind);
    // They put our own records on the second and third pages.
    let theirs = ["first", "second", "third"];
    for value in theirs {
        mock.api().add(APEX, &format!("\"{value}\""));
    }
    mock.api().repeats_next = true;
    mock.throttle(2);
    scene.delegate();
    scene.obtain(&["*.apps.example.com", "*.example.com", "example.com"]);
    scene.wait_until_only(APEX, &theirs);
    scene.wait_until_only(DELEGATE, &[]);
    assert_eq!((mock.answered(400), mock.answered(429)), (1, 1));
    scene.never_shows(Cloudflare::TOKEN);
}

#[test]
fn cloudflares_refusals_are_shown_in_its_own_words() {
    let bind = Bind::start();
    let (scene, mock) = cloudflare(&bind);
    scene.declare(&WILDCARD_AND_APEX);
    bind.write("token", "an-expired-token");
    scene.runs_into("Cloudflare answers 403 Forbidden: Invalid access token (9109)");
    mock.throttle(300);
    scene.runs_into("Cloudflare answers 429 Too Many Requests: Please wait");
    scene.never_shows("an-expired-token");
}

fn azure<'a>(bind: &'a Bind, mock: &Mock<AzureDns>, sign_in: &str) -> Scene<'a> {
    let url = format!("'https://{}'", mock.port);
    let provider = format!(
        "provider = 'azure'
         subscription = 'paid'
         resource_group = 'dns(live)'
         sign_in = {{ {sign_in}, authority = {url} }}
         url = {url}
         ca_file = '$DIR/mock.crt'"
    );
    Scene::start(bind, &provider)
}

#[test]
fn azure_dns_keeps_what_others_write_at_the_same_time() {
    let bind = Bind::start();
    let mock = Mock::start(&bind, AzureDns::new(&bind.zones, ("client_secret", "s3cr&t+~=")));
    bind.write("secret", "s3cr&t+~=\n");
    let scene = azure(
        &bind,
        &mock,
        "method = 'client_secret', tenant = 'contoso', client_id = 'certmine', secret_file = '$DIR/secret'",
    );
    let records = json!([{ "value": ["in ", "pieces"] }]);
    mock.api()
        .put(APEX, json!({ "TTL": 3600, "metadata": { "by": "ops" }, "TXTRecords": records }));
    mock.api().rival = Some("rival");
    mock.api().is_busy = true;
    mock.throttle(2);
    scene.obtain(&WILDCARD_AND_APEX);
    scene.wait_until_only(APEX, &["in pieces", "rival"]);
    let kept = mock.api().sets[APEX]["properties"].clone();
    assert_eq!((&kept["TTL"], &kept["metadata"]), (&json!(3600), &json!({ "by": "ops" })));
    assert_eq!([412, 409, 429].map(|status| mock.answered(status)), [1; 3]);
    scene.never_shows("s3cr&t");
    scene.never_shows(AzureDns::ACCESS_TOKEN);
}

#[test]
fn azure_dns_takes_a_pods_identity_and_deletes_only_its_own_sets() {
    let bind = Bind::start();
    let mock = Mock::start(&bind, AzureDns::new(&bind.zones, ("client_assertion", "new.jwt")));
    let scene = azure(&bind, &mock, "method = 'workload_identity'");
    scene.delegate();
    scene.declare(&["*.apps.example.com", "example.com"]);
    scene.runs_into("needs `tenant`, or AZURE_TENANT_ID");

    bind.write("jwt", "old.jwt");
    scene.master.stop();
    scene.master.wrap(&bind.expand(
        "env AZURE_TENANT_ID=contoso AZURE_CLIENT_ID=certmine AZURE_FEDERATED_TOKEN_FILE=$DIR/jwt",
    ));
    scene.master.serve();
    scene.runs_into("Azure's sign-in answers 401 Unauthorized: AADSTS");

    // It makes the delegate's set, the first to be written, just before we do.
    mock.api().rival = Some("rival");
    bind.write("jwt", "new.jwt");
    scene.obtain_at_last();
    scene.wait_until_only(DELEGATE, &["rival"]);
    wait_until("our set is gone", || !mock.api().sets.contains_key(APEX));
    assert!(mock.answered(412) > 0);
}
