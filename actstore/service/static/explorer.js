import { apiView } from "./api.js";
import { card, element, get, note, refresher } from "./parts.js";
import { projectionView } from "./projection.js";
import { resultsView } from "./results.js";
import { storeView } from "./store.js";

const VIEWS = { "#store": storeView, "#results": resultsView, "#projection": projectionView, "#api": apiView };
const refresh = refresher(document.getElementById("view"));

function tokenForm() {
  const input = element("input", { type: "password", name: "token", required: true, autocomplete: "off" });
  const onsubmit = (event) => {
    event.preventDefault();
    sessionStorage.setItem("token", input.value.trim());
    show();
  };
  const form = element("form", { class: "controls", onsubmit }, element("label", { class: "wide" }, "Token", input), element("button", { class: "plain" }, "Open"));
  const advice = sessionStorage.getItem("token") ? "That token was not accepted." : "It is the ACTSTORE_TOKEN of whoever started the service.";
  return [card("This store needs its token", form, note(advice))];
}

function show() {
  const name = Object.hasOwn(VIEWS, location.hash) ? location.hash : "#store";
  for (const link of document.querySelectorAll("nav a")) {
    if (link.hash === name) link.setAttribute("aria-current", "page");
    else link.removeAttribute("aria-current");
  }
  refresh(async () => {
    try {
      const catalogue = await get("v1/catalogue");
      document.getElementById("corpus").textContent = catalogue.corpus.name;
      return await VIEWS[name](catalogue);
    } catch (error) {
      if (error.status === 401) return tokenForm();
      throw error;
    }
  });
}

addEventListener("hashchange", show);
show();
