//! The HTTP server of `tnet-engine serve`. One thread does all network I/O, and a pool of workers processes the photos.

mod access;
mod connection;
mod metrics;
mod parameters;
mod processor;
mod queue;
mod reply;
mod routes;
mod upload;

use std::net::{SocketAddr, TcpListener};
use std::sync::atomic::AtomicBool;
use std::time::Duration;

pub use self::access::AccessPolicy;
use self::routes::Router;
use crate::infer::Dehazer;
use crate::{Error, Result};

/// The bounds on what clients may request.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub max_body_bytes: u64,
    pub max_pixels: u64,
    /// The maximum number of photos that are waiting, uploading or being processed.
    pub max_queue_length: usize,
    /// Applies to a request until its reply is ready, and again to sending the reply.
    pub timeout: Duration,
}

pub struct Server {
    listener: TcpListener,
    /// Has the assigned port, if port 0 was requested.
    address: SocketAddr,
    policy: AccessPolicy,
    limits: Limits,
}

impl Server {
    /// Listens on the address of `policy`. Connections wait in the backlog until [`Server::run`].
    pub fn bind(policy: AccessPolicy, limits: Limits) -> Result<Self> {
        let bind = || {
            let listener = TcpListener::bind(policy.get_address())?;
            listener.set_nonblocking(true)?;
            std::io::Result::Ok((listener.local_addr()?, listener))
        };
        let (address, listener) =
            bind().map_err(|cause| Error::Failed(format!("cannot listen on {}: {cause}", policy.get_address())))?;
        Ok(Self { listener, address, policy, limits })
    }

    pub fn get_address(&self) -> SocketAddr {
        self.address
    }

    /// Serves requests until `stop` is set, and then completes those that it has received.
    ///
    /// `dehazer` is leaked, since a job that has exceeded its timeout may still be running when this returns.
    pub fn run(self, dehazer: Dehazer, stop: &AtomicBool) -> Result<()> {
        let create_error = |cause: std::io::Error| Error::Failed(format!("cannot start the server: {cause}"));
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(dehazer.count_workers())
            .build()
            .map_err(create_error)?;
        let router = Box::leak(Box::new(Router::new(Box::leak(Box::new(dehazer)), self.policy, self.limits)));
        let result = runtime.block_on(connection::accept_connections(self.listener, router, self.limits, stop));
        runtime.shutdown_background();
        result.map_err(create_error)
    }
}
