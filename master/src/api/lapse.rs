//! Ending a call when its caller may no longer make it.

use futures_util::stream;
use http::HeaderMap;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Body as _, Frame};
use tonic::Status;
use tonic::body::Body;

use crate::error::Error;

/// The body until `lapse` returns, and then that error as the call's status.
pub(super) fn cut(body: Body, lapse: impl Future<Output = Error> + Send + 'static) -> Body {
    if body.is_end_stream() {
        return body;
    }
    let frames = stream::unfold(Some((body, Box::pin(lapse))), |state| async move {
        let (mut body, mut lapse) = state?;
        tokio::select! {
            biased;
            error = &mut lapse => {
                let mut trailers = HeaderMap::new();
                let added = Status::from(error).add_header(&mut trailers);
                Some((added.map(|()| Frame::trailers(trailers)), None))
            }
            frame = body.frame() => Some((frame?, Some((body, lapse)))),
        }
    });
    Body::new(StreamBody::new(frames))
}
