//! Replies, and the conversion of errors to status codes and JSON.

use std::borrow::Cow;
use std::fmt::Display;

use hyper::header::{self, HeaderValue, IntoHeaderName};
use hyper::{HeaderMap, StatusCode};
use serde_json::{Value, json};

use crate::Error;
use crate::memory_semaphore::Permit;

/// The page may load and contact only its own server, and no other page may frame it.
const CONTENT_SECURITY_POLICY: &str = "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

pub(super) struct Reply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Cow<'static, [u8]>,
    /// Reserves the memory of `body` until it has been sent.
    pub memory_permit: Option<Permit<'static>>,
}

impl Reply {
    pub fn new(content_type: &str, body: impl Into<Cow<'static, [u8]>>) -> Self {
        Self { status: StatusCode::OK, headers: HeaderMap::new(), body: body.into(), memory_permit: None }
            .with_header(header::CONTENT_TYPE, content_type)
            .with_header(header::CACHE_CONTROL, "no-store")
            .with_header(header::X_CONTENT_TYPE_OPTIONS, "nosniff")
            .with_header(header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY)
    }

    pub fn from_json(value: &Value) -> Self {
        Self::new("application/json", format!("{value}\n").into_bytes())
    }

    /// `value` must be printable ASCII.
    pub fn with_header(mut self, name: impl IntoHeaderName, value: &str) -> Self {
        self.headers.insert(name, HeaderValue::from_str(value).expect("the header value is printable ASCII"));
        self
    }

    pub fn with_json_header(self, name: &'static str, value: &Value) -> Self {
        self.with_header(name, &format_ascii_json(value))
    }
}

/// Serialises `value` with every character outside printable ASCII escaped.
fn format_ascii_json(value: &Value) -> String {
    let escape = |unit: u16| match u8::try_from(unit) {
        Ok(byte @ b' '..=b'~') => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    value.to_string().encode_utf16().map(escape).collect()
}

#[derive(Debug)]
pub(super) struct HttpError {
    pub status: StatusCode,
    pub message: String,
}

impl HttpError {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: message.to_string() }
    }

    pub fn into_reply(self) -> Reply {
        let reply = Reply { status: self.status, ..Reply::from_json(&json!({ "error": self.message })) };
        match self.status {
            StatusCode::UNAUTHORIZED => reply.with_header(header::WWW_AUTHENTICATE, "Bearer"),
            StatusCode::SERVICE_UNAVAILABLE => reply.with_header(header::RETRY_AFTER, "1"),
            _ => reply,
        }
    }
}

/// Omits the error's path, which is a placeholder for the upload.
impl From<Error> for HttpError {
    fn from(error: Error) -> Self {
        match error {
            Error::InFile { error, .. } => Self::from(*error),
            Error::File { cause, .. } => Self::new(StatusCode::UNPROCESSABLE_ENTITY, cause),
            Error::Usage(_) => Self::new(StatusCode::BAD_REQUEST, error),
            Error::OutOfMemory { .. } => Self::new(StatusCode::PAYLOAD_TOO_LARGE, error),
            Error::DriverOutOfMemory(_) => Self::new(StatusCode::SERVICE_UNAVAILABLE, error),
            _ => Self::new(StatusCode::INTERNAL_SERVER_ERROR, error),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Random;

    #[test]
    fn json_header_round_trips_any_text() {
        let mut random = Random::new(&[21]);
        for limit in [0x100, 0x11_0000].repeat(50) {
            let text: String = (0..20).filter_map(|_| char::from_u32(random.sample_index(limit) as u32)).collect();
            let reply = Reply::new("text/plain", Vec::new()).with_json_header("test", &json!([text]));
            let parsed: [String; 1] = serde_json::from_str(reply.headers["test"].to_str().unwrap()).unwrap();
            assert_eq!(parsed, [text]);
        }
    }
}
