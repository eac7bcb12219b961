//! What many scenarios' hosts declare. Each ends inside its table, so that keys can follow.

/// A certificate in all four files. Each reload adds a line to `reloads`.
pub(crate) const WEB: &str = r#"
[cert.web]
key_file = "$DIR/ssl/web.key"
cert_file = "$DIR/ssl/web.crt"
ca_file = "$DIR/ssl/ca.crt"
all_file = "$DIR/ssl/web.pem"
reload = ["sh", "-c", "echo >> $DIR/reloads"]
"#;

/// Our CA and our partners'. Each reload adds a line to `bundle-reloads`.
pub(crate) const CLIENTS: &str = r#"
[bundle.clients]
file = "$DIR/ssl/clients.pem"
from = ["mine:ca/main", "mine:partners/*"]
reload = ["sh", "-c", "echo >> $DIR/bundle-reloads"]
"#;

/// [`WEB`] with more keys.
pub(crate) fn web(more: &str) -> String {
    format!("{WEB}{more}\n")
}

/// [`WEB`] with a name that an operator has to approve.
pub(crate) fn reviewed(name: &str) -> String {
    web(&format!("policy = 'reviewed'\nnames = ['{name}']"))
}

/// `ssl/NAME.pem` from these sources.
pub(crate) fn bundle(name: &str, sources: &[&str]) -> String {
    format!("[bundle.{name}]\nfile = '$DIR/ssl/{name}.pem'\nfrom = {sources:?}\n")
}
