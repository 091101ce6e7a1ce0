// Does jobs (see job.rs) with Letta's own client. The argument is the installed package's root.

import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { createInterface } from "node:readline";
import { pathToFileURL } from "node:url";

const clientUrl = pathToFileURL(`${process.argv[2]}/dist/app-server-client.js`);
const { createAppServerClient } = await import(clientUrl);
// The package's own `ws`, which can send the token as a header.
const WebSocket = createRequire(clientUrl)("ws");

let remote, client;
/** The running turn of each conversation. */
const running = new Map();

function connect() {
  const options = { url: remote.url, authToken: remote.token, WebSocket, requestTimeoutMs: 120_000 };
  const client = createAppServerClient(options);
  client.onMessage((frame) => {
    const turn = running.get(frame.runtime?.conversation_id);
    if (frame.type === "stream_delta" && frame.delta.message_type === "assistant_message") {
      for (const part of frame.delta.content) turn.reply += part.text;
    } else if (frame.type === "turn_finished") {
      turn.finish(frame);
    }
  });
  return client.connect();
}

async function talk(job, id) {
  const started = await client.runtimeStart({ ...remote.start, conversation_id: id });
  if (!started.success) throw new Error(started.error);
  for (let index = 0; index < job.turns; index++) {
    const turn = { reply: "" };
    const finished = new Promise((resolve) => (turn.finish = resolve));
    running.set(id, turn);
    const content = [{ type: "text", text: job.prompt }];
    const messages = [{ role: "user", content, [remote.id_field]: `${job.name}-${id}-${index}` }];
    const payload = { ...remote.payload, messages };
    const taken = await client.submitInput({ runtime: started.runtime, payload });
    if (!taken.accepted) throw new Error(taken.error);
    const end = await finished;
    if (end.stop_reason !== "end_turn") throw new Error(`a turn failed: ${end.error}`);
    if (turn.reply.length !== job.reply_length) {
      throw new Error(`a reply has ${turn.reply.length} bytes`);
    }
  }
  running.delete(id);
}

async function measure(work) {
  const [wall, cpu] = [performance.now(), process.cpuUsage()];
  await work();
  const { user, system } = process.cpuUsage(cpu);
  return { wall_ms: performance.now() - wall, cpu_ms: (user + system) / 1000 };
}

async function run(job) {
  const ids = job.conversations.existing ? [job.conversations.existing] : [];
  while (ids.length < job.conversations.new) {
    client ??= await connect();
    const body = { agent_id: remote.agent_id };
    ids.push((await client.request("conversation_create", { body })).conversation.id);
  }
  const cost = await measure(async () => {
    client ??= await connect();
    await Promise.all(ids.map((id) => talk(job, id)));
  });
  return { ...cost, conversation: ids[0], status: readFileSync("/proc/self/status", "utf8") };
}

for await (const line of createInterface({ input: process.stdin })) {
  if (remote) console.log(JSON.stringify(await run(JSON.parse(line))));
  else remote = JSON.parse(line).remote;
}
client?.close();
