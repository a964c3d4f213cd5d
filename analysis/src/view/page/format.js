// Numbers and times as text.

import { recording } from "#data";

/** @param {number} seconds */
export function duration(seconds) {
  if (seconds >= 3600)
    return `${Math.floor(seconds / 3600)} h ${Math.floor(seconds / 60) % 60} min`;
  if (seconds >= 120) return `${Math.floor(seconds / 60)} min ${Math.floor(seconds % 60)} s`;
  const [scale, unit] = seconds >= 1 ? [1, "s"] : seconds >= 1e-3 ? [1e3, "ms"] : [1e6, "µs"];
  return `${Number((seconds * scale).toPrecision(3))} ${unit}`;
}

/** @param {number} time */
export function instant(time) {
  return `${time.toFixed(6)} s`;
}

/**
 * The time of day in UTC, if the recording knows it.
 * @param {number} time
 */
export function clock(time) {
  if (recording.started === undefined) return undefined;
  return `${new Date(recording.started + 1000 * time).toISOString().slice(11, -1)} UTC`;
}

/** @param {number} number */
export function digits(number) {
  return number.toLocaleString("en");
}

/**
 * @param {number} number
 * @param {string} one
 * @param {string} many
 */
export function count(number, one, many = `${one}s`) {
  return `${digits(number)} ${number === 1 ? one : many}`;
}

/** @param {number} share */
export function percent(share) {
  return `${(100 * share).toFixed(1)}%`;
}

/** @param {import("#data").Process} process */
export function label(process) {
  return `${process.name} ${process.pid}`;
}
