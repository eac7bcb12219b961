//! Generates the protocol's types. protox stands in for `protoc`, so none needs installing.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=certmine");
    let files = protox::compile(["certmine/v1/agent.proto"], ["."])?;
    tonic_prost_build::configure()
        .build_transport(false)
        .bytes(".")
        .btree_map(".")
        .type_attribute(".", "#[derive(serde::Serialize)]")
        .compile_fds(files)?;
    Ok(())
}
