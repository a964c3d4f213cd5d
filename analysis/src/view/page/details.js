// The panel that describes the choice, and offers commands for it.

import { commandsFor } from "#commands";
import { endOf, processOf, recording } from "#data";
import { button, find, make } from "#dom";
import { clock, count, digits, duration, instant, label, percent } from "#format";
import { statusBadge } from "#rows";
import { choose, onChange, spanOf, state } from "#state";
import { zoomToChoice } from "#timeline";

/** @typedef {import("#data").Process} Process */
/** @typedef {import("#state").Span} Span */
/** @typedef {Record<string, Node | string | undefined>} Facts */

const path = /** @type {HTMLInputElement} */ (find("path"));

/** @param {Facts} facts Those that are undefined are left out. */
function table(facts) {
  const known = Object.entries(facts).filter(([, value]) => value);
  const cells = known.flatMap(([name, value]) => [
    make("dt", "", name),
    make("dd", "", value ?? ""),
  ]);
  return make("dl", "", ...cells);
}

/** @param {(Node | string)[]} words */
function heading(...words) {
  const zoom = spanOf(state.choice) ? [button("quiet", "Zoom to it", zoomToChoice)] : [];
  return make("div", "heading", make("h2", "", ...words), ...zoom);
}

/** @param {Process | undefined} process */
function link(process) {
  return process && button("link", label(process), () => choose({ process }));
}

/** @param {number | undefined} time */
function when(time) {
  if (time === undefined) return undefined;
  return make("span", "", instant(time), " ", make("span", "faint", clock(time) ?? ""));
}

/**
 * The CPU time within a span, as near as the steps tell.
 * @param {import("#data").Activity} activity
 * @param {Span} span
 * @param {Span} life
 */
function cpuWithin(activity, span, life) {
  let sum = 0;
  for (let index = 0; index < activity.length; index += 2) {
    const step = recording.start + activity[index] * recording.step;
    const [start, end] = [Math.max(step, life.start), Math.min(step + recording.step, life.end)];
    const overlap = Math.min(end, span.end) - Math.max(start, span.start);
    if (overlap > 0) sum += ((activity[index + 1] / 1e6) * overlap) / (end - start);
  }
  return sum;
}

/** @param {Span} span */
function busiest(span) {
  const ranked = recording.processes
    .map((process) => {
      const life = { start: Math.max(process.start, recording.start), end: endOf(process) };
      return { process, cpu: cpuWithin(process.activity, span, life) };
    })
    .filter(({ cpu }) => cpu > 0)
    .sort((a, b) => b.cpu - a.cpu);
  const rows = ranked.slice(0, 5).map(({ process, cpu }) => {
    const meter = make("span", "meter");
    meter.style.width = percent(cpu / ranked[0].cpu);
    const time = make("span", "faint", duration(cpu));
    return make("li", "", link(process) ?? "", make("span", "", meter), time);
  });
  return rows.length ? [make("h3", "", "Most CPU time"), make("ul", "ranking", ...rows)] : [];
}

/**
 * @param {Process} process
 * @param {import("#data").Thread | undefined} thread
 */
function describeProcess(process, thread) {
  const signal = recording.signals.findLast((signal) => processOf(signal) === process);
  const { start, end } = thread ?? process;
  return [
    heading(process.name, " ", make("span", "faint", `${process.pid}`), " ", statusBadge(process)),
    make("pre", "", process.command),
    table({
      Thread: thread && `${thread.name ?? ""} ${thread.tid}`,
      Parent: link(recording.processes[process.parent ?? -1]),
      Started: when(start),
      Ended: when(end),
      Lived: end === undefined ? undefined : duration(end - start),
      "CPU time": duration(thread ? cpuWithin(thread.activity, recording, recording) : process.cpu),
      Threads: process.threads && digits(process.threads.length),
      "Last signal": signal && button("link", signal.text, () => choose({ entry: signal })),
    }),
  ];
}

/** @param {import("#data").Entry} entry */
function describeEntry(entry) {
  return [
    heading(entry.kind),
    make("pre", "", entry.text),
    table({
      Process: link(processOf(entry)),
      Time: when(entry.time),
      Until: when(entry.end),
      Position: entry.position,
      Details: entry.note,
    }),
  ];
}

/** @param {Span} range */
function describeRange(range) {
  const length = range.end - range.start;
  const busy = Math.min(cpuWithin(recording.activity, range, recording) / length, 1);
  return [
    heading(`A range of ${duration(length)}`),
    table({ From: when(range.start), To: when(range.end), "CPU busy": percent(busy) }),
    ...busiest(range),
  ];
}

function describeRecording() {
  const { started, start, gaps, cuts } = recording;
  const missing = gaps.reduce((sum, [from, to]) => sum + to - from, 0);
  return [
    heading(recording.level === "machine" ? "A whole machine" : "A slice of processes"),
    ...(recording.command ? [make("pre", "", recording.command)] : []),
    table({
      Date: started ? new Date(started + 1000 * start).toISOString().slice(0, 10) : undefined,
      From: when(start),
      To: when(recording.end),
      "Made by": recording.stages.join(", then "),
      Gaps: gaps.length
        ? `${count(gaps.length, "gap")}, of ${duration(missing)} in all`
        : undefined,
      Cuts: cuts.length
        ? `${count(cuts.length, "place")} where instructions are left out`
        : undefined,
    }),
    ...busiest(recording),
  ];
}

/** @param {import("#commands").Command} command */
function offer({ purpose, text }) {
  // A line may break between words, and not at the dashes of an option.
  const words = text.split(/( )/).map((word) => (word === " " ? word : make("span", "word", word)));
  const code = make("code", "", ...words);
  const copy = button("quiet", "Copy", async () => {
    try {
      await navigator.clipboard.writeText(text);
      copy.textContent = "Copied";
    } catch {
      // A browser keeps its clipboard from a page that came over plain HTTP.
      getSelection()?.selectAllChildren(code);
      copy.textContent = "Press Ctrl+C";
    }
  });
  copy.ariaLive = "polite";
  return make("div", "command", make("div", "heading", make("h3", "", purpose), copy), code);
}

function offerCommands() {
  find("commands").replaceChildren(...commandsFor(path.value, state.choice).map(offer));
}

function describeChoice() {
  const { process, thread, entry, range } = state.choice;
  if (entry) return describeEntry(entry);
  if (process) return describeProcess(process, thread);
  return range ? describeRange(range) : describeRecording();
}

export function startDetails() {
  path.value = recording.path;
  path.addEventListener("input", offerCommands);
  onChange((changes) => {
    if (!changes.has("choice")) return;
    const hadFocus = find("facts").contains(document.activeElement);
    find("facts").replaceChildren(...describeChoice());
    offerCommands();
    if (hadFocus) find("details").focus();
  });
}
