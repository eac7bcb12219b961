//! Enrolled agents that do nothing but ask for certificates, from one thread.

use std::cell::Cell;
use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use certmine_common::certificate::Certificate;
use certmine_common::csr;
use certmine_common::key::PublicKey;
use certmine_common::name::Name;
use certmine_common::subject::Subject;
use certmine_common::tls::{Trust, client_config};
use certmine_proto::sign_reply::Outcome;
use certmine_proto::{SignReply, SignRequest};
use certmine_tests::{Client, Master};
use futures_util::stream::{FuturesUnordered, StreamExt};
use rustls::ClientConfig;

use crate::answers::Answers;
use crate::figures::percentile;
use crate::http2::Caller;

/// A run ends at whichever comes first.
#[derive(Clone, Copy)]
pub struct Run {
    pub connections: usize,
    pub time: Duration,
    pub certificates: usize,
}

impl Run {
    pub fn lasting(seconds: usize, connections: usize) -> Self {
        Self { connections, time: Duration::from_secs(seconds as u64), certificates: 1_000_000 }
    }
}

pub struct Signers {
    port: u16,
    agents: Vec<Signer>,
    /// Those of the CSRs.
    pub keys: HashSet<PublicKey>,
}

struct Signer {
    tls: Arc<ClientConfig>,
    csrs: Vec<Vec<u8>>,
}

impl Signers {
    /// `PREFIX-0.example.com` and so on, each with some ready P-256 CSRs for its own name.
    pub fn enrol(master: &Master, prefix: &str, agents: usize, csrs: usize) -> Self {
        let token = master.token(&format!("--id *.example.com --uses {agents}"));
        let pin = master.pin().parse().expect("a pin");
        let client = Client::anonymous(master);
        let mut keys = HashSet::new();
        let enrol = |index| {
            let (id, key) = (format!("{prefix}-{index}.example.com"), Client::new_key());
            let reply = client.enrol(&key, &id, &token).expect("the token is good");
            let identity = Certificate::from_der(reply.certificate.into()).expect("an identity");
            let names: [Name; 1] = [id.parse().expect("a name")];
            let request = |_| {
                let key = Client::new_key();
                keys.insert(key.public_key().expect("a key"));
                csr::create(&key, &Subject::default_for(&names), &names).expect("a request")
            };
            Signer {
                tls: client_config(Trust::Pin(pin), Some((&key, &identity))).expect("its own key"),
                csrs: (0..csrs).map(request).collect(),
            }
        };
        let agents = (0..agents).map(enrol).collect();
        Self { port: master.port.number(), agents, keys }
    }

    pub fn csrs(&self) -> impl Iterator<Item = &[u8]> {
        self.agents.iter().flat_map(|agent| &agent.csrs).map(Vec::as_slice)
    }

    /// As with wrk, connecting is part of the run, and what is answered after its end is not.
    pub fn sign(&self, policy: &str, run: Run) -> Answers {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let (start, left) = (Instant::now(), Cell::new(run.certificates));
        let work = async |agent: &Signer| {
            let path = "/certmine.v1.Agents/Sign";
            let mut caller = Caller::connect(self.port, agent.tls.clone(), path).await?;
            let mut requests: Vec<_> =
                agent.csrs.iter().map(|csr| Client::sign_request(policy, csr.clone())).collect();
            let mut answers = Vec::new();
            while left.get() > 0 {
                left.update(|left| left - 1);
                let request = &mut requests[answers.len() % agent.csrs.len()];
                let asked = start.elapsed();
                let leaf = sign(&mut caller, request).await?;
                let answered = start.elapsed();
                if answered > run.time {
                    break;
                }
                answers.push((leaf, answered - asked));
            }
            std::io::Result::Ok(answers)
        };
        let agents: FuturesUnordered<_> = self.agents[..run.connections].iter().map(work).collect();
        let all = agents.map(|answers| answers.expect("the master signs")).concat();
        let limited = async { tokio::time::timeout(run.time + Duration::from_secs(60), all).await };
        let all = runtime.expect("a runtime").block_on(limited).expect("the master answers");
        let elapsed = start.elapsed().min(run.time);
        let (certificates, waits): (Vec<_>, Vec<_>) = all.into_iter().unzip();
        assert!(!waits.is_empty(), "nothing was signed in {elapsed:?}");
        Answers { certificates, elapsed, p99: percentile(waits, 99) }
    }
}

async fn sign(caller: &mut Caller, request: &mut SignRequest) -> std::io::Result<Vec<u8>> {
    // With the same nonce, the master would only repeat its answer.
    request.nonce = fastrand::u128(..).to_be_bytes().to_vec().into();
    match caller.call::<SignReply>(request).await?.outcome {
        Some(Outcome::Issued(issued)) => Ok(issued.chain[0].to_vec()),
        other => panic!("the master did not sign: {other:?}"),
    }
}
