// One answer: its tokens, marked by who guessed them, and its figures. The model's text only ever becomes text nodes.

import { chunks } from "./api.js";
import SOURCE_LABELS from "./labels.js";

const TICK_MS = 100;
const UNGUESSED = "target";
const LOCAL = "local";
const LABELS = new Map([...SOURCE_LABELS, [UNGUESSED, "not guessed"], [LOCAL, "the draft alone, unchecked"]]);

export const fromTemplate = (id) => document.getElementById(id).content.firstElementChild.cloneNode(true);

export const element = (tag, properties) => Object.assign(document.createElement(tag), properties);

export class Answer {
  element = fromTemplate("answer-template");
  tokens = []; // Each has its `source`, its `span`, and `at`: seconds since the request was sent.
  text = "";
  reasoning = "";
  seconds = 0;
  stats = null; // Once it is complete.
  #legend = new Map(); // By source: its `count` and its `button`.
  #picked = null; // The source whose tokens are shown alone.

  /** In a race it has a title, and its text scrolls by itself. */
  makeLane(className, title) {
    this.element.classList.add(className);
    this.element.ariaLabel = this.#part("h3").textContent = title;
    this.#part(".text").tabIndex = 0;
  }

  /** Ask for the answer and show it as it comes. `onTick` is called whenever the figures have been redrawn. */
  async write(body, signal, onTick) {
    const began = performance.now();
    const elapsed = () => (performance.now() - began) / 1000;
    const tick = () => {
      if (!this.stats) this.seconds = elapsed();
      this.#showFigures();
      onTick();
    };
    const timer = setInterval(tick, TICK_MS); // Drawing at every token would take CPU time from a local model.
    this.element.ariaBusy = "true";
    try {
      for await (const chunk of chunks(body, signal)) this.#take(chunk, elapsed());
    } catch (error) {
      this.#part(".note").textContent = signal.aborted ? "Stopped." : "Cut short by an error.";
      throw error;
    } finally {
      clearInterval(timer);
      this.element.ariaBusy = "false";
      tick();
    }
  }

  /** Scroll to the last token that had come after so many seconds, and fade those after it. */
  showAt(seconds) {
    for (const { span, at } of this.tokens) span.classList.toggle("later", at > seconds);
    const last = this.tokens.findLast(({ at, span }) => at <= seconds && span.textContent)?.span;
    const text = this.#part(".text");
    text.scrollTop = (last?.offsetTop ?? 0) - 0.6 * text.clientHeight;
  }

  /** As the assistant's turn of a conversation. */
  message() {
    const reasoning = this.reasoning && { reasoning_content: this.reasoning };
    return { role: "assistant", content: this.text.trim(), ...reasoning };
  }

  #part(selector) {
    return this.element.querySelector(selector);
  }

  #take({ choices: [choice], sqs_token: token, sqs: stats }, at) {
    const { content, reasoning_content: reasoning } = choice?.delta ?? {};
    const span = element("span");
    if (reasoning) span.append(element("i", { textContent: reasoning }));
    if (content && this.reasoning && !this.text) this.#part(".text").append(element("hr"));
    if (content) span.append(content);
    this.#part(".text").append(span);
    this.reasoning += reasoning ?? "";
    this.text += content ?? "";
    if (token) this.#count(token.source ?? (token.origin === LOCAL ? LOCAL : UNGUESSED), span, at);
    if (stats) {
      this.stats = stats;
      this.seconds = at;
      const cut = choice.finish_reason === "length" && `It ended at its limit of ${stats.tokens} tokens.`;
      this.#part(".note").textContent = [cut, stats.note && `Note: ${stats.note}`].filter(Boolean).join(" ");
    }
  }

  #count(source, span, at) {
    const label = LABELS.get(source) ?? source; // A newer verifier may have sources that have no label here.
    if (!this.#legend.has(source)) {
      const button = element("button", { type: "button", ariaPressed: "false", onclick: () => this.#pick(source) });
      const sample = element("span", { textContent: label });
      sample.dataset.source = source;
      button.append(sample, " ", element("b"));
      this.#part(".legend").append(button);
      this.#legend.set(source, { count: 0, button });
    }
    this.#legend.get(source).count += 1;
    span.dataset.source = source;
    span.title = label;
    span.classList.toggle("unpicked", this.#picked !== null && source !== this.#picked);
    this.tokens.push({ source, span, at });
  }

  #pick(source) {
    const picked = (this.#picked = source === this.#picked ? null : source);
    for (const [each, { button }] of this.#legend) button.ariaPressed = String(each === picked);
    for (const token of this.tokens) token.span.classList.toggle("unpicked", picked !== null && token.source !== picked);
  }

  /** Until the stats come, they are worked out here: each pass gives one token that was not guessed. */
  #showFigures() {
    this.#part(".seconds").textContent = `${this.seconds.toFixed(1)} s`;
    if (!this.tokens.length) return;
    const count = (source) => this.#legend.get(source)?.count ?? 0;
    const first = this.tokens[0].at;
    const checked = this.tokens.length - count(LOCAL);
    const passes = this.stats?.passes ?? count(UNGUESSED);
    const rate = this.stats?.tokens_per_s ?? (this.tokens.length - 1) / Math.max(this.seconds - first, TICK_MS / 1000);
    this.#part(".rate").textContent = rate.toFixed(1);
    this.#part(".saved").textContent = `${checked - passes} of ${checked}`;
    this.#part(".first").textContent = `${first.toFixed(2)} s`;
    for (const { count, button } of this.#legend.values()) button.lastChild.textContent = count;
  }
}
