import { card, count, distinct, element, get, keywords, menu, note, python, quoted, refresher, shade, table } from "./parts.js";

const CHOICES = ["run", "model", "component", "head", "probe", "seed", "test"];
const METRICS = {
  accuracy: (row) => row.accuracy ?? row.r2,
  selectivity: (row) => row.selectivity,
  "macro-F1": (row) => row.macro_f1,
  AUROC: (row) => row.auroc,
};

async function allScores() {
  const rows = [];
  for (let total = 1; rows.length < total; ) {
    const page = await get("v1/results/scores", { offset: rows.length, limit: 10000 });
    rows.push(...page.rows);
    total = page.total;
  }
  return rows;
}

function inContext(context) {
  return context.split(/[⟦⟧]/).map((piece, index) => (index % 2 ? element("mark", {}, piece) : piece));
}

async function cellDetails(row, key, refresh, only = {}) {
  const low = row.accuracy_low ?? row.r2_low;
  const interval = low == null ? "" : ` (95% interval ${low.toFixed(3)} to ${(row.accuracy_high ?? row.r2_high).toFixed(3)})`;
  const filter = row.extraction_where ? `, extracted where ${row.extraction_where}` : "";
  const facts = `${row.accuracy == null ? "R²" : "Accuracy"} ${METRICS.accuracy(row)?.toFixed(3)}${interval} on ${count(row.n_test)} test examples${filter}.`;
  const heading = card(`${row.task} at layer ${row.layer}`, element("p", {}, facts));
  let found;
  try {
    found = await get("v1/results/mistakes", { ...key, ...only });
  } catch (error) {
    heading.append(note(error.message));
    return [heading];
  }
  const narrow = (pair) => () => refresh(() => cellDetails(row, key, refresh, pair));
  const confusions = found.confusions.map(({ label, predicted, count: times }) => [
    element("button", { class: "link", onclick: narrow({ label, predicted }) }, `${label} as ${predicted}`), count(times),
  ]);
  const examples = found.examples.map((example) => [example.label, example.predicted, inContext(example.context)]);
  const title = only.label == null ? "Wrong examples" : `${only.label} taken for ${only.predicted}`;
  return [
    heading,
    element("div", { class: "sides" },
      card(`${count(found.total)} mistakes`, table(["Confusion", "Times"], confusions)),
      card(title, table(["Label", "Predicted", "In context"], examples))),
  ];
}

function heatmap(rows, metric, open) {
  const layers = distinct(rows.map((row) => row.layer)).sort((a, b) => a - b);
  const values = rows.map(metric).filter((value) => value != null);
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const cell = (row) => {
    if (!row || metric(row) == null) return element("td");
    const share = high > low ? (metric(row) - low) / (high - low) : 1;
    const onclick = ({ target }) => {
      for (const other of grid.querySelectorAll("button")) other.setAttribute("aria-pressed", other === target);
      open(row);
    };
    const style = { background: shade(share), color: share < 0.6 ? "#fff" : "#111" };
    return element("td", {}, element("button", { style, onclick, title: `${row.task}, layer ${row.layer}` }, metric(row).toFixed(2)));
  };
  const taskRow = (task) =>
    element("tr", {}, element("th", {}, task), layers.map((layer) => cell(rows.find((row) => row.task === task && row.layer === layer))));
  const grid = element("table", { class: "heatmap" },
    element("thead", {}, element("tr", {}, ["layer", ...layers].map((layer) => element("th", {}, layer)))),
    element("tbody", {}, distinct(rows.map((row) => row.task)).map(taskRow)));
  return grid;
}

export async function resultsView() {
  const [runs, scores] = await Promise.all([get("v1/results"), allScores()]);
  if (!scores.length) return [card("No scores yet", note("Run actstore probe with this results folder as its --out."))];
  const [top, details, code] = [0, 1, 2].map(() => element("div", { class: "stack" }));
  const refresh = refresher(details);
  const chosen = {};
  let metric = "accuracy";

  function draw() {
    let rows = scores;
    const menus = CHOICES.map((name) => {
      const values = distinct(rows.map((row) => row[name]));
      if (!values.includes(chosen[name])) chosen[name] = values[0];
      rows = rows.filter((row) => row[name] === chosen[name]);
      const spell = (value) => (name === "run" ? `${runs[value].corpus.name} ${value}` : value === "" ? "all" : String(value));
      const isShown = values.length > 1 || name === "model" || name === "probe";
      return isShown ? menu(name, values, chosen[name], (value) => draw((chosen[name] = value)), spell) : null;
    });
    const metrics = Object.keys(METRICS).filter((name) => name === "accuracy" || rows.some((row) => METRICS[name](row) != null));
    if (!metrics.includes(metric)) metric = "accuracy";
    const opening = `from actstore.probes import open_results\n\nresults = open_results(${quoted("results")})  # the served folder`;
    const scoresCode = `${opening}\nscores = results.table("scores", ${keywords(chosen)})`;
    const open = (row) => {
      const key = { ...chosen, task: row.task, layer: row.layer };
      refresh(() => cellDetails(row, key, refresh));
      code.replaceChildren(python(`${scoresCode}\nwrong = results.errors(${keywords(key)}).mistakes()`));
    };
    const controls = element("div", { class: "controls" }, menus, menu("colour", metrics, metric, (value) => draw((metric = value))));
    const regression = rows.some((row) => row.accuracy == null) ? " Regressions show R²." : "";
    top.replaceChildren(card(null, controls, heatmap(rows, METRICS[metric], open), note(`Choose a cell for its confusions and wrong examples.${regression}`)));
    refresh(async () => []);
    code.replaceChildren(python(scoresCode));
  }

  draw();
  return [top, details, code];
}
