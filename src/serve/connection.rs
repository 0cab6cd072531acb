//! Accepts connections, bounds their number and their idle time, and drains them at shutdown.

use std::convert::Infallible;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::{GracefulShutdown, Watcher};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};

use super::Limits;
use super::reply::Reply;
use super::routes::Router;

const STOP_CHECK_INTERVAL: Duration = Duration::from_millis(50);
/// The connections allowed beyond the queue's length, for health checks, rejections and idle clients.
const SPARE_CONNECTION_COUNT: usize = 512;
/// Also closes an idle keep-alive connection.
const HEADER_TIMEOUT: Duration = Duration::from_secs(30);
/// The time for which the body of a rejected request is read and discarded.
const DISCARD_TIMEOUT: Duration = Duration::from_secs(10);
/// Each connection's read buffer, which also bounds the request's headers.
const MAX_BUFFER_BYTES: usize = 64 << 10;

/// Returns after `stop` is set and every connection has closed.
pub(super) async fn accept_connections(
    listener: std::net::TcpListener,
    router: &'static Router,
    limits: Limits,
    stop: &AtomicBool,
) -> std::io::Result<()> {
    let (listener, connections) = (TcpListener::from_std(listener)?, GracefulShutdown::new());
    while !stop.load(Ordering::Relaxed) {
        if connections.count() >= limits.max_queue_length + SPARE_CONNECTION_COUNT {
            sleep(STOP_CHECK_INTERVAL).await;
            continue;
        }
        match timeout(STOP_CHECK_INTERVAL, listener.accept()).await {
            Ok(Ok((stream, _))) => {
                tokio::spawn(serve_connection(stream, router, limits.timeout, connections.watcher()));
            }
            // Such an error is transient, as when the process has no free file descriptor.
            Ok(Err(_)) => sleep(STOP_CHECK_INTERVAL).await,
            Err(_elapsed) => {}
        }
    }
    drop(listener);
    connections.shutdown().await;
    Ok(())
}

async fn serve_connection(stream: TcpStream, router: &'static Router, send_timeout: Duration, watcher: Watcher) {
    // Without it, the last segment of a reply can wait for a delayed acknowledgement. A failure costs only that.
    stream.set_nodelay(true).ok();
    let (pending_sender, mut pending_replies) = mpsc::unbounded_channel();
    let service = service_fn(move |request: Request<Incoming>| {
        let pending_sender = pending_sender.clone();
        async move {
            let (head, mut body) = request.into_parts();
            let reply = router.handle_request(&head, &mut body).await;
            // Closing a socket with unread data resets it, so a client that is still uploading would miss the reply.
            tokio::spawn(timeout(DISCARD_TIMEOUT, async move { while let Some(Ok(_)) = body.frame().await {} }));
            let (response, sent) = create_response(reply);
            pending_sender.send(sent).ok();
            Ok::<_, Infallible>(response)
        }
    });
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(HEADER_TIMEOUT)
        .max_buf_size(MAX_BUFFER_BYTES)
        // Vectored writes keep the reply's own buffer until it is sent, instead of a copy.
        .writev(true)
        .serve_connection(TokioIo::new(stream), service);
    let task = tokio::spawn(watcher.watch(connection));
    // hyper has no write timeout, and a client that does not read would keep its reply's memory reserved.
    while let Some(sent) = pending_replies.recv().await {
        if timeout(send_timeout, sent).await.is_err() {
            return task.abort();
        }
    }
}

/// Returns the response, and a future that completes when its body has been sent or dropped.
fn create_response(mut reply: Reply) -> (Response<Full<Bytes>>, oneshot::Receiver<Infallible>) {
    struct BodyOwner {
        reply: Reply,
        _sender: oneshot::Sender<Infallible>,
    }

    impl AsRef<[u8]> for BodyOwner {
        fn as_ref(&self) -> &[u8] {
            &self.reply.body
        }
    }

    let (status, headers) = (reply.status, std::mem::take(&mut reply.headers));
    let (_sender, receiver) = oneshot::channel();
    let mut response = Response::new(Full::new(Bytes::from_owner(BodyOwner { reply, _sender })));
    (*response.status_mut(), *response.headers_mut()) = (status, headers);
    (response, receiver)
}
