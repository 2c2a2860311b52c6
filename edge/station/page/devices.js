// The devices, and the live view of one camera.

import { $, api, count, dialogHeading, el, facts, resultPicture, several, showAll, sleep, stages, when } from "./parts.js";

const URGENCY = ["blind", "degraded", "offline", "paused", "starting", "working"];
const urgency = (device) => URGENCY.indexOf(device.condition);
let devices = [];
let watching = 0;

// With no overview, the station itself is out of reach.
export function showDevices(overview) {
  devices = overview?.devices ?? devices.map((device) => ({ ...device, condition: "unknown", reason: null }));
  devices.sort((a, b) => urgency(a) - urgency(b));
  const totals = new Map();
  for (const { condition } of devices) totals.set(condition, (totals.get(condition) ?? 0) + 1);
  showAll($("fleet"), [...totals], ([condition, total]) => el(`span.pill.${condition}`, null, `${total} ${condition}`));
  $("no-devices").hidden = devices.length > 0;
  $("malformed").textContent = overview?.malformed ? `Malformed messages ignored: ${count(overview.malformed)}` : "";
  // A card that is drawn again between press and release would lose the click.
  if (!$("devices").hidden && !$("device-list").matches(":active")) showAll($("device-list"), devices, card);
}

function card({ device, condition, reason, heard, status, missing, gone }) {
  const away = ["offline", "unknown"].includes(condition);
  const cameras = Object.entries(status?.cameras ?? {});
  const dropped = status?.delivery.dropped.alerts;
  return el(`article.card.device${away ? ".offline" : ""}`, null,
    el("div.heading", null, el("h2", null, device), el(`span.pill.${condition}`, null, condition)),
    reason && el(away ? "p.quiet" : "p.bad", null, reason[0].toUpperCase() + reason.slice(1)),
    facts([
      ["Last heard", heard && when(heard)],
      ...(away ? [] : cameras).map(([name, camera]) => ["Camera", `${name}: ${camera.state}, ${camera.fps.toFixed(1)} fps`]),
      ...Object.values(status?.models ?? {}).flatMap((model) => [
        ["Model", [model.model, model.precision, model.backend].filter(Boolean).join(" · ")],
        ["Stages, ms", stages(model.timing_ms)],
        ["Second opinion", model.second_opinion && `${model.second_opinion.model}: ${model.second_opinion.given} given, ${model.second_opinion.missed} missed`],
      ]),
      ["Temperature", status?.temperature_c != null && `${status.temperature_c.toFixed(0)} °C`],
      ["Position", status && { off: null, ok: "has a fix", no_fix: "no fix" }[status.position.state]],
      ["Backlog", status && `${several(status.delivery.backlog, "alert")}, ${several(status.delivery.picture_backlog, "photo")}`],
      ["Missing", missing > 0 && `${several(missing, "alert")}, to be sent again`],
      ["Gone", gone > 0 && `${several(gone, "alert")} that the device no longer has`],
      ["Dropped", dropped > 0 && `${several(dropped, "alert")}, from a full outbox`],
    ]),
    !away && el("div.cameras", null, cameras.map(([name]) => el("button", { onclick: () => watch(device, name) }, `Watch ${name}`))));
}

// The device sends frames only while these requests go on.
async function watch(device, camera) {
  const [dialog, turn] = [$("live"), ++watching];
  const [screen, note] = [el("div"), el("p.quiet", { role: "status" }, "Asking the device…")];
  dialog.replaceChildren(dialogHeading(dialog, `${device} · ${camera}`), screen, note);
  dialog.showModal();
  for (let after = null; dialog.open && turn === watching; await sleep(80)) {
    if (document.hidden) continue;
    const { frame, stamp, problem } = await api("live", { device, camera, after }, { method: "POST" })
      .catch((error) => ({ problem: error.message }));
    screen.style.opacity = problem ? 0.35 : 1;
    if (problem) {
      note.textContent = problem;
      await sleep(500);
    } else if (frame) {
      after = stamp;
      screen.replaceChildren(await resultPicture(frame));
      note.textContent = "Live";
    }
  }
}
