//! The `Host`, `Origin` and token checks.

use crate::support::*;

const TOKEN: &str = "0123456789abcdef";

#[test]
fn foreign_host_or_origin_is_rejected() {
    let (server, photo) = (TestServer::start(""), generate_png(0));
    let cases: &[(&[&str], u16)] = &[
        (&["Host: localhost:9000"], 200),
        (&["Host: LOCALHOST"], 200),
        (&["Host: [::1]:9000", "Origin: http://[::1]:9000"], 200),
        (&["Host: photos.example"], 403),
        (&["Host: localhost.example"], 403),
        (&["Host: 127.0.0.1.example"], 403),
        (&["Host: 192.0.2.1"], 403),
        (&["Host: photos.example", "Origin: http://photos.example"], 403),
        (&["Host: localhost:9000", "Origin: http://localhost:9001"], 403),
        (&["Origin: https://photos.example"], 403),
        (&["Origin: null"], 403),
        (&["Host: "], 400),
        (&["Host: photos.example@localhost"], 400),
        (&["Host: localhost", "Host: photos.example"], 400),
    ];
    for (headers, expected_status) in cases {
        for (request_line, body) in [("POST /dehaze", &photo[..]), ("GET /", &[])] {
            assert_eq!(server.send_request(request_line, headers, body).status, *expected_status, "{headers:?}");
        }
    }
}

#[test]
fn other_address_or_host_name_requires_token() {
    let directory = TestDirectory::new();
    for arguments in ["--listen 0.0.0.0:0", "--listen [::]:0", "--listen 0 --allow-host photos.example"] {
        directory.run_expecting(2, &format!("serve {arguments}")).assert_contains("--token-file");
    }
    directory.write("token", "short\n");
    directory.run_expecting(1, "serve --listen 0 --token-file token").assert_contains("16 or more");
    directory.run_expecting(2, "serve --listen 0 --allow-host photos.example:80").assert_contains("without a scheme");
}

#[test]
fn token_protects_everything_but_page_and_health() {
    let directory = TestDirectory::new();
    directory.write("token", format!("\u{feff}{TOKEN}\r\n"));
    let server = TestServer::start_in(directory, "--token-file token --allow-host photos.example");
    let (photo, authorization) = (generate_png(0), format!("Authorization: Bearer {TOKEN}"));
    for (request_line, body) in [("POST /dehaze", &photo[..]), ("POST /preview", &photo), ("GET /metrics", &[])] {
        let response = server.send_request(request_line, &[], body).assert_error(401, "Bearer TOKEN");
        assert_eq!(response.headers["www-authenticate"], "Bearer");
        for header in [&authorization[..authorization.len() - 1], &format!("{authorization}0")] {
            server.send_request(request_line, &[header], body).assert_error(401, "incorrect");
        }
        server.send_request(request_line, &[&authorization], body).assert_ok();
    }
    server.get("/").assert_ok();
    for (host, expected_status) in [("Host: photos.example", 200), ("Host: 192.0.2.1", 200), ("Host: example", 403)] {
        assert_eq!(server.send_request("GET /health", &[host], &[]).status, expected_status, "{host}");
    }
}

#[test]
fn address_in_use_is_reported() {
    let server = TestServer::start("");
    let arguments = format!("serve --listen {}", server.address);
    server.directory.run_expecting(1, &arguments).assert_contains("cannot listen on 127.0.0.1");
}
