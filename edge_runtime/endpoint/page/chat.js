// The conversation, its form, the key, and the state of the server.

import { Answer, element } from "./answer.js";
import * as api from "./api.js";
import { Race } from "./race.js";

const RECHECK_MS = 2000;
const SILENCE_MS = 3000; // With no token for this long, ask whether the verifier is there.
const FOLLOW_PX = 80; // A reader who is this near the end is kept there.
const STATES = {
  ok: "Ready",
  starting: "Starting",
  draining: "Stopping",
  verifier_down: "The verifier is down",
  unreachable: "The server is out of reach",
};

const $ = (selector) => document.querySelector(selector);
const form = $("#composer");
const { question } = form.elements;
const log = $("main");

let chat = { messages: [], scope: api.newScope() };
let running = null; // The AbortController of the turn under way.
let state = ""; // The server's, when it was last asked.
let following = true;
let scrolledTo = 0;

async function ask(text, racing) {
  const { messages, scope } = chat; // "New chat" may replace it meanwhile.
  const asked = { role: "user", content: text };
  const body = { ...settings(), messages: [...messages, asked] };
  const race = racing ? new Race() : null;
  const answer = race?.guessing ?? new Answer();
  const turn = element("div", { className: "turn" });
  turn.append(element("p", { className: "question", dir: "auto", textContent: text }), (race ?? answer).element);
  $("#turns").append(turn);
  const { signal } = setRunning(new AbortController());
  const count = () => answer.tokens.length + (race?.plain.tokens.length ?? 0);
  const watch = watchForSilence(count);
  following = true;
  follow(race?.element);
  try {
    if (race) {
      $("#spoken").textContent = await race.run(body, signal, follow);
    } else {
      await answer.write({ ...body, user: scope }, signal, follow);
      $("#spoken").textContent = answer.text;
    }
  } catch (error) {
    if (!signal.aborted) report(error);
  }
  clearInterval(watch);
  if (answer.tokens.length) {
    messages.push(asked, answer.message()); // An answer that was cut short was still said.
  } else if (turn.isConnected) {
    turn.remove();
    setQuestion([text, question.value].filter(Boolean).join("\n"));
  }
  setRunning(null);
  follow();
}

/** Those that are filled in. The server has the defaults. */
function settings() {
  const given = [...$("#settings").querySelectorAll("input")].filter((input) => input.value !== "");
  return Object.fromEntries(given.map((input) => [input.name, input.valueAsNumber]));
}

function setRunning(controller) {
  running = controller;
  if (running) $("#error").textContent = "";
  const focused = document.activeElement;
  $("#send").hidden = $("#race").disabled = Boolean(running);
  $("#stop").hidden = !running;
  if (focused.hidden || focused.disabled) (running ? $("#stop") : $("#send")).focus();
  return running;
}

function setQuestion(text) {
  question.value = text;
  fitQuestion();
}

function fitQuestion() {
  question.style.height = "auto";
  question.style.height = `${question.scrollHeight}px`;
}

function showSettings(shown) {
  $("#settings").hidden = !shown;
  $("#configure").ariaExpanded = String(shown);
}

/** Scroll to the end, or as near as keeps the top of `lane` in view. */
function follow(lane) {
  if (!following) return;
  log.scrollTop = lane ? lane.offsetTop - log.offsetTop : log.scrollHeight;
  scrolledTo = log.scrollTop;
}

function report(error) {
  if (error.status === 401) return askForKey();
  $("#error").textContent = `Error: ${error.message}`;
  checkServer();
}

function askForKey() {
  $("#key-error").textContent = api.hasKey() ? "That key is wrong." : "";
  if (!$("dialog").open) $("dialog").showModal();
  $("#unlock").elements.key.select();
}

/** The endpoint waits long for a verifier that has gone, so the reader is told why nothing comes. */
function watchForSilence(count) {
  let seen = 0;
  return setInterval(() => {
    if (count() === seen) checkServer();
    seen = count();
  }, SILENCE_MS);
}

async function checkServer() {
  const found = await api.readiness();
  if (found === state) return;
  state = found;
  $("#status").textContent = STATES[state] ?? state;
  $("#status").className = state === "ok" ? "good" : "bad";
  await connect();
}

/** Learn the model's name, which also tries the key. */
async function connect() {
  try {
    $("#model").textContent = await api.modelName();
  } catch (error) {
    if (error.status === 401) return askForKey();
    if (state === "ok") $("#error").textContent = `Error: ${error.message}`; // Otherwise the status says why.
  }
  $("dialog").close();
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  const text = question.value;
  if (running) return;
  if (!text.trim()) return question.focus();
  setQuestion("");
  ask(text, event.submitter === $("#race"));
});
form.addEventListener("invalid", () => showSettings(true), { capture: true });
form.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || !event.target.name) return;
  event.preventDefault();
  if (!running) form.requestSubmit(event.ctrlKey || event.metaKey ? $("#race") : $("#send"));
});
question.addEventListener("input", fitQuestion);
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") running?.abort();
});
$("#stop").addEventListener("click", () => running?.abort());
$("#configure").addEventListener("click", () => showSettings($("#settings").hidden));
$("#clear").addEventListener("click", () => {
  running?.abort();
  chat = { messages: [], scope: api.newScope() };
  $("#turns").replaceChildren();
  $("#error").textContent = $("#spoken").textContent = "";
  question.focus();
});
for (const example of $("#examples").children) {
  example.addEventListener("click", () => {
    setQuestion(example.value);
    question.focus();
  });
}
$("#unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  api.setKey(event.target.elements.key.value.trim());
  connect();
});

// Scrolling up leaves the end. Distance alone cannot tell, as the text may grow before a scroll is reported.
log.addEventListener("scroll", () => {
  const below = log.scrollHeight - log.scrollTop - log.clientHeight;
  following = log.scrollTop < scrolledTo ? below < 2 : following || below < FOLLOW_PX;
  scrolledTo = log.scrollTop;
});

while (true) {
  if (state !== "ok") await checkServer();
  await new Promise((resolve) => setTimeout(resolve, RECHECK_MS));
}
