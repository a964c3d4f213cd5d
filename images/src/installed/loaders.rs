//! What a disk's boot loader would start: GRUB, systemd-boot or extlinux, or else the newest kernel.

use std::io;

use super::{
    grub::{self, Variables},
    volumes::Volume,
};

/// Where /boot is on the root's file system, and on one of its own.
const BOOT_FOLDERS: [&str; 2] = ["/boot", ""];

/// One way to boot. Paths are those of some file system on the disk.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Entry {
    /// For each submenu that holds it, and then for itself, the names that select it.
    pub names: Vec<Vec<String>>,
    pub kernel: String,
    pub initrds: Vec<String>,
    /// The words of the kernel's command line.
    pub options: Vec<String>,
}

#[derive(Default)]
pub(super) struct Menu {
    pub entries: Vec<Entry>,
    /// The entry that starts by itself. Within a submenu it is `SUBMENU>ENTRY`.
    pub default: String,
}

impl Menu {
    /// The default entry, or else the first that starts Linux.
    fn choose(mut self) -> Option<Entry> {
        self.entries.retain(|entry| !entry.kernel.is_empty());
        let wanted: Vec<String> = self.default.split('>').map(Into::into).collect();
        let is_default = |entry: &Entry| {
            entry.names.len() == wanted.len()
                && entry.names.iter().zip(&wanted).all(|(names, name)| names.contains(name))
        };
        let index = self.entries.iter().position(is_default).unwrap_or(0);
        self.entries.into_iter().nth(index)
    }
}

/// The entry that would start, and the volume that names it.
pub(super) fn find(volumes: &[Volume]) -> io::Result<Option<(Entry, &Volume)>> {
    type Loader = fn(&Volume, &[Volume]) -> io::Result<Option<Entry>>;
    for loader in [grub as Loader, systemd_boot, extlinux, newest_kernel] {
        for volume in volumes {
            if let Some(entry) = loader(volume, volumes)? {
                return Ok(Some((entry, volume)));
            }
        }
    }
    Ok(None)
}

fn in_boot(names: &[&str]) -> Vec<String> {
    BOOT_FOLDERS
        .iter()
        .flat_map(|boot| names.iter().map(move |name| format!("{boot}{name}")))
        .collect()
}

fn grub(volume: &Volume, all: &[Volume]) -> io::Result<Option<Entry>> {
    let vendors = volume.list("/EFI")?.into_iter().map(|vendor| format!("/EFI/{vendor}"));
    let listed = |variables: &Variables| {
        let mut lists = all.iter().map(|volume| listed_entries(volume, variables));
        lists.find(|list| !list.as_ref().is_ok_and(Vec::is_empty)).unwrap_or(Ok(Vec::new()))
    };
    for folder in in_boot(&["/grub", "/grub2"]).into_iter().chain(vendors) {
        let Some(script) = volume.read_text(&format!("{folder}/grub.cfg"))? else { continue };
        let saved = volume.read_text(&format!("{folder}/grubenv"))?.unwrap_or_default();
        if let Some(entry) = grub::menu(&script, &saved, listed)?.choose() {
            return Ok(Some(entry));
        }
    }
    Ok(None)
}

fn systemd_boot(volume: &Volume, _: &[Volume]) -> io::Result<Option<Entry>> {
    let text = volume.read_text("/loader/loader.conf")?.unwrap_or_default();
    let default = settings(&text).find(|(key, _)| key == "default").unwrap_or_default().1;
    Ok(Menu { entries: listed_entries(volume, &Variables::new())?, default: default.into() }
        .choose())
}

/// The entries that have a file each, as the Boot Loader Specification says, with the newest first.
/// A word of theirs may be a variable of GRUB's.
fn listed_entries(volume: &Volume, variables: &Variables) -> io::Result<Vec<Entry>> {
    let words = |text: &str| -> Vec<String> {
        let expanded = text.split_whitespace().map(|word| match word.strip_prefix('$') {
            Some(name) => variables.get(name.trim_matches(['{', '}'])).map_or("", String::as_str),
            None => word,
        });
        expanded.flat_map(str::split_whitespace).map(Into::into).collect()
    };
    let mut entries = Vec::new();
    for folder in in_boot(&["/loader/entries"]) {
        for file in volume.list(&folder)? {
            let Some(id) = file.strip_suffix(".conf") else { continue };
            let text = volume.read_text(&format!("{folder}/{file}"))?.unwrap_or_default();
            let mut names = vec![entries.len().to_string(), id.into(), file.clone()];
            let mut entry = Entry::default();
            for (key, value) in settings(&text) {
                match key.as_str() {
                    "title" => names.push(value.into()),
                    "linux" => entry.kernel = value.into(),
                    "initrd" => entry.initrds.extend(words(value)),
                    "options" => entry.options.extend(words(value)),
                    _ => {}
                }
            }
            entries.push(Entry { names: vec![names], ..entry });
        }
    }
    Ok(entries)
}

fn extlinux(volume: &Volume, _: &[Volume]) -> io::Result<Option<Entry>> {
    let files =
        ["/extlinux.conf", "/extlinux/extlinux.conf", "/syslinux.cfg", "/syslinux/syslinux.cfg"];
    for file in in_boot(&files) {
        if let Some((text, (folder, _))) = volume.read_text(&file)?.zip(file.rsplit_once('/')) {
            return Ok(extlinux_menu(&text, folder).choose());
        }
    }
    Ok(None)
}

fn extlinux_menu(text: &str, folder: &str) -> Menu {
    let path = |name: &str| match name.strip_prefix("../") {
        Some(name) => format!("{}/{name}", folder.rsplit_once('/').unwrap_or_default().0),
        None if name.starts_with('/') => name.into(),
        None => format!("{folder}/{name}"),
    };
    let (mut menu, mut label) = (Menu::default(), "");
    for (key, value) in settings(text) {
        match (key.as_str(), menu.entries.last_mut()) {
            ("default", _) => menu.default = value.into(),
            ("menu", _) if value.eq_ignore_ascii_case("default") => menu.default = label.into(),
            ("label", _) => {
                label = value;
                menu.entries.push(Entry { names: vec![vec![label.into()]], ..Entry::default() });
            }
            ("linux" | "kernel", Some(entry)) if !value.ends_with(".c32") => {
                entry.kernel = path(value)
            }
            ("initrd", Some(entry)) => entry.initrds.extend(value.split(',').map(path)),
            ("append", Some(entry)) => {
                for word in value.split_whitespace() {
                    match word.strip_prefix("initrd=") {
                        Some(names) => entry.initrds.extend(names.split(',').map(path)),
                        None => entry.options.push(word.into()),
                    }
                }
            }
            _ => {}
        }
    }
    menu
}

/// The first word of each line, in lower case, and the rest.
fn settings(text: &str) -> impl Iterator<Item = (String, &str)> {
    let pairs = text.lines().filter_map(|line| line.trim().split_once(char::is_whitespace));
    pairs.map(|(key, value)| (key.to_ascii_lowercase(), value.trim()))
}

/// For a system without a boot loader: the kernel of the highest version, with its initramfs.
fn newest_kernel(volume: &Volume, all: &[Volume]) -> io::Result<Option<Entry>> {
    for folder in ["/boot", "/"] {
        let names = volume.list(folder)?;
        let versioned = names.iter().find(|name| name.starts_with("vmlinuz-"));
        let Some(kernel) = versioned.or(names.iter().find(|name| *name == "vmlinuz")) else {
            continue;
        };
        let version = &kernel["vmlinuz".len()..];
        let initrds =
            [("initrd.img", ""), ("initramfs", ".img"), ("initramfs", ""), ("initrd", "")];
        let mut initrds = initrds.map(|(start, end)| format!("{start}{version}{end}")).into_iter();
        let path = |name: &String| format!("{}/{name}", folder.trim_end_matches('/'));
        let initrds = initrds.find(|name| names.contains(name)).iter().map(path).collect();
        let options = root_option(volume, all)?.into_iter().chain(["rw".into()]).collect();
        return Ok(Some(Entry { names: Vec::new(), kernel: path(kernel), initrds, options }));
    }
    Ok(None)
}

/// Names the first volume that looks like a root, beginning with `first`.
fn root_option(first: &Volume, all: &[Volume]) -> io::Result<Option<String>> {
    for volume in [first].into_iter().chain(all) {
        if volume.list("/")?.iter().any(|name| name == "sbin") {
            let number = volume.partition.map(|number| number.to_string());
            return Ok(Some(format!("root=/dev/vda{}", number.unwrap_or_default())));
        }
    }
    Ok(None)
}
