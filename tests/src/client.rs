//! A client of the protocol, for calls that the real programs would never make.

use std::sync::LazyLock;

use certmine_common::certificate::Certificate;
use certmine_common::channel::Channel;
use certmine_common::key::{KeyType, PrivateKey};
use certmine_common::name::Name;
use certmine_common::subject::Subject;
use certmine_common::tls::{Holder, Trust, client_config};
use certmine_common::{csr, random};
use certmine_proto::agents_client::AgentsClient;
use certmine_proto::enrolment_client::EnrolmentClient;
use certmine_proto::logins_client::LoginsClient;
use certmine_proto::sign_reply::Outcome;
use certmine_proto::{
    EnrolReply, EnrolRequest, Interest, LoginReply, LoginRequest, SignRequest, SyncRequest, Update,
};
use futures_util::stream;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::{mpsc, oneshot};
use tonic::{Request, Response, Status, Streaming};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use crate::Master;
use crate::wait::DEADLINE;

/// One connection to a master. Its calls block.
pub struct Client(Channel);

impl Client {
    pub fn anonymous(master: &Master) -> Self {
        Self::connect(master, None).expect("the master takes a client without a certificate")
    }

    /// The master may also refuse the certificate later, at the first call.
    pub fn connect(
        master: &Master,
        identity: Option<(&PrivateKey, &Certificate)>,
    ) -> Result<Self, Status> {
        let pin = master.pin().parse().expect("`certmine pin` prints a pin");
        let tls = client_config(Trust::Pin(pin), identity).expect("the key fits the certificate");
        let address = master.port.to_string().parse().expect("an endpoint");
        Ok(Self(block_on(Channel::connect(&address, tls))?))
    }

    /// Connected as a new accepted agent.
    pub fn agent(master: &Master, id: &str) -> Self {
        let key = Self::new_key();
        let token = master.token(&format!("--id {id}"));
        let reply = Self::anonymous(master).enrol(&key, id, &token).expect("the token is good");
        let identity = Certificate::from_der(reply.certificate.into()).expect("an identity");
        Self::connect(master, Some((&key, &identity))).expect("the master takes its own agent")
    }

    /// Connected as a new accepted operator.
    pub fn operator(master: &Master, name: &str, role: &str) -> Self {
        Self::operator_with(master, &Self::new_key(), name, role)
    }

    pub fn operator_with(master: &Master, key: &PrivateKey, name: &str, role: &str) -> Self {
        let login = || Self::anonymous(master).login(key, name).expect("anyone may log in");
        assert!(login().certificate.is_empty(), "{name} got an identity while pending");
        let fingerprint = key.public_key().expect("a key").fingerprint();
        let accept = format!("operator accept {name} --role {role} --fingerprint {fingerprint}");
        master.run(&accept).succeeds();
        let identity = Certificate::from_der(login().certificate.into()).expect("an identity");
        Self::connect(master, Some((key, &identity))).expect("the master takes its own operator")
    }

    pub fn login(&self, key: &PrivateKey, name: &str) -> Result<LoginReply, Status> {
        let mark = Holder::Operator(name.parse().expect("a name")).mark();
        let csr = csr::create(key, &Subject::default(), &[mark]).expect("a request").into();
        block_on(LoginsClient::new(self.0.clone()).login(LoginRequest { csr }))
            .map(Response::into_inner)
    }

    /// Makes any call with an empty message, and reads the first answer.
    pub fn call(&self, path: &str) -> Result<(), Status> {
        self.begin_call(path)()
    }

    /// The same, but the message goes only when the result is called.
    pub fn begin_call(&self, path: &str) -> impl FnOnce() -> Result<(), Status> + use<> {
        let path = path.parse().expect("a path");
        let (send, sent) = oneshot::channel::<()>();
        let mut grpc = tonic::client::Grpc::new(self.0.clone());
        let call = async move {
            grpc.ready().await.expect("the connection is open");
            let message = Request::new(stream::once(async { sent.await.unwrap_or_default() }));
            let codec = tonic_prost::ProstCodec::<(), ()>::default();
            grpc.streaming(message, path, codec).await?.get_mut().message().await.map(drop)
        };
        let call = RUNTIME.spawn(call);
        move || {
            drop(send);
            block_on(call).expect("the call does not panic")
        }
    }

    /// What gRPC's health check says.
    pub fn is_serving(&self) -> bool {
        let answer =
            block_on(HealthClient::new(self.0.clone()).check(HealthCheckRequest::default()));
        answer.expect("anyone may ask").get_ref().status() == ServingStatus::Serving
    }

    pub fn new_key() -> PrivateKey {
        PrivateKey::generate(KeyType::default()).expect("a key")
    }

    pub fn enrol(&self, key: &PrivateKey, id: &str, token: &str) -> Result<EnrolReply, Status> {
        let names: [Name; 1] = [id.parse().expect("a name")];
        let csr = csr::create(key, &Subject::default_for(&names), &names).expect("a request");
        let request = EnrolRequest { csr: csr.into(), token: token.into(), wait: false };
        block_on(EnrolmentClient::new(self.0.clone()).enrol(request)).map(Response::into_inner)
    }

    pub fn sign_request(policy: &str, csr: Vec<u8>) -> SignRequest {
        SignRequest {
            web_root: None,
            declaration: "web".into(),
            policy: policy.into(),
            csr: csr.into(),
            nonce: random::bytes::<16>().to_vec().into(),
            ..SignRequest::default()
        }
    }

    pub fn sign(&self, request: &SignRequest) -> Result<Outcome, Status> {
        let reply = block_on(AgentsClient::new(self.0.clone()).sign(request.clone()))?;
        Ok(reply.into_inner().outcome.expect("a reply has an outcome"))
    }

    /// Opens the stream of updates to `ca/fleet` and these names in the mine.
    pub fn sync(&self, patterns: &[&str]) -> Result<Stream, Status> {
        let patterns = patterns.iter().chain(&["ca/fleet"]).map(|name| name.to_string()).collect();
        let interest = Some(Interest { patterns, ..Interest::default() });
        let (requests, mut queue) = mpsc::unbounded_channel();
        requests
            .send(SyncRequest { id: 1, interest, ..Default::default() })
            .expect("the queue is open");
        let outgoing = stream::poll_fn(move |context| queue.poll_recv(context));
        let updates = block_on(AgentsClient::new(self.0.clone()).sync(outgoing))?.into_inner();
        Ok(Stream { updates, _requests: requests })
    }
}

/// Reads only when asked to.
pub struct Stream {
    updates: Streaming<Update>,
    _requests: mpsc::UnboundedSender<SyncRequest>,
}

impl Stream {
    /// The next message, or why there will be none.
    pub fn receive(&mut self) -> Result<Update, Status> {
        block_on(self.updates.message())?.ok_or_else(|| Status::ok("the master ended the stream"))
    }
}

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    Builder::new_multi_thread().worker_threads(1).enable_all().build().expect("a runtime")
});

fn block_on<T>(call: impl Future<Output = T>) -> T {
    let limited = RUNTIME.block_on(async { tokio::time::timeout(DEADLINE, call).await });
    limited.expect("the master answers")
}
