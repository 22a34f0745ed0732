// The run as a whole: every step's time, one chosen step, the stages and the lines of code.
import { frame, legendEntry, stackedBar } from "./charts.js";
import { arrowKeys, html, muted, onKeys, panel, plainTable, svg } from "./elements.js";
import { link } from "./panels.js";

function stepCurve({ title, ends, top, points, marks, phases }, { state, change }) {
  const width = Math.min(900, Math.max(320, document.body.clientWidth - 60));
  const chart = frame({ title, across: "Step", up: "Time", ends, highest: top, width }, (x, y) => {
    const dots = marks.map(({ at: [across, up], step, name, slow, text }) => {
      const choose = () => change({ step: state.step === step ? null : step });
      const control = { role: "button", "aria-label": name, "aria-pressed": String(state.step === step), "data-key": `step ${step}` };
      const acts = { onclick: choose, onkeydown: onKeys({ Enter: choose, " ": choose }) };
      return svg("circle", { class: `mark ${slow ? "slow" : "dot"}`, cx: x(across), cy: y(up), r: 5, ...control, ...acts }, svg("title", {}, text));
    });
    const border = ([across, text]) => svg("line", { class: "phase", x1: x(across), x2: x(across), y1: y(0), y2: y(1) }, svg("title", {}, text));
    arrowKeys(dots, { ArrowLeft: -1, ArrowRight: 1 });
    return [svg("polyline", { class: "curve", points: points.map(([across, up]) => [x(across), y(up)]).join(" ") }), ...phases.map(border), ...dots];
  });
  const legend = [legendEntry("accent", "sampled step"), legendEntry("slower", "slow step"), phases.length > 0 && html("span", {}, "┊ a new phase")];
  chart.append(html("div", { class: "legend" }, legend, html("span", { class: "muted" }, "Choose a dot to see that step.")));
  return chart;
}

function linesTable(key, lines, view) {
  const line = ([name, function_, layer, ...figures]) => [name, function_, link(layer, `${key} ${name}`, view), ...figures];
  return lines.length > 0 && plainTable(key, ["Line of code", "Function", "Layer", "Time between operators", "Share"], lines.map(line), 3);
}

function chosenStep({ text, about, phases, rows, lines }, view) {
  const line = ([layer, ...times]) => [link(layer, "step", view), ...times];
  return html(
    "div",
    { class: "chosen-step" },
    html("p", {}, html("strong", {}, text), ` ${about}`),
    phases.length > 0 && stackedBar(phases),
    rows.length > 0 && plainTable("step", ["Costliest in this step", "Own time", "Usually"], rows.map(line)),
    linesTable("step lines", lines, view),
  );
}

export function runPanel(view) {
  const { run } = view.data;
  const chosen = run.curve?.marks.find(({ step }) => step === view.state.step);
  return panel(
    "run",
    run.title,
    html("dl", {}, run.facts.flatMap(([heading, text]) => [html("dt", {}, heading), html("dd", {}, text)])),
    run.stages.length > 0 && stackedBar(run.stages),
    run.curve && stepCurve(run.curve, view),
    chosen && chosenStep(chosen, view),
    run.lines.length > 0 && html("h3", {}, run.linesTitle),
    linesTable("lines", run.lines, view),
  );
}
