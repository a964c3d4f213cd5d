//! The target description, from which gdb learns the registers and their types.

use std::fmt::Write;

use super::{Register, registers};

/// The target description, in gdb's XML.
pub(crate) fn description(machine: bool) -> String {
    let mut xml = String::from(concat!(
        r#"<?xml version="1.0"?><!DOCTYPE target SYSTEM "gdb-target.dtd"><target version="1.0">"#,
        "<architecture>i386:x86-64</architecture>",
    ));
    xml += if machine { "<osabi>none</osabi>" } else { "<osabi>GNU/Linux</osabi>" };
    let all: Vec<_> = registers(machine).collect();
    for feature in all.chunk_by(|a, b| a.feature == b.feature) {
        let name = feature[0].feature;
        let _ = write!(xml, r#"<feature name="{name}">{}"#, types(name));
        for Register { name, bytes, kind, .. } in feature {
            let _ = write!(xml, r#"<reg name="{name}" bitsize="{}" type="{kind}"/>"#, bytes * 8);
        }
        xml += "</feature>";
    }
    xml + "</target>"
}

/// The types that a feature's registers use, under the names that gdb's users know.
fn types(feature: &str) -> String {
    let flags = |id: &str, names: &str| {
        let named = names.split(' ').enumerate().filter(|(_, name)| *name != "-");
        let field = |(bit, name)| format!(r#"<field name="{name}" start="{bit}" end="{bit}"/>"#);
        format!(r#"<flags id="{id}" size="4">{}</flags>"#, named.map(field).collect::<String>())
    };
    if feature.ends_with("core") {
        flags("i386_eflags", "CF - PF - AF - ZF SF TF IF DF OF - - NT - RF VM AC VIF VIP ID")
    } else if feature.ends_with("sse") {
        let (mut vectors, mut fields) = (String::new(), String::new());
        for (name, element, count) in [
            ("v4_float", "ieee_single", 4),
            ("v2_double", "ieee_double", 2),
            ("v16_int8", "int8", 16),
            ("v8_int16", "int16", 8),
            ("v4_int32", "int32", 4),
            ("v2_int64", "int64", 2),
        ] {
            let _ = write!(vectors, r#"<vector id="{name}" type="{element}" count="{count}"/>"#);
            let _ = write!(fields, r#"<field name="{name}" type="{name}"/>"#);
        }
        let mxcsr = flags("i386_mxcsr", "IE DE ZE OE UE PE DAZ IM DM ZM OM UM PM - - FZ");
        let whole = r#"<field name="uint128" type="uint128"/>"#;
        format!(r#"{vectors}<union id="vec128">{fields}{whole}</union>{mxcsr}"#)
    } else {
        String::new()
    }
}
