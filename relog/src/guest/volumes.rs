//! The values of `--volume`.

use std::{
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
    path::{Component, PathBuf},
};

use relog_images::Mount;
use relog_vmm::host::Volume;

/// Where the guest's kernel and init keep what they need.
const RESERVED: [&str; 4] = ["/dev", "/proc", "/sys", "/.relog"];

/// The two ends of one shared folder.
#[derive(Clone)]
pub struct SharedFolder {
    pub host: Volume,
    pub guest: Mount,
}

/// Reads `HOST:GUEST[:ro]`. HOST may hold colons.
pub fn parse(text: OsString) -> Result<SharedFolder, String> {
    const FORM: &str = "it looks like ./data:/srv/data or ./data:/srv/data:ro";
    let text = text.as_bytes();
    let colon = text.windows(2).rposition(|pair| pair == b":/").filter(|&at| at > 0).ok_or(FORM)?;
    let mut fields = text[colon + 1..].splitn(2, |&byte| byte == b':');
    let [folder, path] = [&text[..colon], fields.next().unwrap_or_default()]
        .map(|bytes| PathBuf::from(OsStr::from_bytes(bytes)));
    let read_only = match fields.next() {
        Some(b"ro") => true,
        Some(b"rw") | None => false,
        Some(_) => return Err("only :ro or :rw can follow the guest's path".into()),
    };
    if path.components().any(|part| part == Component::ParentDir) {
        return Err("write the guest's path without ..".into());
    }
    if path.parent().is_none() {
        return Err("a volume cannot be the guest's root; use --rootfs for that".into());
    }
    if let Some(reserved) = RESERVED.iter().find(|reserved| path.starts_with(reserved)) {
        return Err(format!("the guest needs {reserved} for itself"));
    }
    Ok(SharedFolder { host: Volume { folder, read_only }, guest: Mount { path, read_only } })
}

/// Tells the user of a guest without relog's init what that would have done.
pub fn explain_mounting(folders: &[SharedFolder]) {
    for (index, SharedFolder { guest, .. }) in folders.iter().enumerate() {
        let (tag, path) = (Mount::tag(index), guest.path.display());
        tracing::warn!(
            "this guest runs its own init, and has to mount its volume: mount -t virtiofs {tag} {path}"
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hosts_path_may_hold_colons() {
        let SharedFolder { host, guest } = parse("a:/b:c:/srv:ro".into()).unwrap();
        assert_eq!(host, Volume { folder: "a:/b:c".into(), read_only: true });
        assert_eq!(guest, Mount { path: "/srv".into(), read_only: true });
    }
}
