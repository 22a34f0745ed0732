// Ways to build and redraw elements. A string is always text.

function fill(node, attributes, children) {
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) node.addEventListener(key.slice(2), value);
    else if (key === "style") for (const name in value) node.style.setProperty(name, value[name]);
    else if (value != null && value !== false) node.setAttribute(key, value);
  }
  node.append(...children.flat().filter((child) => child != null && child !== false));
  return node;
}

export const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const panel = (name, title, ...content) => html("section", { class: name }, html("h2", {}, title), ...content);
export const muted = (text) => html("p", { class: "muted" }, text);

// A path that may wrap after its dots, so that it need not be cut.
export const breakable = (path) => path.split(".").flatMap((part, index) => (index ? [".", html("wbr"), part] : [part]));

// A dropdown that stays in the page, as replacing it would close it. `offer` sets its options, and hides it if there are none.
export function choice(title, onChoose) {
  const select = html("select", { "aria-label": title, onchange: () => onChoose(select.value) });
  const element = html("label", { hidden: "" }, `${title} `, select);
  let offered;
  const offer = (options, chosen) => {
    if (offered !== JSON.stringify(options)) select.replaceChildren(...options.map(([value, text]) => html("option", { value }, text)));
    offered = JSON.stringify(options);
    if (select.value !== chosen) select.value = chosen;
    element.hidden = !options.length;
  };
  return { element, offer };
}

export function toggle(title, onToggle) {
  const box = html("input", { type: "checkbox", onchange: () => onToggle(box.checked) });
  return { element: html("label", {}, box, ` ${title}`), box };
}

// The first `textColumns` columns are text, and the rest figures.
export function plainTable(key, headings, rows, textColumns = 1) {
  const line = (tag, cells) => html("tr", {}, cells.map((cell, index) => html(tag, { class: index < textColumns && "text" }, cell)));
  const table = html("table", {}, html("thead", {}, line("th", headings)), html("tbody", {}, rows.map((row) => line("td", row))));
  return html("div", { class: "scroll", "data-key": `table ${key}` }, table);
}

// Elements with the same data-key before and after keep the focus and how far they were scrolled.
export function redraw(slot, ...children) {
  const keyed = (key) => key != null && slot.querySelector(`[data-key="${CSS.escape(key)}"]`);
  const focused = slot.contains(document.activeElement) && document.activeElement;
  const scrolled = [...slot.querySelectorAll(".scroll")].map((box) => [box.dataset.key, box.scrollLeft, box.scrollTop]);
  slot.replaceChildren(...children.filter(Boolean));
  for (const [key, left, top] of scrolled) keyed(key)?.scrollTo(left, top);
  slot.tabIndex = -1; // The last resort, so that the next Tab goes on from here.
  if (focused) (keyed(focused.dataset.key) || slot.querySelector('[tabindex="0"], button') || slot).focus({ preventScroll: true });
}

// Makes `items` one stop of the Tab key. The keys in `steps` move among them, and so do Home and End.
export function arrowKeys(items, steps) {
  let stop = items.find((item) => item.getAttribute("aria-pressed") === "true") ?? items[0];
  items.forEach((item, index) => {
    item.tabIndex = item === stop ? 0 : -1;
    item.addEventListener("focus", () => {
      stop.tabIndex = -1;
      (stop = item).tabIndex = 0;
    });
    item.addEventListener("keydown", (event) => {
      const next = { Home: 0, End: items.length - 1 }[event.key] ?? index + steps[event.key];
      if (Number.isNaN(next) || event.altKey) return;
      event.preventDefault();
      items[next]?.focus();
    });
  });
}

// A keydown handler, from an action for each key. The browser's own shortcuts stay its own.
export const onKeys = (actions) => (event) => {
  if (!actions[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  actions[event.key]();
};
