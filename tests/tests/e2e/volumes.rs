//! `--volume`. The unit tests of its server send the requests that Linux would not.

use std::{
    fs,
    io::Write,
    os::unix::fs::{MetadataExt, symlink},
    path::Path,
};

use relog_tests::{Mode, Recording, Run, newer_kernel, relog, scratch};

const MIB: usize = 1 << 20;

fn volume(host: &Path, guest: &str) -> String {
    format!("--volume={}:{guest}", host.display())
}

fn text(file: &Path) -> String {
    fs::read_to_string(file).unwrap()
}

#[test]
fn a_folder_is_shared_live_in_both_directions_and_replays_without_it() {
    let [shared, fixed, outside] = ["shared", "fixed", "outside"].map(scratch);
    let mut noise = vec![0; 4 * MIB];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    fs::write(fixed.join("noise"), &noise).unwrap();
    fs::write(outside.join("private"), "private").unwrap();
    fs::write(shared.join("open"), "one\ntwo\n").unwrap();
    fs::create_dir(shared.join("many")).unwrap();
    (0..500).for_each(|name| fs::write(shared.join(format!("many/{name}")), "").unwrap());
    symlink(outside.join("private"), shared.join("absolute")).unwrap();
    symlink(Path::new("..").join(outside.file_name().unwrap()), shared.join("up")).unwrap();
    let script = r#"set -e; cd /data; exec 2>&1
        cp fixed/noise copy; sync copy; for file in copy fixed/noise; do md5sum <$file; done
        ls many | wc -l; rm -r many
        umask 0; mkdir -p a/b; cd a/b; mv /data/a /data/c; echo made >file; cd /data
        ln c/b/file hard; ln -s c/b/file soft; mkfifo pipe; rm c/b/file; cat hard
        truncate -s 2 hard; chmod 4750 hard; touch -d @1000000000 hard; chown 7:8 hard
        stat -c '%n %s %a %u:%g %Y' hard
        echo gone >gone; exec 4<gone; rm gone; stat -Lc %h /dev/fd/4; cat <&4
        cat absolute up/private || :
        touch fixed/new || mount -o remount,rw /data/fixed; rm -f fixed/noise || :
        exec 3<open 5>>log; read line <&3; echo guest >&5; test ! -e new
        echo waiting; read go
        cat new - log <&3; echo guest again >&5"#;
    let path = scratch("volume").join("vm.rec");
    let mut recorder = Mode::Auto
        .apply(relog!["record", "-o", path])
        .args([volume(&fixed, "/data/fixed:ro"), volume(&shared, "/data")])
        .args(["--", "sh", "-c", script])
        .spawn();
    recorder.wait_for("waiting");
    assert!(fs::read(shared.join("copy")).unwrap() == noise);
    fs::write(shared.join("new"), "new\n").unwrap();
    fs::write(shared.join("open"), "ONE\nTWO\n").unwrap();
    writeln!(fs::File::options().append(true).open(shared.join("log")).unwrap(), "host").unwrap();
    recorder.send("\n");
    let recording = Recording { path, output: recorder.wait().with_status(0) };

    let sums = Run::new("md5sum").input(&noise[..]).succeeds().text().repeat(2);
    let rest = "\
500
made
hard 2 750 7:8 1000000000
0
gone
cat: can't open 'absolute': No such file or directory
cat: can't open 'up/private': No such file or directory
touch: fixed/new: Read-only file system
rm: can't remove 'fixed/noise': Read-only file system
waiting
new
TWO
guest
host
";
    assert_eq!(recording.output.text(), sums + rest);
    assert_eq!(text(&shared.join("log")), "guest\nhost\nguest again\n");
    assert_eq!(fs::read_link(shared.join("soft")).unwrap(), Path::new("c/b/file"));
    let [hard, made] = ["hard", "c/b"].map(|name| shared.join(name).metadata().unwrap());
    assert_eq!((hard.mode(), hard.uid(), made.mode()), (0o100_750, made.uid(), 0o40_777));

    let log = recording.info()["log_bytes"].as_u64().unwrap() as usize;
    assert!((4 * MIB..8 * MIB).contains(&log), "12 MiB of reads took {log} bytes");
    [shared, fixed].iter().for_each(|folder| fs::remove_dir_all(folder).unwrap());
    recording.assert_replays();
    let slice = recording.stage(&["slice", "--process", "stat"]);
    assert!(relog!["replay", slice].succeeds().text().contains("hard 2 750"));
}

/// The window begins at a checkpoint that was taken amid requests.
#[test]
fn the_commands_user_owns_a_volume_and_a_flight_recorders_window_replays() {
    let shared = scratch("shared");
    fs::write(shared.join("count"), "0\n").unwrap();
    let script = "set -e; cd /data; echo early
        sleep 4 & while kill -0 $! 2>/dev/null; do read n <count; echo $((n + 1)) >count; done
        stat -c %U . count; cat count";
    let kernel = newer_kernel();
    let recording = Recording::with(Mode::Auto, |record| {
        record
            .args(["--keep-last=1s", "--user=nobody", &volume(&shared, "/data"), "--kernel"])
            .args([kernel.vmlinux, "--modules".into(), kernel.modules.unwrap()])
            .args(["--", "sh", "-c", script])
    });
    let expected = format!("nobody\nnobody\n{}", text(&shared.join("count")));
    fs::remove_dir_all(shared).unwrap();
    relog!["verify", recording.path].succeeds();
    assert_eq!(relog!["replay", recording.path].succeeds().text(), expected);
}

#[test]
fn each_bad_volume_gets_one_message_before_boot() {
    let folder = scratch("bad-volumes");
    fs::write(folder.join("file"), "").unwrap();
    let many: Vec<_> = (0..16).map(|number| format!(".:/{number}")).collect();
    for (volumes, message) in [
        ("missing:/data", "cannot share the folder missing: No such file"),
        ("file:/data", "file, which is not a folder"),
        (".", "it looks like"),
        (":/data", "it looks like"),
        (".:data", "it looks like"),
        (".:/data:z", "only :ro or :rw"),
        (".:/", "use --rootfs"),
        (".:/data/..", "without .."),
        (".:/proc/data", "needs /proc for itself"),
        (".:/data .:/data/", "two volumes are at /data"),
        (&many.join(" "), "at most 15 disks and volumes"),
    ] {
        let options = volumes.split(' ').map(|volume| format!("--volume={volume}"));
        let run = relog!["run", "--console"].args(options).args(["--", "true"]).within(&folder);
        let output = run.fails(125, message);
        assert!(!output.stderr.contains("Linux version"), "{output}");
    }
}
