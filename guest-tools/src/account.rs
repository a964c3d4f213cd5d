//! Finds the ids that `USER[:GROUP]` stands for, by the rules of `docker run`. Both sides compile
//! this file: init has the last word, and the host refuses a bad name early where it can.

/// The file that names users.
pub const USERS_PATH: &str = "/etc/passwd";
/// The file that names groups.
pub const GROUPS_PATH: &str = "/etc/group";

/// Whom a command runs as.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Account {
    /// The user id.
    pub uid: u32,
    /// The primary group.
    pub gid: u32,
    /// All groups, the primary one first.
    pub groups: Vec<u32>,
    /// The home folder.
    pub home: String,
}

impl Account {
    /// Looks `USER[:GROUP]` up in the texts of the two files, or says which name is missing.
    /// A number needs no entry. Naming a group drops the user's other groups.
    pub fn find(wanted: &str, users: &str, groups: &str) -> Result<Self, String> {
        let (user, group) = wanted.split_once(':').unwrap_or((wanted, ""));
        let listed = rows(users).find_map(|row| {
            let [name, _, uid, gid, _, home, ..] = row[..] else { return None };
            (name == user || uid == user).then_some((name, id(uid)?, id(gid)?, home))
        });
        let Some((name, uid, gid, home)) = listed.or_else(|| Some(("", id(user)?, 0, "/"))) else {
            return Err(format!(
                "the guest's {USERS_PATH} has no user {user}; a number needs none"
            ));
        };
        let mut ids = vec![if group.is_empty() { gid } else { group_id(group, groups)? }];
        if group.is_empty() && !name.is_empty() {
            ids.extend(memberships(name, groups).filter(|&other| other != gid));
        }
        Ok(Self { uid, gid: ids[0], groups: ids, home: home.into() })
    }
}

fn group_id(group: &str, groups: &str) -> Result<u32, String> {
    let listed = || id(rows(groups).find(|row| row[0] == group)?.get(2)?);
    id(group).or_else(listed).ok_or_else(|| {
        format!("the guest's {GROUPS_PATH} has no group {group}; a number needs none")
    })
}

fn memberships(user: &str, groups: &str) -> impl Iterator<Item = u32> {
    rows(groups).filter_map(move |row| match row[..] {
        [_, _, gid, members] if members.split(',').any(|member| member == user) => id(gid),
        _ => None,
    })
}

fn rows(file: &str) -> impl Iterator<Item = Vec<&str>> {
    file.lines().map(|line| line.split(':').collect())
}

/// To the kernel, the largest number means no id at all.
fn id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|&id| id != u32::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(wanted: &str) -> Result<(u32, Vec<u32>, String), String> {
        let users = "root:x:0:0::/root:/bin/sh\n\nbroken\nweb:x:33:34:Web:/srv:/bin/false\n";
        let groups = "web:x:34:web\nlog:x:4:other,web\nempty:x:5:\n";
        Account::find(wanted, users, groups).map(|found| (found.uid, found.groups, found.home))
    }

    #[test]
    fn names_and_numbers_follow_dockers_rules() {
        assert_eq!(find("web"), Ok((33, vec![34, 4], "/srv".into())));
        assert_eq!(find("33"), find("web"));
        assert_eq!(find("web:empty"), Ok((33, vec![5], "/srv".into())));
        assert_eq!(find("1000"), Ok((1000, vec![0], "/".into())));
        assert_eq!(find("1000:7"), Ok((1000, vec![7], "/".into())));
        assert!(find("broken").unwrap_err().contains("no user broken"));
        assert!(find("4294967295").unwrap_err().contains("no user"));
        assert!(find("web:staff").unwrap_err().contains("no group staff"));
    }
}
