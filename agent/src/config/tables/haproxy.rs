//! The keys for HAProxy's runtime API, and for the placeholder that lets it start.

use super::*;
use crate::service::Haproxy;

/// Makes a commit the reload step of a declaration that has its outputs.
pub(super) fn connect(
    declaration: &mut Declaration,
    socket: Option<FilePath>,
    path: Option<String>,
) -> Result<()> {
    let Some(socket) = socket else {
        ensure!(path.is_none(), "add `haproxy_socket`, or drop `haproxy_path`");
        return Ok(());
    };
    if !declaration.is_absent {
        ensure!(
            declaration.service.reload.is_none(),
            "`haproxy_socket` takes the place of `reload`; drop one of them"
        );
        // A second file would be reported as in place, though HAProxy had not read it.
        ensure!(
            matches!(&declaration.outputs[..], [only] if may_hold_pair(only)),
            "`haproxy_socket` loads one PEM file with a key and its certificate: an `all_file`, \
             or a bundle's `file`; build any other file in a [bundle.NAME] with its own `reload`"
        );
    }
    let file = declaration.files().last().cloned();
    declaration.service.haproxy =
        file.map(|file| Haproxy::new(socket.0, file, path)).transpose()?;
    Ok(())
}

fn may_hold_pair(output: &Output) -> bool {
    let has_file = output.sources.iter().any(|source| matches!(source, Source::File(_)));
    output.format == Format::Pem && (has_file || (output.has_key() && output.has_leaf()))
}

pub(super) fn check_placeholder(declaration: &Declaration) -> Result<()> {
    let outputs = &declaration.outputs;
    ensure!(
        outputs.iter().any(Output::has_key) && outputs.iter().any(Output::has_leaf),
        "`placeholder` needs `all_file`, or `key_file` and `cert_file`"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::config::example;

    #[test]
    fn what_the_api_cannot_load_is_refused() {
        for (table, keys, cause) in [
            ("cert", "all_file = '/a'\nca_file = '/b'", "its own `reload`"),
            ("cert", "cert_file = '/a'", "one PEM file"),
            ("cert", "all_file = '/a'\nreload = ['true']", "drop one"),
            ("cert", "all_file = '/a'\nhaproxy_path = \"/a\\nhelp\"", "cannot name"),
            ("cert", "all_file = '/a <<'", "cannot name"),
            ("bundle", "file = '/a'\nfrom = ['mine:crl/main']", "one PEM file"),
            ("bundle", "file = '/a'\nfrom = ['file:/b']\nformat = 'der'", "one PEM file"),
        ] {
            let error =
                example(&format!("[{table}.a]\nhaproxy_socket = '/s'\n{keys}")).unwrap_err();
            assert!(error.0.contains(cause), "{error}");
        }
        let error = example("cert.a = { placeholder = true, cert_file = '/a' }").unwrap_err();
        assert!(error.0.contains("needs `all_file`"), "{error}");
    }
}
