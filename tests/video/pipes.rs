//! Tests of `tnet-engine infer` on video streams: formats, delay, back-pressure and the ends of a stream.

use std::io::{Read, Write};
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use tnet_engine::infer::Options;
use tnet_engine::infer::video::ClipOptions;

use crate::common::CommandOutput;
use crate::support::*;

const HAZY_SCENE: &str =
    "-f lavfi -i color=s=64x48:r=25:d=0.6,format=gbrp,geq=r=150+60*sin(X/19+N/9):g=160+50*sin(Y/15):b=170";
/// Only a hang reaches it.
const TIMEOUT: Duration = Duration::from_secs(60);
/// A frame of this stream exceeds the capacity of a pipe.
const LARGE_HEADER: &[u8] = b"YUV4MPEG2 W1280 H720 F30:1 C420\n";

fn create_large_frame() -> Vec<u8> {
    [&b"FRAME\n"[..], &vec![128; 1280 * 720 * 3 / 2]].concat()
}

fn create_directory() -> TestDirectory {
    let directory = TestDirectory::new();
    create_default_model().save(&directory.path("model.safetensors")).unwrap();
    directory
}

fn create_infer_command(directory: &TestDirectory, arguments: &str) -> Command {
    directory.create_command(&format!("infer --quiet --device cpu --weights model.safetensors {arguments}"))
}

fn run_infer(directory: &TestDirectory, arguments: &str, stdin: &[u8]) -> CommandOutput {
    CommandOutput::capture(create_infer_command(directory, arguments), stdin)
}

fn run_without_ffmpeg(directory: &TestDirectory, arguments: &str, stdin: &[u8]) -> CommandOutput {
    let mut command = create_infer_command(directory, arguments);
    command.env("PATH", directory.root());
    CommandOutput::capture(command, stdin)
}

fn spawn_infer(directory: &TestDirectory) -> (Child, ChildStdin) {
    let mut command = create_infer_command(directory, "- -o -");
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let stdin = child.stdin.take().unwrap();
    (child, stdin)
}

/// Runs `work` on a thread, so that the caller can wait for it with a timeout.
fn run_in_background<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Receiver<T> {
    let (sender, receiver) = channel();
    std::thread::spawn(move || sender.send(work()));
    receiver
}

#[test]
fn y4m_keeps_header_and_layout_without_ffmpeg() {
    let directory = create_directory();
    for format in ["yuv420p", "yuvj420p", "yuv411p", "yuv422p10le", "yuv444p16le", "yuva444p", "gray", "gray12le"] {
        directory.run_ffmpeg(&format!("{HAZY_SCENE} -vf scale=64:47 -pix_fmt {format} -strict -1 in.y4m"));
        let input = directory.read("in.y4m");
        assert_eq!(run_without_ffmpeg(&directory, "- --strength 0", &input).assert_exit_code(0).stdout, input);
        let output = run_without_ffmpeg(&directory, "-", &input).assert_exit_code(0).stdout;
        let [input_header, output_header] = [&input, &output].map(|bytes| bytes.split(|&byte| byte == b'\n').next());
        assert_eq!((output.len(), output_header), (input.len(), input_header), "{format}");
        directory.write("out.y4m", output);
        let error = compute_displayed_error(&directory, "in.y4m", "out.y4m");
        assert!(error < 2.0, "{format}: off by {error}");
    }
}

#[test]
fn stream_equals_file_when_network_runs_on_every_frame() {
    let (directory, model) = (TestDirectory::new(), create_linear_model(1.0, 0.0, 1.0));
    model.save(&directory.path("model.safetensors")).unwrap();
    directory.run_ffmpeg(&format!("{HAZY_SCENE} -pix_fmt yuv420p in.y4m"));
    let options = ClipOptions { every_frame: true, ..create_lossless_options() };
    directory.dehaze(&create_dehazer(&model, Options::default()), "in.y4m", "file.mkv", &options).unwrap();
    run_infer(&directory, "- -o stream.y4m --every-frame", &directory.read("in.y4m")).assert_exit_code(0);
    assert!(directory.decode_samples("stream.y4m", "yuv420p") == directory.decode_samples("file.mkv", "yuv420p"));
}

#[test]
fn later_frames_do_not_affect_earlier_output() {
    let directory = TestDirectory::new();
    create_linear_model(1.0, 0.0, 1.0).save(&directory.path("model.safetensors")).unwrap();
    let [short, long] = [6, 15].map(|frame_count| {
        let input =
            directory.run_ffmpeg(&format!("{HAZY_SCENE} -frames {frame_count} -pix_fmt yuv420p -f yuv4mpegpipe -"));
        run_infer(&directory, "-", &input).assert_exit_code(0).stdout
    });
    assert!(long.len() > short.len() && long.starts_with(&short));
}

#[test]
fn mjpeg_keeps_its_framing_without_ffmpeg() {
    let directory = create_directory();
    for muxer in ["mjpeg", "mpjpeg"] {
        let input = directory.run_ffmpeg(&format!("{HAZY_SCENE} -q:v 1 -pix_fmt yuvj422p -f {muxer} -"));
        let output = run_without_ffmpeg(&directory, "-", &input).assert_exit_code(0).stdout;
        assert_eq!(output[..2], input[..2], "{muxer}");
        for (name, bytes) in [("in", input), ("out", output)] {
            directory.write(name, bytes);
            directory.run_ffmpeg(&format!("-f {muxer} -i {name} -c copy {name}.avi"));
        }
        let error = compute_displayed_error(&directory, "in.avi", "out.avi");
        assert!(error < 3.0, "{muxer}: off by {error}");
    }
}

#[test]
fn mjpeg_frame_size_may_change() {
    let directory = create_directory();
    let encode = |size| directory.run_ffmpeg(&format!("{HAZY_SCENE} -frames 2 -s {size} -f mjpeg -"));
    run_infer(&directory, "- -o out.mjpeg", &[encode("64x48"), encode("31x70")].concat()).assert_exit_code(0);
    assert_eq!(directory.probe_csv("out.mjpeg", "frame=width,height"), "64,48\n64,48\n31,70\n31,70");
}

#[test]
fn container_stream_keeps_format_frames_and_audio() {
    let directory = create_directory();
    let cases = [
        ("ts", "-c:v libx264 -c:a aac"),
        ("mkv", "-c:v libx264 -c:a flac"),
        ("webm", "-c:a libopus"),
        ("flv", "-c:v libx264 -c:a aac"),
        ("mp4", "-movflags frag_keyframe+delay_moov"),
        ("nut", "-c:v ffv1 -c:a pcm_s16le"),
        ("h264", "-an"),
    ];
    for (extension, options) in cases {
        let (input, output) = (format!("in.{extension}"), format!("out.{extension}"));
        directory.run_ffmpeg(&format!("{HAZY_SCENE} -f lavfi -i sine=d=0.6 -pix_fmt yuv420p {options} {input}"));
        let result = run_infer(&directory, "-", &directory.read(&input)).assert_exit_code(0);
        assert_eq!(result.stderr, "", "{extension}");
        directory.write(&output, result.stdout);
        assert_eq!(
            directory.probe_csv(&output, "format=format_name"),
            directory.probe_csv(&input, "format=format_name")
        );
        let error = compute_displayed_error(&directory, &input, &output);
        assert!(error < 4.0, "{extension}: off by {error}");
        if extension != "h264" {
            let [before, after] = [&input, &output].map(|name| {
                let audio = directory.run_ffmpeg(&format!("-i {name} -map 0:a -c copy -f data -"));
                (audio, directory.probe_timestamps(name, "v")[0] - directory.probe_timestamps(name, "a")[0])
            });
            assert!(before.0 == after.0, "{extension}: the audio differs");
            assert!((before.1 - after.1).abs() < 0.01, "{extension}: the offset {} became {}", before.1, after.1);
        }
    }
}

#[test]
fn audio_that_starts_late_is_kept() {
    let directory = create_directory();
    let sources = "-f lavfi -i testsrc2=s=64x48:r=25:d=3 -itsoffset 2.5 -f lavfi -i sine=d=0.5";
    for muxer in ["mpeg", "mpegts", "flv"] {
        let input = directory.run_ffmpeg(&format!("{sources} -f {muxer} -"));
        directory.write("out", run_infer(&directory, "-", &input).assert_exit_code(0).stdout);
        let [video_start, audio_start] = ["v", "a"].map(|stream| directory.probe_timestamps("out", stream)[0]);
        assert!((audio_start - video_start - 2.5).abs() < 0.1, "{muxer}: {video_start} and {audio_start}");
    }
}

#[test]
fn transport_stream_may_start_within_packet_long_before_key_frame() {
    let directory = create_directory();
    let stream = directory.run_ffmpeg("-f lavfi -i testsrc2=s=64x48:r=10:d=5 -c:v libx264 -g 40 -bf 0 -f mpegts -");
    run_infer(&directory, "- -o out.ts", &stream[(stream.len() / 4) | 1..]).assert_exit(0, "may be corrupt");
    assert_eq!(directory.probe_timestamps("out.ts", "v").len(), 10);
}

#[test]
fn stream_is_converted_to_container_of_output_name() {
    let directory = create_directory();
    directory.run_ffmpeg(&format!("{HAZY_SCENE} -pix_fmt yuv420p in.y4m"));
    let input = directory.read("in.y4m");
    run_infer(&directory, "- -o out.mp4", &input).assert_exit_code(0);
    assert!(compute_displayed_error(&directory, "in.y4m", "out.mp4") < 4.0);
    run_infer(&directory, "- -o out.mp4", &input).assert_exit(1, "--overwrite");
    for arguments in ["- -o out.png", "- -o out.mjpeg", "- --compare out.png", "- --format png"] {
        run_infer(&directory, arguments, &input).assert_exit(2, "stream");
    }
    assert_eq!(directory.list_files(""), ["in.y4m", "model.safetensors", "out.mp4"]);
}

#[test]
fn each_frame_is_written_before_next_one_arrives() {
    let directory = create_directory();
    let jpeg = directory.run_ffmpeg(&format!("{HAZY_SCENE} -frames 1 -f mjpeg -"));
    // A second JPEG distinguishes a stream from a photo.
    for (header, frame) in [(LARGE_HEADER.to_vec(), create_large_frame()), (jpeg.clone(), jpeg)] {
        let (mut child, mut stdin) = spawn_infer(&directory);
        let mut stdout = child.stdout.take().unwrap();
        let expected_lengths: Vec<_> = (1..=4)
            .map(|count| run_infer(&directory, "-", &[&header[..], &frame.repeat(count)].concat()).stdout.len())
            .collect();
        let exchange = run_in_background(move || {
            stdin.write_all(&header).unwrap();
            let mut output = Vec::new();
            for length in expected_lengths {
                stdin.write_all(&frame).unwrap();
                stdout.by_ref().take((length - output.len()) as u64).read_to_end(&mut output).unwrap();
                assert_eq!(output.len(), length);
            }
        });
        exchange.recv_timeout(TIMEOUT).expect("a frame was held back");
        assert!(child.wait().unwrap().success());
    }
}

#[test]
fn stalled_consumer_blocks_producer_and_closed_pipe_ends_quietly() {
    let directory = create_directory();
    let ((mut child, mut stdin), (sender, written_frames)) = (spawn_infer(&directory), channel());
    std::thread::spawn(move || {
        stdin.write_all(LARGE_HEADER).unwrap();
        while stdin.write_all(&create_large_frame()).is_ok() && sender.send(()).is_ok() {}
    });
    (0..3).for_each(|_| written_frames.recv_timeout(TIMEOUT).unwrap());
    assert!(written_frames.recv_timeout(Duration::from_millis(500)).is_err(), "a fourth frame was buffered");
    drop(child.stdout.take());
    assert_eq!(CommandOutput::from(child.wait_with_output().unwrap()).assert_exit_code(0).stderr, "");
}

#[test]
fn closed_pipe_ends_quietly_while_input_stays_open() {
    let directory = create_directory();
    let transport_stream = directory.run_ffmpeg("-f lavfi -i testsrc2=s=64x48:d=30 -c:v mpeg2video -f mpegts -");
    for input in [[LARGE_HEADER, &create_large_frame()].concat(), transport_stream] {
        let (mut child, mut stdin) = spawn_infer(&directory);
        drop(child.stdout.take());
        stdin.write_all(&input).ok();
        let output = run_in_background(move || child.wait_with_output().unwrap()).recv_timeout(TIMEOUT).unwrap();
        assert_eq!(CommandOutput::from(output).assert_exit_code(0).stderr, "");
    }
}

#[cfg(unix)]
#[test]
fn named_pipe_gives_stream_on_standard_output_and_photo_in_file() {
    let directory = create_directory();
    assert!(Command::new("mkfifo").arg(directory.path("camera")).status().unwrap().success());
    let run_on_named_pipe = |bytes: Vec<u8>| {
        let path = directory.path("camera");
        std::thread::spawn(move || std::fs::write(path, bytes));
        run_infer(&directory, "camera", &[]).assert_exit_code(0).stdout
    };
    let stream = directory.run_ffmpeg(&format!("{HAZY_SCENE} -pix_fmt yuv420p -f yuv4mpegpipe -"));
    assert!(run_on_named_pipe(stream.clone()) == run_infer(&directory, "-", &stream).stdout);
    directory.run_ffmpeg(&format!("{HAZY_SCENE} -frames 1 photo.png"));
    assert!(run_on_named_pipe(directory.read("photo.png")).is_empty());
    assert!(directory.read("camera.dehazed.png") == run_infer(&directory, "photo.png -o -", &[]).stdout);
}

#[test]
fn truncated_stream_keeps_complete_frames_and_fails_unless_salvaged() {
    let directory = create_directory();
    for format in ["-pix_fmt yuv420p -f yuv4mpegpipe", "-f mjpeg"] {
        let [complete, longer] =
            [3, 4].map(|count| directory.run_ffmpeg(&format!("{HAZY_SCENE} -frames {count} {format} -")));
        let (expected, truncated) = (run_infer(&directory, "-", &complete).stdout, &longer[..longer.len() - 9]);
        assert!(run_infer(&directory, "-", truncated).assert_exit(1, "--salvage").stdout == expected, "{format}");
        assert!(run_infer(&directory, "- --salvage", truncated).assert_exit(0, "truncated").stdout == expected);
    }
}

#[test]
fn invalid_stream_is_rejected_without_output() {
    let directory = create_directory();
    directory.run_ffmpeg(&format!("{HAZY_SCENE} in.mp4"));
    let cases = [
        (b"YUV4MPEG2 W4 H4\n".to_vec(), "no frames"),
        (b"YUV4MPEG2 W4\nFRAME\n".to_vec(), "width (W) and height (H)"),
        (b"YUV4MPEG2 W99999 H99999\nFRAME\n".to_vec(), "outside the limits"),
        (b"YUV4MPEG2 W4 H4 Cxyz\nFRAME\n".to_vec(), "\"xyz\" is not supported"),
        (directory.read("in.mp4"), "index at the end"),
        (b"\x1a\x45\xdf\xa3 is not Matroska".to_vec(), "not a readable video"),
        (b"#EXTM3U\n#EXTINF:1,\nin.mp4\n".to_vec(), "this is not a"),
    ];
    for (input, expected_message) in cases {
        assert!(run_infer(&directory, "-", &input).assert_exit(1, expected_message).stdout.is_empty());
    }
}
