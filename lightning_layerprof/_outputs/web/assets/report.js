// The entry point of the offline report, which has its data in the page.
import { addressOf } from "./address.js";
import { choice, html } from "./elements.js";
import { mount, rankChoices, stageChoices } from "./view.js";

const DEFAULTS = { rank: "", stage: "" };
const { ranks: byRank, stages: byStage, plans, origin } = JSON.parse(document.getElementById("views").textContent);
const address = addressOf(window);
const root = html("main");
const show = mount(root, address);
// The page has single ranks of the first stage only.
const ranks = choice("Rank", (rank) => showView({ rank, stage: "" }, true));
const stages = choice("Stage", (stage) => showView({ rank: "", stage }, true));

const status = html("span", { class: "note", role: "status" });

function showView(wanted, isChosen = false) {
  const stage = Object.hasOwn(byStage, wanted.stage) ? wanted.stage : "";
  const rank = !stage && Object.hasOwn(byRank, wanted.rank) ? wanted.rank : "";
  ranks.offer(rankChoices(Object.keys(byRank).filter(Boolean)), rank);
  stages.offer(stageChoices(Object.keys(byStage)), stage);
  const missing = Object.entries({ rank, stage }).filter(([key, shown]) => wanted[key] !== shown);
  status.textContent = missing.map(([key]) => `This report has no ${key} "${wanted[key]}", so it shows the usual view.`).join(" ");
  if (isChosen) address.write({ rank, stage }, DEFAULTS, true);
  show(byStage[stage] ?? { ...byRank[rank], plans });
}

document.body.append(html("header", { class: "controls" }, origin && html("span", {}, origin), stages.element, ranks.element, status), root);
address.onChange(() => showView(address.read(DEFAULTS)));
showView(address.read(DEFAULTS));

const darkScheme = matchMedia("(prefers-color-scheme: dark)");
const followScheme = () => document.documentElement.classList.toggle("dark", darkScheme.matches);
darkScheme.addEventListener("change", followScheme);
followScheme();
