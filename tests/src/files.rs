//! Where things are, and the compiler of guest programs.

use std::{
    collections::BTreeSet,
    env, fs,
    path::{Path, PathBuf},
    process,
    sync::{LazyLock, Mutex, PoisonError},
};

use crate::Run;

/// The folder of this build: target/debug or target/release.
fn build_folder() -> PathBuf {
    let program = env::current_exe().expect("this program has a path");
    program.ancestors().skip(1).find(|folder| !folder.ends_with("deps")).expect("a folder").into()
}

/// The folder of all builds, for what should outlast a run.
pub fn target_folder() -> PathBuf {
    build_folder().parent().expect("a build lies in a folder").into()
}

/// The relog of this build.
pub fn relog_binary() -> PathBuf {
    build_folder().join("relog")
}

/// A file of the `tests` folder.
pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// This process's files. They stay for a look after a failure, until the next run. A process in another
/// pid namespace cannot tell which runs are over, and needs `RELOG_TEST_RUNS` to name its own folder.
static WORK: LazyLock<PathBuf> = LazyLock::new(|| {
    let runs = env::var_os("RELOG_TEST_RUNS").map_or(build_folder().join("e2e"), PathBuf::from);
    for run in fs::read_dir(&runs).into_iter().flatten().flatten() {
        if !Path::new("/proc").join(run.file_name()).exists() {
            _ = fs::remove_dir_all(run.path());
        }
    }
    let work = runs.join(process::id().to_string());
    _ = fs::remove_dir_all(&work);
    fs::create_dir_all(work.join("programs")).expect("the build folder is writable");
    work
});

/// A new, empty folder.
pub fn scratch(name: &str) -> PathBuf {
    let mut builder = tempfile::Builder::new();
    builder.prefix(&format!("{name}-")).tempdir_in(&*WORK).expect("a scratch folder").keep()
}

/// Compiles `guests/NAME.c` once, and returns the program, whose file name is NAME's last part.
///
/// A line of the source that starts with `// cc:` adds options, such as `-static` or `-O0`.
pub fn compile(name: &str) -> PathBuf {
    static COMPILED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let program = WORK.join("programs").join(name);
    let mut compiled = COMPILED.lock().unwrap_or_else(PoisonError::into_inner);
    if !compiled.contains(name) {
        let file = source(&format!("guests/{name}.c"));
        let text = fs::read_to_string(&file).unwrap_or_else(|error| panic!("{name}.c: {error}"));
        let options = text.lines().filter_map(|line| line.strip_prefix("// cc:"));
        fs::create_dir_all(program.parent().expect("a folder")).expect("a writable folder");
        Run::new("cc")
            .args(["-O1", "-g", "-Wall", "-Wextra", "-Werror", "-D_GNU_SOURCE", "-pthread", "-I"])
            .args([source("guests"), file, "-o".into(), program.clone()])
            .args(options.flat_map(str::split_whitespace))
            .within(&source("guests"))
            .succeeds();
        compiled.insert(name.into());
    }
    program
}
