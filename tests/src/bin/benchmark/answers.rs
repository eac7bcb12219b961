//! What a server answered in one run. It is checked after the clock has stopped.

use std::collections::HashSet;
use std::thread;
use std::time::Duration;

use certmine_common::certificate::Certificate;
use certmine_common::key::PublicKey;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use crate::usage::cores;

pub struct Answers {
    pub certificates: Vec<Vec<u8>>,
    pub elapsed: Duration,
    pub p99: Duration,
}

impl Answers {
    pub fn rate(&self) -> f64 {
        self.certificates.len() as f64 / self.elapsed.as_secs_f64()
    }

    /// Each must be a certificate of its own, signed by `ca`, for one of the keys that asked.
    pub fn check(&self, ca: &Certificate, keys: &HashSet<PublicKey>) {
        assert!(!self.certificates.is_empty(), "nothing was signed");
        let serial = |der: &Vec<u8>| {
            let leaf = Certificate::from_der(der.clone()).expect("the answer is a certificate");
            assert!(leaf.is_signed_by(ca), "{} is not the CA's", leaf.serial);
            assert!(keys.contains(&leaf.public_key), "{} is for another key", leaf.serial);
            leaf.serial.clone()
        };
        let serials: HashSet<_> = thread::scope(|scope| {
            let parts = self.certificates.chunks(self.certificates.len().div_ceil(cores()));
            let checks: Vec<_> = parts
                .map(|part| scope.spawn(move || part.iter().map(serial).collect::<Vec<_>>()))
                .collect();
            checks.into_iter().flat_map(|check| check.join().expect("all are good")).collect()
        });
        assert_eq!(serials.len(), self.certificates.len(), "a certificate was given twice");
    }
}

/// The first certificate in PEM text.
pub fn der(pem: &str) -> Vec<u8> {
    CertificateDer::from_pem_slice(pem.as_bytes()).expect("a certificate in PEM").to_vec()
}

pub fn certificate(pem: &str) -> Certificate {
    Certificate::from_der(der(pem)).expect("a certificate")
}
