// The whole page. What the user has chosen outlives new data.
import { choice, html, muted, panel, redraw, toggle } from "./elements.js";
import { icicle, measures } from "./icicle.js";
import { changesPanel, detailPanel, findingsPanel, holdersPanel, memoryPanel, stepPanel } from "./panels.js";
import { plannerPanel } from "./planner.js";
import { rooflinePanel } from "./roofline.js";
import { runPanel } from "./run.js";
import { layerTable, PAGE_ROWS } from "./table.js";
import { ancestors, buildTrees, nodeNamed, shownTree } from "./tree.js";

// These are kept in the address.
const DEFAULTS = {
  ...{ measure: null, folded: true, own: false, search: "", sort: null, ascending: false, selected: null, zoom: null },
  ...{ step: null, batch: "", budget: "", unit: "GiB" },
};
const TYPED = ["search", "batch", "budget"]; // A keystroke is nothing to go back to.
const REORDERING = ["search", "sort", "own", "folded"];

// Returns a function that shows a profile's data in `root`.
export function mount(root, address) {
  const state = { ...address.read(DEFAULTS), open: new Map(), rows: PAGE_ROWS };
  const slots = Object.fromEntries(["top", "chart", "table", "side", "run", "roofline"].map((name) => [name, html("div", { class: `slot-${name}` })]));
  let data, trees;

  const measure = choice("Width shows", (measure) => change({ measure }));
  const folded = toggle("Fold repeated blocks", (folded) => change({ folded }, true));
  const own = toggle("Own costs only", (own) => change({ own }));
  const search = html("input", { type: "search", placeholder: "A name, a type or a glob such as *.mlp", "aria-label": "Search" });
  search.addEventListener("input", () => change({ search: search.value }));
  const controls = (...items) => html("div", { class: "controls" }, items);
  const pile = (...items) => html("div", { class: "pile" }, items);
  const legend = muted("~ is approximate, > lacks some parts, ? is unknown.");
  const planner = plannerPanel(state, change);
  const page = [
    slots.top,
    panel("tree", "The model as a tree", controls(measure.element, folded.element), slots.chart),
    html(
      "div",
      { class: "columns" },
      pile(panel("table", "Layers", controls(search, own.element), slots.table, legend), slots.run, planner.element),
      pile(slots.side, slots.roofline),
    ),
  ];

  const chosenNode = () => nodeNamed(trees, state.selected) ?? nodeNamed(trees, data.costliest);

  // With `reveal`, the table opens and scrolls to the chosen layer.
  function change(changes, reveal = false) {
    const reordered = REORDERING.some((key) => key in changes);
    Object.assign(state, reordered && { rows: PAGE_ROWS }, changes);
    address.write(state, DEFAULTS, !TYPED.some((key) => key in changes));
    if (reveal) openAbove(chosenNode());
    draw();
    const box = slots.table.querySelector(".scroll");
    const row = reveal && box.querySelector("tr.selected");
    if (row) box.scrollTop = row.offsetTop - box.clientHeight / 2;
    else if (reordered) box.scrollTop = 0;
  }

  function openAbove(chosen) {
    const rows = state.folded ? [trees.groups.nodes.get(chosen.group) ?? chosen] : [chosen, ...chosen.members];
    for (const above of rows.flatMap(ancestors)) state.open.set(above.name, true);
  }

  // A link to one layer of a group unfolds the tree, where the group's row would show the sum of all.
  function follow(name, scroll = true) {
    change({ selected: name, folded: state.folded && trees.groups.nodes.has(name) }, true);
    if (scroll) slots.side.firstChild.scrollIntoView({ block: "nearest" });
  }

  function draw() {
    const offered = measures(data.onGpu);
    const shown = { ...state, measure: Object.hasOwn(offered, state.measure) ? state.measure : data.main, sort: state.sort ?? data.main };
    measure.offer(Object.entries(offered).map(([column, { title }]) => [column, title]), shown.measure);
    if (search.value !== state.search) search.value = state.search;
    folded.box.checked = state.folded;
    own.box.checked = state.own;
    const view = { data, trees, tree: shownTree(trees, state), state: shown, chosen: chosenNode(), change, follow };
    redraw(slots.top, stepPanel(view), findingsPanel(view), data.holders?.isUrgent && holdersPanel(view), changesPanel(view));
    redraw(slots.chart, ...icicle(view));
    redraw(slots.table, ...layerTable(view));
    redraw(slots.side, detailPanel(view), memoryPanel(view), !data.holders?.isUrgent && holdersPanel(view));
    redraw(slots.run, runPanel(view));
    redraw(slots.roofline, rooflinePanel(view));
    planner.draw(data.plans);
  }

  address.onChange(() => {
    Object.assign(state, address.read(DEFAULTS));
    if (!root.contains(slots.top)) return;
    openAbove(chosenNode());
    draw();
  });

  return (newData) => {
    if (!newData.layers) return redraw(root, panel("empty", "Layers", newData.notes.map((note) => html("p", {}, note))), holdersPanel({ data: newData }));
    const isFirst = !data;
    data = newData;
    trees = buildTrees(data);
    if (isFirst) openAbove(chosenNode());
    if (!root.contains(slots.top)) root.replaceChildren(...page);
    draw();
  };
}

export const stageChoices = (stages) => (stages.length > 1 ? stages.map((stage, index) => [index ? stage : "", stage]) : []);
export const rankChoices = (ranks) => (ranks.length > 1 ? [["", "mean of all"], ...ranks.map((rank) => [String(rank), String(rank)])] : []);
