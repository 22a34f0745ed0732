// The module tree, folded and not. The figures come from Python; this links the nodes and finds them.

// A node's `own` and `all` costs each have a `history`, and for each column a {value, text, share}.
export function buildTrees(data) {
  const byColumn = (figures) => Object.fromEntries(figures.map(([value, text, share], index) => [data.columns[index], { value, text, share }]));
  const costs = ({ figures, history }) => ({ ...byColumn(figures), history });
  const link = (records) => {
    const whole = { name: null, path: "step", short: "step", count: "", children: [], depth: -1, all: byColumn(data.whole) };
    const nodes = new Map();
    for (const record of records) {
      const parent = nodes.get(record.parent) ?? whole;
      const own = costs(record.own);
      const node = { ...record, parent, depth: parent.depth + 1, children: [], members: [], own, all: record.all ? costs(record.all) : own };
      parent.children.push(node);
      nodes.set(node.name, node);
    }
    return { whole, nodes };
  };
  const records = new Map(data.layers.map((layer) => [layer.name, layer]));
  const layers = link(data.layers);
  const groups = link(data.groups.map((group) => records.get(group) ?? group));
  for (const layer of layers.nodes.values()) groups.nodes.get(layer.group)?.members.push(layer);
  return { layers, groups };
}

export const shownTree = (trees, state) => (state.folded ? trees.groups : trees.layers);

// A layer or a group, whichever tree is shown.
export const nodeNamed = (trees, name) => trees.layers.nodes.get(name) ?? trees.groups.nodes.get(name);

// Whether `node` is the chosen one, a member of it, or its group.
export const isChosen = (node, chosen) => node.name === chosen.name || node.group === chosen.name || node.name === chosen.group;

export const ancestors = (node) => (node.parent ? [...ancestors(node.parent), node.parent] : []);

// Python's fnmatchcase, which --name and --type use: * is any text, ? any character, and [0-3] or [!0] one of a set.
function globMatcher(glob) {
  const translate = (part, not, set) =>
    set ? `[${not && "^"}${set.replace(/[\\\]^]/g, "\\$&")}]` : ({ "*": ".*", "?": "." }[part] ?? `\\${part}`);
  try {
    const pattern = new RegExp(`^${glob.replace(/\*+/g, "*").replace(/\[(!?)(.[^\]]*)\]|[^\w\s]/g, translate)}$`, "s");
    return (text) => text === glob || pattern.test(text);
  } catch {
    return (text) => text === glob; // A backward range, such as [3-0], is no regular expression.
  }
}

// A group is the answer only if all its layers match. Otherwise its sum would pass for that of the ones that do.
export function search(trees, state) {
  const words = state.search.trim();
  const isGlob = /[*?[]/.test(words);
  const test = isGlob ? globMatcher(words) : (text) => text.toLowerCase().includes(words.toLowerCase());
  const has = (...texts) => texts.some((text) => text != null && test(text));
  const isItsGroup = (layer) => isGlob && [layer.group, trees.groups.nodes.get(layer.group)?.path].includes(words);
  const matches = (layer) => has(layer.name, layer.path, layer.type) || isItsGroup(layer);
  if (!state.folded) return [...trees.layers.nodes.values()].filter(matches);
  return [...trees.groups.nodes.values()].flatMap((group) => {
    const found = group.members.filter(matches);
    return (group.members.length ? found.length === group.members.length : matches(group)) ? [group] : found;
  });
}
