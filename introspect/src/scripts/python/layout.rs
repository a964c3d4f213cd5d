//! Where each version of CPython keeps what, as its headers say for x86-64.

/// The offsets and opcodes that differ between versions.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// The number after `3.`, for the rules that are more than an offset.
    pub minor: u8,
    pub thread: ThreadState,
    pub frame: Frame,
    pub code: Code,
    pub objects: Objects,
    pub opcodes: Opcodes,
}

/// `PyThreadState`.
#[derive(Clone, Copy, Debug)]
pub struct ThreadState {
    pub thread_id: u64,
    pub current_frame: CurrentFrame,
    /// `curexc_traceback`, or from 3.12 on `current_exception`.
    pub exception: u64,
    /// A field that every call writes: the frame, or else the depth of recursion.
    pub pulse: u64,
}

/// The way from a thread's state to its innermost frame.
#[derive(Clone, Copy, Debug)]
pub enum CurrentFrame {
    At(u64),
    /// By way of a `_PyCFrame` on the native stack.
    Through {
        cframe: u64,
        frame: u64,
    },
}

/// `PyFrameObject`, or from 3.11 on `_PyInterpreterFrame`.
#[derive(Clone, Copy, Debug)]
pub struct Frame {
    pub previous: u64,
    pub code: u64,
    pub globals: u64,
    pub builtins: u64,
    pub locals: u64,
    /// `f_lasti`, `prev_instr` or `instr_ptr`.
    pub instruction: u64,
    pub slots: u64,
    pub owner: Option<u64>,
}

/// `PyCodeObject`.
#[derive(Clone, Copy, Debug)]
pub struct Code {
    pub file: u64,
    pub name: u64,
    pub first_line: u64,
    pub flags: u64,
    pub line_table: u64,
    /// `co_code`, or from 3.11 on the instructions themselves.
    pub instructions: u64,
    /// The tuples that name a frame's slots, in order.
    pub slot_names: &'static [u64],
    pub first_traceable: Option<u64>,
}

/// Other objects.
#[derive(Clone, Copy, Debug)]
pub struct Objects {
    pub ascii_text: u64,
    pub wide_text: u64,
    pub tuple_items: u64,
    pub function_name: u64,
    /// `ht_name`.
    pub class_name: u64,
    /// `PyDictValues.values`.
    pub dict_values: u64,
}

/// The instructions that the rules for lines treat specially.
#[derive(Clone, Copy, Debug)]
pub struct Opcodes {
    /// With an argument, it puts an earlier instruction back in the frame.
    pub reraise: &'static [u8],
    /// It steps back by one, so that it runs again when its generator resumes.
    pub yield_from: &'static [u8],
    /// They also do the next instruction, which may be on another line.
    pub pairs: &'static [u8],
    /// They never start a line.
    pub silent: &'static [u8],
    /// Jumps backwards that start no line anew, such as that of an `await`.
    pub quiet_jumps: &'static [u8],
    /// The kinds of `FOR_ITER`, where a generator that ends moves the frame to the end of the loop.
    pub loop_heads: &'static [u8],
}

const V3_9: Layout = Layout {
    minor: 9,
    thread: ThreadState {
        thread_id: 176,
        current_frame: CurrentFrame::At(24),
        exception: 104,
        pulse: 24,
    },
    frame: Frame {
        previous: 24,
        code: 32,
        globals: 48,
        builtins: 40,
        locals: 56,
        instruction: 104,
        slots: 360,
        owner: None,
    },
    code: Code {
        file: 104,
        name: 112,
        first_line: 40,
        flags: 36,
        line_table: 120,
        instructions: 48,
        slot_names: &[72, 88, 80],
        first_traceable: None,
    },
    objects: Objects {
        ascii_text: 48,
        wide_text: 72,
        tuple_items: 24,
        function_name: 64,
        class_name: 840,
        dict_values: 0,
    },
    opcodes: Opcodes {
        reraise: &[],
        yield_from: &[72],
        pairs: &[],
        silent: &[],
        quiet_jumps: &[],
        loop_heads: &[],
    },
};

const V3_10: Layout = Layout {
    minor: 10,
    frame: Frame { instruction: 96, slots: 352, ..V3_9.frame },
    objects: Objects { function_name: 32, class_name: 848, ..V3_9.objects },
    opcodes: Opcodes { reraise: &[119], ..V3_9.opcodes },
    ..V3_9
};

const V3_11: Layout = Layout {
    minor: 11,
    thread: ThreadState {
        thread_id: 152,
        current_frame: CurrentFrame::Through { cframe: 56, frame: 8 },
        exception: 112,
        pulse: 32,
    },
    frame: Frame {
        previous: 48,
        code: 32,
        globals: 8,
        builtins: 16,
        locals: 24,
        instruction: 56,
        slots: 72,
        owner: Some(69),
    },
    code: Code {
        file: 112,
        name: 120,
        first_line: 72,
        flags: 48,
        line_table: 136,
        instructions: 184,
        slot_names: &[96],
        first_traceable: Some(168),
    },
    opcodes: Opcodes {
        reraise: &[119],
        yield_from: &[],
        pairs: &[44, 45, 46, 161, 167],
        silent: &[],
        quiet_jumps: &[134],
        loop_heads: &[],
    },
    ..V3_10
};

const V3_12: Layout = Layout {
    minor: 12,
    thread: ThreadState {
        thread_id: 136,
        current_frame: CurrentFrame::Through { cframe: 56, frame: 0 },
        exception: 96,
        pulse: 28,
    },
    frame: Frame {
        previous: 8,
        code: 0,
        globals: 24,
        builtins: 32,
        locals: 40,
        owner: Some(70),
        ..V3_11.frame
    },
    code: Code { first_line: 68, instructions: 192, first_traceable: Some(176), ..V3_11.code },
    objects: Objects { ascii_text: 40, wide_text: 56, class_name: 856, ..V3_11.objects },
    opcodes: Opcodes {
        pairs: &[84, 86, 88, 154, 158],
        silent: &[4, 5, 54],
        loop_heads: &[62, 63, 64, 65, 93],
        ..V3_11.opcodes
    },
};

const V3_13: Layout = Layout {
    minor: 13,
    thread: ThreadState {
        thread_id: 152,
        current_frame: CurrentFrame::At(72),
        exception: 112,
        pulse: 72,
    },
    code: Code { instructions: 200, first_traceable: Some(184), ..V3_12.code },
    objects: Objects { dict_values: 8, ..V3_12.objects },
    opcodes: Opcodes {
        reraise: &[102],
        yield_from: &[],
        pairs: &[],
        silent: &[10, 11, 12],
        quiet_jumps: &[78],
        loop_heads: &[],
    },
    ..V3_12
};

const V3_14: Layout = Layout {
    minor: 14,
    frame: Frame { slots: 80, owner: Some(74), ..V3_13.frame },
    code: Code { instructions: 208, first_traceable: Some(192), ..V3_13.code },
    objects: Objects { tuple_items: 32, ..V3_13.objects },
    opcodes: Opcodes {
        reraise: &[105],
        silent: &[9, 10, 30, 68],
        quiet_jumps: &[76],
        ..V3_13.opcodes
    },
    ..V3_13
};

impl Layout {
    /// The layout of a version such as `3.11`. Debug and free-threaded builds add a letter to that.
    pub fn of(version: &str) -> Option<&'static Self> {
        let all = &[V3_9, V3_10, V3_11, V3_12, V3_13, V3_14];
        all.iter().find(|layout| version == format!("3.{}", layout.minor))
    }
}
