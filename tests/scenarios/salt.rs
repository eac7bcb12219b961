//! Pillars of salt-formula-salt, imported on both sides.

use certmine_tests::{Host, Machine, Master, Outcome};

const PILLAR: &str = include_str!("../fixtures/pillar.sls");

fn import(machine: &Machine, pillar: impl AsRef<[u8]>) -> Outcome {
    machine.write("pillar.sls", pillar);
    machine.run("import-salt pillar.sls")
}

/// A pillar with one certificate, which has more keys.
fn cert(more: &str) -> String {
    let keys = ["authority: corp", "signing_policy: web"].into_iter().chain(more.lines());
    let keys: String = keys.map(|key| format!("        {key}\n")).collect();
    format!("salt:\n  minion:\n    cert:\n      web:\n{keys}")
}

#[test]
fn an_imported_pillar_leads_to_working_certificates() {
    let policies = import(&Master::blank(), PILLAR);
    policies.succeeds().says("certmine ca import corp --cert /etc/pki/ca/corp/ca.crt");
    let master = Master::start_with(&policies.stdout);
    master.run("ca create corp").succeeds();
    let host = master.enrol("web1.example.com");
    let pillar = PILLAR.replace("    enabled: true", "    trust_salt_ca: false");
    let declarations = import(&host, pillar).succeeds().stdout.replace("\"/etc/", "\"$DIR/");
    assert!(!declarations.contains("[trust."));

    host.apply(&declarations).exits(3);
    assert!(master.list("cert list").is_empty(), "a name was granted unseen");
    master.run("request approve --all --yes").succeeds();
    host.run("apply").succeeds();

    let [proxy, client] =
        ["proxy", "client"].map(|name| format!("ssl/certs/{name}.example.com.crt"));
    let anchors = "ssl/certs/ca-corp.crt";
    host.verify(&proxy, anchors, "-purpose sslserver -verify_ip 10.0.0.5").succeeds();
    host.verify(&proxy, anchors, "-purpose sslclient").says("unsuitable certificate purpose");
    host.verify(&client, anchors, "-purpose sslclient -verify_hostname client.example.com")
        .succeeds();
    assert_eq!(
        host.x509(&proxy, "-subject -nameopt -esc_msb"),
        "subject=CN=proxy.example.com,O=Example\\, Inc.,ST=Trøndelag,C=NO"
    );
    assert!(host.x509(&client, "-text").contains("4096 bit"));
    host.sh(&format!("openssl x509 -in {client} -checkend {}", 89 * 86400)).succeeds();
    assert!(host.is_pair("ssl/private/proxy.example.com.key", "haproxy/proxy.pem"));
    assert_eq!(host.mode("haproxy/proxy.pem"), 0o640);

    let other = master.enrol("db1.example.com");
    other.apply(&declarations.replace("rsa-4096", "ecdsa-p256")).fails().says("does not apply");
}

#[test]
fn an_imported_ca_policy_leads_to_a_subordinate_ca() {
    let pillar =
        PILLAR.replace("ctl0[12]*", "ctl*").replace("policy: cert_client", "policy: ca_edge");
    let master = Master::start_with(&import(&Master::blank(), &pillar).succeeds().stdout);
    master.run("ca create corp").succeeds();
    let host = master.enrol("ctl01.example.com");
    let declarations = import(&host, pillar).succeeds().stdout.replace("\"/etc/", "\"$DIR/");
    let (edge, _) = declarations.split_once("[cert.proxy]").unwrap();
    host.apply(&edge.replace("rsa-4096", "ecdsa-p256")).exits(3);
    master.run("request approve --all --yes").succeeds();
    host.run("apply").succeeds();
    let constraints = host.x509("ssl/certs/client.example.com.crt", "-ext basicConstraints");
    assert!(constraints.contains("CA:TRUE, pathlen:0"), "{constraints}");
}

#[test]
fn what_is_not_carried_over_is_listed() {
    let host = Host::new("web1.example.com");
    import(&host, PILLAR)
        .succeeds()
        .says("cert:client: not carried over: key_usage")
        .says("cert:retired: left out")
        .says("[trust.system]\nfrom = [\"mine:ca/corp\"]");
    import(&Master::blank(), PILLAR)
        .succeeds()
        .says("admits nobody")
        .says("agents = []")
        .says("subordinate_ca = true");

    for (pillar, cause) in [
        (cert("common_name: ${_param:name}\nuser: ${_param:user}"), "`user` is \"${_param:user}\""),
        (cert("common_name: {{ grains['id'] }}.example.com"), "\"{{ grains['id'] }}.example.com\""),
        (cert("common_name: a\n{% if x %}\nbits: 2048\n{% endif %}"), "lines: 8, 10"),
        (cert("common_name: a\nbits: 1024"), "rsa-1024"),
        (cert("common_name: a\ncountry: Czech"), "Czech"),
        (cert("common_name: a\ncommon_name: b"), "pillar.sls:8: \"common_name\" is given twice"),
        (cert("common_name:\u{a0}a\nbits: 2048"), "line 7 has a no-break space"),
        (cert("user: x"), "no `common_name`"),
        ("nginx: {}".into(), "nothing under `salt:minion`"),
        ("- ".repeat(1000), "nested"),
    ] {
        import(&host, pillar).fails().says(cause).never_says("\n[cert.web]");
    }
}

#[test]
fn a_pillar_reads_the_same_however_it_is_wrapped_or_saved() {
    let host = Host::new("web1.example.com");
    let plain = import(&host, PILLAR).succeeds().stdout.clone();
    let indented: String = PILLAR.lines().map(|line| format!("  {line}\n")).collect();
    let utf16 = format!("\u{feff}{PILLAR}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for pillar in [
        format!("parameters:\n{indented}").into_bytes(),
        format!("---\nlocal:\n{indented}").into_bytes(),
        format!("\u{feff}{}", PILLAR.replace('\n', "\r\n")).into_bytes(),
        utf16,
    ] {
        assert_eq!(import(&host, pillar).succeeds().stdout, plain);
    }
}
