//! A real HAProxy that takes its certificates through the runtime API.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use crate::{Host, Port, Process, wait_until};

/// It serves one file on `port`. Its sockets are `admin.sock`, `master.sock` and, without the
/// level admin, `stats.sock`.
pub struct Balancer<'a> {
    pub port: Port,
    pub host: &'a Host,
    process: Option<Process>,
}

const CONFIG: &str = "
global
    nbthread 2
    maxconn 100
    stats socket $DIR/admin.sock level admin
    stats socket $DIR/stats.sock
defaults
    mode http
    timeout client 60s
    timeout connect 60s
    timeout server 60s
";

impl<'a> Balancer<'a> {
    /// Not yet running. `crt` is the file that it serves.
    pub fn new(host: &'a Host, crt: &str) -> Self {
        let balancer = Self { port: Port::reserve(), host, process: None };
        host.write("haproxy.cfg", host.expand(CONFIG));
        balancer.serve(&balancer.port, crt);
        balancer
    }

    /// Adds a frontend, from the next start.
    pub fn serve(&self, port: &Port, crt: &str) {
        self.add(&format!(
            "frontend on-{}\n bind {port} ssl crt '{crt}'\n http-request return status 200",
            port.number()
        ));
    }

    /// Adds sections to its configuration, from the next start.
    pub fn add(&self, sections: &str) {
        let config = self.host.read("haproxy.cfg") + &self.host.expand(sections);
        self.host.write("haproxy.cfg", config + "\n");
    }

    /// A `[cert.web]` in `ssl/web.pem`, with `more` keys.
    pub fn declaration(&self, more: &str) -> String {
        format!(
            "[cert.web]
             all_file = '$DIR/ssl/web.pem'
             haproxy_socket = '$DIR/admin.sock'
             verify = '{}'
             {more}",
            self.port
        )
    }

    /// Starts it, or starts it again.
    #[track_caller]
    pub fn run(&mut self) {
        self.stop();
        let process =
            self.process.insert(self.host.service("haproxy -W -S $DIR/master.sock -f haproxy.cfg"));
        wait_until("HAProxy is ready", || {
            assert!(process.is_running(), "HAProxy has ended");
            process.output().contains("Loading success")
        });
    }

    pub fn stop(&mut self) {
        self.process = None;
    }

    /// Sends one command to the runtime API.
    #[track_caller]
    pub fn ask(&self, command: &str) -> String {
        let mut socket = UnixStream::connect(self.host.path("admin.sock")).expect("HAProxy runs");
        socket.write_all((self.host.expand(command) + "\n").as_bytes()).expect("HAProxy reads");
        let mut answer = String::new();
        socket.read_to_string(&mut answer).expect("HAProxy answers");
        answer
    }

    /// The ID of the process that serves, which a reload would replace.
    #[track_caller]
    pub fn worker(&self) -> String {
        let info = self.ask("show info");
        info.lines().find_map(|line| line.strip_prefix("Pid: ")).expect("a process ID").into()
    }

    /// The serial of the certificate that it serves, as OpenSSL sees it.
    #[track_caller]
    pub fn served(&self) -> String {
        self.host.served_at(&self.port, "")
    }
}
