//! The content of replies.

use std::io::Write;

use image::{DynamicImage, ImageFormat, RgbImage, Rgba, RgbaImage, imageops};
use serde_json::{Value, json};
use tnet_engine::media::resize_area;
use tnet_engine::random::Random;

use crate::support::*;

#[test]
fn reply_equals_output_of_infer() {
    let server = TestServer::start("");
    let image = generate_image(160, 120, 0);
    let mut jpeg = encode_image(image.clone(), ImageFormat::Jpeg);
    jpeg.splice(2..2, *b"\xff\xfe\0\x0bA comment");
    let tiff = encode_image(DynamicImage::from(image).into_rgb16(), ImageFormat::Tiff);
    let cases = [
        (&jpeg, "", "", "image/jpeg"),
        (&jpeg, "strength=0.4&quality=70", "--strength 0.4 --quality 70", "image/jpeg"),
        (&jpeg, "format=png&working_size=48", "--format png --working-size 48", "image/png"),
        (&jpeg, "full-resolution&format=webp", "--full-resolution --format webp", "image/webp"),
        (&jpeg, "keep_brightness=true&format=bmp", "--keep-brightness --format bmp", "image/bmp"),
        (&tiff, "strength=2&full_resolution=false", "--strength 2", "image/tiff"),
    ];
    for (photo, query, arguments, content_type) in cases {
        let response = server.post(&format!("/dehaze?{query}"), photo).assert_ok();
        assert_eq!(response.headers["content-type"], content_type, "{query}");
        assert!(response.body == server.run_infer(arguments, photo), "{query}");
    }
    server.run_infer("--compare stages.png --haze-map map.png", &jpeg);
    for (query, name) in [("compare", "stages.png"), ("haze_map", "map.png")] {
        let response = server.post(&format!("/dehaze?{query}"), &jpeg).assert_ok();
        assert!(response.body == server.directory.read(name), "{query}");
    }
}

#[test]
fn concurrent_clients_each_get_their_own_result() {
    let server = TestServer::start("");
    let send_photo = |seed: u64| {
        server.post(&format!("/dehaze?strength={}", 0.5 + seed as f32 / 64.0), &generate_png(seed)).assert_ok().body
    };
    let expected: Vec<_> = (0..64).map(send_photo).collect();
    std::thread::scope(|scope| {
        for (seed, expected) in (0..).zip(&expected) {
            scope.spawn(move || assert!(send_photo(seed) == *expected, "photo {seed}"));
        }
    });
}

#[test]
fn chunked_upload_of_any_chunk_sizes_gives_same_result() {
    // The body exceeds both one internal chunk and the upload budget of this memory limit.
    let server = TestServer::start("--threads 2 --memory 120MB");
    let photo = encode_image(generate_image(2000, 1500, 0), ImageFormat::Bmp);
    let mut stream = server.send_head("POST /dehaze", &["Transfer-Encoding: chunked"]);
    let (mut random, mut remaining) = (Random::new(&[21]), &photo[..]);
    while let limit = 1 << random.sample_index(20)
        && let Some(chunk) = remaining.split_off(..remaining.len().min(1 + random.sample_index(limit)))
        && !chunk.is_empty()
    {
        stream.write_all(&[format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat()).unwrap();
    }
    stream.write_all(b"0\r\n\r\n").unwrap();
    assert!(Response::read(&stream).assert_ok().body == server.run_infer("--threads 2", &photo));
}

#[test]
fn name_sets_only_the_download_name() {
    let server = TestServer::start("");
    let cases = [
        ("", r#"filename="photo.dehazed.png""#),
        ("name=IMG_1.PNG", r#"filename="IMG_1.dehazed.PNG""#),
        ("name=a.b.png&format=jpg", r#"filename="a.b.dehazed.jpg""#),
        ("name=../in/a.png", r#"filename="a.dehazed.png""#),
        ("name=..", r#"filename="photo.dehazed.png""#),
        ("name=%C3%A9%22%0D%0A", r#"filename="%C3%A9%22.dehazed.png"; filename*=UTF-8''%C3%A9%22.dehazed.png"#),
        ("name=a.png&haze_map", r#"filename="a.haze.png""#),
    ];
    for (query, expected) in cases {
        let response = server.post(&format!("/dehaze?{query}"), &generate_png(0)).assert_ok();
        assert_eq!(response.headers["content-disposition"], format!("attachment; {expected}"));
    }
    assert_eq!(server.directory.list_files(""), [""; 0]);
}

#[test]
fn warnings_are_in_a_header() {
    let photo = encode_image(DynamicImage::from(generate_image(40, 30, 0)).into_rgb16(), ImageFormat::Png);
    let response = TestServer::start("").post("/dehaze?format=jpg", &photo).assert_ok();
    assert_eq!(response.headers["tnet-warnings"], r#"["JPEG cannot store 16 bits per sample, so the output has 8"]"#);
}

#[test]
fn preview_has_regions_of_input_and_of_saved_result() {
    let (server, input) = (TestServer::start(""), generate_image(150, 110, 0));
    let photo = encode_image(input.clone(), ImageFormat::Png);
    let result = server.post("/dehaze?strength=1.5", &photo).assert_ok().body;
    let result = image::load_from_memory(&result).unwrap().into_rgb8();
    let mut random = Random::new(&[21]);
    for _ in 0..12 {
        let mut sample_below = |limit: u32| random.sample_index(limit as usize) as u32;
        let (x, y, max_size) = (sample_below(150), sample_below(110), 1 + sample_below(120));
        let (width, height) = (1 + sample_below(150 - x), 1 + sample_below(110 - y));
        let target = format!("/preview?strength=1.5&region={x},{y},{width},{height}&size={max_size},{max_size}");
        let response = server.post(&target, &photo).assert_ok();
        let layout: Value = serde_json::from_str(&response.headers["tnet-preview"]).unwrap();
        let size: [u32; 2] = serde_json::from_value(layout["size"].clone()).unwrap();
        assert_eq!(layout["photo_size"], json!([150, 110]));
        assert_eq!(size[0].max(size[1]), width.max(height).min(max_size), "{target}");
        let render = |image: &RgbImage| {
            resize_area(&imageops::crop_imm(image, x, y, width, height).to_image(), size[0], size[1]).into_raw()
        };
        let expected = [render(&input), render(&result)].concat();
        assert_eq!(response.body.len(), expected.len(), "{target}");
        // The two resizers order their float operations differently, so a mean can round either way.
        let tolerance = u8::from(size != [width, height]);
        assert!(
            response.body.iter().zip(expected).all(|(actual, expected)| actual.abs_diff(expected) <= tolerance),
            "{target}"
        );
    }
}

#[test]
fn preview_composites_transparency_over_white() {
    let image = RgbaImage::from_fn(3, 1, |x, _| Rgba([0, 0, 0, [0, 51, 255][x as usize]]));
    let response = TestServer::start("").post("/preview", &encode_image(image, ImageFormat::Png)).assert_ok();
    assert_eq!(response.body[..9], [255, 255, 255, 204, 204, 204, 0, 0, 0]);
}

#[test]
fn invalid_request_gets_json_error_and_status() {
    let (server, photo) = (TestServer::start(""), generate_png(0));
    let long_photo = encode_image(generate_image(16_400, 1, 0), ImageFormat::Png);
    let cases: &[(&str, &[u8], u16, &str)] = &[
        ("POST /dehaze", b"", 400, "empty"),
        ("POST /dehaze", b"plain text", 415, "this is not a"),
        ("POST /dehaze", b"GIF89a", 415, "GIF"),
        ("POST /dehaze", b"YUV4MPEG2 W2 H2", 415, "video"),
        ("POST /dehaze", &photo[..photo.len() / 2], 422, "truncated"),
        ("POST /dehaze?format=webp", &long_photo, 422, "16383"),
        ("POST /dehaze?strength=5", &photo, 400, "from 0 to 4"),
        ("POST /dehaze?strength=NaN", &photo, 400, "from 0 to 4"),
        ("POST /dehaze?strength=high", &photo, 400, "strength=high"),
        ("POST /dehaze?quality=0", &photo, 400, "from 1 to 100"),
        ("POST /dehaze?format=gif", &photo, 400, "format=gif"),
        ("POST /dehaze?working_size=0", &photo, 400, "working_size=0"),
        ("POST /dehaze?working_size=9&full_resolution", &photo, 400, "cannot be combined"),
        ("POST /dehaze?output=out.png", &photo, 400, "no such parameter"),
        ("POST /dehaze?weights=model.safetensors", &photo, 400, "--weights"),
        ("POST /dehaze?haze_map=map.png", &photo, 400, "true or false"),
        ("POST /dehaze?haze_map&compare", &photo, 400, "one image"),
        ("POST /dehaze?haze_map&format=jpg", &photo, 400, "png or tif"),
        ("POST /preview?region=1,0,40,30", &photo, 400, "40x30"),
        ("POST /preview?region=1,1,0,0", &photo, 400, "non-empty"),
        ("POST /preview?size=9", &photo, 400, "2 comma-separated"),
        ("GET /dehaze", b"", 405, "only POST"),
        ("POST /health", b"", 405, "only GET"),
        ("GET /Cargo.toml", b"", 404, "no such path"),
    ];
    for (request_line, body, status, message) in cases {
        server.send_request(request_line, &[], body).assert_error(*status, message);
    }
    let form_header = "Content-Type: multipart/form-data; boundary=x";
    server.send_request("POST /dehaze", &[form_header], &photo).assert_error(415, "--data-binary");
    assert_eq!(server.directory.list_files(""), [""; 0]);
}

#[test]
fn health_and_metrics_report_state() {
    let server = TestServer::start("");
    let health: Value = serde_json::from_slice(&server.get("/health").assert_ok().body).unwrap();
    assert_eq!(health, json!({ "status": "ok", "version": env!("CARGO_PKG_VERSION"), "device": "cpu" }));
    for photo in [generate_png(0), generate_png(1), b"text".into()] {
        server.post("/dehaze", &photo);
    }
    server.get("/unknown");
    server.wait_for_metric(r#"tnet_requests_total{path="/dehaze",code="200"} 2"#);
    server.wait_for_metric(r#"tnet_requests_total{path="/dehaze",code="415"} 1"#);
    server.wait_for_metric(r#"tnet_requests_total{path="other",code="404"} 1"#);
    server.wait_for_metric(r#"tnet_request_duration_seconds_count{path="/dehaze"} 2"#);
}
