// Draws a conversation's turns from its feed. Recorded and live messages have the same shape.

import { $, Problem, api, button, h, keep, kept, post, removable, tell } from "./shared.js";

const CALL_STATUS = { not_started: "not started", succeeded: "done", unknown: "effect unknown" };
const TURN_NOTE = {
  queued: "Queued",
  behindPrompt: "Queued until you have responded above.",
  running: "Working…",
  paused: "Paused. This goes on by itself.",
  cancelled: "Stopped.",
  failed: "Sorry, this reply couldn't be finished.",
  interrupted: "Sorry, this reply was interrupted.",
};

const row = (...children) => h("div", { className: "row" }, ...children);

function drawPart({ type, text, image, call }) {
  if (type === "text") return h("p", {}, text);
  if (type === "image") return h("img", { src: `/api/images/${image.sha256}`, alt: "An image" });
  if (type !== "tool_call") return null;
  if (call.name === "ask_user") return drawQuestion(call);
  // The desk's one named effect is the refund of an order.
  const isRepeat = call.is_repeat && call.status === "succeeded";
  const status = isRepeat ? "already refunded" : (CALL_STATUS[call.status] ?? call.status);
  return h("div", { className: "tool" },
    h("header", {}, h("code", {}, call.name), h("span", { className: `badge ${isRepeat ? "repeat" : call.status}` }, status)),
    isRepeat
      ? h("span", {}, `Order ${call.arguments.order} was refunded earlier, so nothing more was paid.`)
      : h("code", { className: "arguments" }, fields(call.arguments)),
    call.output && h("code", { className: "output" }, fields(parse(call.output))));
}

/** An edit takes back what was said, and not what was done. */
const drawRewound = (calls) =>
  h("section", { className: "rewound" },
    h("small", {}, "This was done in a part of the conversation that has been replaced, and it still stands."),
    ...calls.map((call) => drawPart({ type: "tool_call", call })));

/** An open question is shown by its prompt alone, and one that was refused was never asked. */
function drawQuestion({ status, arguments: asked, output }) {
  if (status === "not_started" || status === "refused") return null;
  const { options = [], text } = status === "succeeded" ? parse(output) : { text: "Not answered" };
  const labels = options.map((id) => asked.options.find((option) => option.id === id)?.label ?? id);
  return h("div", { className: "tool question" },
    h("b", {}, asked.question), h("span", {}, [...labels, text].filter(Boolean).join(", ")));
}

function fields(value) {
  if (typeof value === "string") return value;
  if (Object.getPrototypeOf(value ?? 0) !== Object.prototype) return JSON.stringify(value);
  return Object.entries(value).map(([name, field]) => `${name}: ${JSON.stringify(field)}`).join(", ");
}

/** Spells out characters that are invisible or reorder text. */
const spelt = (text) => text.replace(/\p{C}/gu, (c) => `\\u{${c.codePointAt(0).toString(16)}}`);

function parse(output) {
  try {
    return JSON.parse(output);
  } catch {
    return output;
  }
}

/** What `ToolCall::key` and `Message::apply` do in Rust. */
const keyOf = (call) => call.own_key ?? call.idempotency_key ?? call.id;

function apply(parts, event) {
  const last = parts.at(-1);
  if (event.type === "text" && last?.type === "text") {
    last.text += event.text;
  } else if (event.type === "text" && event.text.trim()) {
    parts.push({ type: "text", text: event.text.trimStart() });
  } else if (event.call) {
    const known = parts.findLast(({ call }) => call && keyOf(call) === keyOf(event.call));
    if (known) known.call = event.call;
    else parts.push({ type: "tool_call", call: event.call });
  } else if (event.type === "retry" && last?.type === "text") {
    last.text = last.text.slice(0, Math.max(0, last.text.length - event.discarded.length));
    if (!last.text) parts.pop();
  }
}

/** Runs one action at a time, with the element's controls off meanwhile. */
async function act(element, action) {
  if (element.inert) return;
  tell();
  element.inert = true;
  try {
    await action();
  } finally {
    element.inert = false;
  }
}

function drawPrompt(chat, request) {
  const form = h("form", { className: "prompt" });
  // After a restart the same prompt has another id.
  const draft = `response:${JSON.stringify([chat, request.turn, request.text])}`;
  const respond = (response) => act(form, async () => {
    await api("POST", "responses", { chat }, { id: request.id, ...response });
    keep(draft);
  });
  const field = (name, placeholder) => h("input", { name, maxLength: 2000, placeholder, ariaLabel: placeholder });
  let submit;
  if (request.kind === "approval") {
    const reason = field("reason", "Reason, if you deny it");
    submit = () => respond({ type: "deny", reason: reason.value });
    form.append(
      h("b", {}, "Your approval is needed"),
      request.summary ? h("p", { className: "summary" }, request.summary) : "",
      h("code", {}, request.summary ? spelt(fields(request.arguments)) : request.text),
      request.summary && request.warning ? h("p", { className: "warning" }, request.warning) : "",
      row(button("Approve", () => respond({ type: "approve" }), "primary"), button("Deny", submit), reason));
  } else {
    const type = request.multi_select ? "checkbox" : "radio";
    const option = ({ id, label }) => h("label", {}, h("input", { type, name: "option", value: id }), label);
    submit = () => {
      const data = new FormData(form);
      const [options, text] = [data.getAll("option"), data.get("answer")?.trim() || null];
      return options.length || text ? respond({ type: "answer", options, text }) : tell("Please give an answer first.");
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
  form.oninput = () => keep(draft, [...new FormData(form)]);
  for (const [name, value] of kept(draft) ?? []) {
    const inputs = [...form.querySelectorAll("input")].filter((input) => input.name === name);
    inputs.forEach((input) => (name === "option" ? (input.checked ||= input.value === value) : (input.value = value)));
  }
  return form;
}

class Turn {
  constructor(chat, key, input = { parts: [] }) {
    Object.assign(this, { chat, key, input, parts: [] });
    this.said = h("div", { className: "message user body" }, ...input.parts.map(drawPart));
    this.reply = h("div", { className: "message assistant body" });
    this.prompts = h("div", { className: "body" });
    this.note = h("p", { className: "note" });
    // A turn that no message began has nothing to send again.
    const action = (label, onclick, name) => input.parts.length > 0 && button(label, onclick, `quiet ${name}`);
    this.asked = h("div", { className: "asked" }, action("Edit", () => this.edit(), "edit"), this.said);
    this.element = h("section", { className: "turn" },
      this.asked, this.reply, this.prompts, this.note, action("Regenerate", () => this.regenerate(), "again"));
    if (kept(this.draft)) this.edit();
  }

  get draft() {
    return `edit:${JSON.stringify([this.chat, this.key])}`;
  }

  show(status, problem) {
    this.status = this.element.dataset.status = status;
    this.reply.replaceChildren(...this.parts.map(drawPart).filter(Boolean));
    this.note.textContent = this.prompt ? "" : (problem ?? TURN_NOTE[status] ?? "");
  }

  /** The same prompt is left as it is, with whatever has been typed into it. */
  ask(request) {
    if (this.prompt?.id === request?.id) return;
    this.prompt = request;
    this.prompts.replaceChildren(...(request ? [drawPrompt(this.chat, request)] : []));
  }

  /** `/api/chat` gives an edited or regenerated turn the message's id with a suffix as its key. */
  get message() {
    const { parts } = this.input;
    return {
      id: this.key.replace(/~[er][1-9]\d*$/, ""),
      text: parts.flatMap(({ text }) => text ?? []).join("\n\n"),
      images: parts.flatMap(({ image }) => image?.sha256 ?? []),
    };
  }

  regenerate() {
    const revision = { trigger: "regenerate-message", messageId: `${this.key}~reply` };
    return act(this.element, () => post(this.chat, this.message, revision));
  }

  edit() {
    let message = kept(this.draft) ?? this.message;
    const field = h("textarea", { name: "edited", rows: 3, value: message.text, ariaLabel: "Your message" });
    const images = h("div", { className: "attached" });
    const change = (changes) => {
      keep(this.draft, (message = { ...message, ...changes }));
      if (!changes.images) return;
      images.replaceChildren(...removable(message.images, (index) => change({ images: message.images.toSpliced(index, 1) })));
    };
    change(message);
    field.oninput = () => change({ text: field.value });
    const close = () => {
      keep(this.draft);
      editor.replaceWith(this.asked);
    };
    const save = () => act(editor, async () => {
      await post(this.chat, message, { messageId: message.id });
      close();
    });
    const editor = h("div", { className: "editor" }, field, images,
      h("small", {}, "This replaces the message and all that follows it. Refunds are not undone."),
      row(button("Save and send", save, "primary"), button("Cancel", close)));
    this.asked.replaceWith(editor);
    field.focus();
  }
}

export class Turns {
  /** By key, oldest first. */
  #all = new Map();

  constructor(chat) {
    this.chat = chat;
    $("turns").replaceChildren();
    this.#showRunning();
  }

  /** Takes one item of the feed. */
  update(item) {
    if (item.type === "reload") {
      const before = this.#all;
      this.#all = new Map();
      const reuse = (key, input) => this.#all.set(key, before.get(key) ?? new Turn(this.chat, key, input)).get(key);
      // A recorded turn with no status is among the active ones, or is about to start again.
      for (const { id, key = id, messages, status, error } of item.recorded) {
        const of = (role) => messages.find((message) => message.role === role);
        this.#set(reuse(key, of("user")), of("assistant")?.parts, status ?? "paused", { problem: error });
      }
      for (const { key, input, reply, prompt } of item.active) {
        this.#set(reuse(key, input), reply.parts, "queued", { prompt });
      }
      const elements = [...this.#all.values()].map(({ element }) => element);
      const places = [...Map.groupBy(item.rewound, ([before]) => before)].sort(([a], [b]) => b - a);
      for (const [place, calls] of places) elements.splice(place, 0, drawRewound(calls.map(([, call]) => call)));
      $("turns").replaceChildren(...elements);
    } else if (item.type === "started") {
      if (!this.#all.has(item.turn)) {
        this.#all.set(item.turn, new Turn(this.chat, item.turn, item.input));
        $("turns").append(this.#all.get(item.turn).element);
      }
      this.#set(this.#all.get(item.turn), [], "queued");
    } else if (item.type === "event") {
      const [turn, { event }] = [this.#all.get(item.turn), item];
      if (event.type.startsWith("prompt_")) turn.ask(event.request);
      apply(turn.parts, event);
      turn.show("running", event.type === "waiting" ? TURN_NOTE.paused : undefined);
    } else if (item.type === "ended") {
      const { key, message, status, error, will_resume } = item.outcome;
      if (will_resume) this.#set(this.#all.get(key), message.parts, "paused");
      else this.#set(this.#all.get(key), message.parts, status, { problem: error?.message });
    }
    this.#showRunning();
  }

  #set(turn, parts = [], status, { prompt, problem } = {}) {
    turn.parts = parts;
    turn.ask(prompt);
    turn.show(status, problem);
  }

  /** Turns run in order, so the oldest that hasn't ended is the one at work. */
  #showRunning() {
    const turn = [...this.#all.values()].find(({ status }) => status === "queued" || status === "running");
    if (turn?.status === "queued") turn.show("running");
    for (const { status, note } of this.#all.values()) {
      if (status === "queued") note.textContent = turn.prompt ? TURN_NOTE.behindPrompt : TURN_NOTE.queued;
    }
    $("text").placeholder = this.#question?.free_text ? "Write your answer" : "Write a message";
    $("stop").hidden = !turn;
    $("stop").onclick = () => act($("stop"), () => api("POST", "stop", { chat: this.chat }, turn.key));
  }

  get #question() {
    return [...this.#all.values()].find(({ prompt }) => prompt?.kind === "question")?.prompt;
  }

  /** While a question is open, a message is its answer. It would otherwise wait behind it for good. */
  answer({ text, images }) {
    const question = this.#question;
    if (!question) return null;
    if (images.length || !question.free_text) throw new Problem("Please answer or skip the question above first.");
    return api("POST", "responses", { chat: this.chat }, { id: question.id, type: "answer", text });
  }

  /** Scrolls to a search's match, and marks its words. */
  reveal({ turn, role, snippet, words }) {
    const message = this.#all.get(turn)?.[role === "user" ? "said" : "reply"];
    document.querySelector(".found")?.classList.remove("found");
    document.querySelectorAll("#turns mark").forEach((mark) => mark.parentNode.replaceChildren(mark.parentNode.textContent));
    if (!message) return false;
    message.classList.add("found");
    // The places are in bytes of UTF-8, and a snippet has one space for any white space.
    const bytes = new TextEncoder().encode(snippet);
    const pattern = ({ start, end }) => new TextDecoder().decode(bytes.subarray(start, end))
      .replace(/[\\^$.*+?()[\]{}|]/g, "\\$&").replaceAll(" ", "\\s+");
    for (const paragraph of words.length ? message.querySelectorAll("p") : []) {
      const pieces = paragraph.textContent.split(new RegExp(`(${words.map(pattern).join("|")})`, "i"));
      paragraph.replaceChildren(...pieces.map((piece, index) => (index % 2 ? h("mark", {}, piece) : piece)));
    }
    (message.querySelector("mark") ?? message).scrollIntoView({ block: "center" });
    return true;
  }
}
