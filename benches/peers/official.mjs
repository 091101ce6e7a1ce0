// Does a job (see job.rs) with Letta's own client. The argument is the installed package's root.

import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { pathToFileURL } from "node:url";

const clientUrl = pathToFileURL(`${process.argv[2]}/dist/app-server-client.js`);
const { createAppServerClient } = await import(clientUrl);
// The package's own `ws`, which can send the token as a header.
const WebSocket = createRequire(clientUrl)("ws");

const job = JSON.parse(readFileSync(0, "utf8"));
/** The running turn of each conversation. */
const running = new Map();

function connect() {
  const options = { url: job.url, authToken: job.token, WebSocket, requestTimeoutMs: 120_000 };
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

async function talk(client, id) {
  const started = await client.runtimeStart({ ...job.start, conversation_id: id });
  if (!started.success) throw new Error(started.error);
  for (let index = 0; index < job.turns; index++) {
    const turn = { reply: "" };
    const finished = new Promise((resolve) => (turn.finish = resolve));
    running.set(id, turn);
    const message = { ...job.payload.messages[0], client_message_id: `${job.name}-${id}-${index}` };
    const payload = { ...job.payload, messages: [message] };
    await client.submitInput({ runtime: started.runtime, payload });
    const end = await finished;
    if (end.stop_reason !== "end_turn") throw new Error(`a turn failed: ${end.error}`);
    if (turn.reply.length !== job.reply_length) {
      throw new Error(`a reply has ${turn.reply.length} bytes`);
    }
  }
}

async function measure(work) {
  const [wall, cpu] = [performance.now(), process.cpuUsage()];
  await work();
  const { user, system } = process.cpuUsage(cpu);
  return { wall_ms: performance.now() - wall, cpu_ms: (user + system) / 1000 };
}

let client, cost;
const ids = [];
if (job.conversations.existing) {
  ids.push(job.conversations.existing);
  cost = await measure(async () => talk((client = await connect()), ids[0]));
} else {
  client = await connect();
  while (ids.length < job.conversations.new) {
    const created = await client.request("conversation_create", { body: { agent_id: job.agent_id } });
    ids.push(created.conversation.id);
  }
  cost = await measure(() => Promise.all(ids.map((id) => talk(client, id))));
}
client.close();
const status = readFileSync("/proc/self/status", "utf8");
console.log(JSON.stringify({ ...cost, conversation: ids[0], status }));
