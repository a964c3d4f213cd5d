//! Confines relog to what its command line named, since recordings and guests may come from anyone.
//!
//! A verb says what it needs in its [`Confined::needs`]; for `run` and `record` that is
//! `guest/needs.rs`. Everything else is refused: files and ports by Landlock (`files`), and system
//! calls by seccomp (`calls`). A refused file shows as "Permission denied", and a refused call as
//! "Function not implemented".
//!
//! Landlock binds only the calling thread and those that it starts, so enter the sandbox before
//! starting any thread. No program can be started inside it, so start helpers before too.

mod calls;
mod files;
mod needs;

pub use calls::Calls;
pub use needs::Needs;

use crate::{error::Result, leftovers};

/// The arguments of a verb that runs in the sandbox.
pub trait Confined {
    /// All that it needs, beside memory, threads and the descriptors that are already open.
    fn needs(&self) -> Needs;
}

/// Confines this process, for good. A signal that ends it removes the folders made for it.
pub fn enter(needs: Needs) -> Result {
    let guard = (!needs.folders.is_empty()).then(leftovers::Guard::new);
    let filter = enter_in_part(needs)?;
    guard.into_iter().for_each(leftovers::Guard::start);
    filter.apply()
}

/// The first half of [`enter`], for a verb that handles signals itself, and that has yet to open
/// devices and ports. It may start threads before it applies the rest.
pub fn enter_in_part(needs: Needs) -> Result<Filter> {
    needs.folders.iter().for_each(|folder| leftovers::make_folder(folder));
    files::confine(&needs)?;
    Ok(Filter(needs.calls))
}

/// The half of the sandbox that has not been entered yet.
#[must_use]
pub struct Filter(Vec<Calls>);

impl Filter {
    /// Confines the system calls of all threads.
    pub fn apply(self) -> Result {
        calls::confine(&self.0)
    }
}
