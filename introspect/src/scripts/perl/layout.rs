//! Where each version of Perl keeps what, as its headers say for x86-64 with threads.

/// The offsets and opcodes that differ between versions. Most are of `struct interpreter`.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// The number after `5.`.
    pub minor: u32,
    pub marks: u64,
    pub statement: u64,
    pub stack_info: u64,
    pub version: u64,
    pub main_code: u64,
    pub run_loop: u64,
    pub packages: u64,
    /// `xpadn_low`, which `xpadn_high` follows.
    pub name_range: u64,
    /// `xpadn_flags`.
    pub name_flags: u64,
    /// Whether a hash's extra fields are in its body, not after its buckets.
    pub has_extras_in_body: bool,
    /// `OP_NEXTSTATE`, which `OP_DBSTATE` follows.
    pub op_statement: u16,
    pub op_scope: u16,
    pub op_die: u16,
    /// `OP_ENTERSUB`.
    pub op_call: u16,
}

const V5_32: Layout = Layout {
    minor: 32,
    marks: 120,
    statement: 224,
    stack_info: 240,
    version: 1520,
    main_code: 1816,
    run_loop: 2304,
    packages: 2640,
    name_range: 24,
    name_flags: 41,
    has_extras_in_body: false,
    op_statement: 0xc3,
    op_scope: 0xc8,
    op_die: 0xc0,
    op_call: 0xb8,
};

const V5_36: Layout = Layout {
    minor: 36,
    marks: 112,
    statement: 208,
    stack_info: 224,
    version: 1504,
    main_code: 1800,
    run_loop: 2288,
    packages: 2608,
    has_extras_in_body: true,
    ..V5_32
};

const V5_40: Layout = Layout {
    minor: 40,
    version: 1288,
    main_code: 1584,
    run_loop: 2072,
    packages: 2352,
    name_range: 32,
    name_flags: 49,
    op_statement: 0xc6,
    op_scope: 0xcb,
    op_die: 0xc3,
    op_call: 0xbb,
    ..V5_36
};

/// Every version that can be read.
pub static LAYOUTS: [Layout; 3] = [V5_32, V5_36, V5_40];
