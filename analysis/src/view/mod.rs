//! A recording as one HTML file that stands alone.
//!
//! `data` turns the answers of other analyses into JSON. The folder `page` has what shows it:
//! JavaScript modules as they are written, which an import map carries as data URLs. So nothing is
//! bundled, and the build needs no Node.js.
//!
//! Text from the guest is only ever in the JSON, where it cannot end its element, and the page only
//! ever makes text nodes of it. The page's own policy forbids every request and any other script.

mod data;
mod entries;
mod flames;

use std::collections::BTreeMap;
use std::path::Path;

use data_encoding::BASE64;
use relog_recording::Reader;
use sha2::{Digest, Sha256};

use crate::io::IoHistory;
use crate::overview::Overview;
use crate::profile::Profile;
use data::{Data, Limits};

/// The data leaves room for the rest within 10 MB.
const MOST_DATA_BYTES: usize = 9_500_000;

const MODULES: [(&str, &str); 13] = [
    ("#commands", include_str!("page/commands.js")),
    ("#data", include_str!("page/data.js")),
    ("#details", include_str!("page/details.js")),
    ("#dom", include_str!("page/dom.js")),
    ("#flame", include_str!("page/flame.js")),
    ("#format", include_str!("page/format.js")),
    ("#list", include_str!("page/list.js")),
    ("#main", include_str!("page/main.js")),
    ("#paint", include_str!("page/paint.js")),
    ("#rows", include_str!("page/rows.js")),
    ("#state", include_str!("page/state.js")),
    ("#tabs", include_str!("page/tabs.js")),
    ("#timeline", include_str!("page/timeline.js")),
];
const START: &str = r##"import "#main";"##;
const STYLE: &str = include_str!("page/style.css");
const BODY: &str = include_str!("page/body.html");

/// What a page shows.
pub struct Page<'a> {
    /// The recording's file, for the commands that the page offers.
    pub path: &'a Path,
    /// The recording.
    pub recording: &'a Reader,
    /// Its processes and output.
    pub overview: &'a Overview,
    /// Its files and connections.
    pub io: &'a IoHistory,
    /// Its profile.
    pub profile: &'a Profile,
    /// What could not be found out, each as a sentence.
    pub omissions: &'a [String],
}

impl Page<'_> {
    /// The page, which is smaller than 10 MB and says what it left out to be so.
    pub fn html(&self) -> String {
        let url = |source: &str| {
            format!("data:text/javascript;base64,{}", BASE64.encode(source.as_bytes()))
        };
        let imports: BTreeMap<_, _> = MODULES.map(|(name, source)| (name, url(source))).into();
        let imports = serde_json::json!({ "imports": imports }).to_string();
        let [style_hash, imports_hash, start_hash] = [STYLE, &imports, START]
            .map(|source| format!("'sha256-{}'", BASE64.encode(&Sha256::digest(source))));
        let policy = format!(
            "default-src 'none'; base-uri 'none'; style-src {style_hash}; \
             script-src {imports_hash} {start_hash} data:"
        );
        let data = self.json();
        format!(
            r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>relog</title>
<style>{STYLE}</style>
{BODY}<script id="data" type="application/json">{data}</script>
<script type="importmap">{imports}</script>
<script type="module">{START}</script>
</html>
"#
        )
    }

    /// The most data that fits.
    fn json(&self) -> String {
        let json = |limits| {
            let json = serde_json::to_string(&Data::new(self, &limits));
            json.expect("the data has only strings for keys").replace('<', "\\u003c")
        };
        let mut attempts = Limits::ever_tighter().map(json);
        let fitting = attempts.find(|json| json.len() <= MOST_DATA_BYTES);
        fitting.expect("the tightest limits leave next to nothing")
    }
}
