//! What a real HAProxy does not do on demand, played from a script of its answers.

use certmine_common::key::{KeyType, PrivateKey};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::UnixListener;

use super::*;

const LOCKED: &str = "Can't show!\nOperations on certificates are currently locked!\n";
const LISTED: &str = "# filename\n/a\n/b\n";
const CREATED: &str = "Transaction created for certificate /a!\n";
const SHOWN: &str = "SHA1 FingerPrint: AB\n";

fn payload() -> Payload {
    Payload { pem: PrivateKey::generate(KeyType::default()).unwrap().to_pem(), sha1: "AB".into() }
}

/// Returns the result, and the first line of each command.
async fn play(payload: &Payload, answers: &[&str]) -> (Result<()>, Vec<String>) {
    let dir = tempfile::tempdir().unwrap();
    let haproxy = Haproxy::new(dir.path().join("socket"), "/a".into(), None).unwrap();
    let listener = UnixListener::bind(&haproxy.socket).unwrap();
    let mut heard = Vec::new();
    let serve = async {
        for answer in answers.iter().chain([&"\n"].into_iter().cycle()) {
            let mut lines = BufReader::new(listener.accept().await.unwrap().0).lines();
            heard.push(lines.next_line().await.unwrap().unwrap());
            lines.get_mut().write_all(answer.as_bytes()).await.unwrap();
        }
    };
    let result = tokio::select! {
        result = haproxy.replace(payload) => result,
        () = serve => unreachable!("the answers have no end"),
    };
    (result, heard)
}

#[tokio::test]
async fn a_lock_is_waited_out() {
    let answers = ["admin\n", LOCKED, LISTED, LOCKED, CREATED, SHOWN, LOCKED, "Success!\n", SHOWN];
    let (result, heard) = play(&payload(), &answers).await;
    result.unwrap();
    assert_eq!(heard.len(), answers.len());
    assert_eq!(heard[6..8], ["commit ssl cert /a"; 2]);
}

#[tokio::test]
async fn another_certificate_in_the_transaction_is_not_committed() {
    let answers = ["admin\n", LISTED, CREATED, "SHA1 FingerPrint: CD\n"];
    let (result, heard) = play(&payload(), &answers).await;
    assert!(result.unwrap_err().to_string().contains("does not show"));
    assert_eq!(heard[4..], ["abort ssl cert /a"]);
}

#[tokio::test]
async fn a_pair_that_lands_in_another_transaction_is_taken_out() {
    let answers = ["admin\n", LISTED, "Transaction updated for certificate /b!\n\n"];
    let (result, heard) = play(&payload(), &answers).await;
    assert!(result.is_err());
    assert_eq!(heard[3], "abort ssl cert /b");
}

#[tokio::test]
async fn an_answer_that_repeats_the_key_is_not_quoted() {
    let payload = payload();
    let line = payload.pem.lines().nth(2).unwrap();
    let echo = format!("Unknown command: '{line}'\n");
    let error = play(&payload, &["admin\n", LISTED, &echo]).await.0.unwrap_err().to_string();
    assert!(error.contains("left out") && !error.contains(line), "{error}");
}

#[tokio::test]
async fn no_key_goes_to_another_kind_of_server() {
    let (result, heard) = play(&payload(), &["HTTP/1.1 400 Bad Request\n"]).await;
    assert!(result.unwrap_err().to_string().contains("must name a `stats socket`"));
    assert_eq!(heard, ["show cli level"]);
}
