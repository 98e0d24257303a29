// The neighbours of a token, and the top and bottom contexts of a dimension or a saved probe.
import { address, change } from "./address.js";
import { card, digits, element, field, get, inContext, keywords, link, menu, note, openStore, orProblem, pick, python, table } from "./parts.js";
import { chooseProbe, chooseSite } from "./site.js";

const SIZES = [20, 50, 200, 500];
const MODES = { like: "a token's neighbours", dim: "a dimension", task: "a saved probe" };

function code({ searched, itself, labels, index }, asked, opening) {
  const { model, component, layer, heads, unit, pool, where, k } = searched;
  const site = { model, component, heads, unit, pool };
  const top = (options) => `found = store.top(direction, ${keywords({ layer, k, ...options, ...site, where })})`;
  const rows = `store.select(${keywords({ ...site, layers: layer })})[0, 0]`;
  if (itself) return `${openStore()}\ndirection = ${rows}.sel(token=${itself.token}).values\n${top({ by: "cosine" })}\nfound = found[found["token"] != ${itself.token}].head(${k - 1})`;
  if (!opening) return `import numpy as np\n${openStore()}\ndirection = np.eye(1, ${rows}.sizes["dim"], ${Number(asked.dim)})[0]\n${top({ side: "both" })}`;
  const part = (name) => `probe.arrays["${name}"][${index}]` + (labels.length === 2 && asked.kind === "class" ? ` - probe.arrays["${name}"][${1 - index}]` : "");
  return `${opening}\n${openStore()}\ndirection = ${part("weight")}\n${top({ side: "both" })}\nfound["score"] += ${part("bias")}`;
}

function hits({ name, rows, searched, itself }, probe) {
  const { model, component, layer, heads, unit, pool, by, where } = searched;
  const line = (row) => [
    digits(row.score), inContext(row.pieces),
    link(address("search", { like: row.token, model, component, layer, heads, unit, pool }), "Neighbours"),
    link(address("text", { ...probe, text: row.text }), `Text ${row.text}`),
  ];
  const place = `${model} ${component} layer ${layer}, by ${by}${where ? `, where ${where}` : ""}`;
  return (itself ? ["top"] : ["top", "bottom"]).map((side) => {
    const own = rows.filter((row) => row.side === side);
    const title = itself ? `The ${own.length} nearest neighbours of ${name}` : `The ${side} ${own.length} of ${name}`;
    return card(title, itself && element("p", {}, inContext(itself.pieces)), note(place), table(["Score", "In context", "", ""], own.map(line)));
  });
}

export async function searchView({ models }, asked) {
  if (!Object.keys(models).length) return [card("No model yet", note("Run actstore extract with this store."))];
  const mode = Object.keys(MODES).find((name) => name in asked) ?? pick(Object.keys(MODES), asked.mode);
  const options = Object.entries(MODES).map(([name, title]) => element("option", { value: name, selected: name === mode }, title));
  const onchange = ({ target }) => change({ mode: target.value, like: null, dim: null, task: null, label: null });
  const k = pick(SIZES, asked.k);
  const controls = element("div", { class: "card controls" }, element("label", {}, "search for", element("select", { name: "mode", onchange }, options)));
  const found = await orProblem(async () => {
    if (mode === "task") {
      const { probe, menus, code: opening } = await chooseProbe(asked, { label: null });
      controls.append(...menus.filter(Boolean), menu("k", SIZES, k, { title: "rows" }));
      const reply = await get("v1/contexts", { ...probe, label: asked.label, k });
      if (reply.labels.length) controls.append(menu("label", reply.labels, reply.label));
      return [...hits(reply, probe), python(code(reply, { kind: reply.kind }, opening))];
    }
    const { site: { heads, ...site }, menus } = chooseSite(models, asked, { like: null, mode });
    controls.append(field(mode, asked[mode], { title: mode === "like" ? "word or token number" : "dimension", resets: { mode } }), ...menus, menu("k", SIZES, k, { title: "rows" }));
    if (asked[mode] == null) return [card(null, note(`Name ${mode === "like" ? "a word, or choose a point in Projection" : "a dimension by its number"}.`))];
    const reply = await get("v1/contexts", { ...site, head: heads, [mode]: asked[mode], k });
    return [...hits(reply, {}), python(code(reply, asked))];
  });
  return [controls, ...found];
}
