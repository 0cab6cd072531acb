//! `tnet-engine serve`.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use clap::value_parser;

use super::options::{DeviceArgs, ModelArgs};
use super::output::{self, Logger};
use super::signals::install_stop_handler;
use crate::Result;
use crate::infer::Options;
use crate::serve::{AccessPolicy, Limits, Server};

const EXAMPLES: &str = "\
Examples:
  tnet-engine serve                                 then open http://127.0.0.1:8638/
  curl --fail --data-binary @photo.jpg -o clear.jpg 'localhost:8638/dehaze?strength=0.7'
  tnet-engine serve --listen 0.0.0.0:8638 --token-file token";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A port on loopback, or IP:PORT. Port 0 selects a free one
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:8638", value_parser = parse_address)]
    listen: SocketAddr,
    /// A file with the bearer token that clients must send. Required for any address but loopback
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// A host name by which clients may reach the server, besides localhost. May be repeated; requires a token
    #[arg(long, value_name = "NAME")]
    allow_host: Vec<String>,
    /// The maximum size of an upload, capped at half of --memory
    #[arg(long, value_name = "SIZE", default_value = "1GB")]
    max_body: ByteSize,
    /// The maximum size of a photo
    #[arg(long, value_name = "N", default_value_t = 250, value_parser = value_parser!(u64).range(1..=500))]
    max_megapixels: u64,
    /// The maximum number of photos that are queued or in progress
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = value_parser!(u16).range(1..))]
    max_queue: u16,
    /// The timeout of a request, including its upload and its wait in the queue
    #[arg(long, value_name = "SECONDS", default_value_t = 120, value_parser = value_parser!(u32).range(1..))]
    timeout: u32,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    logger: Logger,
}

fn parse_address(text: &str) -> Result<SocketAddr, &'static str> {
    let loopback_port = text.strip_prefix("localhost:").unwrap_or(text).parse::<u16>();
    let address = loopback_port.map(|port| (Ipv4Addr::LOCALHOST, port).into()).or_else(|_| text.parse());
    address.map_err(|_| "expected PORT or IP:PORT, such as 8638, 0.0.0.0:8638 or [::1]:8638")
}

pub fn run(args: Args) -> Result<()> {
    let policy = AccessPolicy::new(args.listen, args.allow_host, args.token_file.as_deref())?;
    let limits = Limits {
        max_body_bytes: args.max_body.as_u64().min(args.device.host.memory.map_or(u64::MAX, |size| size.as_u64() / 2)),
        max_pixels: args.max_megapixels * 1_000_000,
        max_queue_length: args.max_queue.into(),
        timeout: Duration::from_secs(args.timeout.into()),
    };
    let server = Server::bind(policy, limits)?;
    args.device.host.limit_buffer_retention();
    let dehazer = args.device.open_dehazer(&args.model.load()?, Options::default(), args.logger)?;
    let stop = install_stop_handler()?;
    // A closed standard output must not stop the server.
    output::print_line(format_args!("http://{}/", server.get_address())).ok();
    args.logger.info("open that address in a browser; Ctrl-C stops the server");
    server.run(dehazer, stop)
}
