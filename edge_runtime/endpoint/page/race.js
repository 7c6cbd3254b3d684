// One answer written twice with one seed: by `auto`, and by plain streaming.
//
// To be fair to both:
// - They run in turn. At once they would share passes, and each would wait for the other's rows.
// - Each has a new scope, so each reads the whole prompt, and no earlier answer is there to be copied.
// - A request of one token goes before them, so that neither pays for opening a connection.
// - Unless the user gives a seed, neither is `repeatable`. On the ONNX backend that slows plain streaming by a tenth.

import { Answer, fromTemplate } from "./answer.js";
import { chunks, newScope } from "./api.js";

const MAX_TOKENS = 256; // Unless the settings have a limit.
const CHART_SIZE = 1000;
const TIE = 1.05; // A ratio within this of 1 says little after one run.

export class Race {
  element = fromTemplate("race-template");
  guessing = new Answer();
  plain = new Answer();

  constructor() {
    this.guessing.makeLane("guessing", "With guesses");
    this.plain.makeLane("plain", "Plain streaming");
    this.element.append(this.guessing.element, this.plain.element);
  }

  /** Return the outcome, in words. `onTick` is given the lane that is being written. */
  async run(settings, signal, onTick) {
    const seed = crypto.getRandomValues(new Uint32Array(1))[0];
    const body = { max_tokens: MAX_TOKENS, seed, ...settings, repeatable: "seed" in settings };
    const entry = (scheme) => ({ ...body, scheme, user: newScope() });
    const tick = ({ seconds, element }) => {
      for (const answer of [this.guessing, this.plain]) answer.showAt(seconds);
      this.#draw();
      onTick(element);
    };
    const seeded = `Seed ${body.seed}${body.repeatable ? ", made repeatable, which can slow both runs" : ""}.`;
    this.#part(".method").textContent = `${seeded} One run each, in turn, with nothing cached or remembered.`;
    try {
      this.#show("First, with guesses", "Plain streaming waits, so that it has the model to itself.");
      const greeting = { ...entry("auto"), messages: [{ role: "user", content: "Hi" }], max_tokens: 1 };
      for await (const _ of chunks(greeting, signal));
      await this.guessing.write(entry("auto"), signal, () => tick(this.guessing));
      this.#show("Now plain streaming", "The first answer is replayed beside it, at the pace at which it came.");
      await this.plain.write(entry("cloud"), signal, () => tick(this.plain));
      return this.#show(...this.#outcome());
    } catch (error) {
      this.#show("No result", signal.aborted ? "The race was stopped." : "The race did not finish.");
      throw error;
    } finally {
      this.guessing.showAt(Infinity);
    }
  }

  #part(selector) {
    return this.element.querySelector(selector);
  }

  #show(verdict, finding) {
    this.#part(".verdict").textContent = verdict;
    this.#part(".finding").textContent = finding;
    return `${verdict}. ${finding}`;
  }

  #outcome() {
    const { guessing, plain } = this;
    if ([guessing, plain].some(({ stats }) => stats.reconnects || stats.local_from !== null)) {
      return ["No result", "The link to the verifier failed on the way, so the times cannot be compared."];
    }
    const same = guessing.text === plain.text && guessing.reasoning === plain.reasoning;
    const ratio = same ? plain.seconds / guessing.seconds : guessing.stats.tokens_per_s / plain.stats.tokens_per_s;
    const verdict =
      ratio > TIE ? `${ratio.toFixed(2)}× as fast` : ratio < 1 / TIE ? `Slower: ${ratio.toFixed(2)}×` : "About as fast";
    if (same) return [verdict, `The same text, in ${guessing.stats.passes} passes against ${plain.stats.passes}.`];
    const cause = `rounding in ${plain.stats.precision} can tip a near-tie`;
    return [verdict, `That compares tokens a second, since the texts differ: ${cause}. Both are the model's own.`];
  }

  #draw() {
    const answers = { guessing: this.guessing, plain: this.plain };
    const width = Math.max(this.guessing.seconds, this.plain.seconds, 1e-3);
    const height = Math.max(this.guessing.tokens.length, this.plain.tokens.length, 1);
    for (const [name, { tokens }] of Object.entries(answers)) {
      const points = tokens.map(({ at }, index) => [at / width, 1 - (index + 1) / height]);
      const scaled = [[0, 1], ...points].flat().map((share) => Math.round(CHART_SIZE * share));
      this.#part(`polyline.${name}`).setAttribute("points", scaled.join(" "));
    }
    this.#part("figcaption").textContent = `Tokens over time: up to ${height}, over ${width.toFixed(1)} s`;
  }
}
