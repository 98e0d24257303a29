// One stored text, with a saved probe's score on each token.
import { card, caveat, count, element, field, get, headInWords, inContext, keywords, menu, note, openStore, orProblem, pager, problem, python, revealed, wholeNumber } from "./parts.js";
import { chooseProbe, probePart } from "./site.js";

const TOKENS = 1000;

// The service draws the text as it does for the report, from a template that escapes it.
function scored(html, key) {
  const reading = element("div", { class: "reading" });
  reading.innerHTML = html;
  const hit = reading.querySelector(".hit");
  if (hit) revealed(hit, key);
  return reading;
}

function code(reply, label) {
  const vectors = `store.select(${keywords(reply.selection)})[0, 0].values`;
  if (label == null) return `scores = probe.apply(${vectors})`;
  const part = (name) => probePart(name, reply, reply.labels.indexOf(label));
  return `scores = ${vectors} @ (${part("weight")})\nscores += ${part("bias")}`;
}

async function withProbe(controls, text, start, asked) {
  const { probe, menus, code: opening } = await chooseProbe(asked, { label: null });
  controls.append(...menus.filter(Boolean));
  const reply = await get("v1/reading", { ...probe, label: asked.label || null, text, start, offset: wholeNumber(asked, "offset", null), limit: TOKENS });
  if (reply.is_linear && reply.labels.length) {
    controls.append(menu("label", ["", ...reply.labels], asked.label ?? "", { spell: (label) => label || "the predicted one" }));
  }
  const site = `${probe.probe} on ${probe.model} ${probe.component}, layer ${probe.layer}${probe.head ? `, ${headInWords(probe.layer, probe.head)}` : ""}`;
  const pages = pager("offset", reply.offset, TOKENS, reply.total, `${reply.selection.unit}s`);
  return [
    card(`${probe.task} in text ${count(text)}`, note(`${site}. ${reply.meaning}`), reply.caveats.map(caveat), pages, scored(reply.html, [text, start])),
    python(`${opening}\n${openStore()}\n${code(reply, asked.label || null)}`),
  ];
}

// The text alone, with the word at the character `start` marked.
function plain(string, start) {
  const letters = [...string];  // offsets count code points
  if (start == null) return string;
  const first = letters.slice(0, start).findLastIndex((letter) => /\s/.test(letter)) + 1;
  const stop = [...letters, " "].findIndex((letter, place) => place > start && /\s/.test(letter));
  return inContext([[0, first], [first, stop], [stop, letters.length]].map(([from, to], index) => [letters.slice(from, to).join(""), index % 2]));
}

export async function textView({ corpus }, asked) {
  const title = `text, from 0 to ${count(corpus.texts - 1)}`;
  const controls = element("div", { class: "card controls" }, field("text", asked.text ?? 0, { title, resets: { offset: null, start: null }, inputmode: "numeric" }));
  return [controls, ...await orProblem(async () => {
    const text = wholeNumber(asked, "text", 0);
    const start = wholeNumber(asked, "start", null);
    if (text >= corpus.texts) throw new Error(`The store has the texts 0 to ${count(corpus.texts - 1)}.`);
    try {
      return await withProbe(controls, text, start, asked);
    } catch (error) {
      if (error.status === 401 || error.mayPass) throw error;
      const { rows } = await get("v1/texts", { offset: text, limit: 1 });
      const shown = card(`Text ${count(text)}`, element("p", { class: "whole", dir: "auto" }, plain(rows[0].text, start)));
      return [shown, problem(error), python(`${openStore()}\nstore.texts["text"].get(${text})`)];
    }
  })];
}
