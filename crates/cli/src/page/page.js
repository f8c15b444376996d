// @ts-check
"use strict";

const INTERVAL_MS = 1000;
const TIMEOUT_MS = 4000;

/**
 * Pairs the children of two versions of a node: by their key, or else by their kind and order.
 * @param {Node} parent
 * @returns {Map<string, ChildNode>}
 */
function childrenByKey(parent) {
  /** @type {Map<string, number>} */
  const counts = new Map();
  return new Map(
    [...parent.childNodes].map((child) => {
      const kind = `${child.nodeName} ${child instanceof Element ? child.getAttribute("data-key") : null}`;
      counts.set(kind, (counts.get(kind) ?? 0) + 1);
      return [`${counts.get(kind)} ${kind}`, child];
    }),
  );
}

/**
 * @param {Node} node
 * @returns {boolean}
 */
function isSelected(node) {
  const selection = getSelection();
  return !!selection && !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(node);
}

/**
 * Makes `shown` look like `fresh`. Its folds stay as they are, and so does text that is selected.
 * @param {Node} shown
 * @param {Node} fresh
 * @returns {void}
 */
function update(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  if (!(shown instanceof Element && fresh instanceof Element)) {
    if (!isSelected(shown)) shown.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of new Set([...shown.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === shown.getAttribute(name)) continue;
    if (value === null) shown.removeAttribute(name);
    else shown.setAttribute(name, value);
  }
  const [old, wanted] = [childrenByKey(shown), childrenByKey(fresh)];
  for (const [key, child] of old) {
    if (!wanted.has(key) && !isSelected(child)) child.remove();
  }
  let next = shown.firstChild;
  for (const [key, child] of wanted) {
    const own = old.get(key);
    if (own) update(own, child);
    // Moving a node drops its focus and its selection, so the others move round it.
    if (own && (own === next || own.contains(document.activeElement) || isSelected(own))) next = own.nextSibling;
    else shown.insertBefore(own ?? child, next);
  }
}

/**
 * Does that for the whole page, and keeps the first section in view where it is on the screen.
 * @param {HTMLElement} shown
 * @param {HTMLElement} fresh
 * @returns {void}
 */
function updateInPlace(shown, fresh) {
  const anchor = scrollY > 0 && [...shown.children].find((child) => child.getBoundingClientRect().bottom > 0);
  const top = anchor ? anchor.getBoundingClientRect().top : 0;
  update(shown, fresh);
  if (anchor && anchor.isConnected) scrollBy(0, anchor.getBoundingClientRect().top - top);
}

/**
 * @param {Date} lastSeen
 * @returns {Promise<void>}
 */
async function refresh(lastSeen) {
  if (document.querySelector("main[data-ended]")) return;
  const banner = /** @type {HTMLElement} */ (document.getElementById("lost"));
  try {
    if (!document.hidden) {
      const response = await fetch(location.pathname, { signal: AbortSignal.timeout(TIMEOUT_MS) });
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      const [shown, fresh] = [document, page].map((each) => each.querySelector("main"));
      if (!response.ok || !shown || !fresh) throw new Error(response.statusText);
      updateInPlace(shown, fresh);
      [document.title, banner.hidden, lastSeen] = [page.title, true, new Date()];
    }
  } catch {
    const text = `Lost the server. This is how things stood at ${lastSeen.toLocaleTimeString()}. Trying again…`;
    if (banner.textContent !== text) banner.textContent = text;
    banner.hidden = false;
  }
  setTimeout(refresh, INTERVAL_MS, lastSeen);
}

setTimeout(refresh, INTERVAL_MS, new Date());
