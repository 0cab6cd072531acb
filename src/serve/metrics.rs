//! The Prometheus metrics.

use std::time::Duration;

use hyper::StatusCode;
use prometheus_client::encoding::text;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use super::reply::Reply;

const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const BUCKET_SECONDS: [f64; 12] = [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0];

pub(super) struct Metrics {
    registry: Registry,
    request_counts: Family<[(&'static str, String); 2], Counter>,
    durations: Family<[(&'static str, &'static str); 1], Histogram>,
    queue_length: Gauge,
}

impl Metrics {
    pub fn new() -> Self {
        let (request_counts, queue_length) = (Family::default(), Gauge::default());
        let durations = Family::new_with_constructor((|| Histogram::new(BUCKET_SECONDS)) as fn() -> Histogram);
        let mut registry = Registry::with_prefix("tnet");
        registry.register("requests", "Replies, by path and status code", request_counts.clone());
        registry.register("request_duration_seconds", "Time from a request to its successful reply", durations.clone());
        registry.register("queue_length", "Photos that are waiting, uploading or in progress", queue_length.clone());
        Self { registry, request_counts, durations, queue_length }
    }

    pub fn record_request(&self, path: &'static str, status: StatusCode, duration: Duration) {
        self.request_counts.get_or_create(&[("path", path.into()), ("code", status.as_str().into())]).inc();
        if status.is_success() {
            self.durations.get_or_create(&[("path", path)]).observe(duration.as_secs_f64());
        }
    }

    pub fn create_reply(&self, queue_length: usize) -> Reply {
        self.queue_length.set(queue_length as i64);
        let mut body = String::new();
        text::encode(&mut body, &self.registry).expect("writing to a string succeeds");
        Reply::new(CONTENT_TYPE, body.into_bytes())
    }
}
