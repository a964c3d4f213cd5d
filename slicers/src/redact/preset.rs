//! Ready-made patterns for common kinds of secret.

use std::fmt;
use std::str::FromStr;

/// A ready-made pattern.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Preset {
    /// Password hashes as /etc/shadow holds them, with their salts.
    Shadow,
    /// The bodies of PEM private keys.
    Pem,
    /// Bearer tokens, JSON web tokens and the API tokens of well-known services.
    Tokens,
}

impl Preset {
    pub(crate) fn pattern(self) -> &'static str {
        match self {
            // The scheme and its cost are left out of the secret: libraries hold those as text too.
            Self::Shadow => {
                r"(?x) \$ (?: [156] (?: \$rounds=[0-9]{1,9} )? | 2[abxy]\$[0-9]{2} | g?y\$[./0-9A-Za-z]{1,16} | 7 ) \$
                  (?<secret> [./0-9A-Za-z]{0,86} \$ [./0-9A-Za-z]{22,86} | [./0-9A-Za-z]{53} )"
            }
            // A key inside JSON has its line ends as \n. The end marker may be out of reach.
            Self::Pem => {
                r"(?x) -----BEGIN\x20[A-Z0-9\x20]{0,16}PRIVATE\x20KEY(?:\x20BLOCK)?-----
                  (?: \s{1,4} [A-Za-z-]{4,12}:\x20[^\n]{1,80} ){0,3} (?: \s | \\[nr] ){1,16}
                  (?<secret> [0-9A-Za-z+/]{32} [0-9A-Za-z+/=\s\\]* )"
            }
            Self::Tokens => {
                r"(?x) (?: Bearer | bearer ) \x20 (?<secret> [0-9A-Za-z._~+/-]{16,2048} ={0,2} )
                  | eyJ [\w-]{10,512} \.eyJ [\w-]{10,2048} \. [\w-]{16,1024}
                  | (?: AKIA | ASIA ) [A-Z2-7]{16}
                  | gh[oprsu]_ [0-9A-Za-z]{36} | github_pat_ \w{82} | glpat- [\w-]{20,64}
                  | xox[abprs]- [0-9A-Za-z-]{20,128} | [rs]k_live_ [0-9A-Za-z]{24,128}
                  | sk- (?: ant | proj ) - [\w-]{32,200} | AIza [\w-]{35} | npm_ [0-9A-Za-z]{36}"
            }
        }
    }
}

impl fmt::Display for Preset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Shadow => "shadow",
            Self::Pem => "pem",
            Self::Tokens => "tokens",
        })
    }
}

impl FromStr for Preset {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        [Self::Shadow, Self::Pem, Self::Tokens]
            .into_iter()
            .find(|preset| preset.to_string() == text)
            .ok_or("the presets are shadow, pem and tokens")
    }
}

#[cfg(test)]
mod tests {
    use super::super::Secrets;
    use super::super::find::Matcher;
    use super::*;

    fn found(preset: Preset, text: &str) -> Option<String> {
        let mut secrets = Secrets::default();
        secrets.add_preset(preset).unwrap();
        let hits = Matcher::new(&secrets, false).find(text.as_bytes(), 0..text.len());
        hits.first().map(|hit| text[hit.range.clone()].to_owned())
    }

    /// Made up here, so that no scanner takes this file for a leak.
    fn letters(length: usize) -> String {
        ('A'..='Z').cycle().take(length).collect()
    }

    #[test]
    fn each_preset_finds_its_secrets_and_no_more() {
        let hash = |length| format!("salt${}", letters(length));
        let body = format!("{}\n0123456789==\n", letters(64));
        let pem = |kind| format!("-----BEGIN {kind}PRIVATE KEY-----\n");
        let encrypted = pem("RSA ") + "Proc-Type: 4,ENCRYPTED\nDEK-Info: AES-128-CBC,00\n\n";
        for (preset, before, secret, after) in [
            (Preset::Shadow, "root:$1$", hash(22), ":19000"),
            (Preset::Shadow, "root:$6$rounds=9000$", hash(86), ":"),
            (Preset::Shadow, "root:$y$j9T$", hash(43), ":"),
            (Preset::Shadow, "root:$2b$10$", letters(53), ":"),
            (Preset::Pem, &pem(""), body.clone(), "-----END"),
            (Preset::Pem, &encrypted, body.clone(), "-----END"),
            (Preset::Pem, &pem("EC ").replace('\n', "\\n"), body.replace('\n', "\\n"), "-----END"),
            (Preset::Tokens, "Authorization: Bearer ", letters(40), "\r\n"),
            (Preset::Tokens, "key=", format!("ghp_{}", letters(36)), " "),
            (Preset::Tokens, "id ", format!("AKIA{}", letters(16)), " "),
        ] {
            assert_eq!(found(preset, &format!("{before}{secret}{after}")), Some(secret));
        }
    }

    #[test]
    fn presets_leave_lookalikes_alone() {
        assert_eq!(found(Preset::Shadow, "daemon:*:19000:0:99999:7::: $6$rounds=%u$"), None);
        assert_eq!(
            found(Preset::Pem, &format!("-----BEGIN PUBLIC KEY-----\n{}", letters(64))),
            None
        );
        assert_eq!(found(Preset::Tokens, "Bearer %s\r\n"), None);
    }
}
