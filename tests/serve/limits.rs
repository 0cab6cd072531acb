//! The bounds on size, queue length, time and memory, and the drain at shutdown.

use std::io::{Read, Write};

use image::ImageFormat;

use crate::support::*;

#[test]
fn large_body_gets_413() {
    let server = TestServer::start("--max-body 100kB");
    // The reply does not wait for the body, and also reaches a client that first writes all of it.
    Response::read(&server.start_upload(100_001)).assert_error(413, "limit of 100.0 kB");
    server.post("/dehaze", &vec![0; 30 << 20]).assert_error(413, "limit of 100.0 kB");
    let stream = server.send_head("POST /dehaze", &["Content-Length: 100001", "Expect: 100-continue"]);
    Response::read(&stream).assert_error(413, "limit of 100.0 kB");
    let mut stream = server.send_head("POST /dehaze", &["Transfer-Encoding: chunked"]);
    stream.write_all(&[b"20000\r\n", &[0; 0x20000][..]].concat()).unwrap();
    Response::read(&stream).assert_error(413, "limit of 100.0 kB");
    server.post("/dehaze", &[0; 100_000]).assert_error(415, "this is not a");
}

#[test]
fn large_photo_gets_413() {
    let server = TestServer::start("--max-megapixels 1 --memory 200MB");
    let image = generate_image(1001, 1000, 0);
    for format in [ImageFormat::Jpeg, ImageFormat::Png, ImageFormat::Tiff, ImageFormat::WebP, ImageFormat::Bmp] {
        server.post("/dehaze", &encode_image(image.clone(), format)).assert_error(413, "1001x1000");
    }
    // The header alone decides, also beyond the library's own limit.
    let mut header = encode_image(generate_image(4, 4, 0), ImageFormat::Bmp);
    header[18..26].copy_from_slice(&[60_000u32.to_le_bytes(); 2].concat());
    server.post("/dehaze", &header).assert_error(413, "60000x60000");
    let photo = encode_image(generate_image(1000, 1000, 0), ImageFormat::Bmp);
    server.post("/dehaze?full_resolution", &photo).assert_error(413, "memory");
    server.post("/dehaze", &photo).assert_ok();
}

#[test]
fn full_queue_gets_503_until_a_client_leaves() {
    let (server, photo) = (TestServer::start("--max-queue 2"), generate_png(0));
    let [first, _second] = [(); 2].map(|()| server.start_upload(1000));
    server.wait_for_metric("tnet_queue_length 2");
    let response = server.post("/dehaze", &photo).assert_error(503, "queue is full");
    assert_eq!(response.headers["retry-after"], "1");
    server.get("/health").assert_ok();
    drop(first);
    server.wait_for_metric("tnet_queue_length 1");
    server.post("/dehaze", &photo).assert_ok();
}

#[test]
fn stalled_uploads_do_not_occupy_workers() {
    let server = TestServer::start("--threads 1");
    let _uploads = [(); 8].map(|()| server.start_upload(1_000_000));
    server.wait_for_metric("tnet_queue_length 8");
    server.post("/dehaze", &generate_png(0)).assert_ok();
    server.wait_for_metric("tnet_queue_length 8");
}

#[test]
fn stalled_upload_gets_408() {
    let server = TestServer::start("--timeout 1");
    Response::read(&server.start_upload(1000)).assert_error(408, "timed out");
    server.wait_for_metric("tnet_queue_length 0");
}

#[test]
fn slow_job_gets_503_and_does_not_delay_shutdown() {
    // This is over 4 TFLOP, on one thread.
    let mut server = TestServer::start("--timeout 1 --threads 1 --stages 16");
    let photo = encode_image(image::RgbImage::from_pixel(800, 800, [150, 160, 170].into()), ImageFormat::Png);
    server.post("/dehaze?full_resolution", &photo).assert_error(503, "--timeout");
    server.wait_for_metric("tnet_queue_length 1");
    server.send_sigterm();
    assert_eq!(server.process.wait().unwrap().code(), Some(0));
}

#[test]
fn unread_reply_delays_other_photos_only_until_timeout() {
    // Each photo needs most of the memory limit, and its reply exceeds the socket buffers.
    let server = TestServer::start("--timeout 3 --threads 2 --memory 175MB");
    let photo = encode_image(generate_image(3000, 2500, 0), ImageFormat::Bmp);
    let mut stalled = server.start_upload(photo.len());
    stalled.write_all(&photo).unwrap();
    server.wait_for_metric(r#"tnet_requests_total{path="/dehaze",code="200"} 1"#);
    assert!((0..3).any(|_| server.post("/dehaze", &photo).status == 200));
    let mut received = Vec::new();
    stalled.read_to_end(&mut received).ok();
    assert!(received.len() < photo.len());
}

#[test]
fn sigterm_completes_requests_in_progress() {
    let (mut server, photo) = (TestServer::start(""), generate_png(0));
    let expected = server.post("/dehaze", &photo).assert_ok().body;
    let (mut idle, mut upload) = (server.connect(), server.start_upload(photo.len()));
    server.wait_for_metric("tnet_queue_length 1");
    server.send_sigterm();
    assert_eq!(idle.read(&mut [0]).unwrap(), 0, "the drain closes idle connections");
    upload.write_all(&photo).unwrap();
    assert!(Response::read(&upload).assert_ok().body == expected);
    assert_eq!(server.process.wait().unwrap().code(), Some(0));
}

#[cfg(target_os = "linux")]
#[test]
fn peak_memory_with_many_clients_is_within_limit() {
    const LIMIT_BYTES: u64 = 120_000_000;
    let server = TestServer::start(&format!("--threads 4 --memory {LIMIT_BYTES}"));
    // The uploads total 184 MB, and the model leaves memory for fewer photos than there are workers.
    let photo = encode_image(generate_image(1600, 1200, 0), ImageFormat::Bmp);
    std::thread::scope(|scope| {
        for target in ["/dehaze", "/preview"].repeat(16) {
            scope.spawn(|| _ = server.post(target, &photo).assert_ok());
        }
    });
    let peak_bytes = crate::common::read_peak_memory(server.process.id()).unwrap();
    assert!(peak_bytes <= LIMIT_BYTES, "{peak_bytes} bytes");
}

#[cfg(target_os = "linux")]
#[test]
fn photo_that_would_exceed_memory_limit_gets_413() {
    const LIMIT_BYTES: u64 = 90_000_000;
    let server = TestServer::start(&format!("--threads 2 --memory {LIMIT_BYTES}"));
    let [small, large] = [[1000, 750], [3000, 2000]].map(|[width, height]| {
        encode_image(image::RgbImage::from_fn(width, height, |x, y| [x as u8, y as u8, 170].into()), ImageFormat::Jpeg)
    });
    for target in ["/dehaze?format=bmp", "/dehaze?haze_map", "/dehaze?compare"] {
        server.post(target, &large).assert_error(413, "memory");
        server.post(target, &small).assert_ok();
    }
    let peak_bytes = crate::common::read_peak_memory(server.process.id()).unwrap();
    assert!(peak_bytes <= LIMIT_BYTES, "{peak_bytes} bytes");
}
