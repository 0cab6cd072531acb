//! Maps each request to its endpoint.

use std::time::Instant;

use hyper::body::Incoming;
use hyper::http::request::Parts;
use hyper::{Method, StatusCode, header};
use serde_json::json;

use super::metrics::Metrics;
use super::parameters::Parameters;
use super::queue::JobQueue;
use super::reply::{HttpError, Reply};
use super::{AccessPolicy, Limits};
use crate::infer::Dehazer;

#[derive(Clone, Copy)]
enum Endpoint {
    Asset { content_type: &'static str, text: &'static str },
    Health,
    Metrics,
    Dehaze,
    Preview,
}

const JAVASCRIPT: &str = "text/javascript; charset=utf-8";
const ENDPOINTS: &[(&str, Endpoint)] = &[
    ("/dehaze", Endpoint::Dehaze),
    ("/preview", Endpoint::Preview),
    ("/health", Endpoint::Health),
    ("/metrics", Endpoint::Metrics),
    ("/", Endpoint::Asset { content_type: "text/html; charset=utf-8", text: include_str!("page/index.html") }),
    ("/style.css", Endpoint::Asset { content_type: "text/css; charset=utf-8", text: include_str!("page/style.css") }),
    ("/icon.svg", Endpoint::Asset { content_type: "image/svg+xml", text: include_str!("page/icon.svg") }),
    ("/main.js", Endpoint::Asset { content_type: JAVASCRIPT, text: include_str!("page/main.js") }),
    ("/client.js", Endpoint::Asset { content_type: JAVASCRIPT, text: include_str!("page/client.js") }),
    ("/layer.js", Endpoint::Asset { content_type: JAVASCRIPT, text: include_str!("page/layer.js") }),
    ("/viewer.js", Endpoint::Asset { content_type: JAVASCRIPT, text: include_str!("page/viewer.js") }),
];

pub(super) struct Router {
    dehazer: &'static Dehazer,
    policy: AccessPolicy,
    queue: JobQueue,
    metrics: Metrics,
}

impl Router {
    pub fn new(dehazer: &'static Dehazer, policy: AccessPolicy, limits: Limits) -> Self {
        Self { dehazer, policy, queue: JobQueue::new(dehazer, limits), metrics: Metrics::new() }
    }

    pub async fn handle_request(&'static self, head: &Parts, body: &mut Incoming) -> Reply {
        let start_time = Instant::now();
        let route = ENDPOINTS.iter().copied().find(|(path, _)| *path == head.uri.path());
        let result = self.call_endpoint(route.map(|(_, endpoint)| endpoint), head, body).await;
        let reply = result.unwrap_or_else(HttpError::into_reply);
        // Unknown paths share one label, which bounds the number of series.
        self.metrics.record_request(route.map_or("other", |(path, _)| path), reply.status, start_time.elapsed());
        reply
    }

    async fn call_endpoint(
        &'static self,
        endpoint: Option<Endpoint>,
        head: &Parts,
        body: &mut Incoming,
    ) -> Result<Reply, HttpError> {
        self.policy.check_host_and_origin(&head.headers)?;
        let Some(endpoint) = endpoint else {
            let message = "there is no such path; expected /, /dehaze, /health or /metrics";
            return Err(HttpError::new(StatusCode::NOT_FOUND, message));
        };
        let (is_method_allowed, allowed_methods) = match endpoint {
            Endpoint::Dehaze | Endpoint::Preview => (head.method == Method::POST, "POST"),
            _ => (head.method == Method::GET || head.method == Method::HEAD, "GET, HEAD"),
        };
        if !is_method_allowed {
            let message = format!("{} accepts only {allowed_methods}", head.uri.path());
            let reply = HttpError::new(StatusCode::METHOD_NOT_ALLOWED, message).into_reply();
            return Ok(reply.with_header(header::ALLOW, allowed_methods));
        }
        if !matches!(endpoint, Endpoint::Asset { .. } | Endpoint::Health) {
            self.policy.check_token(&head.headers)?;
        }
        match endpoint {
            Endpoint::Asset { content_type, text } => Ok(Reply::new(content_type, text.as_bytes())),
            Endpoint::Health => {
                let (version, device) = (env!("CARGO_PKG_VERSION"), self.dehazer.device().name());
                Ok(Reply::from_json(&json!({ "status": "ok", "version": version, "device": device })))
            }
            Endpoint::Metrics => Ok(self.metrics.create_reply(self.queue.get_length())),
            Endpoint::Dehaze | Endpoint::Preview => {
                let query = head.uri.query().unwrap_or_default();
                let parameters = Parameters::parse(query, matches!(endpoint, Endpoint::Preview))?;
                if head.headers.get(header::CONTENT_TYPE).is_some_and(|value| value.as_ref().starts_with(b"multipart/"))
                {
                    let message = "send the photo itself as the body, not a form: `curl --data-binary @photo.jpg`";
                    return Err(HttpError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, message));
                }
                self.queue.run_job(parameters, body).await
            }
        }
    }
}
