//! A run that is interrupted in any way resumes with the results of an uninterrupted run.

use std::fs;
use std::path::Path;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use tnet_engine::model::Weights;
use tnet_engine::random::Random;

use crate::common::{CommandOutput, TestDirectory};
use crate::support::{TINY_MODEL_ARGS, create_scene};

/// A run with batch norm and dropout, whose learning rate is independent of its length.
const TRAIN_PAPER_RECIPE: &str = "train --data pairs --recipe paper --perceptual 0 --stages 2";

fn spawn_engine(directory: &TestDirectory, arguments: &str) -> Child {
    directory.create_command(arguments).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

/// Waits until the log has `rows` rows, or the program has ended.
fn wait_for_log_rows(directory: &TestDirectory, child: &mut Child, rows: usize) {
    let start_time = Instant::now();
    let count_logged_rows =
        || fs::read_to_string(directory.path("run/log.csv")).map_or(0, |log| log.lines().count() - 1);
    while count_logged_rows() < rows && child.try_wait().unwrap().is_none() {
        assert!(start_time.elapsed() < Duration::from_secs(120), "timed out waiting for {rows} log rows");
        std::thread::sleep(Duration::from_micros(200));
    }
}

#[cfg(unix)]
fn send_signal(child: &Child, signal: &str) {
    std::process::Command::new("sh").args(["-c", &format!("kill -{signal} {}", child.id())]).status().unwrap();
}

#[test]
fn run_killed_repeatedly_is_bit_identical_to_uninterrupted_run() {
    let directory = TestDirectory::with_pairs();
    let phases = "phases = [{ share = 0.5, stages = 1 }, { share = 0.5, stages = 2 }]";
    directory.write("custom.toml", format!("steps = 44\nloss.dropout = 0.1\nvalidation.times = 2\n{phases}"));
    let train = format!("train --data pairs --clear pairs/clear --recipe custom.toml {TINY_MODEL_ARGS}");
    directory.run(&format!("{train} --out uninterrupted"));
    let mut random = Random::new(&[1]);
    // The phase changes and a validation comes after row 22, and the last comes after row 44.
    for rows in [0, 1, 3, 6, 10, 15, 21, 22, 22, 23, 28, 35, 43, 44, 44] {
        let mut child = spawn_engine(&directory, &format!("{train} --resume --save-every 0 --out run"));
        wait_for_log_rows(&directory, &mut child, rows);
        std::thread::sleep(Duration::from_micros(random.sample_index(12_000) as u64));
        child.kill().unwrap();
        child.wait().unwrap();
    }
    directory.run("train --resume --device cpu --out run");
    directory.assert_same_run("uninterrupted", "run");
    assert!(directory.read("uninterrupted/best.safetensors") == directory.read("run/best.safetensors"));
    assert_eq!(
        directory.path("run").read_dir().unwrap().count(),
        directory.path("uninterrupted").read_dir().unwrap().count()
    );
}

#[cfg(unix)]
#[test]
fn signal_saves_checkpoint_and_lock_rejects_second_process() {
    let directory = TestDirectory::with_pairs();
    let mut steps = 0;
    for signal in ["INT", "TERM"] {
        let mut child = spawn_engine(
            &directory,
            &format!("{TRAIN_PAPER_RECIPE} {TINY_MODEL_ARGS} --steps 1000000 --resume --out run"),
        );
        wait_for_log_rows(&directory, &mut child, steps + 2);
        let second = directory.create_command("train --resume --device cpu --out run").output().unwrap();
        send_signal(&child, signal);
        let first = child.wait_with_output().unwrap();
        CommandOutput::from(second).assert_exit_code(1).assert_contains("another training process");
        steps = directory.read_log("run").len();
        CommandOutput::from(first).assert_exit_code(130).assert_contains(&format!("saved step {steps};"));
    }
    directory.run(&format!("train --resume --steps {} --device cpu --out run", steps + 2));
    directory.run(&format!("{TRAIN_PAPER_RECIPE} {TINY_MODEL_ARGS} --steps {} --out uninterrupted", steps + 2));
    directory.assert_same_run("uninterrupted", "run");
}

#[cfg(unix)]
#[test]
fn interrupted_ablation_does_not_suggest_resume_flag() {
    let directory = TestDirectory::with_pairs();
    // `wait_for_log_rows` reads `run/log.csv`.
    std::os::unix::fs::symlink("tables/m2-n1", directory.path("run")).unwrap();
    let options = "--perceptual 0 --crop 12 --batch 2 --device cpu --out tables";
    let mut child = spawn_engine(&directory, &format!("ablate --data pairs --test pairs {options}"));
    wait_for_log_rows(&directory, &mut child, 1);
    send_signal(&child, "INT");
    CommandOutput::from(child.wait_with_output().unwrap()).assert_exit(130, "continue with the same arguments");
}

#[cfg(unix)]
#[test]
fn failed_save_keeps_previous_checkpoint() {
    let directory = TestDirectory::with_pairs();
    directory.run(&format!("{TRAIN_PAPER_RECIPE} {TINY_MODEL_ARGS} --steps 2 --out run"));
    let saved = directory.read("run/state.safetensors");
    // Whether the shell's blocks are 512 or 1,024 bytes, the weights fit and the state does not.
    let blocks = saved.len() / 1200;
    let limited =
        format!("trap '' XFSZ; ulimit -f {blocks}; exec \"$0\" train --resume --steps 6 --device cpu --out run");
    let mut shell = std::process::Command::new("sh");
    shell.current_dir(directory.path("")).args(["-c", &limited, env!("CARGO_BIN_EXE_tnet-engine")]);
    CommandOutput::from(shell.output().unwrap()).assert_exit_code(1).assert_contains("state.safetensors");
    assert!(directory.read("run/state.safetensors") == saved);
    directory.write("run/log.csv", [&directory.read("run/log.csv")[..], b"7,0.3"].concat());
    directory.run("train --resume --device cpu --out run");
    directory.run(&format!("{TRAIN_PAPER_RECIPE} {TINY_MODEL_ARGS} --steps 6 --out uninterrupted"));
    let losses = |run| Vec::from_iter(directory.read_log(run).iter().map(|row| row.loss));
    assert_eq!(losses("uninterrupted"), losses("run"));
    assert!(directory.read("uninterrupted/last.safetensors") == directory.read("run/last.safetensors"));
}

#[test]
fn resume_rejects_missing_run_changed_recipe_and_corrupt_checkpoint() {
    let directory = TestDirectory::with_pairs();
    let resume = "train --resume --device cpu --out run";
    directory.run_expecting(1, resume).assert_contains("no run");
    directory.run(&format!("{TRAIN_PAPER_RECIPE} {TINY_MODEL_ARGS} --steps 1 --out run"));
    directory.run_expecting(2, &format!("{resume} --batch 3")).assert_contains("only the run's length");
    let state = directory.read("run/state.safetensors");
    let flip_bit = |index: usize| [&state[..index], &[state[index] ^ 1], &state[index + 1..]].concat();
    let truncated = [0, 5, 300, state.len() - 1].map(|length| state[..length].to_vec());
    for corrupt in truncated.into_iter().chain([0, 6, 200, state.len() / 2].map(flip_bit)) {
        directory.write("run/state.safetensors", corrupt);
        directory.run_expecting(1, resume).assert_contains("state.safetensors");
    }
    assert_eq!(directory.read_log("run").len(), 1);
    directory.write("other/config.toml", "unrelated content");
    directory
        .run_expecting(1, &format!("{TRAIN_PAPER_RECIPE} {TINY_MODEL_ARGS} --steps 1 --out other"))
        .assert_contains("overwrite");
}

/// Creates a test directory with a copy of a committed run directory in `run/`.
fn copy_saved_run(name: &str) -> TestDirectory {
    let directory = TestDirectory::with_pairs();
    for entry in Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/training").join(name).read_dir().unwrap() {
        let entry = entry.unwrap();
        directory.write(format!("run/{}", entry.file_name().display()), fs::read(entry.path()).unwrap());
    }
    directory
}

/// `format-1-soap/` was saved after 25 steps on other pairs, and has SOAP's eigenbases. Never regenerate it.
#[test]
fn format_1_soap_run_resumes_with_expected_losses() {
    let directory = copy_saved_run("format-1-soap");
    directory.run("train --resume --steps 400 --data pairs --device cpu --out run").assert_contains("after step 25");
    // The losses of the release that wrote the run. Step 32 follows an eigenbasis update, which uses the covariances.
    let log = directory.read_log("run");
    for (step, expected) in [(26, 0.26286072), (28, 0.24834332), (32, 0.20073716)] {
        assert!((log[step - 1].loss / expected - 1.0).abs() < 1e-3, "{:?}", &log[25..32]);
    }
}

/// `format-1/` is a run of [`TestDirectory::with_pairs`] that was saved after 30 steps. Never regenerate it.
#[test]
fn format_1_run_resumes_with_expected_losses() {
    let directory = copy_saved_run("format-1");
    let before = directory.read_log("run");
    let saved = Weights::load(&directory.path("run/last.safetensors")).unwrap();
    directory.run("train --resume --data pairs --device cpu --out run").assert_contains("after step 30");
    assert_eq!(Weights::load(&directory.path("run/last.safetensors")).unwrap().values, saved.values);
    directory.run("train --resume --steps 33 --device cpu --out run");
    let log = directory.read_log("run");
    assert_eq!(log[..30], before);
    // The next losses of the release that wrote the run. The last two depend on Adam's moments.
    for (row, expected) in log[30..].iter().zip([0.074502386, 0.08047751, 0.07477132]) {
        assert!((row.loss / expected - 1.0).abs() < 1e-3, "{row:?}");
    }
    assert_eq!(log.len(), 33);
}

#[test]
fn resume_rejects_changed_haze_only_with_clear_photos() {
    let directory = TestDirectory::with_pairs();
    directory.write("earlier.toml", "base = 'paper'\nhaze.haze_free = 0.5");
    for (out, source, exit_code) in [("on-pairs", "--data pairs", 0), ("on-clear", "--clear pairs/clear", 2)] {
        let train = format!("train --resume {source} --perceptual 0 {TINY_MODEL_ARGS} --out {out}");
        directory.run(&format!("{train} --recipe earlier.toml --steps 2"));
        directory.run_expecting(exit_code, &format!("{train} --recipe paper --steps 3"));
        assert_eq!(directory.read_log(out).len(), if exit_code == 0 { 3 } else { 2 });
    }
}

#[test]
fn resume_rejects_exceeded_length_and_keeps_current_phase() {
    let directory = TestDirectory::with_pairs();
    directory.write("custom.toml", "stages = 2\nphases = [{ share = 0.7, stages = 1 }, { share = 0.3 }]");
    directory
        .run(&format!("train --data pairs --recipe custom.toml {TINY_MODEL_ARGS} --steps 4 --out run"))
        .assert_contains("K = 1");
    let config = directory.read("run/config.toml");
    for length in ["--steps 3", "--epochs 0.5", "--minutes 1e-9"] {
        directory
            .run_expecting(2, &format!("train --resume {length} --device cpu --out run"))
            .assert_contains("4 steps");
    }
    assert_eq!(directory.read("run/config.toml"), config);
    let longer = directory.run("train --resume --steps 10 --device cpu --out run").assert_contains("K = 2");
    assert!(!longer.stderr.contains("K = 1"), "{}", longer.stderr);
}

#[test]
fn run_directory_inside_data_set_has_its_plots_excluded() {
    let directory = TestDirectory::with_pairs();
    let train = format!("train --clear pairs/clear --recipe paper --perceptual 0 {TINY_MODEL_ARGS}");
    directory.run(&format!("{train} --steps 4 --out uninterrupted"));
    directory.run(&format!("{train} --steps 2 --out pairs/clear/run"));
    directory
        .run("train --resume --steps 4 --device cpu --out pairs/clear/run")
        .assert_contains("training on 5 images");
    assert!(directory.read("uninterrupted/last.safetensors") == directory.read("pairs/clear/run/last.safetensors"));
}

#[test]
fn unreadable_file_is_counted_once_across_invocations() {
    let directory = TestDirectory::with_pairs();
    directory.write("pairs/hazy/3_1.png", "");
    directory.run_expecting(1, &format!("{TRAIN_PAPER_RECIPE} {TINY_MODEL_ARGS} --val pairs --steps 1 --out run"));
    assert_eq!(
        directory.run_expecting(1, "train --resume --steps 2 --device cpu --json --out run").parse_json()["skipped_files"],
        1
    );
}

#[test]
fn resume_rejects_truncated_config() {
    let directory = TestDirectory::with_pairs();
    directory.run(&format!("{TRAIN_PAPER_RECIPE} {TINY_MODEL_ARGS} --steps 1 --out run"));
    let config = String::from_utf8(directory.read("run/config.toml")).unwrap();
    for end in ["seed", "[loss]", "[schedule]", "[[haze.without_depth]]"] {
        directory.write("run/config.toml", &config[..config.find(end).unwrap()]);
        directory
            .run_expecting(2, "train --resume --steps 2 --device cpu --out run")
            .assert_contains("config.toml")
            .assert_contains("missing");
    }
}

#[test]
fn resume_restores_thread_count() {
    let directory = TestDirectory::with_pairs();
    directory.run(&format!("{TRAIN_PAPER_RECIPE} {TINY_MODEL_ARGS} --threads 1 --steps 2 --out run"));
    directory.run("train --resume --steps 4 --device cpu --out run").assert_contains("1 thread)");
    directory.run(&format!("{TRAIN_PAPER_RECIPE} {TINY_MODEL_ARGS} --threads 1 --steps 4 --out uninterrupted"));
    assert!(directory.read("uninterrupted/last.safetensors") == directory.read("run/last.safetensors"));
    directory.run("train --resume --threads 3 --device cpu --out run").assert_contains("3 threads");
}

#[test]
fn log_with_out_of_order_steps_is_rejected_and_unmodified() {
    let directory = TestDirectory::with_pairs();
    directory.run(&format!("{TRAIN_PAPER_RECIPE} {TINY_MODEL_ARGS} --steps 4 --out run"));
    let altered = String::from_utf8(directory.read("run/log.csv")).unwrap().replace("\n2,", "\n99,");
    directory.write("run/log.csv", &altered);
    directory
        .run_expecting(1, "train --resume --steps 6 --device cpu --out run")
        .assert_contains("step 99 is out of order");
    assert_eq!(directory.read("run/log.csv"), altered.as_bytes());
}

#[cfg(unix)]
#[test]
fn run_under_nohup_survives_sighup_and_saves_on_sigusr1() {
    let directory = TestDirectory::with_pairs();
    // No validation or periodic checkpoint is due before the kill.
    let train = format!("train --data pairs {TINY_MODEL_ARGS} --steps 100000000 --save-every 9999 --out run");
    let mut nohup = std::process::Command::new("nohup");
    nohup.current_dir(directory.root()).arg(crate::common::EXECUTABLE).args(train.split(' '));
    let mut child = nohup.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    let mut row_count = 2;
    for signal in ["HUP", "USR1", "KILL"] {
        wait_for_log_rows(&directory, &mut child, row_count);
        assert!(child.try_wait().unwrap().is_none(), "the run ended before SIG{signal}");
        send_signal(&child, signal);
        row_count = directory.read("run/log.csv").iter().filter(|&&byte| byte == b'\n').count() + 5;
    }
    child.wait().unwrap();
    let saved = Weights::load(&directory.path("run/last.safetensors")).unwrap();
    assert!(saved.origin["steps"].parse::<u64>().unwrap() >= 5);
}

#[test]
fn resume_with_other_validation_set_compares_scores_on_that_set() {
    let directory = TestDirectory::with_pairs();
    // The sets have the same file names, and any model scores far lower on the second.
    for set in ["easy", "hard"] {
        directory.write_pair(&format!("{set}/hazy/0.png"), &format!("{set}/clear/0.png"), 0);
    }
    directory.write_image("hard/clear/0.png", &create_scene(99, 24, 18));
    let summary = directory.run(&format!("train --data pairs --val easy {TINY_MODEL_ARGS} --steps 2 --json --out run"));
    let easy_psnr = summary.parse_json()["best_psnr"].as_f64();
    let resume_and_check = |arguments: &str| {
        let summary = directory.run(&format!("train --resume {arguments} --device cpu --json --out run")).parse_json();
        let [best, last] = ["best", "last"].map(|name| {
            let eval = format!("eval hard --weights run/{name}.safetensors --device cpu --json");
            directory.run(&eval).parse_json()["psnr"].as_f64()
        });
        assert!(summary["best_psnr"].as_f64() == best && best >= last, "{summary}, {best:?}, {last:?}");
        best
    };
    assert!(resume_and_check("--val hard") < easy_psnr);
    resume_and_check("--steps 4");
    directory.write_image("hard/clear/0.png", &create_scene(98, 24, 18));
    resume_and_check("--steps 6");
}

#[cfg(target_os = "linux")]
#[test]
fn run_on_non_utf8_paths_resumes() {
    use std::os::unix::ffi::OsStrExt;
    let directory = TestDirectory::with_pairs();
    let root = directory.path(std::ffi::OsStr::from_bytes(b"caf\xe9"));
    fs::create_dir(&root).unwrap();
    fs::rename(directory.path("pairs"), root.join("pairs")).unwrap();
    let train = format!("{TRAIN_PAPER_RECIPE} --clear pairs/clear --val pairs {TINY_MODEL_ARGS} --steps 1 --out run");
    for arguments in [&train, "train --resume --steps 2 --device cpu --out run"] {
        CommandOutput::from(directory.create_command(arguments).current_dir(&root).output().unwrap())
            .assert_exit_code(0);
    }
    assert_eq!(fs::read_to_string(root.join("run/log.csv")).unwrap().lines().count(), 3);
}

#[test]
fn resume_rescores_best_weights_only_after_depth_maps_change() {
    let directory = TestDirectory::new();
    let write_images = |kind: &str, first_seed: u64| {
        for index in 0..3 {
            let image = create_scene(first_seed + index, 24, 18);
            directory.write_image(&format!("photos/{kind}/{index}.png"), &image);
        }
    };
    write_images("clear", 0);
    write_images("depth", 10);
    directory.run(&format!("train --clear photos {TINY_MODEL_ARGS} --steps 2 --out run"));
    let state_before = directory.read("run/state.safetensors");
    directory.run("train --resume --device cpu --out run");
    assert!(directory.read("run/state.safetensors") == state_before);
    write_images("depth", 20);
    directory.run("train --resume --device cpu --out run").assert_contains("on this validation set");
}

/// The sparse file has 1 TiB, so the test would time out if it were read.
#[cfg(target_os = "linux")]
#[test]
fn oversized_validation_file_is_rejected_without_being_read() {
    let directory = TestDirectory::with_pairs();
    let file = fs::File::options().write(true).open(directory.path("pairs/hazy/0_1.png")).unwrap();
    file.set_len(1 << 40).unwrap();
    directory
        .run_expecting(1, &format!("train --data pairs --val pairs {TINY_MODEL_ARGS} --steps 2 --out run"))
        .assert_contains("exceeds the limit");
}
