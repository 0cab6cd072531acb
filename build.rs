//! Compiles each `kernels/*.cu` to a fatbin, and lists them in `$OUT_DIR/kernels.rs`.
//!
//! Without nvcc the list is empty and the build is CPU-only. `TNET_CUDA_ARCHS=86,90` restricts the target
//! architectures. `TNET_CUDA_ARCHS=emulator` needs no nvcc: it embeds empty modules that only the CUDA driver emulator
//! accepts. `cfg(has_machine_code)` is set when nvcc compiled the kernels.

use std::collections::BTreeSet;
use std::error::Error;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::{env, fs, thread};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// Machine code also runs on later minor versions, so sm_86 serves sm_89.
const DEFAULT_ARCHITECTURES: &str = "75,80,86,90,100,120";
/// Jetson Orin, which needs machine code of its own and exists only on aarch64.
const TEGRA_ARCHITECTURE: &str = "87";
/// CUDA 12.8, the first toolkit that supports sm_120, encoded as 1000 * major + 10 * minor.
const MIN_TOOLKIT_VERSION: u32 = 12_080;
/// The directory into which `scripts/fetch-nvcc` installs the toolkit.
const FETCHED_TOOLKIT_DIRECTORY: &str = "target/cuda-tools/nvidia/cu13";
const FATBIN_MAGIC: u32 = 0xba55_ed50;
const CUDA_INSTALL_HINT: &str = "so this build runs on the CPU only. For NVIDIA GPUs, install CUDA 12.8 or later \
    (or run `scripts/fetch-nvcc`), and build again with NVCC set to nvcc's path";

fn main() {
    if let Err(error) = build_kernels() {
        eprintln!("{error}");
        std::process::exit(1);
    }
}

fn build_kernels() -> Result<()> {
    println!("cargo::rerun-if-changed=kernels");
    println!("cargo::rustc-check-cfg=cfg(has_machine_code)");
    let output_directory = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
    let default_architectures = match env::var("CARGO_CFG_TARGET_ARCH")?.as_str() {
        "aarch64" => format!("{DEFAULT_ARCHITECTURES},{TEGRA_ARCHITECTURE}"),
        _ => DEFAULT_ARCHITECTURES.to_owned(),
    };
    let architectures = read_env_variable("TNET_CUDA_ARCHS").unwrap_or(default_architectures);
    let mut sources = list_kernel_files("cu")?;
    let mut toolkit_version = 0;
    if architectures == "emulator" {
        toolkit_version = MIN_TOOLKIT_VERSION;
        sources.iter().try_for_each(|source| write_empty_module(source, &output_directory))?;
    } else if let Some((nvcc, version)) = find_nvcc()? {
        toolkit_version = version;
        println!("cargo::rustc-cfg=has_machine_code");
        println!("cargo::rustc-env=TNET_NVCC={}", nvcc.display());
        println!("cargo::rustc-env=TNET_BUILT_ARCHS={architectures}");
        let headers = list_kernel_files("cuh")?.iter().map(fs::read).collect::<std::io::Result<_>>()?;
        Compiler { nvcc, version, target_flags: build_gencode_flags(&architectures)?, headers }
            .compile_all(&sources, &output_directory)?;
    } else {
        sources.clear();
    }
    let modules: String = (sources.iter().map(|source| get_stem(source)))
        .map(|stem| format!("    ({stem:?}, include_bytes!(concat!(env!(\"OUT_DIR\"), \"/{stem}.fatbin\"))),\n"))
        .collect();
    let generated_code = format!(
        "/// Each kernel file's stem and fatbin. Empty in a build without nvcc.\n\
         pub const MODULES: &[(&str, &[u8])] = &[\n{modules}];\n\
         /// The version of CUDA that compiled them, as 1000 * major + 10 * minor.\n\
         pub const TOOLKIT_VERSION: i32 = {toolkit_version};\n"
    );
    Ok(fs::write(output_directory.join("kernels.rs"), generated_code)?)
}

fn read_env_variable(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn list_kernel_files(extension: &str) -> Result<Vec<PathBuf>> {
    let mut files = fs::read_dir("kernels")?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    files.retain(|file| file.extension().is_some_and(|actual| actual == extension));
    files.sort();
    Ok(files)
}

fn get_stem(source: &Path) -> String {
    source.file_stem().unwrap_or_default().to_string_lossy().into_owned()
}

/// The identifier embedded in the fatbin of `source`, by which the emulator selects the module.
fn get_module_identifier(source: &Path) -> String {
    format!("tnet.{}.cu", get_stem(source))
}

fn write_empty_module(source: &Path, output_directory: &Path) -> Result<()> {
    let name = get_module_identifier(source);
    let (version, header_bytes, body_bytes) = (1u16, 16u16, name.len() as u64);
    let header = [&FATBIN_MAGIC.to_le_bytes()[..], &version.to_le_bytes(), &header_bytes.to_le_bytes()].concat();
    let fatbin = output_directory.join(get_stem(source) + ".fatbin");
    fs::write(fatbin.with_extension("key"), "")?;
    Ok(fs::write(fatbin, [&header, &body_bytes.to_le_bytes()[..], name.as_bytes()].concat())?)
}

/// Returns the path and version of the first nvcc of at least `MIN_TOOLKIT_VERSION`. Warns if there is none.
fn find_nvcc() -> Result<Option<(PathBuf, u32)>> {
    let toolkit_roots = [read_env_variable("CUDA_HOME"), read_env_variable("CUDA_PATH")];
    if let Some(nvcc) = read_env_variable("NVCC").map(PathBuf::from) {
        let version = query_toolkit_version(&nvcc).filter(|&version| version >= MIN_TOOLKIT_VERSION);
        let version = version.ok_or(format!("NVCC={} is not a working nvcc, 12.8 or later", nvcc.display()))?;
        return Ok(Some((nvcc, version)));
    }
    let get_nvcc_path = |root: PathBuf| root.join("bin").join("nvcc");
    let default_paths =
        [env::current_dir()?.join(FETCHED_TOOLKIT_DIRECTORY), "/usr/local/cuda".into()].map(get_nvcc_path);
    let candidates = toolkit_roots
        .into_iter()
        .flatten()
        .map(|root| get_nvcc_path(root.into()))
        .chain(["nvcc".into()])
        .chain(default_paths);
    let mut failure_reason = "nvcc was not found".to_owned();
    for nvcc in candidates {
        match query_toolkit_version(&nvcc) {
            Some(version) if version >= MIN_TOOLKIT_VERSION => return Ok(Some((nvcc, version))),
            Some(_) => failure_reason = format!("{} is older than CUDA 12.8", nvcc.display()),
            None => {}
        }
    }
    println!("cargo::warning={failure_reason}, {CUDA_INSTALL_HINT}");
    Ok(None)
}

fn query_toolkit_version(nvcc: &Path) -> Option<u32> {
    let version_text = String::from_utf8(Command::new(nvcc).arg("--version").output().ok()?.stdout).ok()?;
    let (major, minor) = version_text.split_once("release ")?.1.split_once(',')?.0.split_once('.')?;
    Some(major.parse::<u32>().ok()? * 1000 + minor.parse::<u32>().ok()? * 10)
}

fn build_gencode_flags(architectures: &str) -> Result<Vec<String>> {
    let capabilities =
        architectures.split(',').map(|capability| capability.trim().parse()).collect::<std::result::Result<_, _>>();
    let capabilities: Vec<u32> =
        capabilities.map_err(|_| format!("TNET_CUDA_ARCHS should be a list such as {DEFAULT_ARCHITECTURES}"))?;
    let mut flags = Vec::new();
    // Architectures for which ptx.cuh compiles to the same PTX share one virtual architecture, and so one front-end
    // pass.
    let get_virtual_architecture = |capability: u32| {
        [90, 80].into_iter().find(|&virtual_architecture| virtual_architecture <= capability).unwrap_or(75)
    };
    let newest = capabilities.iter().copied().map(get_virtual_architecture).max();
    for virtual_architecture in [75, 80, 90] {
        let members =
            capabilities.iter().filter(|&&capability| get_virtual_architecture(capability) == virtual_architecture);
        // Also embed PTX for the newest virtual architecture, which the driver JIT-compiles for GPUs without machine
        // code.
        let ptx = (newest == Some(virtual_architecture)).then(|| format!("compute_{virtual_architecture}"));
        let targets: Vec<_> = members.map(|capability| format!("sm_{capability}")).chain(ptx).collect();
        if !targets.is_empty() {
            flags.push(format!("-gencode=arch=compute_{virtual_architecture},code=[{}]", targets.join(",")));
        }
    }
    Ok(flags)
}

#[derive(Hash)]
struct Compiler {
    nvcc: PathBuf,
    version: u32,
    target_flags: Vec<String>,
    headers: Vec<Vec<u8>>,
}

impl Compiler {
    fn compile_all(&self, sources: &[PathBuf], output_directory: &Path) -> Result<()> {
        let queue = Mutex::new(sources.iter());
        let take_next_source = || queue.lock().ok()?.next();
        let run_worker =
            || std::iter::from_fn(take_next_source).try_for_each(|source| self.compile(source, output_directory));
        let job_count = env::var("NUM_JOBS")?.parse()?;
        thread::scope(|scope| {
            let workers: Vec<_> = (0..job_count).map(|_: usize| scope.spawn(run_worker)).collect();
            workers.into_iter().try_for_each(|worker| worker.join().map_err(|_| "a worker panicked")?)
        })
    }

    /// Writes `STEM.fatbin`, and ptxas's report of registers and spills as `STEM.ptxas`, unless they are up to date.
    fn compile(&self, source: &Path, output_directory: &Path) -> Result<()> {
        let fatbin = output_directory.join(get_stem(source) + ".fatbin");
        let mut hasher = DefaultHasher::new();
        (self, fs::read(source)?).hash(&mut hasher);
        let (key, key_file) = (hasher.finish().to_string(), fatbin.with_extension("key"));
        if fs::read_to_string(&key_file).is_ok_and(|cached_key| cached_key == key) {
            return Ok(());
        }
        fs::write(&key_file, "")?;
        let mut nvcc = Command::new(&self.nvcc);
        nvcc.args(["--fatbin", "-std=c++17", "-Xfatbin=-compress-all", "-Xptxas=-v"]);
        nvcc.args(&self.target_flags);
        nvcc.arg(format!("-Xfatbin=--ident={}", get_module_identifier(source)));
        let output = nvcc.arg(source).arg("-o").arg(&fatbin).output()?;
        let report = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        if !output.status.success() {
            return Err(format!("nvcc failed on {}:\n{report}", source.display()).into());
        }
        // nvcc repeats each warning for every target architecture.
        let warnings: BTreeSet<_> = report.lines().filter(|line| line.contains(" warning ")).collect();
        warnings.iter().for_each(|line| println!("cargo::warning={line}"));
        fs::write(fatbin.with_extension("ptxas"), report)?;
        Ok(fs::write(key_file, key)?)
    }
}
