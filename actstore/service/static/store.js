import { address } from "./address.js";
import { card, count, element, get, link, openStore, pager, python, table, wholeNumber } from "./parts.js";

const [TEXTS, CHARACTERS] = [10, 300];
const opening = (text) => ([...text].length > CHARACTERS ? `${[...text].slice(0, CHARACTERS).join("")}…` : text);
const counts = (values, most) => Object.entries(values).sort((a, b) => b[1] - a[1]).slice(0, most).map(([name, n]) => `${name} (${count(n)})`).join(" · ");
const size = (bytes) => (bytes < 1e9 ? `${(bytes / 1e6).toFixed(1)} MB` : `${(bytes / 1e9).toFixed(1)} GB`);

function layerRange(layers) {
  return layers.length > 1 && layers.at(-1) - layers[0] === layers.length - 1 ? `${layers[0]}–${layers.at(-1)}` : layers.join(", ");
}

function modelRow([label, model]) {
  const { unit, pool, where, spacing, bos, final_norm: finalNorm } = model.recipe;
  const settings = [`${unit}s`, pool && `pooled by ${pool}`, `${spacing} spacing`, bos && "BOS", finalNorm && "final norm", where && `where ${where}`];
  return [
    element("b", {}, label),
    Object.entries(model.components).map(([name, own]) => element("div", {}, `${name}: layers ${layerRange(own.layers)} × ${count(own.width)}, ${own.dtype}`)),
    settings.filter(Boolean).join(", "),
    count(model.rows),
    size(model.bytes),
    model.complete ? "complete" : element("span", { class: "error" }, `${model.partitions_done} of ${model.partitions} partitions`),
  ];
}

export async function storeView({ corpus, models, tasks }, asked) {
  const offset = wholeNumber(asked, "offset", 0);
  const texts = await get("v1/texts", { offset, limit: TEXTS });
  const textRows = texts.rows.map((row, index) => [link(address("text", { text: offset + index }), count(offset + index)), row.split, opening(row.text)]);
  const figures = {
    texts: count(corpus.texts),
    words: count(corpus.words),
    [Object.keys(models).length === 1 ? "model" : "models"]: count(Object.keys(models).length),
    "of activations": size(Object.values(models).reduce((sum, model) => sum + model.bytes, 0)),
  };
  const taskRows = Object.entries(tasks).map(([name, task]) => [
    element("b", {}, name), task.shape, count(task.examples), counts(task.splits, 5), task.kind === "number" ? "a number" : count(task.n_labels), counts(task.labels, 3),
  ]);
  return [
    element("div", { class: "figures" }, Object.entries(figures).map(([name, value]) => element("div", { class: "card" }, element("b", {}, value), name))),
    card("Models", table(["Model", "Components", "Settings", "Rows", "Size", "State"], Object.entries(models).map(modelRow))),
    card("Tasks", table(["Task", "Shape", "Examples", "Splits", "Labels", "Most frequent"], taskRows)),
    card("Texts", pager("offset", offset, TEXTS, texts.total, "texts"), table(["Number", "Split", "Text"], textRows)),
    python(`${openStore()}\nstore.info()\nstore.texts[${offset}:${offset + TEXTS}]`),
  ];
}
