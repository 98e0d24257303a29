// Chooses a run, and hands its rows to the view of their kind.
import { analysisCards } from "./analyses.js";
import { allRows, card, element, get, note, openResults, pick } from "./parts.js";
import { address } from "./address.js";
import { probeCards } from "./probes.js";

export async function resultsView(_, asked) {
  const { folder, runs } = await get("v1/results/overview");
  const names = Object.keys(runs);
  if (!names.length) return [card("No results yet", note("Run actstore probe with this results folder as its --out."))];
  const run = pick(names, asked, "run", names.find((name) => runs[name].table === "scores"));
  const options = names.map((name) => element("option", { value: name, selected: name === run }, runs[name].title));
  const onchange = ({ target }) => (location.hash = address("results", { run: target.value }));
  const runMenu = element("label", { class: "wide" }, "run", element("select", { name: "run", onchange }, options));
  const shown = { run, runMenu, name: runs[run].table, rows: await allRows(runs[run].table, { run }), opening: openResults(folder) };
  return (shown.name === "scores" ? probeCards : analysisCards)(shown, asked);
}
