// The server holds all that matters, so the page can be reloaded at any moment. It asks over HTTP,
// and learns what happened on one socket, whichever tab asked.

import { showDraft } from "./composer.js";
import { $, api, h, tell } from "./shared.js";
import { Turns } from "./turns.js";

const RETRY_MS = 1000;

/** The open conversation: `{key, turns, socket, isLoaded}`. */
let chat;
/** `null` until the server has listed them. */
let conversations = null;
/** What the search found, and the match to show once its conversation is loaded. */
let found = null;
let wanted = null;

const titleOf = (key) => conversations?.find((conversation) => conversation.key === key)?.title;

function connect(view) {
  if (view !== chat) return;
  const address = new URL(`/api/live?${new URLSearchParams({ chat: view.key })}`, location);
  address.protocol = address.protocol.replace("http", "ws");
  let problem = "The connection was lost. Reconnecting…";
  view.socket = new WebSocket(address);
  view.socket.onmessage = ({ data }) => {
    if (view !== chat) return;
    const news = JSON.parse(data);
    if (news.type === "problem") return void (problem = news.text);
    // What failed while the server was away is no longer news.
    if ($("link").textContent) tell();
    $("link").textContent = "";
    if (news.type === "list") {
      conversations = news.conversations;
      drawList();
      if (found) searchSoon();
    } else {
      view.turns.update(news);
      view.isLoaded = true;
      reveal();
    }
  };
  view.socket.onclose = () => {
    if (view !== chat) return;
    $("link").textContent = problem;
    setTimeout(() => connect(view), RETRY_MS);
  };
}

function keyInAddress() {
  if (location.hash.length < 2) history.replaceState(null, "", `#${crypto.randomUUID()}`);
  try {
    return decodeURIComponent(location.hash.slice(1));
  } catch {
    return location.hash.slice(1);
  }
}

async function open() {
  chat?.socket.close();
  const key = keyInAddress();
  chat = { key, turns: new Turns(key) };
  connect(chat);
  tell();
  showRenaming(false);
  drawList();
  await showDraft(key, (message) => chat.key === key && chat.turns.answer(message));
}

// The sidebar: conversations, or what a search found.

function drawList() {
  const all = conversations ?? [];
  const link = (key, detail, match = null) => {
    const onclick = () => {
      document.body.classList.remove("menu");
      wanted = match;
      reveal();
    };
    const id = JSON.stringify([key, match?.turn, match?.role]);
    const isWaiting = all.some((known) => known.key === key && known.waiting);
    return h("a", { id, href: `#${encodeURIComponent(key)}`, ariaCurrent: !found && key === chat.key, onclick },
      h("b", {}, titleOf(key) ?? "Untitled"),
      isWaiting && h("small", { className: "waiting" }, "Waiting for you"),
      (match || !isWaiting) && h("small", {}, detail));
  };
  const entry = ({ key, last_active }) =>
    link(key, new Date(last_active).toLocaleString([], { dateStyle: "medium", timeStyle: "short" }));
  const hit = (match) => link(match.conversation, match.snippet, match);
  const focused = $("list").contains(document.activeElement) && document.activeElement.id;
  $("list").replaceChildren(...(found ? found.matches.map(hit) : all.map(entry)));
  if (focused) $(focused)?.focus({ preventScroll: true });
  if (found?.truncated) $("list").append(h("p", {}, "There may be more."));
  else if (found && !found.matches.length) $("list").append(h("p", {}, "No matches."));

  const exists = all.some(({ key }) => key === chat.key);
  $("title").textContent = titleOf(chat.key) ?? (exists ? "Untitled" : "New conversation");
  $("rename").hidden = !exists;
  $("welcome").hidden = exists && Boolean(titleOf(chat.key));
  $("menu").classList.toggle("waits", all.some(({ key, waiting }) => waiting && key !== chat.key));
}

function reveal() {
  if (wanted?.conversation !== chat.key || !chat.isLoaded) return;
  // A match in a title has no turn.
  if (wanted.turn && !chat.turns.reveal(wanted)) tell("That message is no longer in this conversation.");
  wanted = null;
}

async function search() {
  const q = $("search").value.trim();
  const results = q ? await (await api("GET", "search", { q })).json() : null;
  if (q !== $("search").value.trim()) return;
  // A title is the start of a message, so a match in it is seldom news.
  const isNews = ({ kind, conversation }) =>
    kind !== "title" || !results.matches.some((other) => other.kind !== "title" && other.conversation === conversation);
  found = results && { ...results, matches: results.matches.filter(isNews) };
  drawList();
}

let searchTimer;
function searchSoon() {
  clearTimeout(searchTimer);
  searchTimer = setTimeout(search, 250);
}

$("search").oninput = searchSoon;
$("new").onclick = () => {
  location.hash = crypto.randomUUID();
  document.body.classList.remove("menu");
  $("text").focus();
};
$("menu").onclick = () => document.body.classList.toggle("menu");

// Renaming.

function showRenaming(isOn) {
  $("renaming").hidden = !isOn;
  $("heading").hidden = isOn;
}

$("rename").onclick = () => {
  showRenaming(true);
  $("name").value = titleOf(chat.key) ?? "";
  $("name").focus();
  $("name").select();
};
$("renaming").onreset = () => showRenaming(false);
$("renaming").onkeydown = ({ key }) => void (key === "Escape" && showRenaming(false));
$("renaming").onsubmit = async (event) => {
  event.preventDefault();
  tell();
  await api("PUT", "title", { chat: chat.key }, $("name").value);
  showRenaming(false);
};

addEventListener("hashchange", open);
open();
