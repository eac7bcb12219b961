//! Every row of `tests/cases`, and more files of the same kinds as other tools write them.

use certmine_tests::{Machine, Master, certificates, workspace};

use crate::certificates::pkilint;
use crate::declarations::bundle;

/// Each row's file, and its value: `Ok` for `accept`, and the cause for `refuse`.
fn rows(machine: &Machine, dir: &str) -> Vec<(String, Result<String, String>)> {
    let row = |line: &str| match line.split('\t').collect::<Vec<_>>()[..] {
        [file, "accept", value, _] => (file.into(), Ok(value.into())),
        [file, "refuse", cause, _] => (file.into(), Err(cause.trim_start_matches("cause=").into())),
        _ => panic!("a strange row: {line}"),
    };
    let rows: Vec<_> =
        machine.read(&format!("{dir}/expected.tsv")).lines().skip(1).map(row).collect();
    assert!(rows.len() > 10);
    rows
}

fn field<'a>(value: &'a str, name: &str) -> &'a str {
    value.split("; ").find_map(|field| field.strip_prefix(name)?.strip_prefix('=')).unwrap()
}

/// Our words for a cause, where the table has others.
fn wording(cause: &str) -> &str {
    match cause {
        "second certificate is truncated" => "block 2 (CERTIFICATE, line 21): it is truncated",
        "truncated, no END line" => "truncated, with no END line",
        "key does not match certificate" => "key does not match",
        same => same,
    }
}

fn with_cases() -> Master {
    let master = Master::start();
    master.sh(&format!("cp -r '{}/tests/cases/.' .", workspace().display())).succeeds();
    master
}

fn subject(machine: &Machine, file: &str) -> String {
    machine.x509(file, "-subject -nameopt RFC2253,-esc_msb").trim_start_matches("subject=").into()
}

#[test]
fn every_request_gives_its_expected_result() {
    let master = with_cases();
    master.write("ca.pem", master.mine("ca/main"));
    for (file, expected) in rows(&master, "csr") {
        let signed = master.run(&format!("cert sign csr/{file}"));
        let Ok(value) = expected.map_err(|cause| signed.fails().says(wording(&cause))) else {
            continue;
        };
        master.write("leaf.pem", &signed.succeeds().stdout);
        master.verify("leaf.pem", "ca.pem", "").succeeds();
        assert_eq!(subject(&master, "leaf.pem"), field(&value, "subject"));
        let names = master
            .names("leaf.pem")
            .join(",")
            .replace(" Address", "")
            .replace("2001:DB8:0:0:0:0:0:A", "2001:db8::a");
        assert_eq!(names, field(&value, "san"));
        let key = master.sh(&format!("openssl req -noout -pubkey -in csr/{file}"));
        assert!(!key.succeeded() || key.text() == master.x509("leaf.pem", "-pubkey"), "{file}");
    }
}

#[test]
fn every_bundle_gives_its_expected_result_in_the_mine_and_as_a_source() {
    let master = with_cases();
    let host = master.enrol("web1.example.com");
    master.sh("bundle/make-with-key.sh bundle/with-private-key.pem").succeeds();
    master.run("mine put plain bundle/plain.pem").succeeds();
    let plain = master.mine("plain");
    for (file, expected) in rows(&master, "bundle") {
        let before = master.mine("plain");
        let put = master.run(&format!("mine put plain bundle/{file}"));
        let Ok(value) = expected.map_err(|cause| put.fails().says(wording(&cause))) else {
            assert_eq!(master.mine("plain"), before);
            continue;
        };
        assert_eq!(put.succeeds().has("expired"), file == "with-expired.pem");
        let published = master.mine("plain");
        let names = certificates(&published).into_iter().map(|pem| {
            master.write("one.pem", pem);
            subject(&master, "one.pem")
                .split(',')
                .next()
                .unwrap()
                .trim_start_matches("CN=")
                .to_owned()
        });
        let (mut names, mut wanted): (Vec<_>, Vec<_>) =
            (names.collect(), field(&value, "cn").split(',').collect());
        names.sort();
        wanted.sort();
        assert_eq!(names, wanted);
        assert_eq!(published == plain, wanted == ["Example Root A", "Example Root B"], "{file}");

        host.apply(&bundle("bundle", &[&master.expand(&format!("file:$DIR/bundle/{file}"))]))
            .succeeds();
        assert_eq!(host.read("ssl/bundle.pem"), published, "{file}");
    }
    let key = master.read("bundle/with-private-key.pem");
    let secret = key.lines().rev().nth(2).unwrap();
    master.run("mine put plain bundle/with-private-key.pem").never_says(secret);
    assert!(!master.log().contains(secret) && !master.stores("state", secret.as_bytes()));
}

#[test]
fn every_ca_gives_its_expected_result() {
    let master = with_cases();
    master.sh("./make-cas.sh cas").succeeds();
    master.make_csr("leaf", "-subj /CN=leaf.example.test");
    for (name, expected) in rows(&master, "cas") {
        let dir = format!("cas/{name}");
        let mut import = match master.has(&format!("{dir}/ca.p12")) {
            true => format!("ca import {name} --cert {dir}/ca.p12"),
            false => format!("ca import {name} --cert {dir}/ca.crt --key {dir}/ca.key"),
        };
        if master.has(&format!("{dir}/password")) {
            master.write("wrong", "wrong\n");
            let cause = if name == "encrypted-pkcs1" { "openssl pkcs8 -topk8" } else { "password" };
            master.run(&import).fails().says(cause);
            master.run(&format!("{import} --password-file wrong")).fails().says(cause);
            import += &format!(" --password-file {dir}/password");
        }
        if name == "encrypted-pkcs1" {
            let passwords = "-passin file:password -passout pass:example-only";
            master.sh(&format!("cd {dir}; openssl pkcs8 -topk8 -v2 aes-256-cbc -in ca.key -out new {passwords}; mv new ca.key")).succeeds();
        }
        // The cases share one RSA key, and two CAs of one master cannot.
        let own = (name.contains("rsa") || name.ends_with("pkcs1") || name.ends_with("3des"))
            .then(Master::start);
        let importer = own.as_ref().unwrap_or(&master);
        let run = |command: &str| {
            master
                .run(&format!("{command} --config {}", importer.path("etc/master.toml").display()))
        };
        let imported = run(&import);
        let Ok(value) = expected.map_err(|cause| imported.fails().says(wording(&cause))) else {
            run(&format!("ca show {name}")).fails();
            continue;
        };
        imported.succeeds();

        master
            .write("leaf.pem", &run(&format!("cert sign leaf.csr --ca {name}")).succeeds().stdout);
        master.write("anchors.pem", importer.mine(&format!("ca/{name}")));
        master.write("crl.pem", importer.mine(&format!("crl/{name}")));
        master.write(
            "issuer.pem",
            run(&format!("ca show {name} --json")).json()["pem"].as_str().unwrap(),
        );
        assert_eq!(
            master.x509("leaf.pem", "-issuer"),
            format!("issuer={}", field(&value, "subject"))
        );
        master.sh("openssl verify -trusted anchors.pem -untrusted leaf.pem -crl_check -CRLfile crl.pem leaf.pem").succeeds();
        if name == "intermediate-reversed" {
            assert_eq!(master.read("anchors.pem"), master.read(&format!("{dir}/root.crt")));
            assert_eq!(certificates(&master.read("leaf.pem")).len(), 3);
        } else if name == "repeated-dc" {
            pkilint(
                &master,
                "lint_pkix_signer_signee_cert_chain lint -s NOTICE issuer.pem leaf.pem",
            );
        }
    }
}

#[test]
fn other_tools_forms_of_a_bundle_publish_the_same_bytes() {
    let master = with_cases();
    master.run("mine put plain bundle/plain.pem").succeeds();
    let plain = master.mine("plain");
    for (name, pem) in ["a.pem", "b.pem"].into_iter().zip(certificates(&plain)) {
        master.write(name, pem);
    }
    for script in [
        "openssl crl2pkcs7 -nocrl -certfile bundle/plain.pem -outform DER",
        "openssl x509 -in b.pem -outform DER; openssl x509 -in a.pem -outform DER",
        "openssl x509 -in a.pem -addtrust serverAuth -setalias x -trustout; cat b.pem",
        "openssl pkcs12 -export -nokeys -in bundle/plain.pem -passout pass:",
        "certtool -i --infile b.pem; certtool -i --infile a.pem",
        "for f in a b; do keytool -printcert -rfc -file $f.pem; done",
        "printf '\\376\\377'; iconv -t UTF-16BE bundle/plain.pem",
        "sed 's/^/    /; s/$/ /' bundle/plain.pem",
        "tr '\\n' ' ' < bundle/plain.pem",
        "tr '\\n' '\\r' < bundle/plain.pem",
        "sed 's/$/\\\\n/' bundle/plain.pem | tr -d '\\n'",
        "base64 -w0 bundle/plain.pem",
        "printf 'B\\374cher\\n'; cat bundle/plain.pem; printf '\\0'",
    ] {
        master.sh(&format!("({script}) > variant")).succeeds();
        master.run("mine put plain variant").succeeds().says("unchanged");
    }
    for (script, cause) in [
        ("cat a.pem; sed 's/-----/—–/g' b.pem", "dashes"),
        ("cat a.pem; sed 1d b.pem", "line"),
        ("cat a.pem; grep -v -e ----- b.pem", "outside any BEGIN"),
        ("cat a.pem; sed 's/^/# /' b.pem", "base64"),
        ("cat a.pem; sed 3d b.pem", "block 2"),
        ("cat a.pem; openssl x509 -in b.pem -outform DER", "binary"),
        ("cat a.pem bundle/utf16le.pem", "UTF-16"),
        ("cat bundle/utf16le.pem a.pem", "UTF-16"),
        ("cat a.pem; openssl x509 -in b.pem -addreject serverAuth -trustout", "distrusted"),
        (
            "cat a.pem; openssl genpkey -genparam -algorithm DH -pkeyopt group:ffdhe2048",
            "DH PARAMETERS",
        ),
        (
            "keytool -importcert -noprompt -file a.pem -storetype jks -keystore k -storepass changeit 2>/dev/null; cat k",
            "keytool",
        ),
    ] {
        master.sh(&format!("({script}) > variant")).succeeds();
        master.run("mine put plain variant").fails().says(cause);
    }
}

#[test]
fn a_real_root_store_and_a_self_signed_server_pass_unchanged() {
    let master = Master::start();
    master
        .sh("cat /usr/share/ca-certificates/mozilla/*.crt > roots.pem
             openssl req -x509 -newkey ed25519 -nodes -keyout /dev/null -subj /CN=printer \\
                 -addext basicConstraints=critical,CA:FALSE >> roots.pem")
        .succeeds();
    master.run("mine put roots roots.pem").succeeds();
    let sorted = |pem: String| {
        certificates(&pem).into_iter().map(String::from).collect::<std::collections::BTreeSet<_>>()
    };
    let roots = sorted(master.read("roots.pem"));
    assert!(roots.len() > 100 && roots == sorted(master.mine("roots")));
}

#[test]
fn other_tools_requests_are_signed_and_weak_ones_are_refused_by_name() {
    let master = Master::start();
    master.write("template", "cn = gnutls.example.test\ndns_name = gnutls.example.test\ntls_www_server\nchallenge_password = x\n");
    let request = |options: &str| {
        format!("openssl req -new -nodes -keyout k -subj /CN=a.example.test -out r {options}")
    };
    let curve = |name: &str| request(&format!("-newkey ec -pkeyopt ec_paramgen_curve:{name}"));
    for script in [
        "certtool -p --key-type ecdsa --outfile k; certtool -q --load-privkey k --template template --outfile r".into(),
        "keytool -genkeypair -keyalg EC -dname CN=java.example.test -keystore s -storepass changeit
         keytool -certreq -keystore s -storepass changeit -ext san=dns:java.example.test,ip:::1 -file r"
            .into(),
        request("-newkey rsa:2048 -text -sha512 -addext subjectAltName=DNS:_svc.Example.TEST.") + "; cat k >> r",
        curve("P-521"),
    ] {
        master.sh(&script).succeeds();
        master.run("cert sign r").succeeds().says("example.test");
    }
    for (script, cause) in [
        (request("-newkey rsa:2048 -sha1"), "SHA-1"),
        (curve("P-256") + " -sha1", "SHA-1"),
        (curve("P-224"), "P-224"),
        (curve("secp256k1"), "secp256k1"),
        (format!("openssl dsaparam -out p 1024; {}", request("-newkey dsa:p")), "DSA"),
    ] {
        master.sh(&script).succeeds();
        master.run("cert sign r").fails().says(cause);
    }
}
