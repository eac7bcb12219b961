//! tonic's own codec sets aside 8 KiB for each direction of each call, which a master with
//! thousands of idle streams would hold for good.

use std::marker::PhantomData;

use prost::Message;
use tonic::codec::BufferSettings;
use tonic_prost::{ProstCodec, ProstDecoder, ProstEncoder};

/// Most messages fit; a buffer grows for those that do not.
const INITIAL_SIZE: usize = 512;
const SEND_AFTER: usize = 16 * 1024;

#[derive(Default)]
pub struct Codec<T, U>(PhantomData<(T, U)>);

impl<T: Message + Send + 'static, U: Message + Default + Send + 'static> tonic::codec::Codec
    for Codec<T, U>
{
    type Encode = T;
    type Decode = U;
    type Encoder = ProstEncoder<T>;
    type Decoder = ProstDecoder<U>;

    fn encoder(&mut self) -> Self::Encoder {
        ProstCodec::<T, U>::raw_encoder(BufferSettings::new(INITIAL_SIZE, SEND_AFTER))
    }

    fn decoder(&mut self) -> Self::Decoder {
        ProstCodec::<T, U>::raw_decoder(BufferSettings::new(INITIAL_SIZE, SEND_AFTER))
    }
}
