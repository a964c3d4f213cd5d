// The commands that take a reader from a choice to its details. Of the guest's text they hold only
// letters and digits, in the name of an output.

import { processOf, recording } from "#data";

/** @typedef {{ purpose: string, text: string }} Command */

/** @param {string} word */
function quote(word) {
  return /^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`;
}

/**
 * @param {string} file
 * @param {import("#data").Process} process
 * @returns {Command[]}
 */
function forProcess(file, process) {
  const which = `--process ${process.selector ?? process.pid}`;
  const name = `${process.name.replace(/[^A-Za-z0-9]/g, "_")}-${process.pid}`;
  const slice = `relog slice ${file} ${which} -o ${name}.rec`;
  const isAlone = recording.level === "process" && recording.processes.length === 1;
  const debug = isAlone ? `relog debug ${file}` : `${slice} --force && relog debug ${name}.rec`;
  return [
    ...(isAlone ? [] : [{ purpose: "Cut it out", text: slice }]),
    process.crashed
      ? { purpose: "Debug the crash", text: `${debug} -- -ex 'monitor goto end' -ex bt` }
      : { purpose: "Debug it", text: debug },
    { purpose: "List its system calls", text: `relog strace ${file} ${which}` },
    { purpose: "Profile it", text: `relog profile ${file} ${which} -o ${name}.svg` },
  ];
}

/**
 * A RANGE with neither end in a gap, unless the recording keeps nothing of it.
 * @param {import("#state").Span} span
 */
function rangeText({ start, end }) {
  for (const [from, to] of recording.gaps) {
    if (start >= from && start < to) start = to;
    if (end > from && end <= to) end = from;
  }
  const [first, last] = [start.toFixed(6), end.toFixed(6)];
  if (Number(first) >= Number(last)) return undefined;
  return `${start > recording.start ? first : ""}..${end < recording.end ? last : ""}`;
}

/**
 * @param {string} file
 * @param {import("#state").Span} span
 * @returns {Command[]}
 */
function forRange(file, span) {
  const range = rangeText(span);
  if (!range) return [];
  return [
    { purpose: "Cut it out", text: `relog slice ${file} --time ${range} -o range.rec` },
    { purpose: "List its system calls", text: `relog strace ${file} --time ${range}` },
    { purpose: "Profile it", text: `relog profile ${file} --time ${range} -o range.svg` },
  ];
}

/**
 * @param {string} file
 * @param {import("#data").Entry} entry
 * @returns {Command[]}
 */
function forEntry(file, entry) {
  const goto = `monitor goto ${entry.position ?? entry.time.toFixed(6)}`;
  const commands = [{ purpose: "Debug from here", text: `relog debug ${file} -- -ex '${goto}'` }];
  const end = (entry.end ?? entry.time) + 1e-3;
  const range = rangeText({ start: entry.end ? entry.time : entry.time - 1, end });
  if (range) {
    const process = processOf(entry);
    const which = process ? ` --process ${process.selector ?? process.pid}` : "";
    const purpose = entry.end ? "Cut out its time" : "Cut out the second before";
    commands.push({ purpose, text: `relog slice ${file}${which} --time ${range} -o moment.rec` });
  }
  return commands;
}

/**
 * @param {string} path Where the reader has the recording.
 * @param {import("#state").Choice} choice
 * @returns {Command[]}
 */
export function commandsFor(path, { process, entry, range }) {
  const file = quote(path);
  if (entry) return forEntry(file, entry);
  if (process) return forProcess(file, process);
  if (range) return forRange(file, range);
  return [{ purpose: "Run it again", text: `relog replay ${file}` }];
}
