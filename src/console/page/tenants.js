// The list of tenants, and one tenant's agent.

const TENANTS_PAGE = 50;

function tenantsView() {
  /** Where each page up to the one that is shown begins. */
  let [query, starts] = ["", [null]];
  const [list, footer] = [div("table"), div("row")];
  const row = ({ id, tenant }) =>
    link([h("bdi", {}, tenant ?? quiet("No tenant")), quiet(id)], { view: "agent", agent: id, tenant });
  const turn = (change) => () => (change(), refresh());
  const load = async (isLatest) => {
    let [found, next] = [[], starts.at(-1)];
    do {
      const page = await ask("tenants", { query, after: next });
      if (!isLatest()) return;
      [found, next] = [[...found, ...page.items], page.next];
      showList(list, found, row);
      footer.replaceChildren(quiet("Searching…"));
    } while (next && found.length < TENANTS_PAGE);
    footer.replaceChildren(div("row",
      starts.length > 1 && button("Previous", turn(() => starts.pop())),
      quiet(found.length ? `Page ${starts.length}` : "No agent matches."),
      next && button("Next", turn(() => starts.at(-1) === next || starts.push(next)))));
  };
  const search = searchBox("Search tenants", (text) => (([query, starts] = [text, [null]]), refresh()));
  return { elements: [h("h1", {}, "Tenants"), search, list, footer], load };
}

function tenantButtons(place) {
  const { tenant } = place;
  const typed = () => h("input", { name: "typed", placeholder: tenant, ariaLabel: "The tenant's key", autocomplete: "off" });
  return tenant != null && div("row",
    actionButton("Export tenant", place, { name: "export_tenant" }),
    askingButton("Erase tenant", place, {
      question: "Erase this tenant for good?",
      body: () => [h("p", {}, "All their agents go, of every definition, with their conversations, memory and waiting work. Type their key to confirm."), typed()],
      action: (form) => {
        // A field holds no line break, so white space doesn't count.
        const plain = (text) => text.replace(/[\s\p{C}]/gu, "");
        if (plain(form.get("typed")) !== plain(tenant)) throw new Error("that isn't the tenant's key");
        return { name: "erase_tenant" };
      },
      then: () => (location.hash = "view=tenants"),
    }));
}

function agentView({ agent, tenant }) {
  const place = { agent, tenant };
  let [query, skip] = ["", 0];
  const [list, footer] = [div("table"), div("row")];
  const row = ({ key, title, archived, last_active }) =>
    link([h("bdi", {}, title ?? key, title && quiet(` ${key}`), archived && quiet(" (archived)")), when(last_active)], { view: "conversation", ...place, conversation: key });
  const load = async (isLatest) => {
    const page = await ask("conversations", { place, query, skip });
    if (!isLatest()) return;
    showList(list, page.items, row);
    footer.replaceChildren(page.total ? pager(page, skip, (to) => ((skip = to), refresh())) : quiet("No conversation matches."));
  };
  const search = searchBox("Search titles and keys", (text) => (([query, skip] = [text, 0]), refresh()));
  return {
    elements: [
      div("row spread", h("h1", {}, crumbs(place)), tenantButtons(place)),
      h("section", {}, h("h2", {}, "Conversations"), search, list, footer),
      notesSection(place),
      recallSection(place),
    ],
    load,
  };
}

