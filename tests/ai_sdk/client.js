// The SDK's own client, as `useChat` holds it, and the means to drive the test's host.

import assert from "node:assert/strict";
import { setTimeout as pause } from "node:timers/promises";

export const ai = await import(process.env.AI_PACKAGE);
export const API = `${process.env.HOST_URL}/shop/chat`;
export const PNG = "iVBORw0KGgoAAAANSUhEUgAAAAgAAAAICAIAAABLbSncAAAACXBIWXMAAAPoAAAD6AG1e1JrAAAAEklEQVR4nGP4z8CAFWEXHbQSACj/P8Fu7N9hAAAAAElFTkSuQmCC";
export const WAIT = { wait: true };
export const call = (name, cents) => ({ call: name, input: { cents } });

export function post(url, body, role = "staff", type = "application/json") {
  const headers = { "content-type": type, "x-role": role };
  return fetch(url, { method: "POST", headers, body: typeof body === "string" ? body : JSON.stringify(body) });
}

export const host = async (order, body = null) => (await post(`${process.env.HOST_URL}/test/${order}`, body)).json();
export const script = (...replies) => host("script", replies);
export const state = () => host("state");

export async function stored(id, role = "staff") {
  const messages = await (await fetch(`${API}/${id}/messages`, { headers: { "x-role": role } })).json();
  if (messages.length) await ai.validateUIMessages({ messages });
  return messages;
}

export async function until(check) {
  for (const end = Date.now() + 90_000; !(await check()); await pause(10)) {
    assert.ok(Date.now() < end, `waited in vain for ${check}`);
  }
}

export class Chat extends ai.AbstractChat {
  constructor(id, { role = "staff", messages = [] } = {}) {
    const state = {
      status: "ready",
      messages,
      pushMessage: (message) => (state.messages = [...state.messages, structuredClone(message)]),
      popMessage: () => (state.messages = state.messages.slice(0, -1)),
      replaceMessage: (at, message) => (state.messages = state.messages.with(at, structuredClone(message))),
      snapshot: (thing) => structuredClone(thing),
    };
    const wire = { posts: [], received: "" };
    const tap = async (url, options) => {
      if (options.body) wire.posts.push(JSON.parse(options.body));
      const response = await fetch(url, options);
      const keep = new TransformStream({
        transform(bytes, next) {
          wire.received += Buffer.from(bytes);
          next.enqueue(bytes);
        },
      });
      return response.body ? new Response(response.body.pipeThrough(keep), response) : response;
    };
    super({
      id,
      state,
      transport: new ai.DefaultChatTransport({ api: API, headers: { "x-role": role }, fetch: tap }),
      sendAutomaticallyWhen: (chat) =>
        ai.lastAssistantMessageIsCompleteWithApprovalResponses(chat) ||
        ai.lastAssistantMessageIsCompleteWithToolCalls(chat),
    });
    this.wire = wire;
  }

  /** What a page does when it is opened again. */
  static async load(id, role = "staff") {
    return new Chat(id, { role, messages: await stored(id, role) });
  }

  part = (state) => this.lastMessage.parts.findLast((part) => part.state === state);

  decide(approved, reason) {
    return this.addToolApprovalResponse({ id: this.part("approval-requested").approval.id, approved, reason });
  }

  answer(output) {
    return this.addToolOutput({ tool: "ask_user", toolCallId: this.part("input-available").toolCallId, output });
  }

  /** Waits until it has posted this often, and has nothing more to do. */
  async rest(posts) {
    await until(() => this.wire.posts.length >= posts && ["ready", "error"].includes(this.status));
    assert.ifError(this.error);
    assert.equal(this.wire.posts.length, posts);
    await ai.validateUIMessages({ messages: this.messages });
  }
}

/** One line for each message. */
export function outline(messages) {
  const describe = (part) => (part.providerMetadata?.letta?.discarded ? null
    : part.toolCallId ? `${part.type} ${part.state}`
    : part.type === "step-start" ? null : part.type === "text" ? part.text : part.type);
  return messages.map(({ parts }) => parts.map(describe).filter(Boolean).join(" | "));
}

export async function scenarios(all) {
  for (const [name, run] of Object.entries(all)) {
    console.log(name);
    await run(name.replaceAll(" ", "-"));
  }
  console.log("passed");
}
