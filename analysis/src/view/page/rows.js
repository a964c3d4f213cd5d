// The rows of the timeline: the tree of processes, less what is out of view or not searched for.

import { endOf, recording } from "#data";
import { make } from "#dom";
import { matches, state } from "#state";

/**
 * @typedef {object} Row
 * @property {import("#data").Process} process
 * @property {import("#data").Thread} [thread]
 * @property {number} depth
 */

/** Deeper generations are not indented further. */
const MAX_DEPTH = 8;

/** Each process, after its parent and its elder siblings' families. */
const tree = (() => {
  const { processes } = recording;
  /** @type {number[][]} */
  const children = processes.map(() => []);
  /** @type {number[]} */
  const roots = [];
  processes.forEach(({ parent }, index) => (children[parent ?? -1] ?? roots).push(index));
  /** @type {Row[]} */
  const rows = [];
  const stack = roots.reverse().map((index) => ({ index, depth: 0 }));
  for (let next; (next = stack.pop());) {
    rows.push({ process: processes[next.index], depth: next.depth });
    for (const index of children[next.index].reverse())
      stack.push({ index, depth: next.depth + 1 });
  }
  return rows;
})();

let searched = { query: "", rows: tree };

export function visibleRows() {
  if (searched.query !== state.query) {
    const fits = (/** @type {Row} */ { process: it }) =>
      matches(it.name, it.pid, it.command, it.status);
    searched = { query: state.query, rows: tree.filter(fits) };
  }
  /** @param {{ start: number, end?: number }} it */
  const isInView = (it) => it.start <= state.view.end && endOf(it) >= state.view.start;
  /** @type {Row[]} */
  const rows = [];
  for (const row of searched.rows) {
    const { process, depth } = row;
    if (!isInView(process) && process !== state.choice.process) continue;
    rows.push(row);
    if (!state.expanded.has(process)) continue;
    for (const thread of process.threads?.filter(isInView) ?? []) {
      rows.push({ process, thread, depth: depth + 1 });
    }
  }
  return rows;
}

/** @param {Row} row */
export function rowLabel({ process, thread, depth }) {
  const label = make("div", "label");
  label.style.paddingLeft = `${6 + 10 * Math.min(depth, MAX_DEPTH)}px`;
  if (thread) {
    const name = make("span", "name faint", thread.name ?? "thread");
    label.append(make("span", "twisty"), name, make("span", "pid", `${thread.tid}`));
    return make("div", "row", label);
  }
  const arrow = !process.threads ? "" : state.expanded.has(process) ? "▾" : "▸";
  label.append(make("span", "twisty", arrow), make("span", "name", process.name));
  label.append(make("span", "pid", `${process.pid}`));
  if (process.status && process.status !== "0") label.append(statusBadge(process));
  return make("div", "row", label);
}

/** @param {import("#data").Process} process */
export function statusBadge({ status, crashed }) {
  const text = !status ? "running" : status.startsWith("SIG") ? status : `exit ${status}`;
  const tone = crashed ? "danger" : status && status !== "0" ? "warning" : "";
  return make("span", `badge ${tone}`, text);
}
