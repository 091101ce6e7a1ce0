// The overview: what is up, and the work that is open.

/** Each of the server's groups with its title. */
const SECTIONS = {
  prompts: "Open prompts",
  parked: "Parked calls",
  running: "Running and waiting",
  failed: "Failed last turns",
  undelivered: "Undelivered",
  queued: "Queued",
  held: "Held, and dreams",
  later: "Due later",
};
const REASONS = {
  queued: "It waits for its turn, or for a host that serves its agent.",
  parked: "It is decided, or shares another call's decision. Its follow-up has yet to run.",
  started: "It waits for a long tool's result.",
  held: "It was imported, and waits for the host to release it.",
};

function drawHealth([kind, name, { Err }]) {
  return div("card service", div("row", quiet(kind), badge(Err ? "down" : "up")), h("b", {}, name),
    Err && h("p", { className: "bad" }, Err.message));
}

const drawAsked = ({ tool, summary, arguments: given, warning }) => [
  h("p", {}, h("b", {}, summary ?? `Run ${tool}?`)),
  h("pre", {}, spelt(`${tool} ${JSON.stringify(given, null, 2)}`)),
  warning && h("p", { className: "warning" }, warning),
];

function decisionButtons(work, name, asked) {
  const reason = () => h("input", { name: "reason", placeholder: "Reason (optional)", ariaLabel: "Reason", maxLength: 2000 });
  return [true, false].map((approved) => askingButton(approved ? "Approve" : "Deny", work, {
    question: approved ? "Let this call run?" : "Deny this call?",
    body: () => [...drawAsked(asked), reason()],
    action: (form) => ({ name, id: asked.id, approved, reason: form.get("reason") }),
    tone: approved ? "primary" : "danger",
  }));
}

function answerButton(work) {
  const { id, text, options, multi_select, free_text } = work.prompt;
  const option = ({ id, label }) => h("label", {}, h("input", { type: multi_select ? "checkbox" : "radio", name: "option", value: id }), label);
  return askingButton("Answer", work, {
    question: "Answer in the user's place?",
    body: () => [h("p", {}, text), ...options.map(option), free_text && h("input", { name: "text", placeholder: "Your own answer", ariaLabel: "Your own answer" })],
    action: (form) => ({ name: "answer_prompt", id, answer: { options: form.getAll("option"), text: form.get("text") || null } }),
    tone: "primary",
  });
}

const cancelButton = (place, id) => askingButton("Cancel turn", place, {
  question: "Cancel this turn?",
  body: () => h("p", {}, "It gets no further reply. A call that is running may still have its effect."),
  action: () => ({ name: "cancel_turn", id }),
});

function workButtons(work) {
  const { kind, id, consumer, approval, prompt } = work;
  return [
    approval && decisionButtons(work, "decide_call", approval),
    prompt && (prompt.kind === "approval" ? decisionButtons(work, "decide_prompt", prompt) : answerButton(work)),
    ["queued", "running", "waiting"].includes(kind) && cancelButton(work, id),
    kind === "undelivered" && [
      actionButton("Retry now", work, { name: "retry_delivery", id, consumer }),
      askingButton("Drop", work, {
        question: "Drop this delivery?",
        body: () => h("p", {}, `${consumer} will never get this outcome. The conversation's next one can then go.`),
        action: () => ({ name: "drop_delivery", id, consumer }),
      }),
    ],
  ].flat();
}

function drawWork(work) {
  const { kind, approval, prompt, error, failures, consumer, due, since, time } = work;
  const asked = approval ?? (prompt?.kind === "approval" && prompt);
  const facts = [
    consumer && `For ${consumer}`,
    failures > 0 && h("span", {}, `${count(failures, "failure")}, the first `, when(since)),
    due && kind !== "queued" && h("span", {}, failures ? "Next try " : kind === "parked" ? "Expires " : "Due ", when(due)),
    kind === "scheduled" && work.id,
  ].filter(Boolean);
  return h("article", { className: "card work" },
    div("row", badge(prompt ? "asks" : kind), crumbs(work), when(time)),
    asked ? drawAsked(asked) : prompt && h("p", {}, h("b", {}, prompt.text)),
    error ? h("p", { className: "bad" }, error) : !approval && REASONS[kind] && quiet(REASONS[kind]),
    facts.length > 0 && div("row quiet", facts.map((fact) => h("span", {}, fact))),
    div("row", workButtons(work)));
}

function workSection(title) {
  /** Where each page after the first begins, up to the one that is shown. */
  const starts = [];
  const [number, problem, list, footer] = [quiet(), h("p", { className: "bad" }), div("list"), div("row")];
  const element = h("section", { hidden: true }, h("h2", {}, title, " ", number), problem, list, footer);
  const show = ({ items, next, error }) => {
    showList(list, items, drawWork);
    number.textContent = `${starts.length ? `page ${starts.length + 1}, ` : ""}${items.length}${next ? "+" : ""}`;
    problem.textContent = error ?? "";
    const steps = [starts.length > 0 && ["Previous"], next && ["Next", next]].filter(Boolean);
    showList(footer, steps, ([label, start]) => button(label, () => {
      if (!start) starts.pop();
      else if (starts.at(-1) !== start) starts.push(start);
      refresh();
    }));
    element.hidden = !items.length && !error && !steps.length;
  };
  return { element, starts, show };
}

function overviewView() {
  const [state, services, idle] = [h("h1", {}), div("services"), h("p", { className: "quiet", hidden: true }, "No work is open.")];
  const sections = Object.entries(SECTIONS).map(([name, title]) => [name, workSection(title)]);
  const load = async (isLatest) => {
    const after = Object.fromEntries(sections.map(([name, { starts }]) => [name, starts.at(-1)]));
    const { health, groups } = await ask("overview", { after });
    if (!isLatest()) return;
    state.replaceChildren(badge(health.can_serve ? "up" : "down"), health.can_serve ? " This replica can serve" : " This replica can't serve");
    const named = (kind, all) => Object.entries(all).map(([name, status]) => [kind, name, status]);
    showList(services, [["Store", "State", health.store], ...named("Letta server", health.servers), ...named("Provider", health.providers)], drawHealth);
    sections.forEach(([name, { show }]) => show(groups[name]));
    idle.hidden = sections.some(([, { element }]) => !element.hidden);
  };
  return { elements: [state, services, idle, ...sections.map(([, { element }]) => element)], load, isLive: true };
}

