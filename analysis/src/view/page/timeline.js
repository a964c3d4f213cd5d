// The timeline: scrolling, zooming and choosing, by pointer and by keyboard.

import { recording } from "#data";
import { find, make, surface } from "#dom";
import { count, duration } from "#format";
import { List, ROW_HEIGHT } from "#list";
import { laneAt, lanes, paintRows, paintTop } from "#paint";
import { rowLabel, visibleRows } from "#rows";
import { choose, everything, fit, onChange, pan, spanOf, state, update, zoom } from "#state";

/** A pointer that moves fewer pixels than this has clicked. */
const CLICK = 5;

const [top, bars, box] = [find("top"), find("bars"), find("rows")];
/** @type {List<import("#rows").Row>} */
const list = new List(box, rowLabel, ({ process, thread }) => choose({ process, thread }));

/** @param {number} clientX */
function timeAt(clientX) {
  const { left, width } = top.getBoundingClientRect();
  return state.view.start + ((clientX - left) / width) * (state.view.end - state.view.start);
}

/**
 * @param {number} a
 * @param {number} b
 */
function chooseRange(a, b) {
  const start = Math.max(Math.min(a, b), recording.start);
  const end = Math.min(Math.max(a, b), recording.end);
  if (start < end) update({ choice: { range: { start, end } } });
}

/** @param {import("#data").Process | undefined} process */
function toggleThreads(process) {
  if (!process?.threads) return;
  if (!state.expanded.delete(process)) state.expanded.add(process);
  update({ expanded: state.expanded });
}

/** @param {PointerEvent} event */
function clickRow(event) {
  const row = list.itemAt(event);
  const isLabel = event.clientX < top.getBoundingClientRect().left;
  if (row && isLabel && !row.thread) toggleThreads(row.process);
  choose({ process: row?.process, thread: row?.thread });
}

/** @param {PointerEvent} event */
function clickLane(event) {
  const time = timeAt(event.clientX);
  let [entry, least] = [state.choice.entry, timeAt(event.clientX + 2 * CLICK) - time];
  for (const other of laneAt(event.clientY - top.getBoundingClientRect().top)?.entries ?? []) {
    if (Math.abs(other.time - time) < least) [entry, least] = [other, Math.abs(other.time - time)];
  }
  choose({ entry });
}

/**
 * Lets a drag over `element` choose a range.
 * @param {HTMLElement} element
 * @param {(event: PointerEvent) => void} click
 */
function followPointer(element, click) {
  /** @type {{ x: number, time: number, hasMoved: boolean } | undefined} */
  let press;
  element.addEventListener("pointerdown", (event) => {
    const isOnScrollbar = event.clientX > top.getBoundingClientRect().right;
    if (event.button !== 0 || isOnScrollbar) return;
    press = { x: event.clientX, time: timeAt(event.clientX), hasMoved: false };
    element.setPointerCapture(event.pointerId);
  });
  element.addEventListener("pointermove", (event) => {
    if (!press) return;
    press.hasMoved ||= Math.abs(event.clientX - press.x) >= CLICK;
    if (press.hasMoved) chooseRange(press.time, timeAt(event.clientX));
  });
  element.addEventListener("pointerup", (event) => {
    if (press && !press.hasMoved) click(event);
    box.focus();
  });
  element.addEventListener("lostpointercapture", () => (press = undefined));
  element.addEventListener("dblclick", zoomToChoice);
}

/** @param {WheelEvent} event */
function turnWheel(event) {
  const sideways = event.shiftKey ? event.deltaX + event.deltaY : event.deltaX;
  if (Math.abs(sideways) >= Math.abs(event.deltaY)) {
    pan(sideways / top.clientWidth);
  } else if (event.ctrlKey || event.metaKey || event.target === top) {
    zoom(Math.exp(Math.max(-40, Math.min(event.deltaY, 40)) / 150), timeAt(event.clientX));
  } else {
    return;
  }
  event.preventDefault();
}

/** @param {number} factor */
export function zoomBy(factor) {
  const { start, end } = state.view;
  const span = spanOf(state.choice);
  const chosen = span && (state.choice.process?.crashed ? span.end : (span.start + span.end) / 2);
  zoom(factor, chosen !== undefined && chosen > start && chosen < end ? chosen : (start + end) / 2);
}

export function zoomToChoice() {
  const span = spanOf(state.choice);
  if (span && span.start < span.end) fit(span);
  else if (span) zoomBy(0.1);
}

/** What the keys do wherever the focus is, but for a text field. */
export const timelineKeys = {
  "+": () => zoomBy(0.5),
  "=": () => zoomBy(0.5),
  "-": () => zoomBy(2),
  0: () => update({ view: everything }),
  f: zoomToChoice,
  r: () => chooseRange(state.view.start, state.view.end),
};

/** @param {KeyboardEvent} event */
function press(event) {
  if (event.altKey) return;
  if (event.key === "ArrowLeft") pan(-0.15);
  else if (event.key === "ArrowRight") pan(0.15);
  else if (event.key === "Enter") toggleThreads(state.choice.process);
  else return;
  event.preventDefault();
}

function drawBars() {
  const [first, end] = list.inSight;
  paintRows(surface(bars), list.items.slice(first, end), first * ROW_HEIGHT - box.scrollTop);
}

/** Finds the rows anew. The chosen one, or else the first in sight, stays where it is. */
function refill() {
  const [first, end] = list.inSight;
  const index = list.chosen >= first && list.chosen < end ? list.chosen : first;
  const [anchor, offset] = [list.items[index], index * ROW_HEIGHT - box.scrollTop];
  const { process, thread } = state.choice;
  list.fill(visibleRows(), (row) => row.process === process && row.thread === thread);
  const moved = list.items.findIndex(
    (row) => row.process === anchor?.process && row.thread === anchor?.thread,
  );
  box.scrollTop = Math.max(moved * ROW_HEIGHT - offset, 0);
}

export function startTimeline() {
  find("lanes").append(...lanes.map(({ name }) => make("div", "lane", name)));
  followPointer(top, clickLane);
  followPointer(box, clickRow);
  find("timeline").addEventListener("wheel", turnWheel, { passive: false });
  box.addEventListener("keydown", press);
  box.addEventListener("scroll", drawBars);
  find("zoom-in").addEventListener("click", timelineKeys["+"]);
  find("zoom-out").addEventListener("click", timelineKeys["-"]);
  find("zoom-all").addEventListener("click", timelineKeys[0]);
  onChange((changes) => {
    find("timeline").style.setProperty("--scrollbar", `${box.offsetWidth - box.clientWidth}px`);
    refill();
    if (changes.has("choice")) list.reveal(list.chosen);
    list.draw();
    drawBars();
    paintTop(surface(top));
    const processes = list.items.reduce((sum, row) => sum + Number(!row.thread), 0);
    const { start, end } = state.view;
    const length = Math.min(end, recording.end) - Math.max(start, recording.start);
    find("shown").textContent =
      `${count(processes, "process", "processes")} in ${duration(Math.max(length, 0))}`;
  });
}
