//! What can have reached what, to judge by who used which file, pipe and connection.
//!
//! This is far coarser than taint, and costs nothing. It spares a backward question the inputs of
//! all the processes that have nothing to do with it.

use relog_introspect::io::{Direction, Endpoints, KernelCall};
use relog_introspect::{Change, Mapping, ProcessEvent, Text};
use relog_replay::Stop;
use rustc_hash::{FxHashMap, FxHashSet};

use super::place::Site;
use super::traffic::{Channel, KernelTraffic, News};
use crate::files::{FileId, NewBytes, Note};
use crate::io::Seen;

/// Files here are parts of programs, and not their input, unless the recording wrote them.
const INSTALLED: [&str; 11] = [
    "/.relog/",
    "/etc/ld.so.cache",
    "/lib/",
    "/lib64/",
    "/usr/lib/",
    "/usr/lib64/",
    "/usr/local/lib/",
    "/usr/local/share/perl",
    "/usr/share/locale/",
    "/usr/share/nodejs/",
    "/usr/share/perl",
];

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Holder {
    Process(u32),
    Site(Site),
    /// All local sockets and pseudo-terminals, since their ends are not paired.
    Paired,
    /// All shared memory.
    Shared,
}

impl From<Site> for Holder {
    fn from(site: Site) -> Self {
        match site {
            Site::Socket(_) => Self::Paired,
            Site::Device(path) if path.0.starts_with(b"/dev/pt") || path.0 == b"/dev/tty" => {
                Self::Paired
            }
            Site::Arguments(pid) => Self::Process(pid),
            site => Self::Site(site),
        }
    }
}

/// Who has passed bytes to whom, so far.
#[derive(Default)]
pub(super) struct Contacts {
    /// For each receiver, its senders, and the guest time from which each may have sent.
    senders: FxHashMap<Holder, FxHashMap<Holder, u64>>,
    programs: FxHashSet<Text>,
}

/// What may have had a part in some bytes.
pub(super) struct Reach {
    holders: FxHashSet<Holder>,
    programs: FxHashSet<Text>,
}

impl Contacts {
    /// Starts with the processes that exist.
    pub fn new(kernel: &KernelTraffic) -> Self {
        let mut contacts = Self::default();
        for process in kernel.watch.replay.processes().processes() {
            process.mappings.values().for_each(|it| contacts.map(process.id.pid, it, 0));
        }
        contacts
    }

    pub fn see(&mut self, kernel: &KernelTraffic, news: &News) {
        let time = kernel.watch.replay.time();
        let actor = || kernel.watch.view().actor().map(|actor| actor.pid);
        for note in &news.notes {
            match note {
                // The process that has stored to a page is no longer on the CPU.
                Note::Changed(file, _, NewBytes::Mapped(_)) => {
                    self.add(Holder::Shared, Site::File(*file).into(), time);
                }
                Note::Changed(file, ..) => self.write(actor(), *file, time),
                _ => {}
            }
        }
        for &file in &news.uses {
            for direction in [Direction::In, Direction::Out] {
                let allows = kernel.watch.view().allows(file, direction);
                let channel = allows.then(|| kernel.channel(file, direction)).flatten();
                if let Some((channel, pid)) = channel.zip(actor()) {
                    self.use_channel(kernel, pid, channel, direction);
                }
            }
        }
        match &news.seen {
            &Seen::Call(KernelCall::UsesSocket(endpoints)) => {
                actor().into_iter().for_each(|pid| self.use_socket(kernel, pid, &endpoints));
            }
            Seen::Stop(Stop::Process(ProcessEvent {
                process,
                change: Change::Mappings { mappings, .. },
            })) => {
                mappings.iter().for_each(|mapping| self.map(process.pid, mapping, time));
            }
            _ => {}
        }
    }

    fn add(&mut self, from: Holder, to: Holder, time: u64) {
        self.senders.entry(to).or_default().entry(from).or_insert(time);
    }

    fn write(&mut self, pid: Option<u32>, file: FileId, time: u64) {
        if let Some(pid) = pid {
            self.add(Holder::Process(pid), Site::File(file).into(), time);
        }
    }

    fn map(&mut self, pid: u32, mapping: &Mapping, time: u64) {
        if mapping.rights.execute {
            self.programs.insert(mapping.path.clone());
        }
        if mapping.rights.shared {
            self.add(Holder::Shared, Holder::Process(pid), time);
        }
        if mapping.rights.shared && mapping.rights.write {
            self.add(Holder::Process(pid), Holder::Shared, time);
        }
    }

    fn use_channel(
        &mut self,
        kernel: &KernelTraffic,
        pid: u32,
        channel: Channel,
        direction: Direction,
    ) {
        let (process, time) = (Holder::Process(pid), kernel.watch.replay.time());
        match (channel, direction) {
            (Channel::Internet(endpoints, _), _) => self.use_socket(kernel, pid, &endpoints),
            (Channel::Stored(Some(site)) | Channel::Stream(site), Direction::In) => {
                self.add(site.into(), process, time);
            }
            (Channel::Stream(Site::Device(path)), _) if path.0 == b"/dev/null" => {}
            (Channel::Stream(site), Direction::Out) => self.add(process, site.into(), time),
            (Channel::Stored(_), _) => {}
        }
    }

    fn use_socket(&mut self, kernel: &KernelTraffic, pid: u32, endpoints: &Endpoints) {
        if let Some(id) = kernel.flows.find(endpoints) {
            self.use_connection(pid, id, kernel.watch.replay.time());
        }
    }

    fn use_connection(&mut self, pid: u32, id: usize, time: u64) {
        self.add(Site::Received(id).into(), Holder::Process(pid), time);
        self.add(Holder::Process(pid), Site::Sent(id).into(), time);
    }

    /// What can have reached `target` by now.
    pub fn reach(mut self, kernel: &KernelTraffic, target: Holder) -> Reach {
        for connection in kernel.flows.connections() {
            let (id, time) = (connection.id, connection.start.time);
            connection.owner.iter().for_each(|owner| self.use_connection(owner.pid, id, time));
            for peer in connection.peer.into_iter() {
                self.add(Site::Sent(peer).into(), Site::Received(id).into(), time);
            }
        }
        let mut forks = FxHashMap::<_, Vec<_>>::default();
        for child in kernel.watch.replay.processes().processes() {
            let fork = child.parent.map(|parent| (Holder::Process(parent.pid), child.start));
            forks.entry(Holder::Process(child.id.pid)).or_default().extend(fork);
        }

        // For each holder, the last time at which something that it got can matter.
        let mut deadlines = FxHashMap::default();
        let mut pending = vec![(target, u64::MAX)];
        while let Some((holder, deadline)) = pending.pop() {
            if deadlines.get(&holder).is_some_and(|&known| known >= deadline) {
                continue;
            }
            let senders = self.senders.get(&holder).into_iter().flatten();
            let in_time = senders.filter(|&(_, &since)| since <= deadline);
            // A child gets nothing that its parent learns after the fork.
            let parents = forks.get(&holder).into_iter().flatten();
            pending.extend(parents.map(|(parent, fork)| (parent.clone(), deadline.min(*fork))));
            pending.extend(in_time.map(|(sender, _)| (sender.clone(), deadline)));
            deadlines.insert(holder, deadline);
        }
        Reach { holders: deadlines.into_keys().collect(), programs: self.programs }
    }
}

impl Reach {
    pub fn has(&self, site: &Site) -> bool {
        self.holders.contains(&site.clone().into())
    }

    /// Whether a file is a program or a part of one. To taint it would taint all that it does.
    pub fn is_installed(&self, path: &Text) -> bool {
        self.programs.contains(path)
            || path.0.ends_with(b".ko")
            || INSTALLED.iter().any(|folder| path.0.starts_with(folder.as_bytes()))
    }
}
