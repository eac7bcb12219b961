//! A seeded property test of rotation: the real master, with model hosts that go off and on and
//! take each of their steps at a random moment.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};

use certmine_common::certificate::{Certificate, chains_to};
use certmine_common::config::Sources;
use certmine_common::csr::{self, VerifiedCsr};
use certmine_common::fingerprint::Fingerprint;
use certmine_common::key::{KeyType, PrivateKey};
use certmine_common::material::Material;
use certmine_common::mine::MineName;
use certmine_common::name::{AgentId, Handle, Name};
use certmine_common::subject::Subject;
use certmine_common::time::Timestamp;
use certmine_proto::{DeclarationReport, Report};

use crate::agents::decide::{self, Target};
use crate::agents::{Peer, enrol};
use crate::authority::create::{self, Draft, Options, Origin};
use crate::config::Config;
use crate::context::Master;
use crate::issuance::inventory::{Issued, Owner};
use crate::issuance::requests::Ask;
use crate::issuance::{self, Answer};
use crate::rotation::phases::Rotation;
use crate::rotation::{self, Command, driver};
use crate::{mine, session};

const ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
/// Each has a policy of its name. `sub` is signed by `main`.
const CAS: [&str; 2] = ["main", "sub"];

struct Host {
    peer: Peer,
    csr: VerifiedCsr,
    ca: Handle,
    is_on: bool,
    /// A chain that it has been given but does not serve yet.
    received: Option<Vec<Certificate>>,
    serves: Vec<Certificate>,
    trusts: Vec<Certificate>,
    revision: u64,
}

impl Host {
    async fn join(master: &Master, number: usize) -> Self {
        let id: AgentId = format!("host{number}.test").parse().unwrap();
        let key = PrivateKey::generate(KeyType::EcdsaP256).unwrap();
        let csr =
            csr::verify(&csr::create(&key, &Subject::default(), &[Name::Dns(id.clone())]).unwrap())
                .unwrap();
        let key = csr.public_key.fingerprint();
        enrol::enrol(master, &csr, None, ADDRESS).await.unwrap();
        let mut tx = master.db.begin("test");
        decide::accept(&mut tx, &Target { id: id.clone(), key }).await.unwrap();
        assert!(tx.commit().await.unwrap());

        let peer = Peer {
            id,
            key,
            fleet_key: Default::default(),
            not_after: Timestamp(i64::MAX),
            address: ADDRESS,
            actor: "test".into(),
        };
        let ca = CAS[number % 2].parse().unwrap();
        let mut host = Self {
            peer,
            csr,
            ca,
            is_on: true,
            received: None,
            serves: Vec::new(),
            trusts: Vec::new(),
            revision: 0,
        };
        host.request(master).await;
        host.serves = host.received.take().unwrap();
        host.load_anchors(master).await;
        host.report(master).await;
        host
    }

    async fn request(&mut self, master: &Master) {
        let ask = Ask {
            owner: Owner { agent: self.peer.id.clone(), declaration: "web".parse().unwrap() },
            policy: self.ca.clone(),
            csr: self.csr.clone(),
            der: Default::default(),
            web_root: None,
            attempt: Fingerprint(certmine_common::random::bytes()),
            address: ADDRESS,
        };
        let Answer::Issued(issued, intermediates) =
            issuance::answer(master, &self.peer, &ask, Timestamp(0)).await.unwrap()
        else {
            panic!("{} got no certificate", self.peer.id);
        };
        self.received = Some(
            [&[Certificate::from_der(issued.der.to_vec()).unwrap()], &intermediates[..]].concat(),
        );
    }

    async fn obey(&mut self, master: &Master) {
        let latest = &self.received.as_ref().unwrap_or(&self.serves)[0];
        if master.db.get::<Issued>(&latest.serial).await.unwrap().unwrap().renew {
            self.request(master).await;
        }
    }

    async fn load_anchors(&mut self, master: &Master) {
        let entry = mine::get(&master.db, &MineName::anchors(&self.ca)).await.unwrap();
        (self.trusts, self.revision) =
            (Material::read(&entry.content).unwrap().certificates, entry.revision);
    }

    async fn report(&self, master: &Master) {
        let anchors = MineName::anchors(&self.ca).to_string();
        let declaration = DeclarationReport {
            name: "cert.web".into(),
            patterns: vec![anchors.clone()],
            mine: [(anchors, self.revision)].into(),
            serials: vec![self.serves[0].serial.to_string()],
            settled: true,
            ..Default::default()
        };
        session::record(
            master,
            &self.peer,
            Report { declarations: vec![declaration], ..Default::default() },
        )
        .await
        .unwrap();
    }

    async fn step(&mut self, master: &Master, which: u8) {
        match which {
            0 => self.load_anchors(master).await,
            1 => self.obey(master).await,
            2 => self.serves = self.received.take().unwrap_or(self.serves.clone()),
            _ => self.report(master).await,
        }
    }
}

async fn start(dir: &std::path::Path) -> Master {
    let policies =
        CAS.map(|ca| format!("[policy.{ca}]\nca = '{ca}'\nnames = ['{{id}}']\n")).concat();
    let path = dir.join("master.toml");
    let text = format!("names = ['pki.test']\nstate_dir = 'state'\n{policies}");
    let config = Config::parse(&Sources::from_texts([(text, path.clone())]), &path).unwrap();
    Master::init(config.clone(), "test").await.unwrap();
    let master = Master::open(config.clone()).await.unwrap();
    let [main, sub] = CAS.map(|ca| ca.parse().unwrap());
    let draft = Draft::new(&sub, false, Options::default()).await.unwrap();
    let mut tx = master.db.begin("test");
    create::create(
        &mut tx,
        &master.keyring,
        &config,
        &sub,
        &Origin::Made { draft, parent: Some(main) },
    )
    .await
    .unwrap();
    assert!(tx.commit().await.unwrap());
    master
}

/// The master's own step. Returns the rotation, if it is still under way.
async fn drive(master: &Master, ca: &Handle) -> Option<Rotation> {
    // These hosts' reloads take no time.
    let rested = driver::advance(master, ca, None).await.unwrap()?.rotation;
    let standing = driver::advance(master, ca, Some(&rested)).await.unwrap()?;
    driver::give_orders(master, &standing.rotation, &standing.survey.orders).await.unwrap();
    Some(standing.rotation)
}

fn assert_handshakes_work(hosts: &[Host], waived: &BTreeSet<usize>, context: &str) {
    let counted = || hosts.iter().enumerate().filter(|(number, _)| !waived.contains(number));
    let chains: BTreeSet<_> = counted().map(|(_, host)| &host.serves).collect();
    let stores: BTreeSet<_> = counted().map(|(_, host)| &host.trusts).collect();
    for (chain, store) in
        chains.iter().flat_map(|chain| stores.iter().map(move |store| (chain, store)))
    {
        assert!(chains_to(chain, store), "{context}: a host rejects {}", chain[0].names[0]);
    }
}

#[tokio::test]
async fn no_host_ever_serves_what_a_host_not_waived_would_reject() {
    let mut visits = BTreeMap::<String, usize>::new();
    for seed in 0..12 {
        let (mut random, dir) = (fastrand::Rng::with_seed(seed), tempfile::tempdir().unwrap());
        let master = start(dir.path()).await;
        let (mut hosts, mut waived) = (Vec::new(), BTreeSet::new());
        for number in 0..3 {
            hosts.push(Host::join(&master, number).await);
        }
        let ca: Handle = CAS[usize::from(seed % 4 == 3)].parse().unwrap();
        let order =
            async |command: Command| rotation::command(&master, "test", &ca, &command).await;

        for step in 0..400 {
            let (number, room) = (random.usize(..hosts.len()), hosts.len() < 5);
            let host = &mut hosts[number];
            match random.u16(..400) {
                0 if waived.is_empty() => {
                    order(Command { skip: vec![host.peer.id.to_string()], ..Command::default() })
                        .await
                        .unwrap();
                    waived.insert(number);
                }
                // Refused once the old key has been retired.
                1..4 => drop(order(Command { abort: true, ..Command::default() }).await),
                4..6 if room => hosts.push(Host::join(&master, hosts.len()).await),
                6..12 if host.is_on => host.request(&master).await,
                12..25 => host.is_on = random.u8(..4) > 0,
                25..45 => order(Command {
                    start: Some(Options::default()),
                    rate: Some(0),
                    ..Command::default()
                })
                .await
                .unwrap(),
                45..65 => order(Command { confirm: true, ..Command::default() }).await.unwrap(),
                65..120 => {
                    let phase = drive(&master, &ca)
                        .await
                        .map(|rotation| format!("{} {}", rotation.phase, rotation.aborted));
                    *visits.entry(phase.unwrap_or_default()).or_default() += 1;
                }
                _ if host.is_on => host.step(&master, random.u8(..4)).await,
                _ => continue,
            }
            assert_handshakes_work(&hosts, &waived, &format!("seed {seed}, step {step}"));
        }

        // With every host back, the rotation ends, and the waived ones have caught up too.
        order(Command { confirm: true, ..Command::default() }).await.unwrap();
        for _ in 0..4 {
            drive(&master, &ca).await;
            for host in &mut hosts {
                for which in 0..4 {
                    host.step(&master, which).await;
                }
            }
        }
        assert_eq!(drive(&master, &ca).await, None, "seed {seed}");
        assert_handshakes_work(&hosts, &BTreeSet::new(), &format!("seed {seed}, at the end"));
        assert!(hosts.iter().all(|host| host.trusts.len() == 1), "seed {seed}");
    }
    let expected =
        ["", "publish false", "reissue false", "reissue true", "retire false", "retire true"];
    assert_eq!(
        Vec::from_iter(visits.keys()),
        expected,
        "the seeds must reach every phase, forward and back"
    );
}
