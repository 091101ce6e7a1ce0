// What the page's other modules have in common.

export const $ = (id) => document.getElementById(id);

/** Children that are strings become text nodes, so nothing is ever read as markup. */
export function h(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}

export const button = (label, onclick, className = "") =>
  h("button", { type: "button", onclick, className }, label);

/** Keeps what is half written through a reload. Without a value it is forgotten. */
export function keep(name, value) {
  sessionStorage.removeItem(name);
  try {
    if (value) sessionStorage.setItem(name, JSON.stringify(value));
  } catch {
    tell("This draft is too long to keep if you reload the page.");
  }
}

export const kept = (name) => JSON.parse(sessionStorage.getItem(name));

/** A row of small pictures, each a button that removes it. */
export const removable = (images, remove) => images.map((sha256, index) =>
  h("button", { type: "button", title: "Remove this image", onclick: () => remove(index) },
    h("img", { src: `/api/images/${sha256}`, alt: "An image" })));

/** An error whose message is meant for the customer. */
export class Problem extends Error {}

export const tell = (problem = "") => ($("problem").textContent = problem);

addEventListener("unhandledrejection", (event) => {
  if (event.reason instanceof Problem) event.preventDefault();
  tell(event.reason instanceof Problem ? event.reason.message : "Something went wrong. Please reload the page.");
});

/** The body is a file, or else is sent as JSON. */
export async function api(method, path, query = {}, body) {
  const request = body instanceof Blob
    ? { method, body }
    : { method, headers: { "content-type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(`/api/${path}?${new URLSearchParams(query)}`, request).catch(() => {
    throw new Problem("We can't be reached just now. Please try again in a moment.");
  });
  if (response.ok) return response;
  throw new Problem(await response.text());
}

async function filePart(sha256) {
  const blob = await (await api("GET", `images/${sha256}`)).blob();
  const url = await new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
  return { type: "file", mediaType: blob.type, url };
}

/** Posts a message as the AI SDK's client does. The same id again is the same turn. */
export async function post(chat, { id, text, images }, revision = {}) {
  const parts = await Promise.all(images.map(filePart));
  if (text.trim()) parts.unshift({ type: "text", text });
  const body = { id: chat, messages: [{ id, role: "user", parts }], ...revision };
  // The turn goes on without this response. Its reply comes on the feed, as it does to other tabs.
  await (await api("POST", "chat", {}, body)).body.cancel();
}

// A click often changes what lies under the pointer, so the second of a double click is dropped.
let pressed = null;
addEventListener("click", (event) => {
  const { detail, clientX: x, clientY: y, timeStamp, target } = event;
  // A key press or a script has no count.
  if (detail === 0) return;
  const isSecond = pressed && Math.hypot(x - pressed.x, y - pressed.y) < 8
    && (detail > 1 || timeStamp - pressed.timeStamp < 500);
  if (isSecond) {
    event.preventDefault();
    event.stopPropagation();
  } else {
    pressed = target.closest("button") && { x, y, timeStamp };
  }
}, { capture: true });
