// The server holds all that matters, so the page can be reloaded at any moment.

const $ = (id) => document.getElementById(id);

/** Children that are strings become text nodes, so nothing is ever read as markup. */
function h(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}

async function api(method, path, body) {
  const headers = { "content-type": "application/json" };
  const response = await fetch(`/api/${path}`, { method, headers, body: JSON.stringify(body) });
  const text = await response.text();
  const json = response.headers.get("content-type") === "application/json" && JSON.parse(text);
  if (response.ok) return json;
  throw Object.assign(new Error(json.message ?? text), { status: response.status });
}

addEventListener("unhandledrejection", ({ reason }) => ($("problem").textContent = reason.message));

/** The open conversation: `{key, path, exists, turns, stream}`. */
let chat;

// Messages. Recorded and live ones have the same shape.

const CALL_STATUS = { not_started: "not started", succeeded: "done", unknown: "effect unknown" };
const TURN_NOTE = { cancelled: "Stopped.", completed: "", queued: "Queued", running: "Working…" };

function drawPart({ type, text, image, call }) {
  if (type === "text") return h("p", {}, text);
  if (type === "image") return h("img", { src: `/api/images/${image.sha256}`, alt: "An image" });
  if (type !== "tool_call") return null;
  const status = CALL_STATUS[call.status] ?? call.status;
  return h("div", { className: "tool" },
    h("header", {}, h("code", {}, call.name), h("span", { className: `badge ${call.status}` }, status)),
    h("code", { className: "arguments" }, call.name === "ask_user" ? call.arguments?.question : fields(call.arguments)),
    call.output && h("code", { className: "output" }, readable(call.output)));
}

function fields(value) {
  if (value?.constructor !== Object) return JSON.stringify(value);
  return Object.entries(value).map(([name, field]) => `${name}: ${JSON.stringify(field)}`).join(", ");
}

function readable(output) {
  try {
    return fields(JSON.parse(output));
  } catch {
    return output;
  }
}

/** What `Message::apply` does in Rust. */
function apply(parts, event) {
  const last = parts.at(-1);
  if (event.type === "text" && last?.type === "text") {
    last.text += event.text;
  } else if (event.type === "text" && event.text.trim()) {
    parts.push({ type: "text", text: event.text.trimStart() });
  } else if (event.call) {
    const known = parts.find(({ call }) => call?.idempotency_key === event.call.idempotency_key);
    if (known) known.call = event.call;
    else parts.push({ type: "tool_call", call: event.call });
  } else if (event.type === "retry" && last?.type === "text") {
    last.text = last.text.slice(0, Math.max(0, last.text.length - event.discarded.length));
  }
}

class TurnView {
  constructor({ key, messages, status, error }) {
    const partsOf = (role) => messages.find((message) => message.role === role)?.parts ?? [];
    this.key = key;
    this.reply = h("div", { className: "message assistant body" });
    this.prompts = h("div", { className: "body" });
    this.note = h("p", { className: "note" });
    const said = h("div", { className: "message user" }, ...partsOf("user").map(drawPart));
    this.element = h("section", { className: "turn" }, said, this.reply, this.prompts, this.note);
    this.show(status ?? "queued", partsOf("assistant"), error);
  }

  show(status, parts, error) {
    this.status = this.element.dataset.status = status;
    this.reply.replaceChildren(...parts.map(drawPart).filter(Boolean));
    if (status !== "running") this.prompts.replaceChildren();
    this.note.textContent = this.prompts.firstChild ? "" : (TURN_NOTE[status] ?? error ?? status);
  }
}

function drawPrompt(request) {
  const path = `${chat.path}/responses`;
  const respond = (response) => {
    $("problem").textContent = "";
    return api("POST", path, { id: request.id, ...response });
  };
  const button = (label, onclick, className = "") =>
    h("button", { type: "button", onclick, className }, label);
  const row = (...children) => h("div", { className: "row" }, ...children);
  const field = (name, placeholder) => h("input", { name, maxLength: 2000, placeholder, ariaLabel: placeholder });
  const form = h("form", { className: "prompt" });
  let submit;
  if (request.kind === "approval") {
    const reason = field("reason", "Reason, if you deny it");
    submit = () => respond({ type: "deny", reason: reason.value });
    form.append(
      h("b", {}, "Your approval is needed"),
      h("code", {}, request.text),
      ...(request.warning ? [h("p", { className: "warning" }, request.warning)] : []),
      row(button("Approve", () => respond({ type: "approve" }), "primary"), button("Deny", submit), reason));
  } else {
    const type = request.multi_select ? "checkbox" : "radio";
    const option = ({ id, label }) => h("label", {}, h("input", { type, name: "option", value: id }), label);
    submit = () => {
      const data = new FormData(form);
      return respond({ type: "answer", options: data.getAll("option"), text: data.get("answer") || null });
    };
    form.append(
      h("b", {}, request.text),
      row(...request.options.map(option)),
      row(button("Answer", submit, "primary"), button("Skip", () => respond({ type: "cancel" })),
        request.free_text && field("answer", "Your own answer")));
  }
  form.onsubmit = (event) => {
    event.preventDefault();
    return submit();
  };
  return form;
}

// Turns.

function add(view, turn) {
  if (view !== chat || view.turns.some(({ key }) => key === turn.key)) return;
  view.turns.push(new TurnView(turn));
  $("turns").append(view.turns.at(-1).element);
}

/** Streams the oldest turn that hasn't ended. Turns run in order, so one stream is enough. */
function follow() {
  if (chat.stream) return;
  const turn = chat.turns.find(({ status }) => status === "queued");
  $("stop").hidden = !turn;
  if (!turn) return;
  const path = `${chat.path}/turns/${encodeURIComponent(turn.key)}`;
  const stream = (chat.stream = new EventSource(`/api/${path}/events`));
  let parts = [];
  const end = (status, error) => {
    stream.close();
    chat.stream = null;
    turn.show(status, parts, error);
    follow();
    return drawList();
  };
  $("stop").onclick = () => api("POST", `${path}/stop`);
  // Every connection, a retried one too, starts from the turn's first event.
  stream.onopen = () => {
    turn.prompts.replaceChildren();
    turn.show("running", (parts = []));
  };
  stream.onmessage = ({ data }) => {
    const event = JSON.parse(data);
    if (event.type === "prompt_opened") turn.prompts.replaceChildren(drawPrompt(event.request));
    if (event.type === "prompt_closed") turn.prompts.replaceChildren();
    if (event.type.startsWith("prompt")) drawList();
    apply(parts, event);
    turn.show("running", parts);
  };
  stream.addEventListener("outcome", ({ data }) => {
    const { status, message, error } = JSON.parse(data);
    parts = message.parts;
    end(status, error?.message);
  });
  stream.onerror = () => {
    if (stream.readyState === EventSource.CLOSED) end("failed", "This turn is out of reach. Reload the page.");
    else turn.note.textContent = "Reconnecting…";
  };
}

// The sidebar: conversations, or what a search found.

let listings = 0;

async function drawList() {
  const [listing, query] = [++listings, $("search").value.trim()];
  const { conversations, prompts } = await api("GET", "conversations");
  const found = query && (await api("GET", `search?${new URLSearchParams({ q: query })}`));
  if (listing !== listings) return conversations;
  const link = (key, title, detail) =>
    h("a", { href: `#${encodeURIComponent(key)}`, ariaCurrent: !found && key === chat.key },
      h("b", {}, title ?? "Untitled"), detail);
  const entry = ({ key, title, last_active }) =>
    link(key, title, prompts.some(({ conversation }) => conversation === key)
      ? h("small", { className: "waiting" }, "Waiting for you")
      : h("small", {}, new Date(last_active).toLocaleString([], { dateStyle: "medium", timeStyle: "short" })));
  const match = ({ conversation, title, snippet }) => link(conversation, title, h("small", {}, snippet));
  $("list").replaceChildren(...(found ? found.matches.map(match) : conversations.map(entry)));
  if (found?.truncated) $("list").append(h("p", {}, "There may be more."));
  else if (found && !found.matches.length) $("list").append(h("p", {}, "No matches."));
  $("title").textContent = conversations.find(({ key }) => key === chat.key)?.title ?? "New conversation";
  return conversations;
}

// The composer. A draft keeps its key until it is edited, so sending it again is the same turn.

function setDraft(view, changes) {
  view.draft = { ...view.draft, key: crypto.randomUUID(), sending: false, ...changes };
  const { text, images } = view.draft;
  try {
    if (text || images.length) sessionStorage.setItem(view.key, JSON.stringify(view.draft));
    else sessionStorage.removeItem(view.key);
  } catch {
    // The images are too large for the browser to keep. The text is kept, but never sent unasked.
    sessionStorage.setItem(view.key, JSON.stringify({ text, images: [] }));
  }
  if (view !== chat) return;
  if ($("text").value !== text) $("text").value = text;
  $("text").readOnly = $("send").disabled = $("attach").disabled = view.draft.sending;
  if (!changes.images) return;
  const remove = (index) => setDraft(view, { images: images.toSpliced(index, 1) });
  $("attached").replaceChildren(...images.map((src, index) =>
    h("button", { title: "Remove this image", onclick: () => remove(index) }, h("img", { src, alt: "An image" }))));
}

async function send() {
  const view = chat;
  const { key, text, images, sending } = view.draft;
  if (sending || !(text.trim() || images.length)) return;
  $("problem").textContent = "";
  setDraft(view, { key, sending: true });
  try {
    await view.loaded;
    const title = [...text.trim()].slice(0, 60).join("") || "An image";
    if (!view.exists) await api("PUT", view.path, { title });
    view.exists = true;
    add(view, await api("POST", `${view.path}/turns`, { key, text, images }));
  } catch (error) {
    setDraft(view, { key });
    throw error;
  }
  setDraft(view, { text: "", images: [] });
  $("scroller").scrollTop = 0;
  follow();
  await drawList();
}

async function attach(files) {
  const view = chat;
  const read = (file) => new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
  const urls = await Promise.all([...files].map(read));
  $("files").value = "";
  if (urls.length) setDraft(view, { images: [...view.draft.images, ...urls] });
}

async function load(view) {
  const conversations = await drawList();
  view.exists = conversations.some(({ key }) => key === view.key);
  if (view.exists) {
    const { recorded, active } = await api("GET", view.path);
    for (const turn of [...recorded, ...active]) add(view, turn);
  }
  follow();
}

async function open() {
  if (!location.hash) history.replaceState(null, "", `#${crypto.randomUUID()}`);
  const key = decodeURIComponent(location.hash.slice(1));
  chat?.stream?.close();
  chat = { key, path: `conversations/${encodeURIComponent(key)}`, turns: [] };
  $("turns").replaceChildren();
  $("problem").textContent = "";
  const draft = JSON.parse(sessionStorage.getItem(key)) ?? { text: "", images: [] };
  setDraft(chat, { ...draft, sending: false });
  chat.loaded = load(chat);
  // The page was reloaded before the server had answered.
  if (draft.sending) await send();
}

let searchTimer;
$("search").oninput = () => {
  clearTimeout(searchTimer);
  searchTimer = setTimeout(drawList, 250);
};
$("new").onclick = () => {
  location.hash = crypto.randomUUID();
  $("text").focus();
};
$("attach").onclick = () => $("files").click();
$("files").onchange = () => attach($("files").files);
$("text").onpaste = ({ clipboardData }) => attach(clipboardData.files);
$("text").oninput = () => setDraft(chat, { text: $("text").value });
$("text").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("composer").requestSubmit();
};
$("composer").onsubmit = (event) => {
  event.preventDefault();
  return send();
};
for (const suggestion of $("welcome").querySelectorAll("button")) {
  suggestion.onclick = () => {
    if (!chat.draft.sending) setDraft(chat, { text: suggestion.textContent });
    return send();
  };
}
addEventListener("hashchange", open);
open();
