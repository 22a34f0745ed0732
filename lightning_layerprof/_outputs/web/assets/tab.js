// The entry point of the TensorBoard tab, which fetches its data and follows a running training.
import { addressOf } from "./address.js";
import { choice, html } from "./elements.js";
import { mount, rankChoices, stageChoices } from "./view.js";

const POLL_MS = 5000;
const PATIENCE_MS = 10000;
const TIMEOUT_MS = 60000;
const DEFAULTS = { run: "", rank: "", stage: "", baseline: "" };
const NO_RUN = { notes: ["No run has a saved profile yet. Train with callbacks=[LayerProfiler()]."] };
const notFound = (run) => ({ notes: [`The address names the run "${run}", but TensorBoard has no saved profile of that name. Choose another above.`] });
const nextTo = (path) => new URL(path, import.meta.url);
const fetchJson = async (path) => (await fetch(nextTo(path), { signal: AbortSignal.timeout(TIMEOUT_MS) })).json();

// TensorBoard's dark mode is a class on its own body, and does not reach this frame.
function followTheme() {
  const outer = window.parent.document.body;
  const follow = () => document.documentElement.classList.toggle("dark", outer.classList.contains("dark-mode"));
  new MutationObserver(follow).observe(outer, { attributeFilter: ["class"] });
  follow();
}

export async function render() {
  // A reload makes this frame anew, so the address that counts is TensorBoard's.
  const address = addressOf(window.parent);
  const chosen = address.read(DEFAULTS);
  const runs = choice("Run", (run) => choose({ run, rank: "" }));
  const ranks = choice("Rank", (rank) => choose({ rank }));
  const stages = choice("Stage", (stage) => choose({ stage }));
  const baselines = choice("Baseline", (baseline) => choose({ baseline }));
  const status = html("span", { class: "note", role: "status" });
  const root = html("main");
  const show = mount(root, address);
  document.head.append(html("link", { rel: "stylesheet", href: nextTo("view.css") }));
  document.body.append(html("header", { class: "controls" }, runs.element, stages.element, ranks.element, baselines.element, status), root);
  followTheme();

  let requested = null; // The query, with the state of its files, that is on the page or on its way.
  let waiting = 0; // Updates that have had no answer yet.

  function choose(changes, isNewPage = true) {
    address.write(Object.assign(chosen, changes), DEFAULTS, isNewPage);
    requested = null;
    show({ notes: ["Loading…"] }); // The old figures must not stand under the new name.
    update();
  }

  async function refresh() {
    const listed = await fetchJson("../runs");
    const names = listed.map((run) => run.name);
    chosen.run ||= names[0] ?? "";
    address.write(chosen, DEFAULTS);
    // TensorBoard may not have found a run of the address yet, so the choice is kept for when it has.
    const query = { ...chosen };
    const missing = [query.run, query.baseline].find((name) => name && !names.includes(name));
    const options = names.sort().map((name) => [name, name === "." ? ". (the log folder itself)" : name]);
    const stamps = [query.run, query.baseline].map((name) => listed.find((run) => run.name === name)?.stamp);
    const wanted = JSON.stringify([query, stamps]);
    const offer = () => {
      runs.offer(options, query.run);
      baselines.offer(options.length ? [["", "none"], ...options] : [], query.baseline);
    };
    if (wanted === requested) return offer();
    requested = wanted;
    const data = missing ? notFound(missing) : query.run ? await fetchJson(`../view?${new URLSearchParams(query)}`) : NO_RUN;
    if (wanted !== requested) return; // The user chose something else meanwhile.
    offer();
    ranks.offer(rankChoices(data.allRanks ?? []), data.rank ?? "");
    stages.offer(stageChoices(data.allStages ?? []), data.stage ?? "");
    show(data);
  }

  async function update() {
    const overdue = setTimeout(() => (status.textContent = "TensorBoard does not answer. Still waiting."), PATIENCE_MS);
    waiting++;
    try {
      await refresh();
      status.textContent = "";
    } catch {
      requested = null;
      status.textContent = "TensorBoard does not answer. Trying again.";
    }
    waiting--;
    clearTimeout(overdue);
  }

  address.onChange(() => {
    const wanted = address.read(DEFAULTS);
    if (wanted.run && Object.keys(DEFAULTS).some((key) => wanted[key] !== chosen[key])) choose(wanted, false);
  });
  setInterval(() => document.hidden || waiting || update(), POLL_MS);
  await update();
}
