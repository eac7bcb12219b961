//! Real HAProxy, nginx and PostgreSQL on a host. Each demands a client certificate and checks CRLs.

use nix::sys::signal::Signal;

use crate::{Host, Port, Process, require_root, wait_until};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Software {
    Haproxy,
    Nginx,
    Postgres,
}

/// A host's one service, with its files in `ssl`. Each reload adds a line to `reloads`, and goes no
/// further while the host has a file named `ignore-reloads`.
pub struct Service<'a> {
    pub software: Software,
    pub port: Port,
    pub host: &'a Host,
    process: Option<Process>,
}

const HAPROXY: &str = "
global
    nbthread 1
    maxconn 100
frontend web
    mode http
    timeout client 60s
    bind $ADDRESS ssl crt $DIR/ssl/web.pem ca-file $DIR/ssl/ca.crt crl-file $DIR/ssl/crl.pem verify required
    http-request return status 200
";

const NGINX: &str = "
daemon off;
pid $DIR/service.pid;
events {}
http {
    access_log off;
    client_body_temp_path $DIR/spool;
    fastcgi_temp_path $DIR/spool;
    proxy_temp_path $DIR/spool;
    scgi_temp_path $DIR/spool;
    uwsgi_temp_path $DIR/spool;
    server {
        listen $ADDRESS ssl;
        ssl_certificate $DIR/ssl/web.crt;
        ssl_certificate_key $DIR/ssl/web.key;
        ssl_client_certificate $DIR/ssl/ca.crt;
        ssl_crl $DIR/ssl/crl.pem;
        ssl_verify_client on;
        return 200;
    }
}
";

const POSTGRES: &str = "
listen_addresses = '127.0.0.1'
port = $PORT
unix_socket_directories = ''
fsync = off
ssl = on
ssl_cert_file = '$DIR/ssl/web.crt'
ssl_key_file = '$DIR/ssl/web.key'
ssl_ca_file = '$DIR/ssl/ca.crt'
ssl_crl_file = '$DIR/ssl/crl.pem'
";

const AS_POSTGRES: &str = "setpriv --reuid postgres --regid postgres --clear-groups";

impl<'a> Service<'a> {
    /// Gets the host its files, with `more` keys for `[cert.web]`, and starts the service on them.
    /// The host's configuration then has the commands and `verify`.
    #[track_caller]
    pub fn start(software: Software, host: &'a Host, more: &str) -> Self {
        let mut service = Self { software, port: Port::reserve(), host, process: None };
        // The service cannot start without its files, and so cannot be reloaded yet.
        host.apply(&service.declarations("", "")).succeeds();
        service.install();
        service.run();
        service.declare(more);
        host.run("apply").succeeds();
        service
    }

    /// Configures the host for this service, with `more` keys for `[cert.web]`.
    pub fn declare(&self, more: &str) {
        let (check, reload) = match self.software {
            Software::Haproxy => {
                ("haproxy -c -f $DIR/service.conf", "kill -USR2 $(cat $DIR/service.pid)")
            }
            Software::Nginx => (
                "nginx -e stderr -c $DIR/service.conf -t",
                "nginx -e stderr -c $DIR/service.conf -s reload",
            ),
            Software::Postgres => ("true", "kill -HUP $(head -1 $DIR/data/postmaster.pid)"),
        };
        let reload = format!("echo >> $DIR/reloads; test -e $DIR/ignore-reloads || {reload}");
        let check: Vec<_> = check.split(' ').collect();
        let commands = format!("check = {check:?}\nreload = ['sh', '-c', '{reload}']");
        let protocol = if self.software == Software::Postgres { "postgres" } else { "tls" };
        let verify = format!("verify = '{}'\nverify_protocol = '{protocol}'\n{more}", self.port);
        self.host.configure(&self.declarations(&commands, &verify));
    }

    fn declarations(&self, commands: &str, more: &str) -> String {
        let owner = if self.software == Software::Postgres { "owner = 'postgres'" } else { "" };
        format!(
            "[bundle.crl]
             file = '$DIR/ssl/crl.pem'
             from = ['mine:crl/main']
             {commands}
             [cert.web]
             key_file = '$DIR/ssl/web.key'
             cert_file = '$DIR/ssl/web.crt'
             ca_file = '$DIR/ssl/ca.crt'
             all_file = '$DIR/ssl/web.pem'
             {owner}
             {commands}
             {more}"
        )
    }

    #[track_caller]
    fn install(&self) {
        let (file, text) = match self.software {
            Software::Haproxy => ("service.conf", HAPROXY),
            Software::Nginx => ("service.conf", NGINX),
            Software::Postgres => {
                require_root();
                let script = format!(
                    "ln -s $(ls -dv /usr/lib/postgresql/*/bin | tail -1) postgres
                     install -d -o postgres data
                     {AS_POSTGRES} postgres/initdb --no-sync --no-locale --auth trust data
                     echo 'hostssl all all 127.0.0.1/32 trust clientcert=verify-ca' > data/pg_hba.conf"
                );
                self.host.sh(&script).succeeds();
                ("data/postgresql.conf", POSTGRES)
            }
        };
        let (address, port) = (self.port.to_string(), self.port.number().to_string());
        let text = text.replace("$ADDRESS", &address).replace("$PORT", &port);
        self.host.write(file, self.host.expand(&text));
    }

    /// Starts the program, or starts it again.
    #[track_caller]
    pub fn run(&mut self) {
        let (command, ready) = match self.software {
            Software::Haproxy => {
                ("haproxy -W -f $DIR/service.conf -p $DIR/service.pid".into(), "Loading success")
            }
            Software::Nginx => ("nginx -e stderr -c $DIR/service.conf".into(), ""),
            Software::Postgres => {
                (format!("{AS_POSTGRES} postgres/postgres -D data"), "ready to accept connections")
            }
        };
        let process = self.process.insert(self.host.service(&command));
        wait_until(&format!("{:?} is ready", self.software), || {
            assert!(process.is_running(), "{:?} has ended", self.software);
            process.output().contains(ready) && self.port.is_open()
        });
    }

    /// To the first process only. The workers of nginx and HAProxy go on serving.
    #[track_caller]
    pub fn signal(&mut self, signal: Signal) {
        self.process.as_mut().expect("the service runs").signal(signal);
    }

    pub fn stop(&mut self) {
        self.process = None;
    }

    /// The serial of the certificate that it serves, as OpenSSL sees it.
    #[track_caller]
    pub fn served(&self) -> String {
        let starttls = if self.software == Software::Postgres { "-starttls postgres" } else { "" };
        self.host.served_at(&self.port, starttls)
    }
}
