// Probes by task and layer, or by layer and head, and the mistakes behind a cell.
import { address, changed } from "./address.js";
import { BY_HEAD, heatmap } from "./charts.js";
import { allRows, card, count, digits, distinct, element, get, headInWords, inContext, keywords, link, menu, narrow, note, orProblem, pager, pick, python, revealed, sayMissing, table, wholeNumber } from "./parts.js";

const TITLES = {
  accuracy: "accuracy", r2: "R²", auroc: "AUROC", balanced_accuracy: "balanced accuracy", macro_f1: "macro-F1",
  average_precision: "average precision", selectivity: "selectivity", compression: "compression",
};
const [EXAMPLES, CONFUSIONS] = [50, 30];
const NO_MISTAKE = { label: null, predicted: null, offset: null, confusions: null };
const measureOf = (row) => row.chosen_by || (row.accuracy == null ? "r2" : "accuracy");

function numbersIn(ranges) {
  return ranges.split(",").filter(Boolean).flatMap((part) => {
    const [first, last = first] = part.split("-").map(Number);
    return Array.from({ length: last - first + 1 }, (_, index) => first + index);
  });
}

async function mistakes(key, asked) {
  const offset = wholeNumber(asked, "offset", 0);
  const first = wholeNumber(asked, "confusions", 0);
  const found = await get("v1/results/mistakes", { ...key, label: asked.label, predicted: asked.predicted, offset, limit: EXAMPLES, confusions_offset: first });
  const confusions = found.confusions.map(({ label, predicted, count: times }) => {
    const isChosen = label === asked.label && predicted === asked.predicted;
    const attributes = { href: changed({ label, predicted, offset: null }), name: `${label} as ${predicted}`, "aria-current": isChosen && "true" };
    return [element("a", attributes, element("bdi", {}, label), " as ", element("bdi", {}, predicted)), count(times)];
  });
  const examples = found.examples.map((example) => [example.label, example.predicted, inContext(example.pieces)]);
  const title = asked.label == null ? "Wrong examples" : [`${asked.label} taken for ${asked.predicted} `, link(changed(NO_MISTAKE), "Show all")];
  const listed = card(title, pager("offset", offset, EXAMPLES, found.examples_total, "examples"), table(["Label", "Predicted", "In context"], examples));
  if (asked.label != null) revealed(listed, [asked.label, asked.predicted]);
  return [element("div", { class: "sides" },
    card(`${count(found.total)} mistakes`, pager("confusions", first, CONFUSIONS, found.confusions_total, "confusions"), table(["Confusion", "Times"], confusions)),
    listed)];
}

function baselinesOf(row) {
  if (measureOf(row) === "auroc") return "Chance is 0.5.";
  if (measureOf(row) !== "accuracy" || row.majority_accuracy == null) return "";
  const byForm = row.type_accuracy > row.majority_accuracy ? `, and each form's most frequent label ${digits(row.type_accuracy)}` : "";
  return `The majority class gives ${digits(row.majority_accuracy)}${byForm}.`;
}

// Returns the links that work for this probe, or else the reason why none does.
async function linksOf(probe) {
  try {
    const { is_linear: isLinear } = await get("v1/reading", { ...probe, text: 0, limit: 0 });
    const links = [isLinear ? link(address("search", probe), "Top contexts") : null, link(address("text", probe), "Read a text with this probe")];
    return element("p", { class: "pager" }, links);
  } catch (error) {
    if (error.status !== 400) throw error;
    return note(error.message);
  }
}

async function details(row, key, asked) {
  const name = measureOf(row);
  const interval = row[`${name}_low`] == null ? "" : ` (95% interval ${digits(row[`${name}_low`])} to ${digits(row[`${name}_high`])})`;
  const filter = row.extraction_where ? `, extracted where ${row.extraction_where}` : "";
  const { test, ...probe } = key;
  const hasClasses = row.accuracy != null && row.micro_f1 == null;
  const unlessNotKept = (error) => (error.status === 400 && row.head ? [] : Promise.reject(error));
  const [links, wrong] = await Promise.all([orProblem(() => linksOf(probe)), hasClasses ? orProblem(() => mistakes(key, asked).catch(unlessNotKept)) : []]);
  const heading = card(`${row.task} at layer ${row.layer}${row.head ? `, ${headInWords(row.layer, row.head)}` : ""}`,
    element("p", {}, `${TITLES[name]} ${digits(row[name])}${interval} on ${count(row.n_test)} examples of ${test}${filter}. ${baselinesOf(row)}`), links);
  return [revealed(heading, key), ...wrong];
}

export async function probeCards({ run, runMenu, rows: scores, opening }, asked) {
  const resets = { layer: null, ...NO_MISTAKE };
  const site = narrow(scores, ["model", "component", "probe", "seed", "test"], asked, resets);
  const heads = distinct(site.rows.map((row) => row.head));
  const byHead = heads.length > 1 && heads.every((head) => /^\d+$/.test(head));
  const { rows, chosen: further, menus } = narrow(site.rows, [byHead ? "task" : "head"], asked, resets, { always: ["task"] });
  const chosen = { run, ...site.chosen, ...further };
  const summary = await allRows("summary", chosen);
  const metrics = ["chosen", ...Object.keys(TITLES).filter((name) => rows.some((row) => row[name] != null))];
  const metric = pick(metrics, asked, "colour");
  const title = (name) => TITLES[name] ?? distinct(rows.map((row) => TITLES[measureOf(row)])).join(" or ");
  const opened = rows.find((row) => String(row.layer) === asked.layer && (byHead ? row.head === asked.head : row.task === asked.task));
  if (asked.layer != null && !opened) {
    sayMissing(asked, `This run has no result for ${byHead ? `head ${asked.head ?? "(none named)"}` : asked.task ?? "(no task named)"} at layer ${asked.layer}.`);
  }
  const merit = (curve) => curve.validation_score ?? curve[measureOf(curve)];
  const starred = byHead ? summary.toSorted((a, b) => merit(b) - merit(a)).slice(0, 1) : summary;
  const describe = (row) => {
    const curve = starred.find(({ task, head }) => task === row.task && head === row.head);
    const mark = curve?.best_layer === row.layer ? "best" : !byHead && numbersIn(curve?.tied_layers ?? "").includes(row.layer) ? "tied" : "";
    const name = `${row.task}, layer ${row.layer}${byHead ? `, head ${row.head}` : ""}`;
    const href = changed({ ...chosen, task: row.task, head: row.head, layer: row.layer, ...NO_MISTAKE });
    return { href, name, title: name, class: mark, "aria-description": mark, "aria-current": row === opened && "true" };
  };
  const axes = byHead ? BY_HEAD : { down: "task", across: "layer" };
  const map = heatmap(rows, { ...axes, value: (row) => row[metric === "chosen" ? measureOf(row) : metric], title: title(metric), describe });
  const colour = menu("colour", metrics, metric, { spell: (name) => TITLES[name] ?? "each task's own measure" });
  const best = summary.some((curve) => curve.best_by === "test") ? "on test, as nothing validated" : "on validation";
  const stars = byHead
    ? `★ is the best head for ${chosen.task}, chosen ${best}. ${baselinesOf(rows[0])}`
    : `★ is each task's best layer, chosen ${best}. Underlined layers are tied with it.`;
  const key = opened && { ...chosen, task: opened.task, head: opened.head, layer: opened.layer };
  const cards = key ? await details(opened, key, asked) : [];
  const wrong = cards.some((shown) => shown.matches(".sides")) ? `\nwrong = results.errors(${keywords(key)}).mistakes()` : "";
  return [
    card(null, element("div", { class: "controls" }, runMenu, site.menus, menus, colour), ...map,
      note(`${stars} Choose a cell for its details.`)),
    ...cards,
    python(`${opening}\nscores = results.table("scores", ${keywords(chosen)})${wrong}`),
  ];
}
