//! Mounts the folders that the host shares.

use std::{fs, io, os::unix::fs::chown};

use crate::{
    Context, command,
    job::{Job, Mount},
    sys,
};

pub fn mount(job: &Job) -> io::Result<()> {
    let account = job.user.as_deref().map(command::find_account).transpose()?;
    let owner = account.map_or((0, 0), |account| (account.uid, account.gid));
    let mut volumes: Vec<_> = job.volumes.iter().enumerate().collect();
    // One inside another comes after it.
    volumes.sort_by_key(|(_, volume)| &volume.path);
    volumes.into_iter().try_for_each(|(index, volume)| {
        mount_one(&Mount::tag(index), volume, owner)
            .context(format_args!("mounting the volume at {}", volume.path.display()))
    })
}

fn mount_one(tag: &str, volume: &Mount, (uid, gid): (u32, u32)) -> io::Result<()> {
    fs::create_dir_all(&volume.path)?;
    sys::mount(tag, &volume.path, "virtiofs", "")?;
    // The host gives every file the owner of the top folder, and changes none of its own.
    chown(&volume.path, Some(uid), Some(gid))?;
    if volume.read_only { sys::make_read_only(&volume.path) } else { Ok(()) }
}
