// Every other kind of result: a chart where one suits it, and always its rows.
import { BY_HEAD, heatmap, lines } from "./charts.js";
import { brief, card, distinct, element, inPapers, keywords, menu, narrow, note, pager, pick, python, quoted, table, wholeNumber } from "./parts.js";

const ROWS = 50;
const SITE = ["model", "component", "head", "task"];
const OF_THE_RUN = ["run", "corpus", "step", "superseded"];

function byLayer(rows, titles, up) {
  const sorted = rows.toSorted((a, b) => a.layer - b.layer);
  return lines(Object.entries(titles).map(([column, name]) => ({ name, points: sorted.map((row) => [row.layer, row[column]]) })), "layer", up);
}

function dimensionality(rows) {
  const suffixes = rows.some((row) => row.outlier_rows) ? ["", "_without_outliers"] : [""];
  const columns = suffixes.flatMap((suffix) => [50, 70, 90].map((percent) => [`id${percent}${suffix}`, `ID${percent}${suffix.replaceAll("_", " ")}`]));
  return [byLayer(rows, Object.fromEntries(columns), "components"), note("The principal components that hold 50%, 70% and 90% of the variance.")];
}

function interventions(rows, asked, everyRow) {
  const plain = everyRow.find((row) => row.edit === "none" && row.model === rows[0].model);
  const measures = ["logit_diff", "kl", "loss"].filter((name) => rows[0][name] != null);
  const measure = pick(measures, asked, "measure", rows[0].p_by);
  const points = (control) => rows.filter((row) => row.control === control).sort((a, b) => a.layer - b.layer)
    .map((row) => [row.layer, row[measure], row[`${measure}_low`], row[`${measure}_high`]]);
  const series = [
    { name: "edit, with its 95% interval", points: points("") },
    { name: "the middle 95% of random controls", points: points("random") },
    { name: "plain model", points: plain ? points("").map(([layer]) => [layer, plain[measure]]) : [] },
  ];
  return [element("div", { class: "controls" }, menu("measure", measures, measure)), lines(series.filter((one) => one.points.length), "layer", measure)];
}

function patching(rows) {
  const isDirect = rows[0].method === "direct";
  const scale = { value: (row) => row.effect, title: isDirect ? "effect in logits" : "effect", diverging: true };
  const token = (position) => `${rows.find((row) => row.position === position).token} (${position})`;
  let axes = { down: "layer", across: "position", spell: token };
  if (rows[0].position == null) axes = rows[0].head ? BY_HEAD : { down: "layer", across: "component" };
  const meaning = isDirect ? "What each part adds to logit_diff through the final norm alone." : "0 is the corrupted run, and 1 the clean one.";
  return [...heatmap(rows, { ...axes, ...scale }), note(meaning)];
}

const KINDS = {
  dimensionality: { by: SITE, draw: dimensionality },
  similarity: {
    by: [...SITE, "other_model", "other_component", "other_head"],
    draw: (rows) => heatmap(rows, { down: "layer", across: "other_layer", value: (row) => row.cka, title: "CKA" }),
  },
  interventions: { by: ["model", "edit", "where", "component", "task", "strength"], among: (row) => row.edit !== "none", draw: interventions },
  replies: { by: ["model"], shown: ["edit", "layers", "where", "strength", "control", "prompt", "reply", "loss"] },
  patching: { by: ["model", "component"], draw: patching },
  erasure: {
    by: [...SITE, "seed"],
    draw: (rows) => [byLayer(rows, { accuracy_before: "before", accuracy_after: "after", mlp_accuracy_after: "MLP after", majority_accuracy: "majority" }, "accuracy")],
  },
  regression: { by: [...SITE, "seed"], draw: (rows) => [byLayer(rows, { r2: "R²", correlation: "correlation" }, "mean over the targets")] },
  lens: { by: ["model", "component", "map"], draw: (rows) => [byLayer(rows, { kl: "KL", loss: "loss" }, "nats")] },
  steering: {
    by: [...SITE, "seed", "method", "strength"],
    draw: (rows) => [byLayer(rows, { flip_rate: "flip rate", probability_change: "probability change" }, "share")],
  },
};

export function analysisCards({ run, runMenu, name, rows: everyRow, opening }, asked) {
  const { by = ["model"], among = () => true, draw = () => [], shown } = KINDS[name] ?? {};
  const { rows: found, chosen, menus } = narrow(everyRow.filter(among), by, asked, { offset: null });
  const isOfOneHead = (row) => /^\d+$/.test(row.head ?? "") && !row.name;
  const rows = found.map((row) => (isOfOneHead(row) ? { layer: row.layer, "head in papers": inPapers(row.layer, row.head), ...row } : row));
  const columns = (shown ?? distinct(rows.flatMap(Object.keys))).filter((column) =>
    !OF_THE_RUN.includes(column) && !by.includes(column) && rows.some((row) => row[column] != null && row[column] !== ""));
  const offset = wholeNumber(asked, "offset", 0);
  const spell = (value) => (typeof value === "number" && !Number.isInteger(value) ? brief(value) : String(value ?? "–"));
  const filters = Object.entries(chosen).map(([column, value]) => `(rows[${quoted(column)}] == ${quoted(value)})`).join(" & ");
  return [
    card(null, element("div", { class: "controls" }, runMenu, menus), ...(rows.length ? draw(rows, asked, everyRow) : [])),
    card("Numbers", pager("offset", offset, ROWS, rows.length, "rows"), table(columns, rows.slice(offset, offset + ROWS).map((row) => columns.map((column) => spell(row[column]))))),
    python(`${opening}\nrows = results.table(${quoted(name)}, ${keywords({ run })})${rows.length ? `\nrows = rows[${filters}]` : ""}`),
  ];
}
