// The menus that choose rows of the store, and those that choose a saved probe.
import { change } from "./address.js";
import { allRows, distinct, element, field, get, menu, narrow, openResults, keywords, pick } from "./parts.js";

// `resets` has, for the name of a menu, the values of the address that change with it.
export function chooseSite(models, asked, resets = {}) {
  const site = {};
  const choice = (name, values, usual, spell) => {
    site[name] = pick(values, asked, name, usual);
    return menu(name, values, site[name], { spell, resets: resets[name]?.(site) });
  };
  const labels = Object.keys(models);
  const menus = [choice("model", labels, labels.find((label) => models[label].complete))];
  const { components, recipe } = models[site.model];
  menus.push(choice("component", Object.keys(components)));
  const { layers, heads } = components[site.component];
  if (heads) menus.push(choice("heads", ["", "mean", ...Array.from({ length: heads }, (_, head) => String(head))], "", (head) => head || "all"));
  menus.push(choice("unit", recipe.unit === "subword" ? ["word", "text", "subword"] : [recipe.unit]));
  if (site.unit !== "subword" && !recipe.pool) menus.push(choice("pool", ["last", "first", "mean", "max"]));
  site.layer = pick(layers, asked, "layer", layers[layers.length >> 1]);
  const layerName = element("span", {}, `layer ${site.layer}`);
  const slider = element("input", {
    type: "range", name: "layer", min: 0, max: layers.length - 1, value: layers.indexOf(site.layer), "aria-valuetext": site.layer,
    oninput: ({ target }) => (layerName.textContent = `layer ${layers[target.value]}`),
    onchange: ({ target }) => change({ layer: layers[target.value] }),
  });
  menus.push(element("label", {}, layerName, slider), field("where", asked.where, { wide: true, placeholder: "upos in ('NOUN', 'VERB')" }));
  return { menus, site: { ...site, heads: site.heads || null, where: asked.where } };
}

export async function chooseProbe(asked, resets = {}) {
  const [{ folder, runs }, summary] = await Promise.all([get("v1/results/overview"), allRows("summary", {})]);
  if (!summary.length) throw new Error("These results hold no probe. Run actstore probe first.");
  const names = distinct(summary.map((row) => row.run));
  // A link from a search names a model but no probe, so a probe of that model is the usual one.
  const fit = (row) => 2 * (row.model === asked.model) + (row.component === asked.component);
  const usual = (rows) => rows.reduce((best, row) => (fit(row) > fit(best) ? row : best));
  const run = pick(names, asked, "run", usual(summary).run);
  const columns = ["task", "model", "component", "head", "probe", "seed"];
  const curve = narrow(summary.filter((row) => row.run === run), columns, asked, { ...resets, layer: null }, { usual, always: ["task", "model"] });
  const layers = distinct((await allRows("scores", { run, ...curve.chosen })).map((row) => row.layer));
  const probe = { run, ...curve.chosen, layer: pick(layers, asked, "layer", curve.rows[0].best_layer) };
  return {
    probe,
    menus: [names.length > 1 ? menu("run", names, run, { spell: (name) => runs[name].title, resets: { ...resets, ...Object.fromEntries([...columns, "layer"].map((name) => [name, null])) } }) : null, ...curve.menus, menu("layer", layers, probe.layer)],
    code: `${openResults(folder)}\nprobe = load_probe(results.path, ${keywords(probe)})`,
  };
}

// Python for the `weight` or `bias` of one label. Of two classes, it is the margin over the other.
export function probePart(name, { kind, labels }, index) {
  const own = `probe.arrays["${name}"][${index}]`;
  return kind === "class" && labels.length === 2 ? `${own} - probe.arrays["${name}"][${1 - index}]` : own;
}
