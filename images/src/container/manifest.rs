//! Picks one image from those that a layout or an archive lists.

use std::io;

use oci_spec::image::{
    ANNOTATION_REF_NAME, Arch, Descriptor, ImageIndex, ImageManifest, MediaType, Os,
};
use serde::Deserialize;

use super::{invalid, store::Store};

const DOCKER_LIST: &str = "manifest.json";
const OCI_INDEX: &str = "index.json";
const DOCKER_INDEX_TYPE: &str = "application/vnd.docker.distribution.manifest.list.v2+json";

/// The names of an image's files. An entry of `docker save`'s list has this form.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Manifest {
    pub config: String,
    /// The lowest first.
    pub layers: Vec<String>,
    repo_tags: Option<Vec<String>>,
}

impl Manifest {
    /// The image with this tag, or without one the only image.
    pub fn choose(store: &Store, tag: Option<&str>) -> io::Result<Self> {
        // Docker writes both lists, and only its own leaves out the platforms that it did not save.
        if store.contains(DOCKER_LIST) {
            let images: Vec<Self> = store.json(DOCKER_LIST)?;
            pick(images, tag, |image| image.repo_tags.clone().unwrap_or_default())
        } else if store.contains(OCI_INDEX) {
            Self::from_layout(store, tag)
        } else {
            Err(invalid(format_args!(
                "it has no {OCI_INDEX} or {DOCKER_LIST}, as an OCI layout or a `docker save` archive \
                 does; for a plain tree of files, use --rootfs"
            )))
        }
    }

    fn from_layout(store: &Store, tag: Option<&str>) -> io::Result<Self> {
        let mut chosen = pick(for_this_platform(&store.json(OCI_INDEX)?)?, tag, |image| {
            let name = image.annotations().iter().flat_map(|all| all.get(ANNOTATION_REF_NAME));
            name.cloned().collect()
        })?;
        // Each index is checked against its digest, so they cannot form a loop.
        while is_index(chosen.media_type()) {
            chosen = for_this_platform(&store.json(&blob(&chosen)?)?)?.remove(0);
        }
        let manifest: ImageManifest = store.json(&blob(&chosen)?)?;
        Ok(Self {
            config: blob(manifest.config())?,
            layers: manifest.layers().iter().map(blob).collect::<io::Result<_>>()?,
            repo_tags: None,
        })
    }
}

fn pick<T>(images: Vec<T>, tag: Option<&str>, tags: impl Fn(&T) -> Vec<String>) -> io::Result<T> {
    let known: Vec<_> = images.iter().flat_map(&tags).collect();
    let known = if known.is_empty() { "none".into() } else { known.join(", ") };
    let is_wanted = |image: &T| tag.is_none_or(|tag| tags(image).iter().any(|own| own == tag));
    let mut wanted = images.into_iter().filter(is_wanted);
    match (wanted.next(), wanted.next(), tag) {
        (Some(image), None, _) | (Some(image), _, Some(_)) => Ok(image),
        (Some(_), Some(_), None) => Err(invalid(format_args!(
            "it holds several images; choose one as PATH:TAG (its tags: {known})"
        ))),
        (None, _, Some(tag)) => {
            Err(invalid(format_args!("it has no tag {tag} (its tags: {known})")))
        }
        (None, _, None) => Err(invalid("it holds no image")),
    }
}

/// The entries of an index that may run here; at least one.
fn for_this_platform(index: &ImageIndex) -> io::Result<Vec<Descriptor>> {
    let mut entries = index.manifests().clone();
    entries.retain(|entry| {
        let platform = entry.platform().as_ref();
        platform.is_none_or(|one| (one.os(), one.architecture()) == (&Os::Linux, &Arch::Amd64))
    });
    if entries.is_empty() { Err(invalid("it holds no image for linux/amd64")) } else { Ok(entries) }
}

fn is_index(kind: &MediaType) -> bool {
    [MediaType::ImageIndex, DOCKER_INDEX_TYPE.into()].contains(kind)
}

fn blob(descriptor: &Descriptor) -> io::Result<String> {
    match descriptor.as_digest_sha256() {
        Some(digest) => Ok(format!("blobs/sha256/{digest}")),
        None => Err(invalid(format_args!("{} is not a SHA-256 digest", descriptor.digest()))),
    }
}
