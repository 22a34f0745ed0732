// Keeps what the user has chosen in the address, so that a reload or a link brings it back.
// TensorBoard has settings of its own there, as in #layerprof&smoothing=0.6, and those stay.
const PREFIX = "layers.";

export function addressOf(page) {
  const parts = () => page.location.hash.slice(1).split("&").filter(Boolean);
  // With `isNewPage`, the browser's Back button undoes the change.
  const write = (values, defaults, isNewPage = false) => {
    const others = parts().filter((part) => !Object.keys(defaults).some((key) => part.startsWith(`${PREFIX}${key}=`)));
    const changed = Object.keys(defaults).filter((key) => values[key] !== defaults[key]);
    try {
      const hash = [...others, ...changed.map((key) => `${PREFIX}${key}=${encodeURIComponent(values[key])}`)].join("&");
      if (hash !== page.location.hash.slice(1)) page.history[isNewPage ? "pushState" : "replaceState"](page.history.state, "", `${page.location.href.split("#")[0]}#${hash}`);
    } catch {
      // A sandboxed frame, as in a notebook, may not change its address.
    }
  };
  const read = (defaults) => {
    const found = new URLSearchParams(parts().join("&"));
    const value = (text, usual) => (text == null ? usual : typeof usual === "boolean" ? text === "true" : text);
    return Object.fromEntries(Object.entries(defaults).map(([key, usual]) => [key, value(found.get(PREFIX + key), usual)]));
  };
  const onChange = (listener) => {
    page.addEventListener("hashchange", listener);
    window.addEventListener("pagehide", ({ persisted }) => persisted || page.removeEventListener("hashchange", listener));
  };
  return { read, write, onChange };
}
