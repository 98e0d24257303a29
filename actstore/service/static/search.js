// The neighbours of a token, and the top and bottom contexts of a dimension or a saved probe.
import { address, change } from "./address.js";
import { card, caveat, digits, element, field, get, headInWords, inContext, keywords, link, menu, note, openStore, orProblem, pick, python, revealed, table, wholeNumber } from "./parts.js";
import { chooseProbe, chooseSite, probePart } from "./site.js";

const SIZES = [20, 50, 200, 500];
const MODES = { like: "a token's neighbours", dim: "a dimension", task: "a saved probe" };

function code(reply, asked, opening) {
  const { searched, itself } = reply;
  const { model, component, layer, heads, unit, pool, where, k } = searched;
  const site = { model, component, heads, unit, pool };
  const top = (options) => `found = store.top(direction, ${keywords({ layer, k, ...options, ...site, where })})`;
  const rows = `store.select(${keywords({ ...site, layers: layer })})[0, 0]`;
  if (itself) return `${openStore()}\ndirection = ${rows}.sel(token=${itself.token}).values\n${top({ by: "cosine" })}\nfound = found[found["token"] != ${itself.token}].head(${k - 1})`;
  if (!opening) return `import numpy as np\n${openStore()}\ndirection = np.eye(1, ${rows}.sizes["dim"], ${Number(asked.dim)})[0]\n${top({ side: "both" })}`;
  const part = (name) => probePart(name, reply, reply.index);
  return `${opening}\n${openStore()}\ndirection = ${part("weight")}\n${top({ side: "both" })}\nfound["score"] += ${part("bias")}`;
}

// `reading` is what a link to a hit's text adds to the searched site, and `kept` what a link to its neighbours does.
function hits({ name, rows, searched, itself, notices }, reading, kept) {
  const { model, component, layer, heads, unit, pool, by, where } = searched;
  // A subword's range may open with a space, so its last character stands for it.
  const start = (row) => (unit === "text" ? null : Math.max(row.start, row.end - 1));
  const line = (row) => [
    digits(row.score), inContext(row.pieces), row.token,
    link(address("search", { like: row.token, model, component, layer, heads, unit, pool, ...kept }), "Neighbours"),
    link(address("text", { model, component, layer, ...reading, text: row.text, start: start(row) }), `Text ${row.text}`),
  ];
  const place = `${model} ${component} layer ${layer}${heads ? `, ${headInWords(layer, heads)}` : ""}, by ${by}${where ? `, where ${where}` : ""}`;
  const cards = (itself ? ["top"] : ["top", "bottom"]).map((side) => {
    const own = rows.filter((row) => row.side === side);
    const title = itself ? `The ${own.length} nearest neighbours of ${name}` : `The ${side} ${own.length} of ${name}`;
    const listed = table(["Score", "In context", `${unit[0].toUpperCase()}${unit.slice(1)} number`, "", ""], own.map(line));
    return card(title, itself && element("p", {}, inContext(itself.pieces)), note(place), notices.map(caveat), listed);
  });
  revealed(cards[0], name);
  return cards;
}

export async function searchView({ models }, asked) {
  if (!Object.keys(models).length) return [card("No model yet", note("Run actstore extract with this store."))];
  const mode = Object.keys(MODES).find((name) => name in asked) ?? pick(Object.keys(MODES), asked, "mode");
  const options = Object.entries(MODES).map(([name, title]) => element("option", { value: name, selected: name === mode }, title));
  const onchange = ({ target }) => change({ mode: target.value, like: null, of: null, dim: null, task: null, label: null });
  const k = pick(SIZES, asked, "k");
  const controls = element("div", { class: "card controls" }, element("label", {}, "search for", element("select", { name: "mode", onchange }, options)));
  const found = await orProblem(async () => {
    if (mode === "task") {
      const { probe, menus, code: opening } = await chooseProbe(asked, { label: null });
      controls.append(...menus.filter(Boolean), menu("k", SIZES, k, { title: "rows" }));
      const reply = await get("v1/contexts", { ...probe, label: asked.label, k });
      if (reply.labels.length) controls.append(menu("label", reply.labels, reply.label));
      return [...hits(reply, { ...probe, label: reply.label }, { k: asked.k }), python(code(reply, asked, opening))];
    }
    // A subword's number means something only in the model that it is `of`.
    const isNumbered = (unit) => unit === "subword" && /^\d+$/.test(asked.like ?? "");
    const resets = { unit: () => ({ like: null, of: null, mode }), model: ({ model }) => ({ of: asked.of ?? model }) };
    const { site: { heads, ...site }, menus } = chooseSite(models, asked, resets);
    const title = mode === "dim" ? "dimension" : site.unit === "text" ? "text number" : `${site.unit}, or its number`;
    controls.append(field(mode, asked[mode], { title, resets: { mode, of: null } }), ...menus, menu("k", SIZES, k, { title: "rows" }));
    if (asked[mode] == null) return [card(null, note(`Name ${mode === "like" ? `a ${site.unit}, or choose a point in Projection` : "a dimension by its number"}.`))];
    if (isNumbered(site.unit) && (asked.of ?? site.model) !== site.model) {
      throw new Error(`Subword ${asked.like} is one of ${asked.of}, and ${site.model} cuts the texts in its own way. Type the subword itself, or choose the unit word.`);
    }
    const sought = mode === "dim" ? wholeNumber(asked, "dim", 0, "dimension") : asked.like;
    const reply = await get("v1/contexts", { ...site, head: heads, [mode]: sought, k });
    return [...hits(reply, {}, { where: asked.where, k: asked.k }), python(code(reply, asked))];
  });
  return [controls, ...found];
}
