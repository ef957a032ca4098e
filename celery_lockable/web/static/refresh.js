// Keeps a page up to date. It fetches the page's own URL, and changes only what differs inside #live.
import { drawCharts } from "./charts.js";

const live = document.getElementById("live");
const offline = document.getElementById("offline");
const refreshing = document.getElementById("refreshing");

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

async function fetchLivePart() {
  try {
    // Fetch refuses a URL with a password in it, which `location.href` may have.
    const url = location.origin + location.pathname + location.search;
    const response = await fetch(url, { headers: { "X-Refresh": "1" }, signal: AbortSignal.timeout(30000) });
    return new DOMParser().parseFromString(await response.text(), "text/html").getElementById("live");
  } catch {
    return null;
  }
}

// Someone who has selected text is about to copy it.
function isWanted() {
  const selection = getSelection();
  const isSelecting = !selection.isCollapsed && live.contains(selection.anchorNode);
  return refreshing.control.checked && !document.hidden && !isSelecting;
}

async function keepRefreshing() {
  refreshing.hidden = false;
  drawCharts(live);
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, live.dataset.seconds * 1000));
    if (!isWanted()) continue;
    const fresh = await fetchLivePart();
    offline.hidden = fresh !== null;
    if (fresh && isWanted()) {
      updateAndKeepFocus(fresh);
      drawCharts(live);
    }
  }
}

if (live) keepRefreshing();
