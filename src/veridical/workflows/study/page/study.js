"use strict";

const $ = (id) => document.getElementById(id);
const PAIRS_BY_ID = new Map(STUDY.pairs.map((pair) => [pair.id, pair]));
const STORAGE_KEY = `veridical-study-${STUDY.id}`;
const KEY_BINDINGS = { a: "a", arrowleft: "a", b: "b", arrowright: "b" };
const FIXATION_MS = 900;

let session = loadSession(); // Its field names are persisted in participants' browsers.
let resolveChoice = null; // Accepts "a", "b", or null to pause. Set only while awaiting a response.

function loadSession() {
  try {
    return JSON.parse(localStorage.getItem(STORAGE_KEY));
  } catch {
    return null;
  }
}

function storeSession() {
  try {
    localStorage.setItem(STORAGE_KEY, JSON.stringify(session));
  } catch {
    // Storage is disabled. The session remains in memory until the page is closed.
  }
}

function showScreen(screenId) {
  for (const id of ["welcome", "trial", "break"]) $(id).hidden = id !== screenId;
  $("credits").hidden = screenId === "trial" || !STUDY.credits.length;
}

function serializeResponses() {
  const { id, mode, plan, answers } = session;
  return JSON.stringify({ format: 1, study: STUDY.id, session: id, mode, planned: plan.length, answers });
}

function showBreak(heading, message) {
  const isComplete = session.answers.length === session.plan.length;
  $("heading").textContent = heading ?? (isComplete ? "Thank you" : "Paused");
  $("message").textContent =
    message ??
    (isComplete
      ? "That was the last one. Please save your answers, and send the file to whoever invited you."
      : `You have answered ${session.answers.length} of ${session.plan.length}.`);
  $("resume").hidden = isComplete;
  $("save").hidden = $("copy").hidden = !session.answers.length;
  $("save").className = isComplete ? "primary" : "";
  $("responses-json").value = serializeResponses();
  showScreen("break");
  $(isComplete ? "save" : "resume").focus();
}

const waitForFrame = () => new Promise(requestAnimationFrame);

function drawNoise() {
  const noise = new ImageData($("noise").width, $("noise").height);
  for (let offset = 0; offset < noise.data.length; offset += 4) {
    noise.data.fill(255 * Math.random(), offset, offset + 3)[offset + 3] = 255;
  }
  $("noise").getContext("2d").putImageData(noise, 0, 0);
}

// Show the image for the number of frames nearest to STUDY.flash_ms. Return the measured duration in ms.
async function flashImage(onShown) {
  const frameIntervals = [];
  const fixationTime = await waitForFrame();
  let onsetTime = fixationTime;
  while (onsetTime - fixationTime < FIXATION_MS) {
    const frameTime = await waitForFrame();
    frameIntervals.push(frameTime - onsetTime);
    onsetTime = frameTime;
  }
  const medianFrameMs = frameIntervals.sort((a, b) => a - b)[frameIntervals.length >> 1];
  $("stage").dataset.phase = "image";
  onShown();
  let now = onsetTime;
  while (now - onsetTime < STUDY.flash_ms - medianFrameMs / 2) now = await waitForFrame();
  $("stage").dataset.phase = "noise";
  return now - onsetTime;
}

function setControlsEnabled(isEnabled) {
  for (const id of ["choose-a", "choose-b", "pause"]) $(id).disabled = !isEnabled;
}

// Return the response's fields, or null if the participant pauses.
async function runTrial(pair, { exposure, transform }, onShown = () => {}) {
  const { image, points } = pair.views[transform];
  const isFlash = exposure === "flash";
  $("stage").dataset.phase = "blank";
  $("cue").textContent = isFlash ? "Get ready: this one will flash." : "";
  $("image").src = image;
  await $("image").decode();
  $("stage").style.setProperty("--aspect", pair.aspect);
  drawNoise();
  // A is always the point on the left of the screen.
  const pointIndices = transform === "rotated" ? { a: 1, b: 0 } : { a: 0, b: 1 };
  for (const [letter, index] of Object.entries(pointIndices)) {
    const [x, y] = points[index];
    Object.assign($(`point-${letter}`).style, { left: `${100 * x}%`, top: `${100 * y}%` });
    $(`point-${letter}`).classList.toggle("label-below", y < 0.12);
  }
  $("stage").dataset.phase = isFlash ? "points" : "image";
  if (!isFlash) onShown();
  const flashMs = isFlash ? await flashImage(onShown) : null;
  $("cue").textContent = isFlash ? "Which was closer?" : "Take your time.";
  const onsetTime = performance.now() - (flashMs ?? 0);
  setControlsEnabled(true);
  const letter = await new Promise((resolve) => (resolveChoice = resolve));
  resolveChoice = null;
  setControlsEnabled(false);
  if (!letter) return null;
  return {
    choice: ["left", "right"][pointIndices[letter]],
    response_ms: Math.round(performance.now() - onsetTime),
    shown_ms: isFlash ? Math.round(10 * flashMs) / 10 : null,
  };
}

function showProgress(prefix, index, trialCount) {
  $("trial-number").textContent = `${prefix}${index + 1} of ${trialCount}`;
  Object.assign($("progress"), { max: trialCount, value: index });
}

async function runPractice() {
  for (const [index, pair] of STUDY.practice.entries()) {
    showProgress("Practice ", index, STUDY.practice.length);
    if (!(await runTrial(pair, { exposure: index ? "flash" : "unlimited", transform: "original" }))) return showBreak();
  }
  session.practised = true;
  storeSession();
  showBreak("That was the practice", `The ${session.plan.length} real pairs follow. You will not be told if you are right.`);
}

async function runRemainingTrials() {
  while (session.answers.length < session.plan.length) {
    const index = session.answers.length;
    const [trial, nextTrial] = session.plan.slice(index);
    const interrupted = session.shown === index;
    if (nextTrial) new Image().src = PAIRS_BY_ID.get(nextTrial.pair).views[nextTrial.transform].image; // Preload.
    showProgress("", index, session.plan.length);
    const response = await runTrial(PAIRS_BY_ID.get(trial.pair), trial, () => {
      session.shown = index;
      storeSession();
    });
    if (!response) break;
    session.answers.push({ ...trial, ...response, interrupted });
    session.saved = false;
    storeSession();
  }
  showBreak();
}

function resumeSession() {
  showScreen("trial");
  setControlsEnabled(false);
  (session.practised ? runRemainingTrials() : runPractice()).catch(() =>
    showBreak("An image did not load", "Your answers are kept. Check your connection, and go on."),
  );
}

for (const [mode, label] of [["study", "Take part"], ["game", "Play a short game"]]) {
  $(`start-${mode}`).textContent = `${label} (${STUDY.lengths[mode]} pairs)`;
  $(`start-${mode}`).onclick = () => {
    const id = crypto.getRandomValues(new BigUint64Array(1))[0].toString(16);
    session = { id, mode, plan: planTrials(STUDY, STUDY.lengths[mode]), answers: [], practised: mode === "game" };
    storeSession();
    resumeSession();
  };
}
$("resume").onclick = resumeSession;
$("pause").onclick = () => resolveChoice?.(null);
$("choose-a").onclick = () => resolveChoice?.("a");
$("choose-b").onclick = () => resolveChoice?.("b");
document.onkeydown = (event) => {
  const letter = KEY_BINDINGS[event.key.toLowerCase()];
  if (letter && !(event.repeat || event.ctrlKey || event.metaKey || event.altKey)) resolveChoice?.(letter);
};
$("save").onclick = () => {
  const href = URL.createObjectURL(new Blob([serializeResponses()], { type: "application/json" }));
  Object.assign(document.createElement("a"), { href, download: `answers-${session.id}.json` }).click();
  session.saved = true;
  storeSession();
};
$("reset").onclick = () => {
  if (session.answers.length && !session.saved && !confirm("Your answers are not saved. Erase them?")) return;
  session = null;
  storeSession();
  showScreen("welcome");
};
$("credit-list").append(...STUDY.credits.map((textContent) => Object.assign(document.createElement("li"), { textContent })));

if (session) showBreak();
else showScreen("welcome");
