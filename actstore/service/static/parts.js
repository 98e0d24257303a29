// What the views share. Text only ever becomes text nodes, so a corpus cannot write markup.

const SVG_TAGS = new Set(["svg", "circle", "line", "text"]);

export function element(tag, attributes = {}, ...children) {
  const node = SVG_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(node.style, value);
    else if (value !== false && value != null) node.setAttribute(name, value);
  }
  node.append(...children.flat().filter((child) => child != null));
  return node;
}

export async function get(route, parameters = {}) {
  const given = Object.entries(parameters).filter(([, value]) => value != null);
  const token = sessionStorage.getItem("token");
  const reply = await fetch(`${route}?${new URLSearchParams(given)}`, { headers: token ? { Authorization: `Bearer ${token}` } : {} });
  const body = await reply.json();
  if (!reply.ok) throw Object.assign(new Error(body.detail), { status: reply.status });
  return body;
}

// Fills `place` with what `make` gives, unless a later call has overtaken it.
export function refresher(place) {
  let latest = 0;
  return async (make) => {
    const own = ++latest;
    place.classList.add("busy");
    const content = await make().catch((error) => [card(null, element("p", { class: "error", role: "alert" }, error.message))]);
    if (own !== latest) return;
    place.classList.remove("busy");
    place.replaceChildren(...content);
  };
}

export const count = (number) => number.toLocaleString("en-US");
export const note = (...text) => element("p", { class: "note" }, ...text);
export const card = (title, ...content) => element("section", { class: "card" }, title && element("h2", {}, title), ...content);
export const distinct = (values) => [...new Set(values)];
export const quoted = JSON.stringify;
export const keywords = (values) =>
  Object.entries(values).filter(([, value]) => value != null).map(([name, value]) => `${name}=${quoted(value)}`).join(", ");
export const openStore = () => `from actstore import open_store\n\nstore = open_store(${quoted(new URL(".", location).href.slice(0, -1))})`;

export function table(headings, rows) {
  const row = (tag, cells) => element("tr", {}, cells.map((cell) => element(tag, {}, cell)));
  return element("table", {}, element("thead", {}, row("th", headings)), element("tbody", {}, rows.map((cells) => row("td", cells))));
}

export function menu(title, values, chosen, choose, spell = String) {
  const options = values.map((value) => element("option", { selected: value === chosen }, spell(value)));
  const onchange = (event) => choose(values[event.target.selectedIndex]);
  return element("label", {}, title, element("select", { name: title, onchange }, options));
}

export function python(code) {
  const copy = navigator.clipboard && element("button", { class: "link", onclick: () => navigator.clipboard.writeText(code) }, "Copy");
  return element("section", { class: "card code" }, element("h2", {}, "The same in Python"), copy, element("pre", {}, code));
}

const VIRIDIS = [[68, 1, 84], [59, 82, 139], [33, 145, 140], [94, 201, 98], [253, 231, 37]];

export function shade(share) {
  const place = Math.min(Math.max(share || 0, 0), 0.9999) * (VIRIDIS.length - 1);
  const [low, high] = VIRIDIS.slice(Math.floor(place));
  return `rgb(${low.map((value, channel) => Math.round(value + (high[channel] - value) * (place % 1)))})`;
}
