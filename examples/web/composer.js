// The composer. A draft keeps its id until it is changed, so sending it again is the same turn.

import { $, Problem, api, keep, kept, post, removable, tell } from "./shared.js";

const MAX_IMAGE_BYTES = 5 * 1024 * 1024;
const MAX_IMAGES = 4;
const EMPTY = { text: "", images: [], uploading: 0, sending: false };

/** Each conversation's draft, and the one that is shown. */
const drafts = new Map();
let shown;

class Draft {
  /** `answer` gets a message first, and returns a promise if it takes that as the answer to a question. */
  constructor(chat, answer) {
    Object.assign(this, { chat, answer });
    this.left = kept(`draft:${chat}`) ?? {};
    this.state = { ...EMPTY, ...this.left, uploading: 0, sending: false };
  }

  set(changes) {
    this.state = { ...this.state, id: crypto.randomUUID(), ...changes };
    keep(`draft:${this.chat}`, this.state);
    if (this !== shown) return;
    const { text, images, uploading, sending } = this.state;
    if ($("text").value !== text) $("text").value = text;
    $("text").readOnly = $("attach").disabled = sending;
    $("send").disabled = sending || uploading > 0;
    fit();
    if (!changes.images) return;
    const remove = (index) => this.state.sending || this.set({ images: images.toSpliced(index, 1) });
    $("attached").replaceChildren(...removable(images, remove));
  }

  async send() {
    const { id, text, images, uploading, sending } = this.state;
    if (sending || uploading || !(text.trim() || images.length)) return;
    tell();
    const answering = this.answer({ text, images });
    this.set({ id, sending: true, isAnswer: Boolean(answering) });
    try {
      await (answering || post(this.chat, { id, text, images }));
    } catch (error) {
      this.set({ id, sending: false });
      throw error;
    }
    this.set(EMPTY);
    $("scroller").scrollTop = 0;
  }

  async attach(files) {
    if (this.state.sending || !files.length) return;
    tell();
    this.set({ uploading: this.state.uploading + 1 });
    try {
      for (const file of files) {
        if (this.state.images.length >= MAX_IMAGES) throw new Problem(`A message can have ${MAX_IMAGES} images.`);
        if (file.size > MAX_IMAGE_BYTES) throw new Problem("That image is too large. Please choose one under 5 MB.");
        const sha256 = await (await api("POST", "images", {}, file)).text();
        this.set({ images: [...this.state.images, sha256] });
      }
    } finally {
      this.set({ uploading: this.state.uploading - 1 });
    }
  }
}

export async function showDraft(chat, answer) {
  if (!drafts.has(chat)) drafts.set(chat, new Draft(chat, answer));
  shown = drafts.get(chat);
  const { left } = shown;
  shown.left = {};
  shown.set(shown.state);
  // The page was reloaded before the server had answered.
  if (left.uploading) tell("An image was still being attached. Please attach it again.");
  // An answer has no id by which a repeat is known, so it stays in the box.
  if (left.sending && !left.isAnswer) await shown.send();
}

/** Grows with its text, up to the style sheet's limit. */
function fit() {
  $("text").style.height = "auto";
  $("text").style.height = `${$("text").scrollHeight}px`;
}

addEventListener("resize", fit);
$("attach").onclick = () => $("files").click();
$("files").onchange = () => {
  const files = [...$("files").files];
  $("files").value = "";
  return shown.attach(files);
};
$("text").onpaste = ({ clipboardData }) => shown.attach([...clipboardData.files]);
$("text").oninput = () => shown.set({ text: $("text").value });
$("text").onkeydown = (event) => {
  // A phone's keyboard has no Shift+Enter, so there Enter makes a new line.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  $("composer").requestSubmit();
};
$("composer").onsubmit = (event) => {
  event.preventDefault();
  return shown.send();
};
for (const [index, suggestion] of $("welcome").querySelectorAll("button").entries()) {
  // It is a message of its own, and leaves the draft alone.
  suggestion.onclick = () => {
    tell();
    return post(shown.chat, { id: `suggestion-${index}`, text: suggestion.textContent, images: [] });
  };
}
