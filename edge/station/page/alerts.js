// The filters, the list of alerts, and one alert in full.

import { FieldMap } from "./map.js";
import { $, addOptions, address, api, count, dialogHeading, dot, el, facts, palette, picture, several, showAll, when } from "./parts.js";

const PAGE = 48;
const HOLD_MS = 6000;
const form = $("filters").elements;
const map = new FieldMap(filters, async (n) => openAlert(await api(`alerts/${n}`)));
let pageEnds = []; // The last alert of each newer page. Only the first page takes in new alerts.
let shown = [];
let loaded = null;
let latest = 0;
let touched = -Infinity;

function filters() {
  const hours = Number(form.span.value);
  const typed = (input) => form.span.value === "between" && input.value && new Date(input.value).toISOString();
  return {
    label: form.label.value,
    device: form.device.value,
    mark: form.mark.value,
    since: hours ? new Date(Date.now() - hours * 3600e3).toISOString() : typed(form.since),
    until: typed(form.until),
  };
}

// A card that moved just before a click would take the mark meant for another.
const inUse = () => performance.now() - touched < HOLD_MS || $("alerts").getBoundingClientRect().top < 0;

export async function refreshField(version) {
  const state = `${version} ${inUse()} ${Math.floor(Date.now() / 60e3)}`;
  if ($("field").hidden || state === loaded) return;
  await load();
  loaded = state;
}

async function load() {
  const turn = ++latest;
  const wanted = filters();
  const [alerts, counts] = await Promise.all([
    api("alerts", { ...wanted, limit: PAGE + 1, before: pageEnds.at(-1) }),
    api("counts", wanted),
  ]);
  if (turn !== latest) return;
  const labels = Object.entries(counts.labels);
  palette.labels = labels.map(([label]) => label);
  addOptions(form.label, palette.labels);
  addOptions(form.device, Object.keys(counts.devices));
  const held = shown.length > 0 && inUse();
  shown = held ? shown.map((old) => alerts.find(({ n }) => n === old.n) ?? old) : alerts.slice(0, PAGE);
  $("fresh").hidden = !held || pageEnds.length > 0 || !alerts.length || shown.some(({ n }) => n === alerts[0].n);
  showAll($("alerts"), shown, card);
  $("count").textContent = several(counts.total, "alert");
  $("older").hidden = alerts.length <= PAGE;
  $("newer").hidden = !pageEnds.length;
  $("no-alerts").hidden = shown.length > 0;
  $("no-alerts").textContent = labels.length ? "No alert passes these filters." : "No alerts yet. They appear here as they arrive.";
  $("legend").replaceChildren(...labels.filter(([, number]) => number).map(([label, number]) =>
    el("span", null, dot(label), `${label} `, el("span.quiet", null, count(number)))));
  for (const link of $("export").querySelectorAll("a")) {
    link.href = address(`report.${link.dataset.form}`, wanted);
    if (link.dataset.form === "zip" && counts.total === counts.marks.unmarked) link.removeAttribute("href");
  }
  await map.load();
}

const photo = (alert) => alert.photo && picture(alert.photo, alert.photo_box ? [{ shares: alert.photo_box }] : []);

const severity = ({ severity: share }) => typeof share === "number" && `${Math.round(100 * share)}% of the leaf is discoloured`;
const stance = ({ agrees }) => ({ true: " agrees", false: " differs" })[agrees] ?? "";

function card(alert) {
  const opinion = alert.second_opinion;
  return el("article.card.alert", null,
    el("button.open", { onclick: () => openAlert(alert), ariaLabel: `Open ${alert.label}` }, photo(alert) || "No photo"),
    el("div.words", null,
      el("div.heading", null, el("h3", null, dot(alert.label), alert.label), el("span.score", null, alert.score.toFixed(2))),
      alert.correction && el("p.quiet", null, `Really ${alert.correction}`),
      severity(alert) && el("p.quiet", null, severity(alert)),
      opinion && el("p.quiet", null, `Second opinion${stance(opinion)}${opinion.agrees ? "" : `: ${opinion.label}`}`),
      el("p.quiet", null, `${alert.device} · ${when(alert.at)}`)),
    markButtons(alert));
}

function markButtons(alert) {
  const button = (mark, text) => el(`button.${mark}`, {
    ariaPressed: String(alert.mark === mark),
    onclick: () => setMark(alert, { mark: alert.mark === mark ? null : mark }),
  }, text);
  return el("div.marks", null, button("right", "Right"), button("wrong", "Wrong"));
}

async function setMark(alert, verdict) {
  const marked = await api(`alerts/${alert.n}/mark`, {}, { method: "PUT", body: JSON.stringify(verdict) });
  shown = shown.map((old) => (old.n === marked.n ? marked : old));
  if ($("detail").open) openAlert(marked);
  await load();
}

function openAlert(alert) {
  const dialog = $("detail");
  const { position, second_opinion: opinion } = alert;
  const correction = el("input", {
    value: alert.correction ?? "",
    maxLength: 200,
    placeholder: "Leave empty if the plant is healthy",
    onchange: ({ target }) => setMark(alert, { mark: "wrong", correction: target.value.trim() || null }),
  });
  correction.setAttribute("list", "known-labels");
  dialog.replaceChildren(el("div.grid", null,
    dialogHeading(dialog, dot(alert.label), alert.label),
    photo(alert),
    markButtons(alert),
    alert.mark === "wrong" && el("label", null, "It is really", correction,
      el("datalist", { id: "known-labels" }, palette.labels.map((label) => new Option(label)))),
    facts([
      ["Score", `${alert.score.toFixed(2)}, seen in ${several(alert.sightings, "frame")}`],
      ["Severity", severity(alert)],
      [`Second opinion${opinion ? stance(opinion) : ""}`, opinion && `${opinion.label} ${opinion.score.toFixed(2)}, from ${opinion.model}`],
      ["Time", new Date(alert.at).toLocaleString() + (alert.at === alert.time ? "" : ", on arrival: the device's clock was wrong")],
      ["Device", `${alert.device}, ${alert.camera}`],
      ["Position", position && `${position.lat.toFixed(6)}, ${position.lon.toFixed(6)} (the ${position.of}, ±${position.accuracy_m} m)`],
      ["Source", `${alert.source || alert.camera}, frame ${alert.frame}`],
      ["Model", alert.model],
    ])));
  if (!dialog.open) dialog.showModal();
}

function turnTo(ends) {
  pageEnds = ends;
  [shown, touched] = [[], -Infinity];
  scrollTo(0, 0);
  return load();
}

$("filters").onchange = () => {
  for (const label of document.querySelectorAll(".between")) label.hidden = form.span.value !== "between";
  return turnTo([]);
};
$("alerts").onpointermove = $("alerts").onpointerdown = () => { touched = performance.now(); };
$("fresh").onclick = () => turnTo([]);
$("older").onclick = () => shown.length && turnTo([...pageEnds, shown.at(-1).n]);
$("newer").onclick = () => turnTo(pageEnds.slice(0, -1));
addEventListener("hashchange", () => setTimeout(() => $("field").hidden || load()));
addEventListener("click", ({ target }) => target.closest("summary") || $("export").removeAttribute("open"));
