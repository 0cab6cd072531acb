//! Decides who may use the server, from the `Host`, `Origin` and `Authorization` headers.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use hyper::header::{self, HeaderName};
use hyper::http::uri::Authority;
use hyper::{HeaderMap, StatusCode};
use subtle::ConstantTimeEq;

use super::reply::HttpError;
use crate::{Error, FileContext, Result};

const MIN_TOKEN_LENGTH: usize = 16;

pub struct AccessPolicy {
    address: SocketAddr,
    host_names: Vec<String>,
    token: Option<String>,
}

impl AccessPolicy {
    /// `host_names` are accepted in `Host`, in addition to `localhost` and IP addresses. They, and an `address` that
    /// is not loopback, require a `token_file`.
    pub fn new(address: SocketAddr, host_names: Vec<String>, token_file: Option<&Path>) -> Result<Self> {
        if let Some(name) = host_names.iter().find(|name| parse_host_name(name).as_ref() != Some(name)) {
            return Err(Error::Usage(format!("--allow-host takes a name without a scheme or a port, not {name:?}")));
        }
        if token_file.is_none() && !(is_loopback(address.ip()) && host_names.is_empty()) {
            return Err(Error::Usage(format!(
                "other machines could reach {}, so it needs a token; create one with `openssl rand -hex 16 > token`, \
                 and add --token-file token",
                host_names.first().unwrap_or(&address.to_string())
            )));
        }
        Ok(Self { address, host_names, token: token_file.map(read_token).transpose()? })
    }

    pub(super) fn get_address(&self) -> SocketAddr {
        self.address
    }

    /// Checks `Host` against DNS rebinding, and `Origin` against requests from another site's page.
    pub(super) fn check_host_and_origin(&self, headers: &HeaderMap) -> Result<(), HttpError> {
        let host = get_single_header(headers, header::HOST).unwrap_or_default();
        let Some(name) = parse_host_name(host) else {
            return Err(HttpError::new(StatusCode::BAD_REQUEST, "the request needs one valid Host header"));
        };
        let is_allowed = match name.trim_matches(['[', ']']).parse() {
            Ok(address) if is_loopback(address) || self.token.is_some() => true,
            _ => self.host_names.iter().map(String::as_str).chain(["localhost"]).any(|n| n.eq_ignore_ascii_case(&name)),
        };
        if !is_allowed {
            let message = format!("the Host {name:?} is not allowed; use localhost, or start with --allow-host");
            return Err(HttpError::new(StatusCode::FORBIDDEN, message));
        }
        let origin = get_single_header(headers, header::ORIGIN).and_then(|origin| origin.split_once("://"));
        let is_same_origin = matches!(origin, Some(("http" | "https", origin)) if origin.eq_ignore_ascii_case(host));
        if headers.contains_key(header::ORIGIN) && !is_same_origin {
            return Err(HttpError::new(StatusCode::FORBIDDEN, "the Origin header does not match the Host header"));
        }
        Ok(())
    }

    pub(super) fn check_token(&self, headers: &HeaderMap) -> Result<(), HttpError> {
        let Some(expected) = &self.token else { return Ok(()) };
        let message = match get_single_header(headers, header::AUTHORIZATION).and_then(|value| value.split_once(' ')) {
            Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => {
                if token.trim().as_bytes().ct_eq(expected.as_bytes()).into() {
                    return Ok(());
                }
                "the token is incorrect"
            }
            _ => "this server needs the header `Authorization: Bearer TOKEN`",
        };
        Err(HttpError::new(StatusCode::UNAUTHORIZED, message))
    }
}

fn is_loopback(address: IpAddr) -> bool {
    address.to_canonical().is_loopback()
}

/// Returns `host` without its port.
fn parse_host_name(host: &str) -> Option<String> {
    host.parse::<Authority>().ok().filter(|_| !host.contains('@')).map(|authority| authority.host().to_owned())
}

/// Returns `None` if the header is absent, repeated or not ASCII.
fn get_single_header(headers: &HeaderMap, name: HeaderName) -> Option<&str> {
    let mut values = headers.get_all(name).into_iter();
    values.next().filter(|_| values.next().is_none())?.to_str().ok()
}

fn read_token(path: &Path) -> Result<String> {
    let text = std::fs::read_to_string(path).in_file(path)?;
    let token = text.trim_start_matches('\u{feff}').trim();
    if token.len() < MIN_TOKEN_LENGTH || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(Error::file(path, format!("expected {MIN_TOKEN_LENGTH} or more ASCII characters, without spaces")));
    }
    Ok(token.to_owned())
}
