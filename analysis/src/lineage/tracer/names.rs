//! What the sites are called in an answer.

use relog_introspect::Text;

use super::Tracer;
use crate::lineage::graph::Crossing;
use crate::lineage::place::Site;
use crate::lineage::survey::Subject;

/// A site as a place.
#[derive(Clone, Debug)]
pub(in crate::lineage) struct Name {
    pub place: Text,
    /// What else there is to know of it.
    pub about: Option<String>,
}

impl Tracer<'_> {
    pub(super) fn name_sites(&mut self) {
        for node in &self.trace.graph.nodes {
            if let Crossing::Put(site) = &node.crossing
                && !self.trace.names.contains_key(site)
            {
                let name = Name { place: self.place_of(site), about: self.about(site) };
                self.trace.names.insert(site.clone(), name);
            }
        }
    }

    fn place_of(&self, site: &Site) -> Text {
        let with_path = |kind: &str, path: &Text| Text([kind.as_bytes(), &path.0].concat());
        let asked = &self.survey.query.place.name;
        let name = match (site, &self.survey.subject) {
            (Site::Memory, _) => return asked.clone(),
            (Site::File(file), Subject::Version(own, ..)) if own == file => return asked.clone(),
            (Site::File(file), Subject::Versions(own, _)) if own.contains(file) => {
                return asked.clone();
            }
            (Site::File(file), _) => {
                let kernel = self.traffic.kernel().expect("only a kernel has files");
                return with_path("file:", &kernel.files.table.get(*file).path);
            }
            (Site::NamedPipe(path), _) => return with_path("pipe:", path),
            (Site::Device(path), _) => return with_path("device:", path),
            (Site::Stdin, _) => "stdin".into(),
            (Site::Stdout, _) => "stdout".into(),
            (Site::Stderr, _) => "stderr".into(),
            (Site::Received(id), _) => format!("received:{id}"),
            (Site::Sent(id), _) => format!("sent:{id}"),
            (Site::Pipe(number), _) => format!("pipe:{number}"),
            (Site::Socket(number), _) => format!("socket:{number}"),
            (Site::Descriptor(pid, descriptor), _) => format!("descriptor:{pid}:{descriptor}"),
            (Site::Arguments(pid), _) => format!("arguments:{pid}"),
        };
        Text(name.into_bytes())
    }

    fn about(&self, site: &Site) -> Option<String> {
        let kernel = self.traffic.kernel()?;
        let endpoints = |id| kernel.flows.get(id).endpoints;
        match *site {
            Site::Received(id) => {
                Some(format!("{} from {}", endpoints(id).protocol, endpoints(id).remote))
            }
            Site::Sent(id) => {
                Some(format!("{} to {}", endpoints(id).protocol, endpoints(id).remote))
            }
            Site::File(file) => {
                let table = &kernel.files.table;
                table
                    .named(&table.get(file).path)
                    .is_none_or(|named| named != file)
                    .then(|| "gone".into())
            }
            _ => None,
        }
    }
}
