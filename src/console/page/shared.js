// What the views have in common. The page's files are joined into one script, with this one first.

const $ = (id) => document.getElementById(id);
const REFRESH_MS = 2000;

/** `{name, may_act}`, once the server has said. */
let operator = {};

/** Children that are strings become text nodes, so nothing is ever read as markup. */
function h(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.flat().filter(Boolean));
  return element;
}

const div = (className, ...children) => h("div", { className }, ...children);
const quiet = (...children) => h("span", { className: "quiet" }, ...children);
const button = (label, onclick, className = "") => h("button", { type: "button", onclick, className }, label);
const badge = (word, tone = word) => h("span", { className: `badge ${tone}` }, word.replaceAll("_", " "));
const count = (number, noun, plural = `${noun}s`) => `${number.toLocaleString("en")} ${number === 1 ? noun : plural}`;

/** Spells out characters that are invisible or reorder text, so that a reader sees all of it. */
const spelt = (text) => text.replace(/[^\P{C}\n\t]/gu, (c) => `\\u{${c.codePointAt(0).toString(16)}}`);
const code = (value) => h("pre", {}, spelt(typeof value === "string" ? value : JSON.stringify(value, null, 2)));

const placeOf = ({ agent, tenant, conversation }) => ({ agent, tenant, conversation });

function link(label, target) {
  const known = Object.entries(target).filter(([, value]) => value != null);
  return h("a", { href: `#${new URLSearchParams(known)}` }, label);
}

/** Links to an agent and, if it names one, its conversation. */
function crumbs({ agent, tenant, conversation, turn }) {
  return h("span", { className: "crumbs" },
    link(tenant == null ? agent : [quiet(`${agent} · `), h("bdi", {}, tenant)], { view: "agent", agent, tenant }),
    conversation && [" › ", link(h("bdi", {}, conversation), { view: "conversation", agent, tenant, conversation, turn })]);
}

function span(time) {
  const seconds = Math.round((Date.now() - new Date(time)) / 1000);
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([size]) => Math.abs(seconds) >= size) ?? [1, "s"];
  const amount = `${Math.floor(Math.abs(seconds) / size)} ${unit}`;
  return seconds < 0 ? `in ${amount}` : `${amount} ago`;
}

const when = (time) => time && h("time", { dateTime: time, title: new Date(time).toLocaleString() }, span(time));
setInterval(() => document.querySelectorAll("time").forEach((time) => (time.textContent = span(time.dateTime))), 1000);

/** Makes `parent` show these items, and leaves alone those that haven't changed, with their focus. */
function showList(parent, items, draw) {
  const known = new Map([...parent.children].map((child) => [child.shows, child]));
  const wanted = items.map((item) => {
    const shows = JSON.stringify(item);
    const kept = known.get(shows);
    known.delete(shows);
    return kept ?? Object.assign(draw(item), { shows });
  });
  known.forEach((child) => child.remove());
  wanted.forEach((child, index) => parent.children[index] === child || parent.insertBefore(child, parent.children[index]));
}

async function post(body, signal) {
  const request = { method: "POST", headers: { "content-type": "application/json" }, body: JSON.stringify(body), redirect: "error", signal };
  const response = await fetch("?", request).catch(() => {
    throw new Error("the server doesn't answer, or wants you to sign in again");
  });
  if (response.ok) return response;
  throw Object.assign(new Error((await response.text()) || `the server answered ${response.status}`), { status: response.status });
}

/** A number that JavaScript would round keeps its digits, since a call's arguments have to show exactly. */
const exactly = (_, value, context) =>
  Number.isInteger(value) && !Number.isSafeInteger(value) && context ? JSON.rawJSON(context.source) : value;

async function ask(name, fields) {
  const response = await post({ ask: name, ...fields }, AbortSignal.timeout(20_000));
  return JSON.parse(await response.text(), exactly);
}

const sentence = ({ message }) => message.replace(/^./, (first) => first.toUpperCase()).replace(/\.?$/, ".");

let noticeTimer;
function tell(text, tone = "") {
  Object.assign($("notice"), { textContent: text, className: tone });
  clearTimeout(noticeTimer);
  if (!tone && text.length < 40) noticeTimer = setTimeout(() => tell(""), 6000);
}

addEventListener("unhandledrejection", (event) => {
  event.preventDefault();
  tell(sentence(event.reason), "bad");
});

/** Wraps a loader so that a slow answer never overwrites a later one. `load` gets a check for that. */
function latestOnly(load) {
  let latest = 0;
  return (...rest) => {
    const own = ++latest;
    return load(() => own === latest, ...rest);
  };
}

function searchBox(label, onsearch) {
  let timer;
  const oninput = () => {
    clearTimeout(timer);
    timer = setTimeout(() => onsearch(box.value.trim()), 250);
  };
  const box = h("input", { type: "search", name: label, placeholder: label, ariaLabel: label, maxLength: 200, oninput });
  return box;
}

function pager({ total, page }, skip, go, [back, on] = ["Previous", "Next"]) {
  if (total <= page) return "";
  return div("row", skip > 0 && button(back, () => go(Math.max(0, skip - page))),
    quiet(`${skip + 1}–${Math.min(total, skip + page)} of ${total.toLocaleString("en")}`),
    skip + page < total && button(on, () => go(skip + page)));
}

// Actions.

/** Reloads the view that is shown. */
let refresh = () => {};
const newKey = () => crypto.getRandomValues(new BigUint64Array(2)).join("-");

/** The server does an action once for each key, however often it is sent. */
async function act(place, key, action) {
  const response = await post({ ask: "act", place: placeOf(place), key, action });
  if (response.headers.get("content-type") === "application/x-tar") {
    const href = URL.createObjectURL(await response.blob());
    h("a", { href, download: "export.tar" }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
    tell("Exported.");
  } else {
    tell((await response.json()).done);
  }
}

/** A button for an action that does no harm, or can be undone. */
function actionButton(label, place, action) {
  let key = newKey();
  const element = button(label, async () => {
    element.disabled = true;
    await act(place, key, action).finally(() => (element.disabled = false));
    key = newKey();
    refresh();
  });
  return operator.may_act && element;
}

/** A button for one that can't. It asks first, with `body()` in a form from which `action` is made. */
function askingButton(label, place, { question, body, action, tone = "danger", then = refresh }) {
  const open = () => {
    let key = newKey();
    const problem = h("p", { className: "bad", role: "alert" });
    const confirm = h("button", { className: `${tone} confirm` }, label);
    const back = Object.assign(button("Go back", () => $("dialog").close()), { autofocus: true });
    const form = h("form", {}, h("h2", { id: "question" }, question), crumbs(place), body?.(), problem, div("row", confirm, back));
    form.onsubmit = async (event) => {
      event.preventDefault();
      confirm.disabled = true;
      try {
        await act(place, key, action(new FormData(form)));
        if (form.isConnected) $("dialog").close();
        then();
      } catch (error) {
        if (form.isConnected && $("dialog").open) problem.textContent = sentence(error);
        else tell(sentence(error), "bad");
        // A conflict says that the last try is over. After no answer, the same key keeps this one from being a second.
        if (error.status === 409) key = newKey();
        confirm.disabled = false;
      }
    };
    $("dialog").replaceChildren(form);
    $("dialog").showModal();
  };
  return operator.may_act && button(label, open, tone === "primary" ? tone : "");
}

// The first click of a double click changes what lies under the pointer, so the second is dropped.
addEventListener("click", (event) => {
  if (event.detail < 2 || !event.target.closest("button, a")) return;
  event.preventDefault();
  event.stopPropagation();
}, { capture: true });

