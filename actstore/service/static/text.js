// One stored text, with a saved probe's score on each token.
import { hueOf, legend } from "./charts.js";
import { brief, card, count, distinct, element, field, get, keywords, note, openStore, orProblem, pager, python } from "./parts.js";
import { chooseProbe } from "./site.js";

const TOKENS = 1000;
const RIGHT_TO_LEFT = /[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufeff\u{10800}-\u{10fff}\u{1e800}-\u{1efff}]/u;
const tone = (isHigh, depth) => `hsl(${isHigh ? 20 : 205} 90% ${Math.round(93 - 25 * Math.min(depth, 1))}%)`;

// Of its first letter. A browser takes an annotated word for one without a direction, and would reverse phrases.
function direction(piece) {
  const letter = piece.match(/\p{L}/u)?.[0];
  return letter && (RIGHT_TO_LEFT.test(letter) ? "rtl" : "ltr");
}

function colouring({ rows, positive }) {
  if (rows.some((row) => row.label != null)) {
    return { colourOf: (row) => hueOf(row.label, 84), entries: distinct(rows.map((row) => row.label)).sort().map((label) => [label, hueOf(label, 84)]) };
  }
  const scores = rows.map((row) => row.score).filter((score) => score != null).sort((a, b) => a - b);
  const middle = positive == null ? (scores[scores.length >> 1] ?? 0) : 0;
  const reach = Math.max(middle - scores[0], scores.at(-1) - middle) || 1;
  const names = positive == null ? [`above ${brief(middle)}`, "below"] : [positive, `not ${positive}`];
  return { colourOf: ({ score }) => tone(score > middle, Math.abs(score - middle) / reach), entries: names.map((name, index) => [name, tone(!index, 0.8)]) };
}

function scored(found) {
  const [letters, { colourOf, entries }] = [[...found.text], colouring(found)];  // offsets count code points
  let place = 0;
  const pieces = found.rows.filter((row) => row.score != null).flatMap((row) => {
    const [between, own] = [letters.slice(place, row.start), letters.slice(Math.max(place, row.start), row.end)].map((some) => some.join(""));
    place = Math.max(place, row.end);
    const said = [row.label, brief(row.score)].filter((part) => part != null).join(" ");
    const annotated = element("ruby", {}, element("mark", { style: { background: colourOf(row) } }, own), element("rt", {}, said));
    return [between, element("span", { class: direction(own) }, annotated)];
  });
  return element("div", { class: "plot" }, element("p", { class: "reading", dir: "auto" }, pieces, letters.slice(place).join("")), legend(entries));
}

export async function textView({ corpus }, asked) {
  const [text, offset] = [Number(asked.text ?? 0), Number(asked.offset ?? 0)];
  const controls = element("div", { class: "card controls" }, field("text", text, { title: `text, from 0 to ${count(corpus.texts - 1)}`, resets: { offset: null }, inputmode: "numeric" }));
  const found = await orProblem(async () => {
    const { probe, menus, code } = await chooseProbe(asked);
    controls.append(...menus.filter(Boolean));
    const reply = await get("v1/reading", { ...probe, text, offset, limit: TOKENS });
    const { unit } = reply.selection;
    const caveat = reply.shape === unit ? null : note(`This probe was tested on whole ${reply.shape}s, so its scores on single ${unit}s are not calibrated.`);
    return [
      card(`${probe.task} in text ${count(text)}`, pager("offset", offset, TOKENS, reply.total, `${unit}s`), scored(reply), caveat),
      python(`${code}\n${openStore()}\nscores = probe.apply(store.select(${keywords(reply.selection)})[0, 0].values)`),
    ];
  });
  if (found.length > 1 || !Number.isInteger(text) || text < 0) return [controls, ...found];
  const { rows } = await get("v1/texts", { offset: text, limit: 1 });
  const plain = rows.map((row) => card(`Text ${count(text)}`, element("p", { class: "whole", dir: "auto" }, row.text)));
  return [controls, ...plain, ...found, python(`${openStore()}\nstore.texts["text"].get(${text})`)];
}
