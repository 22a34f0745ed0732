// Small charts. Colours come from the style sheet, by the name of a phase or of a kind of memory.
import { html, svg } from "./elements.js";

export const colourOf = (name) => `var(--${name.replace(" ", "-")})`;

export const legendEntry = (name, text = name) => html("span", {}, html("i", { class: "swatch", style: { background: colourOf(name) } }), text);

export function stackedBar(parts) {
  const piece = ({ name, share, text }) => html("div", { title: text, style: { flex: share, background: colourOf(name) } });
  return html(
    "div",
    {},
    html("div", { class: "stack" }, parts.map(piece)),
    html("div", { class: "legend" }, parts.map(({ name, text }) => legendEntry(name, text))),
  );
}

const FRAME = { height: 135, left: 62, right: 8, top: 23, bottom: 20 };

// `draw` gets functions from a share of the width, and of the height, to a coordinate.
export function frame({ title, across, up, ends: [first, last], highest, width = 400 }, draw) {
  const { height, left, right, top, bottom } = FRAME;
  const x = (share) => left + (width - left - right) * share;
  const y = (share) => height - bottom - (height - top - bottom) * share;
  const level = (share, text) => [
    svg("line", { class: "rule", x1: x(0), x2: x(1), y1: y(share), y2: y(share) }),
    svg("text", { x: left - 6, y: y(share) + 4, "text-anchor": "end" }, text),
  ];
  const chart = svg(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, role: "group", "aria-label": title },
    level(0, "0"),
    level(1, highest),
    svg("text", { class: "axis", x: 0, y: 10 }, up),
    svg("text", { class: "axis", x: x(0.5), y: height - 5, "text-anchor": "middle" }, across),
    svg("text", { x: x(0), y: height - 5 }, first),
    svg("text", { x: x(1), y: height - 5, "text-anchor": "end" }, last),
    draw(x, y),
  );
  return html("figure", {}, html("figcaption", {}, title), chart);
}

export function memoryChart({ title, top, end, bars }) {
  const chart = frame({ title, across: "Time into the step", up: "Memory in use", ends: ["0", end], highest: top }, (x, y) =>
    bars.map(([across, up, phase, text], index) => {
      const width = x(bars[index + 1]?.[0] ?? 1) - x(across) + 0.7;
      const bar = { x: x(across), y: y(up), width, height: y(0) - y(up), style: { fill: colourOf(phase) } };
      return svg("rect", bar, svg("title", {}, `${phase}: ${text}`));
    }),
  );
  chart.append(html("div", { class: "legend" }, [...new Set(bars.map(([, , phase]) => phase))].map((phase) => legendEntry(phase))));
  return chart;
}

// One sample, or none that is known, makes no curve.
export function historyChart(title, steps, times) {
  const points = steps.map((step, index) => [step, times[index]]).filter(([, ms]) => ms != null);
  if (points.length < 2) return null;
  const highest = Math.max(...points.map(([, ms]) => ms));
  return frame({ title, across: "Sampled step", up: "Time", ends: [steps[0], steps.at(-1)], highest: `${highest} ms` }, (x, y) => {
    const place = ([step, ms]) => [x((step - steps[0]) / (steps.at(-1) - steps[0])), y(ms / (highest || 1))];
    const dot = (point) => {
      const [cx, cy] = place(point);
      return svg("circle", { class: "dot", cx, cy, r: 2.5 }, svg("title", {}, `step ${point[0]}: ${point[1]} ms`));
    };
    return [svg("polyline", { class: "curve", points: points.map(place).join(" ") }), ...points.map(dot)];
  });
}
