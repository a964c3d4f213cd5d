// Draws the timeline: the axis and the lanes at its top, and a bar for each row.

import { endOf, recording } from "#data";
import { ROW_HEIGHT } from "#list";
import { spanOf, state } from "#state";

/** @typedef {import("#dom").Surface} Surface */
/** @typedef {import("#data").Entry} Entry */
/** @typedef {import("#rows").Row} Row */

// As in `style.css`.
const AXIS_HEIGHT = 24;
const CPU_HEIGHT = 44;
const LANE_HEIGHT = 16;

/** Each kind of entry that the recording has gets a lane. */
export const lanes = [
  { name: "Output", color: "output", entries: recording.lines },
  { name: "Signals", color: "warning", entries: recording.signals },
  { name: "Files", color: "file", entries: recording.files },
  { name: "Connections", color: "network", entries: recording.connections },
].filter((lane) => lane.entries.length > 0);

/** @type {Map<import("#data").Process, Entry[]>} */
const signalsOf = new Map();
for (const signal of recording.signals) {
  const process = recording.processes[signal.process ?? -1];
  if (!signalsOf.has(process)) signalsOf.set(process, []);
  signalsOf.get(process)?.push(signal);
}
const crashes = recording.processes.filter((process) => process.crashed);

/**
 * The lane at a height of the top canvas.
 * @param {number} y
 * @returns {(typeof lanes)[number] | undefined}
 */
export function laneAt(y) {
  return lanes[Math.floor((y - AXIS_HEIGHT - CPU_HEIGHT) / LANE_HEIGHT)];
}

/**
 * Where a time is. Far outside the canvas it would lose its precision.
 * @param {Surface} surface
 * @param {number} time
 */
function xOf({ width }, time) {
  const { start, end } = state.view;
  return Math.max(-20, Math.min(((time - start) / (end - start)) * width, width + 20));
}

/**
 * Round times, about 100 pixels apart, each with its text.
 * @param {Surface} surface
 */
function ticks({ width }) {
  const { start, end } = state.view;
  const least = ((end - start) * 90) / Math.max(width, 1);
  const power = 10 ** Math.floor(Math.log10(least));
  const step = power * ([1, 2, 5].find((factor) => factor * power >= least) ?? 10);
  const decimals = Math.max(0, Math.ceil(-Math.log10(step) - 1e-9));
  const first = Math.ceil(Math.max(start, 0) / step);
  return Array.from({ length: Math.floor(end / step) - first + 1 }, (_, index) => {
    const time = (first + index) * step;
    return { time, text: `${time.toFixed(decimals)} s` };
  });
}

/** @param {Surface} surface */
function paintBackground(surface) {
  const { pen, height, use } = surface;
  use("grid");
  for (const { time } of ticks(surface)) pen.fillRect(Math.round(xOf(surface, time)), 0, 1, height);
}

/**
 * What lies over all rows: gaps, cuts and the choice.
 * @param {Surface} surface
 */
function paintForeground(surface) {
  const { pen, height, use } = surface;
  use("gap");
  for (const [start, end] of recording.gaps) {
    const x = xOf(surface, start);
    pen.fillRect(x, 0, Math.max(xOf(surface, end) - x, 1), height);
  }
  use("cut");
  for (const x of new Set(recording.cuts.map((time) => Math.round(xOf(surface, time))))) {
    pen.fillRect(x, 0, 1, height);
  }
  const span = state.choice.process ? undefined : spanOf(state.choice);
  if (span) {
    const [left, right] = [xOf(surface, span.start), xOf(surface, span.end)].map(Math.round);
    use("wash");
    pen.fillRect(left, 0, right - left, height);
    use("accent");
    for (const x of [left, right]) pen.fillRect(x, 0, 1, height);
  }
}

/**
 * Draws CPU use as columns that stand on `bottom`, and reach `height` when the CPU is busy.
 * @param {Surface} surface
 * @param {import("#data").Activity} activity
 * @param {import("#state").Span} within
 * @param {number} bottom
 * @param {number} height
 */
function paintActivity(surface, activity, within, bottom, height) {
  const pixel = (state.view.end - state.view.start) / surface.width;
  const shares = new Float32Array(surface.width);
  for (let index = 0; index < activity.length; index += 2) {
    const step = recording.start + activity[index] * recording.step;
    const [start, end] = [
      Math.max(step, within.start),
      Math.min(step + recording.step, within.end),
    ];
    if (end < state.view.start || start > state.view.end || end <= start) continue;
    const share = activity[index + 1] / 1e6 / (end - start);
    const [left, right] = [start, end].map((time) => (time - state.view.start) / pixel);
    for (let x = Math.max(Math.floor(left), 0); x < Math.min(right, shares.length); x++) {
      shares[x] += share * (Math.min(right, x + 1) - Math.max(left, x));
    }
  }
  shares.forEach((share, x) => {
    const column = Math.max(Math.min(share, 1) * height, 1);
    if (share > 0) surface.pen.fillRect(x, bottom - column, 1, column);
  });
}

/**
 * @param {Surface} surface
 * @param {number} time
 * @param {number} y
 * @param {number} size
 */
function paintDiamond(surface, time, y, size) {
  const x = xOf(surface, time);
  surface.pen.fill(
    new Path2D(`M${x - size} ${y}L${x} ${y - size}L${x + size} ${y}L${x} ${y + size}`),
  );
}

/** @param {Surface} surface */
export function paintTop(surface) {
  const { pen, use } = surface;
  paintBackground(surface);
  use("faint");
  for (const { time, text } of ticks(surface)) {
    pen.fillText(text, xOf(surface, time) + 5, AXIS_HEIGHT / 2);
  }
  use("busy");
  paintActivity(
    surface,
    recording.activity,
    recording,
    AXIS_HEIGHT + CPU_HEIGHT - 3,
    CPU_HEIGHT - 8,
  );
  lanes.forEach(({ color, entries }, index) => {
    const top = AXIS_HEIGHT + CPU_HEIGHT + index * LANE_HEIGHT;
    use(color);
    let last = NaN;
    for (const { time, end } of entries) {
      const x = Math.round(xOf(surface, time));
      if (x !== last) pen.fillRect(x, top + 3, 2, LANE_HEIGHT - 6);
      if (end) pen.fillRect(x, top + LANE_HEIGHT / 2 - 1, xOf(surface, end) - x, 2);
      last = x;
    }
  });
  paintForeground(surface);
  use("danger");
  for (const process of crashes) paintDiamond(surface, endOf(process), AXIS_HEIGHT + 2, 6);
}

/**
 * @param {Surface} surface
 * @param {Row[]} rows
 * @param {number} top Where the first of them starts.
 */
export function paintRows(surface, rows, top) {
  paintBackground(surface);
  rows.forEach((row, index) => paintRow(surface, row, top + index * ROW_HEIGHT));
  paintForeground(surface);
}

/**
 * @param {Surface} surface
 * @param {Row} row
 * @param {number} top
 */
function paintRow(surface, { process, thread }, top) {
  const { pen, use } = surface;
  const it = thread ?? process;
  const span = { start: Math.max(it.start, recording.start), end: endOf(it) };
  const left = xOf(surface, span.start);
  const width = Math.max(xOf(surface, span.end) - left, 3);
  const [middle, height] = [top + ROW_HEIGHT / 2, thread ? 10 : 14];
  use(process.crashed ? "danger-soft" : "idle");
  pen.beginPath();
  pen.roundRect(left, middle - height / 2, width, height, 2);
  pen.fill();
  use(process.crashed ? "danger" : "busy");
  paintActivity(surface, it.activity, span, middle + height / 2, height);
  if (thread) return;

  use("warning");
  for (const signal of signalsOf.get(process) ?? []) paintDiamond(surface, signal.time, middle, 4);
  use("danger");
  if (process.crashed) paintDiamond(surface, span.end, middle, 8);

  // The command goes beside its bar, on whichever side has more room.
  const room = { left: left - 12, right: surface.width - left - width - 12 };
  const fits = Math.floor(Math.max(room.left, room.right) / 6.5);
  if (fits < 8) return;
  const { command } = process;
  const text = command.length > fits ? `${command.slice(0, fits - 1)}…` : command;
  const isRight = room.right >= Math.min(room.left, 6.5 * text.length);
  use("faint");
  pen.textAlign = isRight ? "left" : "right";
  pen.fillText(text, isRight ? left + width + 12 : left - 10, middle + 1);
}
