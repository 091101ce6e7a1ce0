// One conversation: its turns, and what the model was sent in each.

const CAUSES = {
  send: "Sent by the host", inbox: "From the inbox", event: "An event", schedule: "A schedule", reminder: "A reminder",
  decision: "Follows a decision", completion: "Follows a long call", task: "Another agent's task",
};

/** What `ToolCall::key` does in Rust. */
const keyOf = (call) => call.own_key ?? call.idempotency_key ?? call.id;

function drawCall(call, decision) {
  const verdict = decision && `${decision.approved ? "Approved" : "Denied"} by ${decision.by ?? (decision.approved ? "someone who gave no name" : "its expiry")}`;
  return div("call",
    div("row", h("code", {}, spelt(call.name)), call.is_repeat ? badge("not run again", "quiet") : badge(call.status)),
    code(call.arguments),
    call.output && h("pre", { className: "output" }, spelt(call.output)),
    call.error && h("p", { className: "bad" }, call.error),
    decision && h("p", { className: "decision" }, verdict, decision.reason && `: ${decision.reason}`, " ", when(decision.time)));
}

function drawMessage({ role, parts }, decisions = {}) {
  const part = ({ text, image, call }) =>
    call ? drawCall(call, decisions[keyOf(call)]) : h("p", {}, image ? quiet(`An image: ${image.media_type}, ${count(image.size, "byte")}`) : text);
  return parts.length > 0 && div(`message ${role}`, quiet(role === "user" ? "User" : "Agent"), parts.map(part));
}

function drawTokens([model, usage]) {
  const { input_tokens, cached_input_tokens, cache_write_tokens, output_tokens, steps } = usage;
  const input = input_tokens + cached_input_tokens + cache_write_tokens;
  const number = (tokens) => tokens.toLocaleString("en");
  return h("p", { className: "tokens quiet" },
    `${model}: ${number(input)} in (${number(cached_input_tokens)} cached), ${number(output_tokens)} out, ${count(steps, "request")}`);
}

function drawRequest({ time, body, is_trial }, index) {
  if (body == null) return quiet(`Request ${index + 1} was too large to keep.`);
  let isExact = false;
  const text = h("pre", { className: "request" });
  const show = () => {
    text.textContent = isExact ? body : spelt(JSON.stringify(JSON.parse(body), null, 2));
    toggle.textContent = isExact ? "Show it indented" : "Show the exact text";
  };
  const toggle = button("", () => ((isExact = !isExact), show()));
  const title = `Request ${index + 1}${is_trial ? ", a trial" : ""}, ${count(body.length, "character")} `;
  return h("details", { ontoggle: show }, h("summary", {}, title, when(time)), toggle, text);
}

function drawRequests(place, turn) {
  const list = div("list");
  const details = h("details", { className: "requests" }, h("summary", {}, "What the model was sent"), list);
  details.ontoggle = async () => {
    if (!details.open) return;
    const requests = await ask("requests", { place, turn });
    const none = "Nothing is kept of this turn. A host keeps recent turns' requests with RuntimeBuilder::keep_requests.";
    list.replaceChildren(...(requests.length ? requests.map(drawRequest) : [quiet(none)]));
  };
  return details;
}

function drawTurn(place, { turn, report, problem, rewound }, requestsOf) {
  const { id, key, messages, usage } = turn;
  const status = turn.status ?? report?.status ?? "running";
  const reply = messages.find(({ role }) => role === "assistant") ?? report?.reply;
  const models = Object.entries(report?.models ?? {});
  const calls = reply?.parts.flatMap(({ call }) => (call ? keyOf(call) : [])) ?? [];
  const denial = Object.entries(report?.decisions ?? {}).find(([key, { approved }]) => !approved && !calls.includes(key))?.[1];
  const element = h("article", { className: "card turn" },
    div("row", badge(status), h("b", { className: "cause" }, key ? (CAUSES[report?.cause] ?? "A turn") : "Imported"),
      h("code", { className: "quiet" }, key), when(messages[0]?.time ?? reply?.time)),
    drawRewound(rewound),
    denial && h("p", { className: "decision" }, denial.by ? `Denied by ${denial.by}` : "The call expired", denial.reason && `: ${denial.reason}`),
    messages.filter(({ role }) => role === "user").map((message) => drawMessage(message)),
    turn.key ? reply && drawMessage(reply, report?.decisions) : messages.filter(({ role }) => role !== "user").map((message) => drawMessage(message)),
    [turn.error, problem].map((text) => text && h("p", { className: "bad" }, text)),
    (report?.retries ?? []).map((reason) => h("p", { className: "retry warning" }, `Retried: ${reason}`)),
    report?.compactions > 0 && h("p", { className: "compactions warning" }, `Compacted ${count(report.compactions, "time")}`),
    (models.length ? models : usage?.steps ? [["Tokens", usage]] : []).map(drawTokens),
    key && requestsOf(key),
    status === "running" && div("row", cancelButton(place, key)));
  element.dataset.turn = key ?? id;
  return element;
}

const drawRewound = (calls) =>
  calls.length > 0 && div("message", h("span", { className: "warning" }, "These ran in turns that were rewound"), calls.map((call) => drawCall(call)));

function conversationView({ agent, tenant, conversation, turn }) {
  const place = { agent, tenant, conversation };
  let [skip, around] = [0, turn];
  const [paging, list, rest] = [div("row"), div("list"), div("list")];
  // A running turn is drawn again and again, and its requests stay open meanwhile.
  const requests = new Map();
  const requestsOf = (key) => requests.get(key) ?? requests.set(key, drawRequests(place, key)).get(key);
  const load = async (isLatest) => {
    const page = await ask("turns", { place, skip, around });
    if (!isLatest()) return;
    skip = page.skip;
    const rewound = (isThere) => page.rewound.filter(([before]) => isThere(before)).map(([, call]) => call);
    showList(list, page.items.map((item) => ({ ...item, rewound: rewound((before) => before === item.place) })), (item) => drawTurn(place, item, requestsOf));
    showList(rest, [rewound((before) => before >= page.total && !skip)], (calls) => drawRewound(calls) || div(""));
    showList(paging, [[page.total, skip]], () =>
      h("span", {}, page.total ? pager(page, skip, (to) => ((skip = to), refresh()), ["Newer", "Older"]) : quiet("No turn has been sent yet.")));
    const wanted = [...list.children].find(({ dataset }) => dataset.turn === around);
    wanted?.classList.add("wanted");
    wanted?.scrollIntoView({ block: "start" });
    around = null;
  };
  return { elements: [h("h1", {}, crumbs(place)), paging, list, rest, notesSection(place)], load, isLive: true };
}

