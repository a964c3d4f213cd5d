//! Secrets that come from a volume.

use std::fs;

use relog_tests::{Mode, Recording, relog, scratch};

use super::{processes, redact, replay, search::Fragments};

const SECRET: &str = "Hq4xTz9wKd2mVb7c";
const HOST_FOLDER: &str = "Zr8pYv3nWj6f";

#[test]
fn neither_a_secret_nor_its_hash_survives_a_volume_and_the_hosts_path_is_not_stored() {
    let shared = scratch("secrets").join(HOST_FOLDER);
    fs::create_dir(&shared).unwrap();
    fs::write(shared.join("key"), SECRET).unwrap();
    fs::write(shared.join("note"), "harmless\n").unwrap();
    // The hash leaves the guest's memory, and is not recognised as a secret when it comes back.
    let script = "cd /data; /bin/cat note key; md5sum key >sum
        echo 3 >/proc/sys/vm/drop_caches; cat sum";
    let recording = Recording::with(Mode::Soft, |record| {
        record.arg(format!("--volume={}:/data", shared.display())).args(["--", "sh", "-c", script])
    });
    let hash = &fs::read_to_string(shared.join("sum")).unwrap()[..32];
    fs::remove_dir_all(shared).unwrap();
    let original = relog!["dump", recording.path].succeeds().text();
    assert!(original.contains(SECRET) && !original.contains(HOST_FOLDER));
    assert!(recording.output.text().contains(hash));

    let since_start = format!("{}..", processes(&recording.path, "/bin/cat")[0]["start"]);
    let (clean, _) = redact(&recording.path, &["--string", SECRET, "--time", &since_start]);
    assert_eq!(Fragments::of([SECRET, hash, HOST_FOLDER]).find(&clean), None);
    assert!(replay(&clean).starts_with("harmless\n"));
}
