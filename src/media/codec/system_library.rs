//! Loads a codec's shared library on first use, so that only a user of that format needs it.

use std::error::Error;

use libloading::Library;

pub struct LibraryName {
    /// The start of the error message, such as "reading HEIC".
    pub purpose: &'static str,
    /// The file name, without `lib` and the extension.
    pub stem: &'static str,
    /// The ELF ABI versions, newest first.
    pub versions: &'static [&'static str],
    /// A package that installs the library, and that has this name in every release of Debian and Ubuntu.
    pub debian_package: &'static str,
    pub homebrew_package: &'static str,
}

impl LibraryName {
    pub fn open_library(&self) -> Result<Library, String> {
        let Self { purpose, stem, debian_package, homebrew_package, .. } = self;
        let versioned = self.versions.iter().map(|version| format!("lib{stem}.so.{version}").into());
        let homebrew = cfg!(target_os = "macos").then(|| format!("/opt/homebrew/lib/lib{stem}.dylib").into());
        let mut status = "is not installed".to_owned();
        for path in versioned.chain([libloading::library_filename(stem)]).chain(homebrew) {
            // SAFETY: the initialisers of the codec libraries have no preconditions.
            let cause = match unsafe { Library::new(&path) } {
                Ok(library) => return Ok(library),
                Err(error) => error.source().map_or_else(|| error.to_string(), ToString::to_string),
            };
            // glibc's message starts with `path` only if the search found no such file.
            if !cause.starts_with(&format!("{}:", path.display())) {
                status = format!("could not be loaded ({cause})");
            }
        }
        Err(format!(
            "{purpose} needs lib{stem}, which {status}; run `sudo apt install {debian_package}`, or `brew install \
             {homebrew_package}` on macOS"
        ))
    }
}

/// Declares a struct with a pointer to each C function. Its `load` returns the process-wide instance.
macro_rules! declare_library {
    ($library:ident = $name:expr; $(fn $function:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        #[allow(non_snake_case, reason = "the fields have the names of the C functions")]
        struct $library {
            $($function: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            _library: libloading::Library,
        }

        impl $library {
            fn load() -> Result<&'static Self, String> {
                static INSTANCE: std::sync::LazyLock<Result<$library, String>> = std::sync::LazyLock::new(|| {
                    let name: $crate::media::codec::system_library::LibraryName = $name;
                    let library = name.open_library()?;
                    let describe_missing =
                        |symbol| format!("{} needs a newer lib{}, with {symbol}", name.purpose, name.stem);
                    Ok($library {
                        // SAFETY: the declaration has the function's C signature, and `_library` keeps it loaded.
                        $($function: *unsafe { library.get(stringify!($function)) }
                            .map_err(|_| describe_missing(stringify!($function)))?,)*
                        _library: library,
                    })
                });
                INSTANCE.as_ref().map_err(String::clone)
            }
        }
    };
}
pub(super) use declare_library;

/// Owns an object that a C library has allocated.
pub struct Handle<T = std::ffi::c_void> {
    pub pointer: *mut T,
    release: unsafe extern "C" fn(*mut T),
}

impl<T> Handle<T> {
    /// Fails if `pointer` is null.
    ///
    /// # Safety
    /// Calling `release(pointer)` once must be valid when the handle is dropped.
    pub unsafe fn new(pointer: *mut T, release: unsafe extern "C" fn(*mut T)) -> Result<Self, &'static str> {
        if pointer.is_null() { Err("the decoder cannot allocate memory") } else { Ok(Self { pointer, release }) }
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        // SAFETY: this is the precondition of `Handle::new`.
        unsafe { (self.release)(self.pointer) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn missing_library_error_names_package() {
        let name = LibraryName {
            purpose: "reading X",
            stem: "tnet-absent",
            versions: &["1"],
            debian_package: "absent-tools",
            homebrew_package: "absent",
        };
        let error = name.open_library().unwrap_err();
        assert!(error.starts_with("reading X needs libtnet-absent") && error.contains("apt install absent-tools"));
    }
}
