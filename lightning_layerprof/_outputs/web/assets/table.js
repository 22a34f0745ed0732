// The table of layers: a collapsible tree, or a flat list while searching or showing own costs.
import { arrowKeys, breakable, html, muted, onKeys } from "./elements.js";
import { isChosen, search } from "./tree.js";

const COLUMNS = {
  total_ms: "Total",
  forward_ms: "Forward",
  backward_ms: "Backward",
  recompute_ms: "Recompute",
  optimizer_ms: "Optimizer",
  host_ms: "Host",
  headroom_ms: "Headroom",
  activation_bytes: "Activations",
  params: "Params",
  total_flops: "FLOPs",
  calls: "Calls",
};
const HEADROOM = " Headroom is the time that a row would save if it ran at the device's measured limits.";
const DEEPEST_INDENT = 8; // Deeper rows say their level instead, so that their names stay in sight.
export const PAGE_ROWS = 200;

export function layerTable({ trees, tree, state, chosen, data, change }) {
  const flat = Boolean(state.search.trim()) || state.own;
  const costsOf = (node) => (state.own ? node.own : node.all);
  const isOpen = (node) => state.open.get(node.name) ?? (node.depth < 2 || tree.nodes.size <= 60);
  const applies = (column) => (column === "host_ms" ? data.onGpu : column === data.main || tree.whole.all[column].value);
  const columns = Object.keys(COLUMNS).filter(applies);

  const byFigure = (a, b) => {
    const [x, y] = [costsOf(a)[state.sort].value, costsOf(b)[state.sort].value];
    return x == null || y == null ? (x == null) - (y == null) : state.ascending ? x - y : y - x;
  };
  const sorted = (nodes) => (columns.includes(state.sort) ? [...nodes].sort(byFigure) : nodes);
  const below = (parent) => sorted(parent.children).flatMap((node) => [node, ...(isOpen(node) ? below(node) : [])]);
  const nodes = flat ? sorted(search(trees, state)) : below(tree.whole);

  const heading = (column, title) => {
    const order = state.sort !== column || !column ? null : state.ascending ? "ascending" : "descending";
    const sort = () => change({ sort: column, ascending: order === "descending" });
    return html("th", { "aria-sort": order, class: !column && "text" }, html("button", { "data-key": `sort ${column}`, onclick: sort }, title));
  };
  const setOpen = (node, open) => !flat && change({ open: state.open.set(node.name, open) });
  const opener = (node) => {
    if (!node.children.length) return html("span", { class: "opener" });
    const flip = (event) => {
      event.stopPropagation();
      setOpen(node, !isOpen(node));
    };
    const attributes = { class: "opener", tabindex: -1, "data-key": `open ${node.name}`, onclick: flip };
    return html("button", { ...attributes, "aria-expanded": String(isOpen(node)), "aria-label": `Layers in ${node.path}` }, isOpen(node) ? "▾" : "▸");
  };
  const line = (node) => {
    const costs = costsOf(node);
    const pick = html(
      "button",
      {
        class: "pick",
        "data-key": `row ${node.name}`,
        "aria-pressed": String(isChosen(node, chosen)),
        onkeydown: onKeys({ ArrowRight: () => setOpen(node, true), ArrowLeft: () => setOpen(node, false) }),
      },
      breakable(flat ? node.path : node.short),
      html("span", { class: "muted" }, node.count, node.typeAdds && !(flat && node.path === node.type) && ` ${node.type}`),
    );
    const level = !flat && node.depth > DEEPEST_INDENT && html("span", { class: "level muted", title: `Depth ${node.depth}` }, String(node.depth));
    const name = html("div", { style: { "--depth": flat ? 0 : Math.min(node.depth, DEEPEST_INDENT) } }, !flat && opener(node), level, pick);
    const bar = html("i", { style: { width: `${(100 * costs[data.main].value) / tree.whole.all[data.main].value}%` } });
    return html(
      "tr",
      { class: isChosen(node, chosen) && "selected", onclick: () => change({ selected: node.name }) },
      html("td", { class: "text name", title: node.name || node.path }, name),
      html("td", { class: "share" }, bar, html("span", {}, costs[data.main].share)),
      columns.map((column) => html("td", {}, costs[column].text)),
    );
  };
  const body = html("tbody", {}, nodes.slice(0, state.rows).map(line));
  arrowKeys([...body.querySelectorAll(".pick")], { ArrowUp: -1, ArrowDown: 1 });

  const headings = html("tr", {}, heading("", "Layer"), html("th", {}, data.main === "total_ms" ? "Share" : "Share of FLOPs"), columns.map((column) => heading(column, COLUMNS[column])));
  const more = nodes.length - state.rows;
  const meaning = state.own ? "A row has its own costs only." : "A row includes the layers below it.";
  return [
    muted(meaning + (data.onGpu ? " Times are the GPU's, except Host." : "") + (columns.includes("headroom_ms") ? HEADROOM : "")),
    html(
      "div",
      { class: "scroll", "data-key": "layers" },
      html("table", { class: "layers" }, html("thead", {}, headings), body),
      !nodes.length && muted("No layer matches."),
      more > 0 && html("button", { "data-key": "more", onclick: () => change({ rows: state.rows + 2 * PAGE_ROWS }) }, `Show more (${more} left)`),
    ),
  ];
}
