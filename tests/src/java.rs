//! A real Java server and client, and `keytool`.

use crate::{Machine, Outcome, Port, Process, wait_until, workspace};

/// These make a short-lived JVM start sooner.
const JAVA: &str = "java -XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:-UsePerfData";

impl Machine {
    /// Serves TLS from a key store until it is dropped.
    #[track_caller]
    pub fn java_server(&self, store: &str, password: &str) -> (Port, Process) {
        let port = Port::reserve();
        let mut server = self.service(&command("key", store, password, "serve", &port));
        wait_until("Java listens", || {
            assert!(server.is_running(), "Java has ended");
            port.is_open()
        });
        (port, server)
    }

    /// Shakes hands with a trust store, and prints the server's certificate in base64.
    #[track_caller]
    pub fn java_client(&self, store: &str, password: &str, port: &Port) -> Outcome {
        self.sh(&command("trust", store, password, "connect", port))
    }

    /// The lines of `keytool -list` that name an entry.
    #[track_caller]
    pub fn java_entries(&self, store: &str, password: &str) -> Vec<String> {
        let list = format!("keytool -J-Duser.language=en -list -keystore {store}");
        let listing = self.sh(&format!("{list} -storepass '{password}'")).text();
        listing.lines().filter(|line| line.contains("Entry,")).map(String::from).collect()
    }
}

fn command(kind: &str, store: &str, password: &str, role: &str, port: &Port) -> String {
    let property = format!("-Djavax.net.ssl.{kind}Store");
    let source = workspace().join("tests/fixtures/Tls.java");
    let (source, port) = (source.display(), port.number());
    format!("{JAVA} {property}={store} '{property}Password={password}' '{source}' {role} {port}")
}
