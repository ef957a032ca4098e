// Keeps a page up to date. It fetches the page's own URL, and changes only what differs inside #live.
import { drawCharts } from "./charts.js";

const live = document.getElementById("live");
const stale = document.getElementById("stale");
const refreshing = document.getElementById("refreshing");

// Each reason why the page may be out of date: its level, its heading and what to do.
const REASONS = {
  selecting: ["warning", "Updates are paused while text is selected.", "Click anywhere to go on."],
  selectingInOutage: ["fault", "This page cannot be read now.", "Click anywhere to drop the selection and see why."],
  switchedOff: ["warning", "Updates are switched off.", "The box at the foot of the page switches them on."],
  late: ["warning", "Waiting for an update.", ""],
  offline: ["fault", "The dashboard does not answer.", "This page keeps trying."],
  signedOut: ["fault", "You are signed out.", "Reload this page to sign in."],
  refused: ["fault", "This page can no longer be shown.", "Reload it to see why."],
};

let updatedAt = Date.now(); // the other clock, `performance.now`, stands still while a laptop sleeps
let trouble = null; // why the last attempt brought no update

// Make `shown` equal to `fresh`, and keep the nodes that are there, so that no focus, click or open list is lost.
function update(shown, fresh) {
  if (shown.nodeType !== Node.ELEMENT_NODE) {
    if (shown.nodeValue !== fresh.nodeValue) shown.nodeValue = fresh.nodeValue;
    return;
  }
  for (const { name } of [...shown.attributes]) {
    if (!fresh.hasAttribute(name) && name !== "open") shown.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  }
  const [old, wanted] = [[...shown.childNodes], [...fresh.childNodes]];
  wanted.forEach((node, index) => {
    if (!old[index]) shown.append(node);
    else if (old[index].nodeName === node.nodeName) update(old[index], node);
    else old[index].replaceWith(node);
  });
  old.slice(wanted.length).forEach((node) => node.remove());
}

// Rows move as calls finish. The focus follows its link, and never stays on a link that now means another call.
function updateAndKeepFocus(fresh) {
  const focused = document.activeElement;
  const target = live.contains(focused) && focused.getAttribute("href");
  update(live, fresh);
  if (!target || (focused.isConnected && focused.getAttribute("href") === target)) return;
  const moved = [...live.querySelectorAll("a")].find((link) => link.getAttribute("href") === target);
  if (moved) moved.focus({ preventScroll: true });
  else focused.blur();
}

// Return the answer's status and its page. A redirect has the status 0, and no answer has none.
async function fetchPage() {
  try {
    // Fetch refuses a URL with a password in it, which `location.href` may have.
    const url = location.origin + location.pathname + location.search;
    const response = await fetch(url, { redirect: "manual", signal: AbortSignal.timeout(30000) });
    return { status: response.status, page: new DOMParser().parseFromString(await response.text(), "text/html") };
  } catch {
    return {};
  }
}

// Someone who has selected text is about to copy it, and an update could put another call's id in its place.
function isSelecting() {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(live, true);
}

// Try to update the page. If that cannot be done, return the reason.
async function refresh(wasOpenedInOutage) {
  const { status, page } = await fetchPage();
  const fresh = page?.getElementById("live");
  // An outage's page lacks what the real one has outside #live, and the real one may be a form or a redirect.
  if (wasOpenedInOutage && status < 500) location.reload();
  if ([0, 401, 403].includes(status)) return "signedOut";
  if (!fresh) return status < 500 ? "refused" : "offline";
  if (isSelecting()) return status === 200 ? "selecting" : "selectingInOutage";
  if (!refreshing.control.checked) return null;
  updateAndKeepFocus(fresh);
  drawCharts(live);
  document.title = page.title;
  updatedAt = Date.now();
  return null;
}

function inWords(seconds) {
  if (seconds < 120) return `${Math.round(seconds)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3600)} h`;
}

// While the page is not being updated, say why, and for how long.
function showAge() {
  const seconds = (Date.now() - updatedAt) / 1000;
  const isLate = seconds > 3 * live.dataset.seconds;
  const reason = refreshing.control.checked ? (trouble ?? (isLate ? "late" : null)) : "switchedOff";
  stale.hidden = reason === null;
  if (reason === null) return;
  const [level, heading, advice] = REASONS[reason];
  stale.className = `notice ${level}`;
  for (const [selector, text] of [["strong", heading], [".advice", advice], [".age", inWords(seconds)]]) {
    const part = stale.querySelector(selector);
    if (part.textContent !== text) part.textContent = text;
  }
}

async function keepRefreshing() {
  const wasOpenedInOutage = "outage" in live.dataset;
  refreshing.hidden = false;
  drawCharts(live);
  setInterval(showAge, 1000);
  document.addEventListener("visibilitychange", showAge);
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, live.dataset.seconds * 1000));
    if (refreshing.control.checked && !document.hidden) trouble = await refresh(wasOpenedInOutage);
    showAge();
  }
}

// A page that the browser restores from its history has old figures, and a form that may have been used.
addEventListener("pageshow", (event) => event.persisted && location.reload());
if (live) keepRefreshing();
