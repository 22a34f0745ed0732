// The roofline chart. Python gives every position as a share of the axes.
import { colourOf, legendEntry } from "./charts.js";
import { arrowKeys, html, muted, onKeys, panel, svg } from "./elements.js";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [400, 240, 52, 16, 22, 34];
const x = (share) => LEFT + (WIDTH - LEFT - RIGHT) * share;
const y = (share) => HEIGHT - BOTTOM - (HEIGHT - TOP - BOTTOM) * share;

const radius = ({ weight }) => 4 + 8 * weight;
const overlap = (a, b) => Math.hypot(x(a.at[0]) - x(b.at[0]), y(a.at[1]) - y(b.at[1])) < radius(a) + radius(b);

export function rooflinePanel({ data: { roofline }, chosen, follow }) {
  if (!roofline) return null;
  const isChosen = ({ layer }) => layer.name === chosen.name || layer.name === chosen.group;
  const dots = roofline.dots.map((dot) => {
    const choose = () => follow(dot.layer.name, false);
    const shape = { cx: x(dot.at[0]), cy: y(dot.at[1]), r: radius(dot), style: { fill: colourOf(dot.bound) } };
    const control = { role: "button", "aria-label": dot.text, "aria-pressed": String(isChosen(dot)), "data-key": `roof ${dot.layer.name}` };
    return svg("circle", { class: "mark", ...shape, ...control, onclick: choose, onkeydown: onKeys({ Enter: choose, " ": choose }) }, svg("title", {}, dot.text));
  });
  arrowKeys(dots, { ArrowLeft: -1, ArrowRight: 1 });
  const chart = svg(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "group", "aria-label": "Roofline" },
    roofline.up.flatMap(([share, text]) => [
      svg("line", { class: "rule", x1: x(0), x2: x(1), y1: y(share), y2: y(share) }),
      svg("text", { x: LEFT - 6, y: y(share) + 4, "text-anchor": "end" }, text),
    ]),
    roofline.across.map(([share, text]) => svg("text", { x: x(share), y: y(0) + 15, "text-anchor": "middle" }, text)),
    svg("text", { class: "axis", x: 0, y: 10 }, "Speed, in FLOP/s"),
    svg("text", { class: "axis", x: x(0.5), y: HEIGHT - 3, "text-anchor": "middle" }, "FLOPs per byte that is read or written"),
    roofline.roofs.map((corners) => svg("polyline", { class: "roof", points: corners.map(([across, up]) => [x(across), y(up)]).join(" ") })),
    dots,
  );
  const bounds = [...new Set(roofline.dots.map(({ bound }) => bound))].filter((bound) => bound !== "other");
  const legend = html("div", { class: "legend" }, bounds.map((bound) => legendEntry(bound, `${bound}-bound`)));
  // One dot can hide another, so all that touch the chosen one are listed.
  const marked = roofline.dots.find(isChosen);
  const entry = (dot) => {
    const control = { class: "link", "aria-current": String(dot === marked), "data-key": `near ${dot.layer.name}` };
    return html("li", {}, html("button", { ...control, onclick: () => follow(dot.layer.name, false) }, dot.text));
  };
  const near = marked && html("ul", { "aria-label": "The chosen dot, and those that overlap it" }, roofline.dots.filter((dot) => overlap(dot, marked)).map(entry));
  return panel("roofline", "Speed against the device's limits (roofline)", chart, legend, near, muted(roofline.about));
}
