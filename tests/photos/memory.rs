//! Tests of the peak memory of `infer`.
#![cfg(target_os = "linux")]

use image::ImageFormat;

use crate::common::read_peak_memory;
use crate::support::*;

fn measure_peak_memory(directory: &TestDirectory, arguments: &str) -> u64 {
    let mut child = directory.create_infer_command(arguments).spawn().unwrap();
    let mut peak_bytes = 0;
    while child.try_wait().unwrap().is_none() {
        peak_bytes = read_peak_memory(child.id()).unwrap_or(peak_bytes);
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
    assert!(child.wait().unwrap().success());
    peak_bytes
}

#[test]
fn tiff_encoder_holds_one_copy_of_compressed_data() {
    const SIZE: [u32; 2] = [3000, 2000];
    let directory = TestDirectory::with_weights();
    let mut random = tnet_engine::random::Random::new(&[1]);
    let noise = image::ImageBuffer::from_fn(SIZE[0], SIZE[1], |_, _| {
        image::Rgb([(); 3].map(|()| random.sample_index(1 << 16) as u16))
    });
    directory.write_png("in.png", noise);
    // Decoding holds the pixels and a file of the same size, which is the peak for a small output.
    let [baseline_bytes, peak_bytes] = ["jpg", "tif"]
        .map(|extension| measure_peak_memory(&directory, &format!("in.png -o out.{extension} -q --threads 2")));
    let pixel_bytes = 6 * u64::from(SIZE[0] * SIZE[1]);
    assert!(peak_bytes < baseline_bytes + pixel_bytes * 3 / 4, "{peak_bytes} bytes, against {baseline_bytes}");
}

#[test]
fn peak_memory_with_16_threads_is_within_limit() {
    const LIMIT_BYTES: u64 = 120_000_000;
    let directory = TestDirectory::with_weights();
    let photo = encode(generate_scene(2000, 1500), ImageFormat::Jpeg);
    (0..20).for_each(|index| directory.write(format!("in/{index}.jpg"), &photo));
    let peak_bytes = measure_peak_memory(&directory, &format!("in -q --threads 16 --memory {LIMIT_BYTES}"));
    assert!((1..=LIMIT_BYTES).contains(&peak_bytes), "{peak_bytes} bytes");
}
