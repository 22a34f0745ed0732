// The parts of the page that only show something.
import { historyChart, memoryChart, stackedBar } from "./charts.js";
import { breakable, html, muted, panel, plainTable } from "./elements.js";
import { nodeNamed } from "./tree.js";

// Plain text if there is no such row, as for a layer that only the baseline has.
export function link({ name, path }, place, { trees, follow }) {
  if (!nodeNamed(trees, name)) return html("span", {}, breakable(path));
  return html("button", { class: "link", title: name, "data-key": `${place} ${name}`, onclick: () => follow(name) }, breakable(path));
}

const tile = ([value, title]) => html("div", {}, html("strong", {}, value), html("span", { class: "muted" }, title));
export const tiles = (figures) => html("div", { class: "tiles" }, figures.map(tile));

export function stepPanel({ data }) {
  return panel(
    "step",
    data.title,
    tiles(data.tiles),
    data.phases.length > 0 && stackedBar(data.phases),
    data.remarks.map((remark) => html("p", {}, remark)),
    muted(data.basis),
  );
}

export function findingsPanel(view) {
  const { findings, withoutFindings, notes } = view.data;
  const item = ({ code, layer, message }) => html("li", {}, html("code", {}, code), " ", link(layer, code, view), html("div", {}, message));
  return panel(
    "findings",
    "Findings",
    findings.length ? html("ul", {}, findings.map(item)) : html("p", {}, withoutFindings),
    notes.map((note) => html("p", { class: "note" }, note)),
  );
}

export function memoryPanel(view) {
  const { peak } = view.data;
  if (!peak) return panel("memory", "Memory", muted("This profile has no record of memory."));
  const mainly = (operator) => operator && html("span", { class: "muted" }, ` mainly ${operator}`);
  const holder = ([layer, operator, ...figures]) => [[link(layer, "holder", view), mainly(operator)], ...figures];
  return panel(
    "memory",
    "Memory",
    html("p", {}, peak.text),
    peak.chart && memoryChart(peak.chart),
    stackedBar(peak.kinds),
    plainTable("holders", ["Layers that hold most at the peak", "Size", "Share"], peak.holders.map(holder)),
  );
}

export function holdersPanel({ data: { holders } }) {
  const line = ([name, ...figures]) => [breakable(name), ...figures];
  return holders && panel("holders", holders.title, plainTable("census", holders.headings, holders.rows.map(line)), muted(holders.caption));
}

export function detailPanel({ chosen, data, state }) {
  const time = data.onGpu ? "GPU time" : "time";
  const title = state.own || !chosen.children.length ? `Its own ${time} in each sample` : `Its ${time} in each sample, with the layers below it`;
  const operators = chosen.ops.map(([name, ...rest]) => [name.replace("aten::", ""), ...rest]);
  return panel(
    "detail",
    breakable(chosen.path),
    html("p", {}, chosen.about),
    historyChart(title, data.steps, (state.own ? chosen.own : chosen.all).history),
    operators.length > 0 && plainTable("operators", ["Own operators", "Phase", "Calls", data.onGpu ? time : "Time", "FLOPs"], operators, 2),
  );
}

export function changesPanel(view) {
  const { changes } = view.data;
  const line = ([layer, status, ...figures]) => [link(layer, "change", view), html("span", { class: status }, status), ...figures];
  return changes && panel("changes", "Against the baseline", plainTable("changes", changes.headings, changes.rows.map(line), 2), muted(changes.caption));
}
