//! How events name someone on the master's own machine.

use std::fmt::Display;

use nix::unistd::{Uid, User};

/// The user that a process runs as and, behind `sudo` or `su`, the one who logged in.
pub fn local(uid: u32, process: Option<impl Display>) -> String {
    let login = process.and_then(|it| std::fs::read_to_string(format!("/proc/{it}/loginuid")).ok());
    describe(uid, login.and_then(|login| login.parse().ok()))
}

/// Whoever runs this command.
pub fn own() -> String {
    local(Uid::effective().as_raw(), Some("self"))
}

/// Outside a login session, as in a service, the kernel gives the highest number.
fn describe(uid: u32, login: Option<u32>) -> String {
    let name = |uid| match User::from_uid(Uid::from_raw(uid)) {
        Ok(Some(user)) => user.name,
        _ => uid.to_string(),
    };
    match login.filter(|login| ![uid, u32::MAX].contains(login)) {
        Some(login) => format!("user:{} (login {})", name(uid), name(login)),
        None => format!("user:{}", name(uid)),
    }
}

#[test]
fn the_login_is_named_when_it_is_someone_else() {
    assert_eq!(describe(0, Some(3_999_999)), "user:root (login 3999999)");
    for login in [None, Some(0), Some(u32::MAX)] {
        assert_eq!(describe(0, login), "user:root");
    }
}
