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
  await showDraft(key, onSent);
}

/** A conversation is named after its first message. */
async function onSent(key, text) {
  $("scroller").scrollTop = 0;
  const title = [...text.trim()].slice(0, 60).join("") || "An image";
  if (conversations && !titleOf(key)) await api("PUT", "title", { chat: key }, title);
}

// The sidebar: conversations, or what a search found.

function drawList() {
  const link = (key, title, detail, match = null) => {
    const onclick = () => {
      document.body.classList.remove("menu");
      wanted = match;
      reveal();
    };
    return h("a", { href: `#${encodeURIComponent(key)}`, ariaCurrent: !found && key === chat.key, onclick },
      h("b", {}, title ?? "Untitled"), detail);
  };
  const entry = ({ key, title, last_active, waiting }) =>
    link(key, title, waiting
      ? h("small", { className: "waiting" }, "Waiting for you")
      : h("small", {}, new Date(last_active).toLocaleString([], { dateStyle: "medium", timeStyle: "short" })));
  const hit = (match) => link(match.conversation, match.title, h("small", {}, match.snippet), match);
  const all = conversations ?? [];
  $("list").replaceChildren(...(found ? found.matches.map(hit) : all.map(entry)));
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
  if (!chat.turns.reveal(wanted)) tell("That message is no longer in this conversation.");
  wanted = null;
}

async function search() {
  const q = $("search").value.trim();
  const results = q ? await (await api("GET", "search", { q })).json() : null;
  if (q !== $("search").value.trim()) return;
  found = results;
  drawList();
}

let searchTimer;
$("search").oninput = () => {
  clearTimeout(searchTimer);
  searchTimer = setTimeout(search, 250);
};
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
