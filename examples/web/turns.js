// Draws a conversation's turns from its feed. Recorded and live messages have the same shape.

import { $, api, button, h, post, tell } from "./shared.js";

const CALL_STATUS = { not_started: "not started", succeeded: "done", unknown: "effect unknown" };
const TURN_NOTE = {
  queued: "Queued",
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
  const status = CALL_STATUS[call.status] ?? call.status;
  return h("div", { className: "tool" },
    h("header", {}, h("code", {}, call.name), h("span", { className: `badge ${call.status}` }, status)),
    h("code", { className: "arguments" }, fields(call.arguments)),
    call.output && h("code", { className: "output" }, fields(parse(call.output))));
}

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
  const respond = (response) => act(form, () => api("POST", "responses", { chat }, { id: request.id, ...response }));
  const field = (name, placeholder) => h("input", { name, maxLength: 2000, placeholder, ariaLabel: placeholder });
  let submit;
  if (request.kind === "approval") {
    const reason = field("reason", "Reason, if you deny it");
    submit = () => respond({ type: "deny", reason: reason.value });
    form.append(
      h("b", {}, "Your approval is needed"),
      h("code", { className: request.warning ? "warning" : "" }, request.text),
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
  }

  show(status, problem) {
    this.status = this.element.dataset.status = status;
    this.reply.replaceChildren(...this.parts.map(drawPart).filter(Boolean));
    this.note.textContent = this.promptId ? "" : (problem ?? TURN_NOTE[status] ?? "");
  }

  /** The same prompt is left as it is, with whatever has been typed into it. */
  ask(request) {
    if (this.promptId === request?.id) return;
    this.promptId = request?.id;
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
    const { message } = this;
    const field = h("textarea", { name: "edited", rows: 3, value: message.text, ariaLabel: "Your message" });
    const close = () => editor.replaceWith(this.asked);
    const save = () => act(editor, async () => {
      await post(this.chat, { ...message, text: field.value }, { messageId: message.id });
      close();
    });
    const editor = h("div", { className: "editor" }, field,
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
      const keep = (key, input) => this.#all.set(key, before.get(key) ?? new Turn(this.chat, key, input)).get(key);
      // A recorded turn with no status is among the active ones, or is about to start again.
      for (const { id, key = id, messages, status } of item.recorded) {
        const of = (role) => messages.find((message) => message.role === role);
        this.#set(keep(key, of("user")), of("assistant")?.parts, status ?? "paused");
      }
      for (const { key, input, reply, prompt } of item.active) {
        this.#set(keep(key, input), reply.parts, "queued", { prompt });
      }
      $("turns").replaceChildren(...[...this.#all.values()].map(({ element }) => element));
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
    $("stop").hidden = !turn;
    $("stop").onclick = () => act($("stop"), () => api("POST", "stop", { chat: this.chat }, turn.key));
  }

  /** Scrolls to a search's match. Of several messages with its words, the time tells which. */
  reveal({ role, snippet, time }) {
    const squeeze = (text) => text.replace(/[\s…\p{C}]/gu, "");
    const has = (parts) => squeeze(parts.map(({ text }) => text ?? "").join("")).includes(squeeze(snippet));
    const fitting = [...this.#all.values()].filter((turn) => has(role === "user" ? turn.input.parts : turn.parts));
    const turn = fitting.findLast(({ input }) => new Date(input.time) <= new Date(time)) ?? fitting[0];
    const message = role === "user" ? turn?.said : turn?.reply;
    document.querySelector(".found")?.classList.remove("found");
    message?.classList.add("found");
    message?.scrollIntoView({ block: "center" });
    return Boolean(message);
  }
}
