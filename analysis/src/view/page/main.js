// Starts the page, and serves its header and the keys that work everywhere.

import { recording } from "#data";
import { startDetails } from "#details";
import { button, find, make } from "#dom";
import { startFlames } from "#flame";
import { count, duration } from "#format";
import { announce, choose, state, update } from "#state";
import { startTabs } from "#tabs";
import { startTimeline, timelineKeys } from "#timeline";

const search = /** @type {HTMLInputElement} */ (find("search"));
const help = /** @type {HTMLDialogElement} */ (find("help"));
const crashes = recording.processes.filter((process) => process.crashed);

function nextCrash() {
  const index = crashes.findIndex((process) => process === state.choice.process);
  if (crashes.length === 0) return;
  search.value = "";
  update({ query: "" });
  choose({ process: crashes[(index + 1) % crashes.length] });
}

/** @param {boolean} isDark */
function setTheme(isDark) {
  document.documentElement.classList.toggle("dark", isDark);
  update({ look: {} });
}

function toggleTheme() {
  setTheme(!document.documentElement.classList.contains("dark"));
}

/** @type {Record<string, (() => void) | undefined>} */
const keys = {
  ...timelineKeys,
  "/": () => search.select(),
  "?": () => help.showModal(),
  c: nextCrash,
  t: toggleTheme,
  Escape: () => choose({}),
};

/** @param {KeyboardEvent} event */
function press(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || help.open) return;
  if (event.target instanceof HTMLInputElement) {
    if (event.key === "Enter") find("rows").focus();
  } else if (keys[event.key]) {
    event.preventDefault();
    keys[event.key]?.();
  }
}

function startHeader() {
  document.title = `${recording.name} · relog`;
  find("name").textContent = recording.name;
  const { start, end, processes } = recording;
  const facts = [duration(end - start), count(processes.length, "process", "processes")];
  find("summary").append(...facts.map((fact) => make("span", "badge", fact)));
  if (crashes.length > 0) {
    const text = count(crashes.length, "crash", "crashes");
    find("summary").append(button("badge danger", text, nextCrash));
  }
  search.addEventListener("input", () => update({ query: search.value.trim().toLowerCase() }));
  find("theme").addEventListener("click", toggleTheme);
  find("show-help").addEventListener("click", () => help.showModal());
}

startHeader();
startTimeline();
startDetails();
startFlames();
startTabs();
document.addEventListener("keydown", announce, { capture: true });
document.addEventListener("keydown", press);
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
prefersDark.addEventListener("change", () => setTheme(prefersDark.matches));
setTheme(prefersDark.matches);
new ResizeObserver(() => update({ look: {} })).observe(find("rows"));
// A page that has a crash opens with it.
choose({ process: crashes[0] });
