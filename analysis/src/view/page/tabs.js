// The tabs under the timeline: a list for each kind of entry, the flame graph, and the omissions.

import { processOf, recording } from "#data";
import { button, find, make } from "#dom";
import { drawFlames } from "#flame";
import { digits, label } from "#format";
import { List } from "#list";
import { choose, matches, onChange, state } from "#state";

/** @typedef {import("#data").Entry} Entry */
/** @typedef {{ name: string, panel: string, entries?: Entry[], size?: number }} Tab */

/** @type {Tab[]} */
const tabs = [
  { name: "Output", panel: "entries", entries: recording.lines },
  { name: "Signals", panel: "entries", entries: recording.signals },
  { name: "Files", panel: "entries", entries: recording.files },
  { name: "Connections", panel: "entries", entries: recording.connections },
  { name: "Flame graph", panel: "flames" },
];
if (recording.omissions.length > 0) {
  tabs.push({ name: "Left out", panel: "omissions", size: recording.omissions.length });
}

const buttons = tabs.map((tab) => button("tab", tab.name, () => open(tab)));
const list = new List(find("entries"), entryRow, (entry) => choose({ entry }));
/** The entries of each tab that fit the search. */
let found = tabs.map((tab) => tab.entries);
let current = tabs[0];

/** @param {Entry} entry */
function entryRow(entry) {
  const process = processOf(entry);
  return make(
    "div",
    "row entry",
    make("span", "time", entry.time.toFixed(6)),
    make("span", entry.kind === "stderr" ? "kind error" : "kind", entry.kind),
    ...(process ? [make("span", "who", label(process))] : []),
    make("span", "text", entry.text, make("span", "faint", entry.note ? `  ${entry.note}` : "")),
  );
}

/** @param {Entry} entry */
function fits(entry) {
  const process = processOf(entry);
  return matches(entry.kind, entry.text, process && label(process));
}

/** @param {Tab} tab */
function open(tab) {
  current = tab;
  tabs.forEach((other, index) => {
    const size = found[index]?.length ?? other.size;
    const counter = size === undefined ? [] : [make("span", "badge", digits(size))];
    buttons[index].replaceChildren(other.name, ...counter);
    buttons[index].ariaSelected = `${other === tab}`;
    buttons[index].tabIndex = other === tab ? 0 : -1;
    find(other.panel).hidden = other.panel !== tab.panel;
  });
  const entries = found[tabs.indexOf(tab)];
  if (entries) {
    list.box.ariaLabel = tab.name;
    list.box.classList.toggle("empty", entries.length === 0);
    list.fill(entries, (entry) => entry === state.choice.entry);
    list.draw();
  } else if (tab.panel === "flames") {
    drawFlames();
  }
}

/** Shows the chosen entry, or those around the end of the chosen process or range. */
function followChoice() {
  const { entry, process, range } = state.choice;
  open(tabs.find((tab) => entry && tab.entries?.includes(entry)) ?? current);
  const time = range?.start ?? process?.end;
  const nearest = time === undefined ? -1 : list.items.findIndex((other) => other.time >= time);
  list.reveal(entry ? list.chosen : nearest);
}

/** @param {KeyboardEvent} event */
function press(event) {
  const step = { ArrowLeft: tabs.length - 1, ArrowRight: 1 }[event.key];
  if (!step) return;
  const index = (tabs.indexOf(current) + step) % tabs.length;
  open(tabs[index]);
  buttons[index].focus();
}

export function startTabs() {
  for (const element of buttons) element.role = "tab";
  find("tabs").append(...buttons);
  find("tabs").addEventListener("keydown", press);
  find("omissions").append(...recording.omissions.map((text) => make("li", "", text)));
  list.box.addEventListener("click", (event) => choose({ entry: list.itemAt(event) }));
  onChange((changes) => {
    if (changes.has("query")) found = tabs.map((tab) => tab.entries?.filter(fits));
    if (changes.has("choice")) followChoice();
    else if (changes.has("query") || changes.has("look")) open(current);
  });
}
