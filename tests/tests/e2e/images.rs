//! `--image`, with images that umoci builds and skopeo converts.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use relog_images::Cache;
use relog_tests::{Mode, Run, Signal, compile, relog, scratch, source};

/// A folder with the layout `oci`, which has the tags `empty` and `app`, and the archives of `app`.
static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = scratch("images");
    Run::new("sh")
        .arg(source("guests/image/build.sh"))
        .arg(compile("image/report"))
        .within(&folder)
        .succeeds();
    folder
});

/// A relog with a cache of its own for images, which has unpacked none yet.
fn with_new_cache(run: Run) -> (Run, PathBuf) {
    let (shared, home) = (Cache::from_environment().unwrap(), scratch("cache"));
    fs::create_dir(home.join("relog")).unwrap();
    for shelf in ["packages", "kernels"] {
        fs::create_dir_all(shared.path().join(shelf)).unwrap();
        symlink(shared.path().join(shelf), home.join("relog").join(shelf)).unwrap();
    }
    (run.env("XDG_CACHE_HOME", &home).within(&BUILT), home.join("relog/images"))
}

#[test]
fn an_image_runs_as_configured_with_its_layers_merged_and_replays_without_it() {
    let file = scratch("image").join("vm.rec");
    let (record, images) = with_new_cache(Mode::Auto.apply(relog!["record", "-o", file]));
    let mut recorder = record.args(["--image", "oci:app", "--stop-timeout", "1h"]).spawn();
    recorder.wait_for("waiting");
    recorder.signal(Signal::TERM);
    let output = recorder.wait().with_status(128 + 15);
    let expected = "\
user 1000:1001 with 2 groups in /srv, HOME=/home/app GREETING=hello
. 40750 1000:1001 2 links, modified 1000000000
state 100600 1000:1001 2 links, modified 1000000000: second
state.link 100600 1000:1001 2 links, modified 1000000000: second
/secret 104000 70000:70001 1 links, modified 1000000000: Permission denied
/deleted: No such file or directory
/emptied/old: No such file or directory
/emptied/new 100644 0:0 1 links, modified 1000000000: new
/bin/sh: No such file or directory
waiting
signal 3
";
    assert_eq!(output.text(), expected);

    let entry = fs::read_dir(&images).unwrap().next().unwrap().unwrap().path();
    Run::new("/sbin/e2fsck").arg("-fn").arg(entry.join("root.ext4")).succeeds();
    fs::remove_dir_all(images).unwrap();
    assert_eq!(relog!["replay", file].succeeds().text(), expected);
    assert_eq!(relog!["info", file, "--json"].json()["command"][0], "report");
}

#[test]
fn options_and_a_command_override_those_of_a_docker_archive() {
    let output = with_new_cache(relog!["run", "--image", "docker.tar", "--user", "0"])
        .0
        .args(["--workdir", "/made", "--env", "GREETING=bye", "--", "/secret", "/etc/hosts"])
        .succeeds();
    let text = output.text();
    assert!(
        text.starts_with("user 0:0 with 1 groups in /made, HOME=/root GREETING=bye\n"),
        "{text}"
    );
    assert!(
        text.contains(": classified\n") && text.ends_with(": 127.0.0.1 localhost guest\n"),
        "{text}"
    );
}

#[test]
fn every_form_of_one_image_is_unpacked_once() {
    let (_, images) = with_new_cache(relog![]);
    for name in ["oci.tar", "docker.tar.gz", "docker.tar:localhost/app:1", "oci:app"] {
        // Memory is checked last, which spares a boot.
        let run = relog!["run", "--memory", "1M", "--image", name].within(&BUILT);
        run.env("XDG_CACHE_HOME", images.ancestors().nth(2).unwrap()).fails(125, "raise --memory");
    }
    assert_eq!(fs::read_dir(images).unwrap().count(), 1);
}

/// A copy of the layout, in which `change` has been at its largest blob, a layer.
fn damaged(change: impl FnOnce(&Path)) -> String {
    let copy = scratch("damaged").join("oci");
    Run::new("cp").arg("-r").arg(BUILT.join("oci")).arg(&copy).succeeds();
    let blobs = fs::read_dir(copy.join("blobs/sha256")).unwrap().map(|blob| blob.unwrap().path());
    change(&blobs.max_by_key(|blob| blob.metadata().unwrap().len()).unwrap());
    format!("{}:app", copy.display())
}

#[test]
fn each_bad_image_gets_one_message_and_is_not_cached() {
    let missing = damaged(|layer| fs::remove_file(layer).unwrap());
    let changed = damaged(|layer| fs::write(layer, [0; 1024]).unwrap());
    for (name, message) in [
        ("debian:12", "--image takes a path"),
        ("/bin/sh", "not a tar archive"),
        ("/dev/null", "neither a folder nor a file"),
        ("lower", "use --rootfs"),
        ("lower.tar", "use --rootfs"),
        ("cut.tar", "cut short"),
        ("oci", "choose one as PATH:TAG"),
        ("oci:other", "no tag other"),
        ("oci:arm", "linux/arm64"),
        ("oci:escapes", "layer 3: ../outside leads outside"),
        (&missing, "is missing"),
        (&changed, "does not match its digest"),
    ] {
        let (run, images) = with_new_cache(relog!["run", "--image", name]);
        let output = run.fails(125, message);
        assert!(output.stderr.starts_with("relog: cannot use the image "), "{output}");
        assert_eq!(output.stderr.lines().count(), 1, "{output}");
        assert_eq!(fs::read_dir(images).into_iter().flatten().count(), 0, "{name}");
    }
    with_new_cache(relog!["run", "--image", "oci:empty"]).0.fails(125, "give one after --");
    let unknown_user = relog!["run", "--image", "oci:app", "--user", "web", "--memory", "1M"];
    with_new_cache(unknown_user).0.fails(125, "has no user web");
}
