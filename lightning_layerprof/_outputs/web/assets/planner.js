// The planner's panel. Its controls stay in the page while they are in use.
import { stackedBar } from "./charts.js";
import { breakable, choice, html, muted, panel, plainTable, redraw } from "./elements.js";
import { predictor, Refusal, size, usable } from "./prediction.js";

const UNITS = { MiB: 2 ** 20, GiB: 2 ** 30, GB: 10 ** 9 };

function answers(plans, batch, given) {
  const memory = given && usable(plans, given);
  const refusals = new Set();
  const ask = (question) => {
    try {
      return question();
    } catch (error) {
      if (!(error instanceof Refusal)) throw error;
      refusals.add(error.message);
    }
  };
  const found = plans.choices.map((each) => {
    const { predict, largest } = predictor(plans, each);
    return { ...each, at: ask(() => predict(batch, memory)), most: memory && ask(() => largest(memory)) };
  });

  const named = batch == null ? "the sampled batch" : `a batch of ${batch}`;
  const verdict = ({ fits, needs }) => html("span", { class: fits ? "faster" : "slower" }, `${fits ? "yes" : "no"}, it needs ${size(needs)}`);
  const columns = [
    ["Checkpointed layers", ({ layers }) => (layers ? breakable(layers) : "none")],
    memory && ["Largest batch that fits", ({ most }) => (!most ? "?" : html("strong", {}, most.fits ? String(most.batch) : "none"))],
    [`Peak of ${named}`, ({ at }) => (at ? size(at.peak) : "?")],
    memory && [`Does ${named} fit?`, ({ at }) => (at ? verdict(at) : "?")],
    found.some(({ recompute }) => recompute) && ["Extra time at the sampled batch", ({ recompute }) => recompute],
  ].filter(Boolean);
  const plain = found[0].at;
  const part = ({ name, bytes }) => ({ name, share: bytes / plain.peak, text: `${name} ${size(Math.round(bytes))}` });
  const aboutStage = ([stage, needs]) => html("p", {}, `The stage ${stage} needs ${size(needs)}${memory && needs > memory ? ", so the run does not fit, whatever the training batch" : ""}.`);
  return [
    plainTable("plans", columns.map(([title]) => title), found.map((each) => columns.map(([, cell]) => cell(each)))),
    ...[...refusals].map((text) => html("p", { class: "note" }, text)),
    memory < given && html("p", {}, `This device offers ${size(memory)} of that budget, so the plan is for that.`),
    ...Object.entries(plans.stages).map(aboutStage),
    plain && html("p", {}, `Without checkpointing, the peak of ${named} is in ${plain.phase}:`),
    plain && stackedBar(plain.byKind.filter(({ bytes }) => bytes > 0.0005 * plain.peak).map(part)),
  ];
}

export function plannerPanel(state, change) {
  const field = (key, attributes) => html("input", { type: "number", ...attributes, oninput: ({ target }) => change({ [key]: target.value }) });
  const batch = field("batch", { min: 1, step: 1 });
  const budget = field("budget", { min: 0, step: "any", placeholder: "none" });
  const unit = choice("Unit", (unit) => change({ unit }));
  const controls = html("div", { class: "controls" }, html("label", {}, "Memory budget ", budget), unit.element, html("label", {}, "Batch size ", batch));
  const answer = html("div", { "aria-live": "polite" });
  const element = panel("planner", "", controls, answer);
  let drawn = []; // An answer can take a moment, so it is computed only when the question changes.

  function draw(plans) {
    const question = [plans, state.batch, state.budget, state.unit];
    if (question.every((part, at) => part === drawn[at]) && drawn.length) return;
    drawn = question;
    element.hidden = !plans;
    if (!plans) return;
    element.firstChild.textContent = plans.title;
    controls.hidden = !plans.choices;
    const notes = muted(plans.notes.join(" "));
    if (!plans.choices) return redraw(answer, notes);
    for (const [input, value] of [[batch, state.batch], [budget, state.budget]]) if (input.value !== value) input.value = value;
    batch.placeholder = plans.sampled ?? "sampled";
    unit.offer(Object.keys(UNITS).map((name) => [name, name]), state.unit);
    if (!batch.validity.valid || !budget.validity.valid) return redraw(answer, html("p", { class: "note" }, "Give a budget of 0 or more, and a whole batch size of 1 or more."));
    redraw(answer, ...answers(plans, Number(batch.value) || plans.sampled, Math.floor(Number(budget.value) * UNITS[state.unit]) || 0), notes);
  }
  return { element, draw };
}
