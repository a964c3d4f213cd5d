// The flame graph, with its root at the top. A function is as wide as its share of the CPU time.

import { recording } from "#data";
import { find, surface } from "#dom";
import { duration, percent } from "#format";
import { matches, onChange, state } from "#state";

/**
 * @typedef {object} Frame
 * @property {string} name
 * @property {string} color
 * @property {number} depth
 * @property {number} start Microseconds from the left edge.
 * @property {number} time
 * @property {Frame | undefined} parent
 * @property {Frame[]} children
 */

const HEIGHT = 18;
/** By the numbers of `analysis/src/view/flames.rs`. */
const COLORS = ["flame-process", "flame-native", "flame-script", "flame-kernel"];

const canvas = find("flame");
const root = (() => {
  const { names, nodes } = recording.profile;
  /** @type {Frame[]} */
  const path = [];
  for (let index = 0; index < nodes.length; index += 4) {
    const [depth, name, color, time] = nodes.slice(index, index + 4);
    /** @type {Frame | undefined} */
    const parent = path[depth - 1];
    const elder = parent?.children.at(-1);
    const start = elder ? elder.start + elder.time : (parent?.start ?? 0);
    path[depth] = {
      name: names[name],
      color: COLORS[color],
      depth,
      start,
      time,
      parent,
      children: [],
    };
    parent?.children.push(path[depth]);
  }
  return path[0];
})();

/** The frame that fills the width, and the one that is described. */
let [zoomed, marked] = [root, root];

/** The frames that are wide enough to see. */
function visibleFrames() {
  const [frames, least] = [[zoomed], zoomed.time / Math.max(canvas.clientWidth, 1)];
  for (const frame of frames) frames.push(...frame.children.filter(({ time }) => time >= least));
  for (let frame = zoomed.parent; frame; frame = frame.parent) frames.push(frame);
  return frames;
}

/**
 * @param {Frame} frame
 * @param {number} width
 */
function edges({ start, time }, width) {
  const x = (/** @type {number} */ at) => ((at - zoomed.start) / (zoomed.time || 1)) * width;
  return [Math.max(x(start), 0), Math.min(x(start + time), width)];
}

export function drawFlames() {
  const frames = visibleFrames();
  const rows = 1 + frames.reduce((deepest, frame) => Math.max(deepest, frame.depth), 0);
  canvas.style.height = `${rows * HEIGHT}px`;
  const { pen, width, use } = surface(canvas);
  for (const frame of frames) {
    const [left, right] = edges(frame, width);
    const top = frame.depth * HEIGHT;
    pen.globalAlpha = frame.depth < zoomed.depth || !matches(frame.name) ? 0.35 : 1;
    use(frame.color);
    pen.fillRect(left, top, Math.max(right - left - 1, 0.5), HEIGHT - 1);
    use("text");
    if (frame === marked) pen.fillRect(left, top + HEIGHT - 3, right - left - 1, 2);
    const fits = Math.floor((right - left - 8) / 6.5);
    const text = frame.name.length > fits ? `${frame.name.slice(0, fits - 1)}…` : frame.name;
    if (fits >= 3) pen.fillText(text, left + 4, top + HEIGHT / 2);
  }
  const share = percent(marked.time / (root.time || 1));
  find("frame").textContent = `${marked.name}: ${duration(marked.time / 1e6)}, ${share} of all`;
}

/** @param {MouseEvent} event */
function frameAt({ offsetX, offsetY }) {
  return visibleFrames().find((frame) => {
    const [left, right] = edges(frame, canvas.clientWidth);
    return frame.depth === Math.floor(offsetY / HEIGHT) && left <= offsetX && offsetX < right;
  });
}

/** @param {KeyboardEvent} event */
function press(event) {
  const siblings = marked.parent?.children ?? [];
  /** @type {Record<string, Frame | undefined>} */
  const targets = {
    ArrowUp: marked.parent,
    ArrowDown: marked.children[0],
    ArrowLeft: siblings[siblings.indexOf(marked) - 1],
    ArrowRight: siblings[siblings.indexOf(marked) + 1],
    Home: root,
    Enter: marked,
  };
  if (!(event.key in targets)) return;
  event.preventDefault();
  marked = targets[event.key] ?? marked;
  if (event.key === "Enter" || marked.depth <= zoomed.depth) zoomed = marked;
  drawFlames();
  find("flames").scrollTop = (marked.depth - 4) * HEIGHT;
}

export function startFlames() {
  canvas.addEventListener("keydown", press);
  canvas.addEventListener("mousemove", (event) => {
    const frame = frameAt(event);
    if (!frame || frame === marked) return;
    marked = frame;
    drawFlames();
  });
  canvas.addEventListener("click", (event) => {
    zoomed = marked = frameAt(event) ?? root;
    drawFlames();
  });
  onChange((changes) => {
    if (!changes.has("choice")) return;
    const name = state.choice.process?.name;
    zoomed = marked = root.children.find((frame) => frame.name === name) ?? root;
  });
}
