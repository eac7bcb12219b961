//! Generates the protocol's types. protox stands in for `protoc`, so none needs installing.

/// Fields whose own fields stand directly in their message's JSON.
const FLATTENED: [&str; 5] = [
    "AgentDetails.agent",
    "CertificateDetails.certificate",
    "CreatedToken.details",
    "EntryChange.entry",
    "EntryContent.entry",
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=certmine");
    let files = protox::compile(["certmine/v1/agent.proto", "certmine/v1/operator.proto"], ["."])?;
    let mut builder = tonic_prost_build::configure()
        .build_transport(false)
        .codec_path("crate::codec::Codec")
        .bytes(".")
        .btree_map(".")
        .type_attribute(".", "#[derive(serde::Serialize)]");
    for field in FLATTENED {
        builder = builder.field_attribute(format!(".certmine.v1.{field}"), "#[serde(flatten)]");
    }
    Ok(builder.compile_fds(files)?)
}
