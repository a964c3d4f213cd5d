// What the reader is looking at. Every part of the page draws itself from this, once for each frame
// in which it has changed.

import { recording } from "#data";

/** @typedef {import("#data").Process} Process */
/** @typedef {import("#data").Entry} Entry */
/** @typedef {{ start: number, end: number }} Span */

/**
 * @typedef {object} Choice
 * @property {Process} [process]
 * @property {import("#data").Thread} [thread]
 * @property {Entry} [entry]
 * @property {Span} [range]
 */

const SHORTEST_VIEW = 1e-5;
const margin = Math.max((recording.end - recording.start) / 100, SHORTEST_VIEW);

/** @type {Span} */
export const everything = { start: recording.start - margin, end: recording.end + margin };

export const state = {
  view: everything,
  /** @type {Choice} */
  choice: {},
  /** In lower case. */
  query: "",
  /** The processes whose threads are shown. */
  expanded: /** @type {Set<Process>} */ (new Set()),
  /** Changes with the theme and the window's size. */
  look: {},
};

/** @typedef {Set<keyof typeof state>} Changes */

/** @type {((changes: Changes) => void)[]} */
const listeners = [];
/** @type {Changes} */
let pending = new Set();

/** @param {(changes: Changes) => void} listener */
export function onChange(listener) {
  listeners.push(listener);
}

/** @param {Partial<typeof state>} change */
export function update(change) {
  if (pending.size === 0) requestAnimationFrame(announce);
  Object.assign(state, change);
  for (const key of Object.keys(change)) pending.add(/** @type {keyof typeof state} */ (key));
}

/** Draws what has changed. A key must not act on rows that an earlier one has outdated. */
export function announce() {
  if (pending.size === 0) return;
  const changes = pending;
  pending = new Set();
  for (const listener of listeners) listener(changes);
}

/**
 * Shows `length` seconds from `start` on, as far as the recording allows.
 * @param {number} start
 * @param {number} length
 */
function show(start, length) {
  length = Math.min(length, everything.end - everything.start);
  start = Math.max(everything.start, Math.min(start, everything.end - length));
  update({ view: { start, end: start + length } });
}

/**
 * @param {number} factor Less than 1 zooms in.
 * @param {number} time What stays in its place.
 */
export function zoom(factor, time) {
  const { start, end } = state.view;
  factor = Math.max(factor, SHORTEST_VIEW / (end - start));
  show(time - (time - start) * factor, (end - start) * factor);
}

/** @param {number} share Of the view's length. */
export function pan(share) {
  const { start, end } = state.view;
  show(start + share * (end - start), end - start);
}

/** @param {Span} span */
export function fit({ start, end }) {
  const length = Math.max(1.2 * (end - start), SHORTEST_VIEW);
  show((start + end - length) / 2, length);
}

/**
 * The time that a choice covers.
 * @param {Choice} choice
 * @returns {Span | undefined}
 */
export function spanOf({ process, thread, entry, range }) {
  if (entry) return { start: entry.time, end: entry.end ?? entry.time };
  const it = thread ?? process;
  if (!it) return range;
  return { start: Math.max(it.start, recording.start), end: it.end ?? recording.end };
}

/**
 * Chooses something, and pans to it if it is out of sight.
 * @param {Choice} choice
 */
export function choose(choice) {
  update({ choice });
  const span = spanOf(choice);
  const { start, end } = state.view;
  if (span && (span.end < start || span.start > end)) {
    show(span.start - (end - start) / 2, end - start);
  }
}

/** @param {(string | number | undefined)[]} texts */
export function matches(...texts) {
  return !state.query || texts.join(" ").toLowerCase().includes(state.query);
}
