//! Tests of `serve`, on loopback. `page.test.js` tests the preview page in a browser.
#![cfg(unix)]

mod access;
#[path = "../common/mod.rs"]
mod common;
mod limits;
mod results;
mod support;
