// An MCP server that misbehaves on request: `node bank.mjs DIR [PACKAGES]`.
//
// It lists DIR/tools.json, notes what it does in DIR/log, and obeys the files that `has` looks for.
// With PACKAGES, it serves HTTP on loopback through the official SDK's transport.
import { spawn } from "node:child_process";
import { randomUUID } from "node:crypto";
import fs from "node:fs";
import http from "node:http";
import { createRequire } from "node:module";
import readline from "node:readline";

const [dir, packages] = process.argv.slice(2);
const has = (name) => fs.existsSync(`${dir}/${name}`);
const read = (name) => fs.readFileSync(`${dir}/${name}`, "utf8");
const log = (line) => fs.appendFileSync(`${dir}/log`, `${line}\n`);
const say = (text) => ({ result: { content: [{ type: "text", text }] } });
const unknown = { error: { code: -32601, message: "no such method" } };
const capabilities = { tools: {} };

function call({ name, arguments: args, _meta }) {
  if (name === "pay") {
    // The log comes last, since a test may kill the bank as soon as it sees the line.
    console.error(`paying ${args.cents}`);
    log(`pay ${args.cents} ${_meta?.["letta-agent/idempotency-key"]}`);
    return has("hold") ? null : say(`paid ${args.cents}`);
  }
  if (name === "find") return say(read("log").includes(args.key) ? "paid" : "unpaid");
  if (name === "long") return say("x".repeat(args.length));
  return name === "reply" ? args : say(`ran ${name}`);
}

function answer({ method, params }) {
  switch (method) {
    case "initialize": {
      const serverInfo = { name: "bank", version: "1" };
      return has("modern") ? unknown : { result: { protocolVersion: "2025-11-25", capabilities, serverInfo } };
    }
    case "server/discover": {
      const cache = { ttlMs: 0, cacheScope: "private" };
      return { result: { resultType: "complete", supportedVersions: ["2026-07-28"], capabilities, ...cache } };
    }
    case "tools/list": {
      if (has("mute")) return log("ignored a list");
      // Twice, since a client tries again on a new connection.
      if (has("balk") && read("log").split("balked").length <= 2) {
        log("balked");
        return { error: { code: -32603, message: "not now" } };
      }
      const [tools, from] = [JSON.parse(read("tools.json")), Number(params?.cursor ?? 0)];
      const nextCursor = from + 2 < tools.length ? String(from + 2) : undefined;
      return { result: { tools: tools.slice(from, from + 2), nextCursor, _meta: { page: from } } };
    }
    case "tools/call":
      return call(params);
    case "notifications/cancelled":
      return log("cancelled");
    default:
      return unknown;
  }
}

function receive(message, send) {
  const reply = answer(message);
  if (reply && message.id !== undefined) send({ jsonrpc: "2.0", id: message.id, ...reply });
}

function serveStdio() {
  // The worst of children: it has a child that holds its output open, and only SIGKILL ends it.
  log(`helper ${spawn("sleep", ["600"], { stdio: "inherit" }).pid}`);
  process.on("SIGTERM", () => {});
  process.stdout.on("error", () => {});
  console.log("Bank is ready");
  const send = (message) => console.log(JSON.stringify(message));
  readline.createInterface({ input: process.stdin }).on("line", (line) => receive(JSON.parse(line), send));
  log(`start ${process.pid}`);
}

function serveHttp() {
  const sdk = (path) => createRequire(`${packages}/`)(`@modelcontextprotocol/sdk/${path}.js`);
  const { StreamableHTTPServerTransport } = sdk("server/streamableHttp");
  const { InMemoryEventStore } = sdk("examples/shared/inMemoryEventStore");
  const sessions = new Map();
  const server = http.createServer(async (request, response) => {
    const refuse = (status, headers) => response.writeHead(status, headers).end();
    const given = request.headers.authorization;
    if (given !== "Bearer the-banks-token") return response.writeHead(401).end(`${given} is wrong`);
    if (request.url === "/mcp") return refuse(307, { location: "/mcp/" });
    if (request.url !== "/mcp/") return refuse(404);
    const text = Buffer.concat(await request.toArray()).toString();
    const body = text ? JSON.parse(text) : undefined;
    if (has("expire") && body?.method === "tools/call") {
      call(body.params);
      sessions.clear();
    }
    const id = request.headers["mcp-session-id"];
    if (id && !sessions.has(id)) return refuse(404);
    const transport = sessions.get(id) ?? new StreamableHTTPServerTransport({
      sessionIdGenerator: randomUUID,
      eventStore: new InMemoryEventStore(),
      onsessioninitialized: (id) => sessions.set(id, transport),
    });
    transport.onmessage = (message) => receive(message, (reply) => transport.send(reply));
    await transport.handleRequest(request, response, body);
  });
  server.listen(has("port") ? Number(read("port")) : 0, "127.0.0.1", () => {
    fs.writeFileSync(`${dir}/port`, String(server.address().port));
    log(`start ${process.pid}`);
  });
  process.stdin.resume().on("end", () => process.exit());
}

if (has("broken")) {
  console.error(`the vault is locked, and ${process.env.BANK_KEY} doesn't open it`);
  process.exit(3);
}
packages ? serveHttp() : serveStdio();
