//! The gRPC protocol, generated from the files in `certmine/v1`.

mod codec;

tonic::include_proto!("certmine.v1");
