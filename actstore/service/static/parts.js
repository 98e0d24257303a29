// What the views share. Text only ever becomes text nodes, so a corpus cannot write markup.

import { change, changed, query } from "./address.js";

const SVG_TAGS = new Set(["svg", "circle", "line", "text", "polyline", "polygon"]);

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
  const token = sessionStorage.getItem("token");
  // A header cannot carry other characters, and no service has a token with them.
  if (/[^\x20-\x7e]/.test(token ?? "")) throw Object.assign(new Error("Wrong token"), { status: 401 });
  const reply = await fetch(`${route}?${query(parameters)}`, { headers: token ? { Authorization: `Bearer ${token}` } : {} });
  const body = await reply.json().catch(() => ({ detail: `The service answered ${reply.status} for ${route}.` }));
  if (!reply.ok) throw Object.assign(new Error(body.detail), { status: reply.status });
  return body;
}

export const problem = (error) => card(null, element("p", { class: "error", role: "alert" }, error.message));

// What `make` gives, or its error, so that the controls beside it stay.
export const orProblem = (make) => make().catch((error) => (error.status === 401 ? Promise.reject(error) : [problem(error)]));

export const digits = (value, places = 3) => (value == null ? "–" : value.toFixed(places));
export const brief = (value) => String(Number(value.toPrecision(3)));
export const link = (href, ...text) => element("a", { href }, ...text);
export const count = (number) => number.toLocaleString("en-US");
export const note = (...text) => element("p", { class: "note" }, ...text);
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
  const onchange = ({ target }) => change({ ...resets, [name]: target.value.trim() || null });
  return element("label", { class: wide && "wide" }, title, element("input", { type: "text", name, value, spellcheck: "false", onchange, ...attributes }));
}

// The one of `values` that the address names, or else the usual one.
export const pick = (values, asked, usual = values[0]) => values.find((value) => String(value) === asked) ?? usual;

// A menu for each column that has several values, and the rows that have the chosen ones.
export function narrow(rows, columns, asked, resets = {}) {
  const chosen = {};
  const menus = columns.map((name) => {
    const values = distinct(rows.map((row) => row[name]));
    chosen[name] = pick(values, asked[name]);
    rows = rows.filter((row) => row[name] === chosen[name]);
    const spell = (value) => (value === "" ? "all" : String(value));
    return values.length > 1 || name === "model" ? menu(name, values, chosen[name], { spell, resets, title: name.replace("_", " ") }) : null;
  });
  return { rows, chosen, menus };
}

export function pager(name, offset, size, total, things) {
  const step = (title, to) => element("a", { href: changed({ [name]: to || null }), name: `${name} ${title}` }, title);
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

