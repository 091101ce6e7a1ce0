// What a page does, through the SDK's client.

import assert from "node:assert/strict";
import { API, Chat, PNG, WAIT, call, host, outline, post, scenarios, script, state, stored, until } from "./client.js";

const { deepEqual, equal, match, ok } = assert;
const last = (chat) => outline(chat.messages).at(-1);
const lastSaid = async () => (await state()).requests.at(-1).said;

async function agrees(chat) {
  const messages = await stored(chat.id);
  deepEqual(outline(messages), outline(chat.messages));
  deepEqual(messages.map(({ id }) => id), chat.messages.map(({ id }) => id));
}

await scenarios({
  async "text reasoning tools and usage"(id) {
    const chat = new Chat(id);
    await script([{ think: "Hm." }, "Looking. ", call("look", 1), call("broken", 2)], ["Found ", "it."]);
    await chat.sendMessage({ text: "Find it" });
    await chat.rest(1);
    equal(last(chat), "reasoning | Looking.  | tool-look output-available | tool-broken output-error | Found it.");
    deepEqual(chat.part("output-available").output, { ok: 1 });
    const { status, usage } = chat.lastMessage.metadata;
    deepEqual([status, usage.inputTokens, usage.outputTokens], ["completed", 200, 14]);
    ok(chat.wire.received.endsWith("data: [DONE]\n\n"));
    deepEqual((await stored(id))[1].metadata, chat.lastMessage.metadata);
  },

  async "approvals and a question in one step"(id) {
    const chat = new Chat(id);
    const question = { call: "ask_user", input: { question: "When?", options: [{ id: "mon", label: "Monday" }] } };
    await script(["First.", call("look", 1), call("pay", 11), question, call("pay", 12)], ["Done."]);
    await chat.sendMessage({ text: "Pay twice" });
    equal(last(chat), "First. | tool-pay approval-requested");
    await chat.decide(true);
    await chat.rest(2);
    equal(chat.part("input-available").input.free_text, false);
    await chat.answer("Never");
    await until(() => chat.status === "error");
    match(chat.error.message, /takes no free text/);
    const { toolCallId } = chat.part("output-available");
    await chat.addToolOutput({ tool: "ask_user", toolCallId, output: { options: ["mon"] } });
    await chat.rest(4);
    deepEqual(chat.part("approval-requested").input, { cents: 12 });
    await chat.decide(false, "Once is enough");
    await chat.rest(5);
    deepEqual(last(chat).split(" | ").sort(), ["Done.", "First.", "tool-ask_user output-available",
      "tool-look output-available", "tool-pay output-available", "tool-pay output-denied"]);
    const { paid, requests, context } = await state();
    deepEqual([paid, context], [[11], { user: "SECRET user" }]);
    match(requests.at(-1).results.join(), /mon.*Once is enough/);
  },

  async "a reload during a reply and at an approval"(id) {
    const first = new Chat(id);
    await script(["Half,", WAIT, " and whole.", call("pay", 21)], ["Paid."]);
    first.sendMessage({ text: "Tell me" });
    await until(() => last(first) === "Half,");
    await first.stop();
    const second = await Chat.load(id);
    const resumed = second.resumeStream();
    await until(() => second.wire.received.includes("Half,"));
    await host("go");
    await resumed;
    deepEqual(outline(second.messages), ["Tell me", "Half, and whole. | tool-pay approval-requested"]);

    const third = await Chat.load(id);
    await third.decide(true);
    await third.rest(1);
    await agrees(third);
    // The other tab's answer is stale, and gets the real result.
    await second.decide(true);
    await second.rest(1);
    await agrees(second);
    await third.resumeStream();
    deepEqual([third.messages.length, (await state()).paid.filter((cents) => cents === 21)], [2, [21]]);
  },

  async "cancelling and writing past a prompt"(id) {
    const chat = new Chat(id);
    await script(["So far", WAIT], [call("pay", 31)], ["Fine."]);
    const sent = chat.sendMessage({ text: "Go on" });
    await until(() => last(chat) === "So far");
    equal((await post(`${API}/${id}/cancel`)).status, 204);
    await host("go");
    await sent;
    equal(chat.lastMessage.metadata.status, "cancelled");
    await agrees(chat);
    await chat.sendMessage({ text: "Pay" });
    await chat.sendMessage({ text: "Never mind" });
    equal(last(chat), "Fine.");
    ok(!(await state()).paid.includes(31));
  },

  async "edits and regenerations"(id) {
    const chat = new Chat(id);
    await script(...["A", "B", "C", "D", "E", "F", "G", "H"].map((text) => [text]));
    await chat.sendMessage({ text: "one" });
    await chat.sendMessage({ text: "two" });
    await chat.regenerate();
    await chat.regenerate();
    await chat.regenerate({ messageId: chat.lastMessage.id });
    deepEqual([outline(chat.messages), await lastSaid()], [["one", "A", "two", "E"], ["one", "two"]]);
    await agrees(chat);
    const messageId = chat.messages[0].id;
    await chat.sendMessage({ text: "uno", messageId });
    deepEqual([outline(chat.messages), await lastSaid()], [["uno", "F"], ["uno"]]);
    const reloaded = await Chat.load(id);
    await reloaded.sendMessage({ text: "one", messageId });
    await reloaded.sendMessage({ text: " ", messageId });
    match(reloaded.error.message, /empty/);
    deepEqual(outline(await stored(id)), ["one", "G"]);
    await reloaded.sendMessage({ text: "eins", messageId });
    await agrees(reloaded);
  },

  async "an effect outlives the edit of an earlier message"(id) {
    const chat = new Chat(id);
    await script(["Hello."], [call("look", 1), call("pay", 71)], ["Paid."], ["Morning."]);
    await chat.sendMessage({ text: "Hi" });
    await chat.sendMessage({ text: "Pay" });
    equal(chat.part("approval-requested").approval.descriptor.summary, "Pay 71 cents.");
    await chat.decide(true);
    await chat.rest(3);
    await chat.sendMessage({ text: "Good morning", messageId: chat.messages[0].id });
    await chat.rest(4);
    for (const page of [chat, await Chat.load(id)]) {
      deepEqual(outline(page.messages), ["Good morning", "tool-pay output-available | Morning."]);
      const { output, callProviderMetadata } = page.part("output-available");
      deepEqual([output, callProviderMetadata], ["paid 71", { letta: { rewound: true } }]);
    }
  },

  async "a regenerated effect asks first"(id) {
    const chat = new Chat(id);
    await script([call("note", 1)], ["Noted."], [call("note", 1)], ["Left."]);
    await chat.sendMessage({ text: "Note it" });
    await chat.regenerate();
    match(chat.part("approval-requested").approval.descriptor.warning, /repeat/);
    await chat.decide(false);
    await chat.rest(3);
    await agrees(chat);
  },

  async "images"(id) {
    const chat = new Chat(id);
    const file = { type: "file", mediaType: "image/png", url: `data:image/png;base64,${PNG}` };
    await script(["Red."], ["Still red."]);
    await chat.sendMessage({ text: "Colour?", files: [file] });
    const reloaded = await Chat.load(id);
    match(reloaded.messages[0].parts[0].url, /^data:image\/png;base64,iVBOR/);
    await reloaded.regenerate();
    equal(last(reloaded), "Still red.");
    ok((await state()).requests.every(({ all }) => all.includes("data:image/png")));
  },

  async "failures"(id) {
    const chat = new Chat(id);
    await script([{ fail: "SECRET trouble" }], ["Wrong sta", { cut: true }], ["Right."]);
    await chat.sendMessage({ text: "Try" });
    equal(chat.error.message, "Something went wrong on our side.");
    equal((await stored(id))[1].metadata.status, "failed");
    await chat.regenerate();
    deepEqual([outline(chat.messages), await lastSaid()], [["Try", "Right."], ["Try"]]);
    ok(!chat.wire.received.includes("SECRET"));
  },

  async "a restart at an approval and during a reply"(id) {
    const chat = new Chat(id);
    await script(["Paying.", call("pay", 41)], ["Half", WAIT], ["Who", WAIT, "le."]);
    await chat.sendMessage({ text: "Pay" });
    await host("restart");
    // The prompt that it answers is gone, so it is asked again.
    await chat.decide(true);
    await chat.rest(2);
    await chat.decide(true);
    await until(() => last(chat).endsWith("Half"));
    await host("restart");
    await until(() => chat.status === "error");
    match(chat.error.message, /goes on shortly/);
    const reloaded = await Chat.load(id);
    const resumed = reloaded.resumeStream();
    await until(() => reloaded.wire.received.includes("Who"));
    await host("go");
    await resumed;
    deepEqual(outline(await stored(id)), ["Pay", "Paying. | tool-pay output-available | Whole."]);
    await agrees(reloaded);
    deepEqual((await state()).paid.filter((cents) => cents === 41), [41]);
  },
});
