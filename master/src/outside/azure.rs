//! Signing in to Azure, by the one method that the configuration names.

use std::path::PathBuf;

use bytes::Bytes;
use certmine_common::{Invalid, invalid};
use http::header::CONTENT_TYPE;
use http::{Request, Response};
use serde::Deserialize;
use serde_json::Value;

use super::Failure;
use super::http::{self as https, Client, Url, escape};
use super::secret::{Secret, SecretText};

const AUTHORITY: &str = "https://login.microsoftonline.com";
const JWT_BEARER: &str = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer";

#[derive(Deserialize)]
#[serde(tag = "method", rename_all = "snake_case", deny_unknown_fields)]
enum Table {
    ClientSecret {
        tenant: String,
        client_id: String,
        secret_file: Option<PathBuf>,
        secret_env: Option<String>,
        authority: Option<Url>,
    },
    WorkloadIdentity {
        tenant: Option<String>,
        client_id: Option<String>,
        token_file: Option<PathBuf>,
        authority: Option<Url>,
    },
}

/// A `sign_in` table. What a workload identity leaves out comes from the variables that Azure
/// gives a pod.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Table")]
pub struct SignIn {
    tenant: Option<String>,
    client_id: Option<String>,
    authority: Option<Url>,
    proof: Proof,
}

#[derive(Clone, Debug, PartialEq)]
enum Proof {
    ClientSecret(Secret),
    FederatedToken(Option<PathBuf>),
}

impl TryFrom<Table> for SignIn {
    type Error = Invalid;

    fn try_from(table: Table) -> Result<Self, Invalid> {
        Ok(match table {
            Table::ClientSecret { tenant, client_id, secret_file, secret_env, authority } => Self {
                tenant: Some(tenant),
                client_id: Some(client_id),
                authority: Some(authority.unwrap_or_else(|| Url::known(AUTHORITY))),
                proof: Proof::ClientSecret(Secret::named("secret", secret_file, secret_env)?),
            },
            Table::WorkloadIdentity { tenant, client_id, token_file, authority } => {
                Self { tenant, client_id, authority, proof: Proof::FederatedToken(token_file) }
            }
        })
    }
}

impl SignIn {
    /// An access token for a resource such as `https://management.azure.com`.
    pub async fn token(&self, client: &Client, resource: &Url) -> Result<SecretText, Failure> {
        #[derive(Deserialize)]
        struct Grant {
            access_token: SecretText,
        }
        let response = client.send_patiently(self.request(resource)?).await?;
        match serde_json::from_slice(response.body()) {
            Ok(Grant { access_token }) => Ok(access_token),
            Err(_) => Err(refusal("Azure's sign-in", &response)),
        }
    }

    fn request(&self, resource: &Url) -> Result<Request<Bytes>, Failure> {
        let tenant = or_variable(&self.tenant, "tenant", "AZURE_TENANT_ID")?;
        let authority = match (&self.authority, std::env::var("AZURE_AUTHORITY_HOST")) {
            (Some(authority), _) => authority.clone(),
            (None, Ok(authority)) => authority.parse()?,
            (None, Err(_)) => Url::known(AUTHORITY),
        };
        let mut form = form_urlencoded::Serializer::new(String::new());
        form.append_pair("grant_type", "client_credentials")
            .append_pair("scope", &resource.join(".default"))
            .append_pair(
                "client_id",
                &or_variable(&self.client_id, "client_id", "AZURE_CLIENT_ID")?,
            );
        match &self.proof {
            Proof::ClientSecret(secret) => {
                form.append_pair("client_secret", secret.read()?.expose())
            }
            Proof::FederatedToken(file) => {
                let file = or_variable(file, "token_file", "AZURE_FEDERATED_TOKEN_FILE")?;
                form.append_pair("client_assertion_type", JWT_BEARER)
                    .append_pair("client_assertion", Secret::File(file).read()?.expose())
            }
        };
        Request::post(authority.join(&format!("{}/oauth2/v2.0/token", escape(&tenant))))
            .header(CONTENT_TYPE, "application/x-www-form-urlencoded")
            .body(form.finish().into())
            .map_err(|error| Failure::new(format!("cannot sign in to Azure: {error}")))
    }
}

fn or_variable<T>(setting: &Option<T>, key: &str, variable: &str) -> Result<T, Invalid>
where
    T: Clone + From<String>,
{
    setting.clone().or_else(|| Some(std::env::var(variable).ok()?.into())).ok_or_else(|| {
        invalid!("the workload identity needs `{key}`, or {variable} in the master's environment")
    })
}

/// Azure's own words, in any of the three shapes that its services give an error.
pub fn refusal(service: &str, response: &Response<Bytes>) -> Failure {
    let body: Value = serde_json::from_slice(response.body()).unwrap_or_default();
    let words = [&body["error"]["message"], &body["message"], &body["error_description"]];
    let words = words.into_iter().find_map(Value::as_str).unwrap_or("the reply is not the API's");
    // Trace IDs and a timestamp follow on further lines.
    https::refusal(service, response, words.lines().next().unwrap_or_default())
}
