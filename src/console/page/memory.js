// Notes, their versions, and what a search finds.

function notesSection(place) {
  const list = div("table");
  const row = ({ path, chars }) =>
    link([h("bdi", {}, path), quiet(chars == null ? "deleted" : count(chars, "character"))], { view: "note", ...place, path });
  // It loads by itself, since Letta may be asked for others' commits, and that must hold up nothing else.
  ask("notes", { place }).then(({ files, deleted }) => {
    const all = [...files, ...deleted.map((path) => ({ path }))];
    list.replaceChildren(...(all.length ? all.map(row) : [quiet("There are none.")]));
  }, (error) => list.replaceChildren(h("p", { className: "bad" }, sentence(error))));
  return h("section", {}, h("h2", {}, place.conversation ? "Notes that it can write" : "Notes"), list);
}

function drawAuthor({ agent, tenant }, { type, conversation, turn, turns }) {
  const source = (turn) => link(h("bdi", {}, turn), { view: "conversation", agent, tenant, conversation, turn });
  const words = { host: "The host", forgotten: "A conversation that was forgotten", letta: "Found in Letta" };
  if (type === "turn") return ["The turn ", source(turn), " in ", h("bdi", {}, conversation)];
  if (type !== "dream") return words[type];
  return ["A dream about ", h("bdi", {}, conversation), ", from ", ...turns.flatMap((turn, index) => [index > 0 && ", ", source(turn)])];
}

function drawVersion(place, { change, hunks, isNewest }) {
  const { version, time, author, message } = change;
  const line = ([sign, text]) => h({ "+": "ins", "-": "del" }[sign] ?? "span", {}, `${sign} ${spelt(text)}`);
  return h("article", { className: "card version" },
    div("row", h("b", {}, `Version ${version}`), h("span", { className: "author" }, drawAuthor(place, author)), when(time)),
    quiet(message),
    hunks.map((lines) => h("pre", { className: "diff" }, lines.map(line))),
    div("row", isNewest
      // The host's change may itself be an undoing. Restoring the version before it always works.
      ? author.type !== "host" && actionButton("Undo this change", place, { name: "undo_change", version })
      : actionButton("Restore this version", place, { name: "restore_version", version })));
}

function noteView({ agent, tenant, conversation, path }) {
  const place = { agent, tenant, conversation };
  let skip = 0;
  const [list, footer] = [div("list"), div("row")];
  const load = async (isLatest) => {
    const page = await ask("versions", { place, path, skip });
    if (!isLatest()) return;
    const isNewest = ({ change }, index) => (page.current == null ? skip + index === 0 : change.version === page.current);
    showList(list, page.items.map((item, index) => ({ ...item, isNewest: isNewest(item, index) })), (item) => drawVersion(place, item));
    footer.replaceChildren(page.total ? pager(page, skip, (to) => ((skip = to), refresh()), ["Newer", "Older"]) : quiet("There is no such note."));
  };
  return { elements: [h("h1", {}, crumbs(place), " › ", h("bdi", {}, path)), list, footer], load };
}

/** A match has its words' places in bytes of UTF-8. */
function marked({ snippet, words }) {
  const bytes = new TextEncoder().encode(snippet);
  const text = (start, end) => new TextDecoder().decode(bytes.subarray(start, end));
  const pieces = words.flatMap(({ start, end }, index) => [text(words[index - 1]?.end ?? 0, start), h("mark", {}, text(start, end))]);
  return [...pieces, text(words.at(-1)?.end ?? 0)];
}

function recallSection(place) {
  const list = div("list");
  const hit = (match) => {
    const { kind, conversation, turn, path, time } = match;
    const own = { ...place, conversation: conversation || null };
    const target = kind === "knowledge" ? path : path ? link(path, { view: "note", ...own, path }) : crumbs({ ...own, turn });
    return div("card hit", div("row", badge(kind, "quiet"), target, when(time)), h("p", {}, marked(match)));
  };
  const search = latestOnly(async (isLatest, query) => {
    const { matches } = query ? await ask("search", { place, query }) : {};
    if (isLatest()) list.replaceChildren(...(matches?.length === 0 ? [quiet("Nothing is found.")] : (matches ?? []).map(hit)));
  });
  return h("section", {}, h("h2", {}, "What a search would find"), searchBox("Ask as the model would", search), list);
}

