// What the views share. Text only ever becomes text nodes, so a corpus cannot write markup.

import { change, changed, query } from "./address.js";

const SVG_TAGS = new Set(["svg", "circle", "line", "text", "polyline", "polygon"]);

export function element(tag, attributes = {}, ...children) {
  const node = SVG_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node[name] = value;
    else if (name === "style") Object.assign(node.style, value);
    else if (value !== false && value != null) node.setAttribute(name, value);
  }
  node.append(...children.flat().filter((child) => child != null));
  return node;
}

export async function get(route, parameters = {}) {
  const token = sessionStorage.getItem("token");
  // A header cannot carry other characters, and no service has a token with them.
  if (/[^\x20-\x7e]/.test(token ?? "")) throw Object.assign(new Error("Wrong token"), { status: 401 });
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const reply = await fetch(`${route}?${query(parameters)}`, { headers }).catch(() => {
    throw Object.assign(new Error("The service did not answer. Check that it is still running."), { mayPass: true });
  });
  const unreadable = Object.assign(new Error(`The service's answer for ${route} cannot be read (status ${reply.status}).`), { status: reply.status, mayPass: true });
  const body = await reply.json().catch(() => Promise.reject(unreadable));
  if (!reply.ok) throw Object.assign(new Error(body.detail), { status: reply.status, mayPass: reply.status >= 500 });
  return body;
}

export function problem(error) {
  const retry = element("button", { class: "plain", name: "retry", onclick: () => dispatchEvent(new Event("retry")) }, "Try again");
  return card(null, element("p", { class: "error", role: "alert" }, error.message), error.mayPass ? retry : null);
}

// What `make` gives, or its error, so that the controls beside it stay.
export const orProblem = (make) => make().catch((error) => (error.status === 401 ? Promise.reject(error) : [problem(error)]));

export const digits = (value, places = 3) => (value == null ? "–" : value.toFixed(places).replace(/^-(?=[0.]*$)/, ""));
// Three digits, but never fewer than the whole number has: the year 2019 is not 2020.
export const brief = (value) => String(Math.abs(value) >= 100 ? Math.round(value) : Number(value.toPrecision(3)));
export const link = (href, ...text) => element("a", { href }, ...text);
export const count = (number) => number.toLocaleString("en-US");
export const note = (...text) => element("p", { class: "note" }, ...text);
export const caveat = (text) => element("p", { class: "caveat" }, text);
export const card = (title, ...content) => element("section", { class: "card" }, title && element("h2", {}, title), ...content);
export const distinct = (values) => [...new Set(values)];
export const quoted = JSON.stringify;
export const keywords = (values) =>
  Object.entries(values).filter(([, value]) => value != null).map(([name, value]) => `${name}=${quoted(value)}`).join(", ");
export const openStore = () => `from actstore import open_store\n\nstore = open_store(${quoted(new URL(".", location).href.slice(0, -1))})`;

export const openResults = (folder) => `from actstore.probes import load_probe, open_results\n\nresults = open_results(${quoted(folder)})`;

export function table(headings, rows) {
  const row = (tag, cells) => element("tr", {}, cells.map((cell) => element(tag, { dir: "auto" }, cell)));
  return element("table", {}, element("thead", {}, row("th", headings)), element("tbody", {}, rows.map((cells) => row("td", cells))));
}

// `resets` are values of the address that mean nothing once this one has changed.
export function menu(name, values, chosen, { spell = String, title = name, resets = {} } = {}) {
  const options = values.map((value) => element("option", { value: String(value), selected: value === chosen }, spell(value)));
  return element("label", {}, title, element("select", { name, onchange: ({ target }) => change({ ...resets, [name]: target.value }) }, options));
}

export function field(name, value, { title = name, resets = {}, wide = false, ...attributes } = {}) {
  const onchange = ({ target }) => {
    target.defaultValue = target.value;  // a field whose value differs from this is still being typed in
    change({ ...resets, [name]: target.value.trim() || null });
  };
  // Text that was put back after a reload fires no change of its own.
  const onkeydown = (event) => event.key === "Enter" && !event.isComposing && event.target.value !== event.target.defaultValue ? onchange(event) : undefined;
  return element("label", { class: wide && "wide" }, title, element("input", { type: "text", name, value, spellcheck: "false", onchange, onkeydown, ...attributes }));
}

// For each view that is being made, by its `asked`: what the address named and the view does not have.
const missing = new WeakMap();
export const missingFrom = (asked) => distinct(missing.get(asked) ?? []);
export const sayMissing = (asked, sentence) => missing.set(asked, [...missingFrom(asked), sentence]);

// The one of `values` that the address has under `name`, or else the usual one.
export function pick(values, asked, name, usual = values[0]) {
  const found = values.find((value) => String(value) === asked[name]);
  if (found === undefined && asked[name]) {
    sayMissing(asked, `There is no ${name.replaceAll("_", " ")} “${asked[name]}” here, so this shows ${usual === "" || usual == null ? "the default" : `“${usual}”`}.`);
  }
  return found ?? usual;
}

// The whole number that the address has under `name`.
export function wholeNumber(asked, name, usual, title = name) {
  if (asked[name] == null) return usual;
  if (!/^\d{1,14}$/.test(asked[name])) throw new Error(`The ${title} must be a whole number, such as 0 or 12, and not “${asked[name]}”.`);
  return Number(asked[name]);
}

// A menu for each column that has several values, and the rows that have the chosen ones.
// Where the address has no value, `usual` chooses among the rows that are left. The columns in `always` always get a menu.
export function narrow(rows, columns, asked, resets = {}, { usual = (left) => left[0], always = ["model"] } = {}) {
  const chosen = {};
  const menus = columns.map((name) => {
    const values = distinct(rows.map((row) => row[name]));
    chosen[name] = pick(values, asked, name, usual(rows)?.[name]);
    rows = rows.filter((row) => row[name] === chosen[name]);
    const spell = (value) => (value === "" ? "all" : String(value));
    return values.length > 1 || always.includes(name) ? menu(name, values, chosen[name], { spell, resets, title: name.replace("_", " ") }) : null;
  });
  return { rows, chosen, menus };
}

// Papers count blocks from 0, and name a head BLOCK.HEAD.
export const inPapers = (layer, head) => `${layer - 1}.${head}`;
export const headInWords = (layer, head) => (/^\d+$/.test(head) ? `head ${head} (${inPapers(layer, head)} in papers)` : `heads ${head}`);

// When `key` is new, this element is scrolled into sight.
export function revealed(node, key) {
  node.dataset.reveal = JSON.stringify(key);
  return node;
}

export function pager(name, offset, size, total, things) {
  const step = (title, to) => element("a", { href: changed({ [name]: to }), name: `${name} ${title}` }, title);
  const shown = total ? `${count(Math.min(offset + 1, total))} to ${count(Math.min(offset + size, total))} of ${count(total)} ${things}` : `No ${things}`;
  return element("p", { class: "pager" }, shown, offset > 0 ? step("Previous", Math.max(offset - size, 0)) : null, offset + size < total ? step("Next", offset + size) : null);
}

// Each piece has a bit for the first range and one for the second.
export const inContext = (pieces) =>
  element("span", { dir: "auto" }, pieces.map(([text, ranges]) => (ranges ? element("mark", { class: `range${ranges}` }, text) : text)));

export async function allRows(name, parameters) {
  const rows = [];
  for (let total = 1; rows.length < total; ) {
    const page = await get(`v1/results/${name}`, { ...parameters, current: true, offset: rows.length, limit: 10000 });
    rows.push(...page.rows);
    total = page.total;
  }
  return rows;
}

export function python(code) {
  const copy = navigator.clipboard && element("button", { class: "link", onclick: () => navigator.clipboard.writeText(code) }, "Copy");
  return element("section", { class: "card code" }, element("h2", {}, "The same in Python"), copy, element("pre", {}, code));
}

