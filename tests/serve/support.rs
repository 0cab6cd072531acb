//! A server process, and a minimal HTTP client that can also send incomplete requests.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Cursor, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use image::{DynamicImage, ImageFormat, RgbImage};
use serde_json::Value;
use tnet_engine::random::Random;

use crate::common::CommandOutput;
pub use crate::common::TestDirectory;

const TEST_TIMEOUT: Duration = Duration::from_secs(60);

pub struct TestServer {
    pub directory: TestDirectory,
    pub process: Child,
    pub address: String,
}

impl TestServer {
    pub fn start(arguments: &str) -> Self {
        Self::start_in(TestDirectory::new(), arguments)
    }

    /// The server's `TMPDIR` does not exist, so it cannot create a temporary file.
    pub fn start_in(directory: TestDirectory, arguments: &str) -> Self {
        let mut command = directory.create_command(&format!("serve -q --listen 0 --device cpu {arguments}"));
        let mut process = command.env("TMPDIR", directory.path("missing")).stdout(Stdio::piped()).spawn().unwrap();
        let url = BufReader::new(process.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let address = url.trim_start_matches("http://").trim_end_matches('/').to_owned();
        assert!(address.starts_with("127.0.0.1:"), "{url}");
        Self { directory, process, address }
    }

    pub fn connect(&self) -> TcpStream {
        let stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        stream.set_write_timeout(Some(TEST_TIMEOUT)).unwrap();
        stream
    }

    /// Sends a request line such as `GET /`, and `headers`. It adds `Host` unless `headers` has it.
    pub fn send_head(&self, request_line: &str, headers: &[&str]) -> TcpStream {
        let host = format!("Host: {}", self.address);
        let default_host = (!headers.iter().any(|header| header.starts_with("Host:"))).then_some(&*host);
        let lines: Vec<_> = headers.iter().copied().chain(default_host).collect();
        let mut stream = self.connect();
        stream.write_all(format!("{request_line} HTTP/1.1\r\n{}\r\n\r\n", lines.join("\r\n")).as_bytes()).unwrap();
        stream
    }

    /// Starts a `POST /dehaze` whose body the caller writes.
    pub fn start_upload(&self, body_length: usize) -> TcpStream {
        self.send_head("POST /dehaze", &[&format!("Content-Length: {body_length}")])
    }

    /// Writes the whole body before it reads, as most clients do.
    pub fn send_request(&self, request_line: &str, headers: &[&str], body: &[u8]) -> Response {
        let length = format!("Content-Length: {}", body.len());
        let mut stream = self.send_head(request_line, &[headers, &[&length, "Connection: close"]].concat());
        stream.write_all(body).unwrap();
        Response::read(&stream)
    }

    pub fn get(&self, path: &str) -> Response {
        self.send_request(&format!("GET {path}"), &[], &[])
    }

    pub fn post(&self, target: &str, body: &[u8]) -> Response {
        self.send_request(&format!("POST {target}"), &[], body)
    }

    /// Blocks until `/metrics` has the line `expected`.
    #[track_caller]
    pub fn wait_for_metric(&self, expected: &str) {
        let deadline = Instant::now() + TEST_TIMEOUT;
        while let text = String::from_utf8(self.get("/metrics").body).unwrap()
            && !text.lines().any(|line| line == expected)
        {
            assert!(Instant::now() < deadline, "no {expected:?} in:\n{text}");
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    pub fn send_sigterm(&self) {
        // SAFETY: `kill` takes no pointers.
        assert_eq!(unsafe { libc::kill(self.process.id() as libc::pid_t, libc::SIGTERM) }, 0);
    }

    /// Returns the standard output of `infer` for `photo`.
    pub fn run_infer(&self, arguments: &str, photo: &[u8]) -> Vec<u8> {
        let command = self.directory.create_command(&format!("infer - -q --device cpu {arguments}"));
        CommandOutput::capture(command, photo).assert_exit_code(0).stdout
    }
}

impl Drop for TestServer {
    fn drop(&mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
    }
}

pub struct Response {
    pub status: u16,
    pub headers: HashMap<String, String>,
    pub body: Vec<u8>,
}

impl Response {
    pub fn read(stream: &TcpStream) -> Self {
        let mut reader = BufReader::new(stream);
        let mut lines = reader.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty());
        let status = lines.next().expect("a status line").split(' ').nth(1).unwrap().parse().unwrap();
        let parse_header = |line: String| line.split_once(": ").map(|(name, value)| (name.into(), value.into()));
        let headers: HashMap<String, String> = lines.filter_map(parse_header).collect();
        let mut body = vec![0; headers["content-length"].parse().unwrap()];
        reader.read_exact(&mut body).unwrap();
        Self { status, headers, body }
    }

    #[track_caller]
    pub fn assert_ok(self) -> Self {
        assert_eq!(self.status, 200, "{}", String::from_utf8_lossy(&self.body));
        self
    }

    /// Asserts the status, and that the body is a JSON error that contains `expected_message`.
    #[track_caller]
    pub fn assert_error(self, expected_status: u16, expected_message: &str) -> Self {
        assert_eq!(self.headers["content-type"], "application/json", "expected {expected_message:?}");
        let body: Value = serde_json::from_slice(&self.body).unwrap();
        assert_eq!(self.status, expected_status, "{body}");
        assert!(body["error"].as_str().unwrap().contains(expected_message), "no {expected_message:?} in {body}");
        self
    }
}

/// A low-contrast image that differs for each `seed`.
pub fn generate_image(width: u32, height: u32, seed: u64) -> RgbImage {
    let noise = Random::new(&[seed]);
    RgbImage::from_fn(width, height, |x, y| {
        let wave = (9.0 * x as f32 / width as f32 + seed as f32).sin() + (7.0 * y as f32 / height as f32).cos();
        let luma = 165.0 + 20.0 * wave + 8.0 * noise.get_f32_at((y * width + x).into());
        [luma - 6.0, luma, luma + 9.0].map(|sample| sample as u8).into()
    })
}

pub fn encode_image(image: impl Into<DynamicImage>, format: ImageFormat) -> Vec<u8> {
    let mut bytes = Cursor::new(Vec::new());
    image.into().write_to(&mut bytes, format).unwrap();
    bytes.into_inner()
}

pub fn generate_png(seed: u64) -> Vec<u8> {
    encode_image(generate_image(40, 30, seed), ImageFormat::Png)
}
