//! gRPC's framing and status. Messages stay bytes here, so that a retry need not encode or compress again.

use std::time::Duration;

use bytes::Bytes;
use http::HeaderMap;
use profcol_pipeline::ConsumeError;
use profcol_proto::{DecodeError, schema};
use prost::Message;
pub use tonic::Code;

use crate::payload::Encoding;
use crate::{Compression, Unpacking};

pub(crate) const CONTENT_TYPE: &str = "application/grpc";
pub(crate) const ENCODING: &str = "grpc-encoding";
pub(crate) const PREFIX_BYTES: usize = 5;
const RETRY_INFO: &str = "type.googleapis.com/google.rpc.RetryInfo";

/// `google.rpc.Status`, which is also the body of an error in OTLP over HTTP.
#[derive(Clone, PartialEq, Message)]
struct RpcStatus {
    #[prost(int32, tag = "1")]
    code: i32,
    #[prost(string, tag = "2")]
    message: String,
    #[prost(message, repeated, tag = "3")]
    details: Vec<Any>,
}

#[derive(Clone, PartialEq, Message)]
struct Any {
    #[prost(string, tag = "1")]
    type_url: String,
    #[prost(bytes, tag = "2")]
    value: Vec<u8>,
}

#[derive(Clone, PartialEq, Message)]
struct RetryInfo {
    #[prost(message, optional, tag = "1")]
    delay: Option<Delay>,
}

#[derive(Clone, Copy, PartialEq, Message)]
struct Delay {
    #[prost(int64, tag = "1")]
    seconds: i64,
    #[prost(int32, tag = "2")]
    nanos: i32,
}

/// Why a request failed, in gRPC's terms.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Status {
    pub code: Code,
    pub message: String,
    pub retry_after: Option<Duration>,
}

impl Status {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), retry_after: None }
    }

    /// By OTLP's rules.
    pub fn is_retryable(&self) -> bool {
        use Code::{
            Aborted, Cancelled, DataLoss, DeadlineExceeded, OutOfRange, ResourceExhausted, Unavailable,
        };
        match self.code {
            Cancelled | DeadlineExceeded | Aborted | OutOfRange | Unavailable | DataLoss => true,
            ResourceExhausted => self.retry_after.is_some(),
            _ => false,
        }
    }

    pub(crate) fn from_headers(headers: &HeaderMap) -> Option<Self> {
        // tonic panics on details that are not base64, so they are read here.
        let mut plain = headers.clone();
        let details = plain.remove("grpc-status-details-bin");
        let status = tonic::Status::from_header_map(&plain)?;
        let retry_after = details.and_then(|details| retry_delay(details.as_bytes()));
        Some(Self { code: status.code(), message: status.message().to_owned(), retry_after })
    }

    pub(crate) fn to_headers(&self) -> HeaderMap {
        let details = self.retry_after.map(|delay| {
            let delay = Delay { seconds: delay.as_secs() as i64, nanos: delay.subsec_nanos() as i32 };
            let value = RetryInfo { delay: Some(delay) }.encode_to_vec();
            RpcStatus { details: vec![Any { type_url: RETRY_INFO.into(), value }], ..self.to_rpc() }
                .encode_to_vec()
        });
        let mut headers = HeaderMap::new();
        let status =
            tonic::Status::with_details(self.code, &self.message, details.unwrap_or_default().into());
        // The message is percent-encoded, so it is always a valid header.
        let _ = status.add_header(&mut headers);
        headers
    }

    fn to_rpc(&self) -> RpcStatus {
        RpcStatus { code: self.code.into(), message: self.message.clone(), details: Vec::new() }
    }

    pub fn to_http_body(&self, encoding: Encoding) -> Vec<u8> {
        encoding.write(&schema::STATUS, self.to_rpc().encode_to_vec())
    }

    pub fn message_in_http_body(body: &[u8], encoding: Encoding) -> Option<String> {
        encoding
            .read(&schema::STATUS, body)
            .map(|status: RpcStatus| status.message)
            .filter(|text| !text.is_empty())
    }
}

fn retry_delay(details: &[u8]) -> Option<Duration> {
    use base64::Engine;
    let unpadded = details.split(|byte| *byte == b'=').next()?;
    let status =
        RpcStatus::decode(&*base64::engine::general_purpose::STANDARD_NO_PAD.decode(unpadded).ok()?).ok()?;
    let info = status.details.iter().find(|detail| detail.type_url == RETRY_INFO)?;
    let delay = RetryInfo::decode(&*info.value).ok()?.delay.unwrap_or_default();
    Some(Duration::new(delay.seconds.clamp(0, u32::MAX.into()) as u64, delay.nanos.max(0) as u32))
}

impl From<Status> for ConsumeError {
    fn from(status: Status) -> Self {
        let mut error = Self::permanent(format!("{:?}: {}", status.code, status.message));
        (error.retryable, error.retry_after) = (status.is_retryable(), status.retry_after);
        error.grpc_code = Some(status.code.into());
        error
    }
}

impl From<ConsumeError> for Status {
    fn from(error: ConsumeError) -> Self {
        let with = |code| Self { code, message: error.message.clone(), retry_after: error.retry_after };
        let passed_on = error.grpc_code.map(|code| with(Code::from_i32(code)));
        passed_on
            .filter(|status| status.is_retryable() == error.retryable && status.code != Code::Ok)
            .unwrap_or_else(|| with(if error.retryable { Code::Unavailable } else { Code::Internal }))
    }
}

impl From<DecodeError> for Status {
    fn from(error: DecodeError) -> Self {
        let is_too_large = matches!(error, DecodeError::TooLarge(_));
        Self::new(
            if is_too_large { Code::ResourceExhausted } else { Code::InvalidArgument },
            error.to_string(),
        )
    }
}

impl From<Unpacking> for Status {
    fn from(error: Unpacking) -> Self {
        let is_too_large = matches!(error, Unpacking::TooLarge(_));
        Self::new(
            if is_too_large { Code::ResourceExhausted } else { Code::InvalidArgument },
            error.to_string(),
        )
    }
}

pub(crate) fn frame(message: &[u8], compression: Compression) -> std::io::Result<Bytes> {
    let packer = if compression == Compression::Snappy { Compression::SnappyFramed } else { compression };
    let mut frame =
        packer.pack(message, None, vec![(compression != Compression::None).into(), 0, 0, 0, 0])?;
    let len = u32::try_from(frame.len() - PREFIX_BYTES).map_err(std::io::Error::other)?;
    frame[1..PREFIX_BYTES].copy_from_slice(&len.to_be_bytes());
    Ok(frame.into())
}

/// The one message of a call's body.
pub(crate) fn unframe(body: Bytes, headers: &HeaderMap, limit: usize) -> Result<Bytes, Status> {
    let Some(([is_packed, len @ ..], rest)) = body.split_first_chunk::<PREFIX_BYTES>() else {
        return Err(Status::new(Code::InvalidArgument, "the body is truncated: it has no gRPC message"));
    };
    let (stated, found) = (u32::from_be_bytes(*len) as usize, rest.len());
    if stated != found {
        let problem = if found < stated { "is truncated" } else { "has more than one message" };
        return Err(Status::new(
            Code::InvalidArgument,
            format!("the body {problem}: {found} of {stated} bytes came"),
        ));
    }
    let compression = Compression::from_header(headers.get(ENCODING).filter(|_| *is_packed != 0))
        .ok_or_else(|| Status::new(Code::Unimplemented, "unknown grpc-encoding; use gzip, zstd or snappy"))?;
    Ok(compression.unpack(body.slice(PREFIX_BYTES..), limit)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_status_survives_the_headers_with_its_delay() {
        let status = Status {
            retry_after: Some(Duration::from_millis(2500)),
            ..Status::new(Code::ResourceExhausted, "é\r\nx-injected: 1")
        };
        let mut headers = status.to_headers();
        assert_eq!(Status::from_headers(&headers), Some(status));
        headers.insert("grpc-status-details-bin", "!".parse().unwrap());
        assert!(!Status::from_headers(&headers).unwrap().is_retryable());
    }
}
