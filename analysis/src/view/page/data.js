// What relog wrote into the page. `analysis/src/view/data.rs` is the other side of these types.
// Times are seconds since the start of the original recording.

/**
 * Pairs of a step's number and the microseconds of CPU time used in it, in one flat list.
 * @typedef {number[]} Activity
 */

/**
 * @typedef {object} Thread
 * @property {number} tid
 * @property {string} [name]
 * @property {number} start
 * @property {number} [end]
 * @property {Activity} activity
 */

/**
 * @typedef {object} Process
 * @property {number} pid
 * @property {string} [selector] What names it on a command line, if its pid does not.
 * @property {number} [parent] An index into the processes, and less than this one's.
 * @property {string} name
 * @property {string} command
 * @property {number} start
 * @property {number} [end]
 * @property {number} cpu
 * @property {string} [status] An exit code, or the name of a signal.
 * @property {boolean} [crashed]
 * @property {Activity} activity
 * @property {Thread[]} [threads] Only if it had several.
 */

/**
 * A line of output, a signal, a change to a file, or a connection.
 * @typedef {object} Entry
 * @property {number} time
 * @property {number} [end]
 * @property {string} [position]
 * @property {number} [process] An index into the processes.
 * @property {string} kind
 * @property {string} text
 * @property {string} [note]
 */

/**
 * A tree of functions in preorder, each as its depth, its name, its language and its microseconds.
 * @typedef {object} Profile
 * @property {string[]} names
 * @property {number[]} nodes
 */

/**
 * @typedef {object} Recording
 * @property {string} name
 * @property {string} path
 * @property {"machine" | "process"} level
 * @property {string} command
 * @property {string[]} stages
 * @property {number} [started] The clock time at time zero, in milliseconds since 1970.
 * @property {number} start
 * @property {number} end
 * @property {number} step
 * @property {[number, number][]} gaps
 * @property {number[]} cuts Where only some instructions are missing.
 * @property {Activity} activity
 * @property {Process[]} processes
 * @property {Entry[]} lines
 * @property {Entry[]} signals
 * @property {Entry[]} files
 * @property {Entry[]} connections
 * @property {Profile} profile
 * @property {string[]} omissions
 */

/** @type {Recording} */
export const recording = JSON.parse(document.getElementById("data")?.textContent ?? "");

/**
 * When a process, a thread or a connection was last there.
 * @param {{ end?: number }} it
 */
export function endOf(it) {
  return it.end ?? recording.end;
}

/**
 * The process that an entry is about.
 * @param {Entry} entry
 */
export function processOf(entry) {
  return entry.process === undefined ? undefined : recording.processes[entry.process];
}
