// Shows the view that the address names, and keeps it up to date.

const VIEWS = { tenants: tenantsView, agent: agentView, conversation: conversationView, note: noteView };

let shown;
let refreshTimer;

refresh = latestOnly(async (isLatest) => {
  clearTimeout(refreshTimer);
  let problem = "";
  try {
    await shown.load(isLatest);
  } catch (error) {
    problem = `${sentence(error)} What is shown may be out of date.`;
  }
  if (!isLatest()) return;
  $("offline").textContent = problem;
  // A hidden tab asks for nothing.
  if (shown.isLive || problem) refreshTimer = setTimeout(() => document.hidden || refresh(), REFRESH_MS);
});

function show() {
  const target = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  const isOverview = !Object.hasOwn(VIEWS, target.view);
  shown = isOverview ? overviewView() : VIEWS[target.view](target);
  $("to-overview").ariaCurrent = isOverview;
  $("to-tenants").ariaCurrent = !isOverview;
  $("view").replaceChildren(...shown.elements);
  $("dialog").close();
  scrollTo(0, 0);
  return refresh();
}

operator = await ask("operator");
$("operator").textContent = operator.may_act ? operator.name : `${operator.name} (may only look)`;
$("notice").onclick = () => tell("");
addEventListener("hashchange", show);
addEventListener("visibilitychange", () => document.hidden || refresh());
show();
