// Users' text enters the page through textContent and append only, so it stays text.
"use strict";

const NOTES = {
  cut: "It reached the model's length limit, and may be incomplete.",
  loop: "The model repeated itself.",
  short: "It is far shorter than your text.",
  divided: "A long sentence was translated in pieces.",
  inserted: "A placeholder, number or term was put back: check its place.",
  reordered: "Placeholders were put back in their order: check the sense.",
  "unknown-in-source": "The model cannot read some of your characters.",
  "unknown-in-translation": "The model cannot spell some of it.",
  memory: "It comes from the translation memory.",
};
const byId = (id) => document.getElementById(id);
const element = (name, properties) => Object.assign(document.createElement(name), properties);
const pairs = [];
let pause = 150, timer, typing, uploading;

async function call(address, options) {
  const response = await fetch(address, options).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  const answer = await response.json().catch(() => ({}));
  throw new Error(answer.error ?? `The server answered with status ${response.status}.`);
}

function fields() {
  return { source: byId("source").value, target: byId("target").value, api_key: byId("key").value };
}

function show({ translation = "", doubtful_words = [], flags = [], alternatives = [] }, error = "") {
  const characters = [...translation], parts = []; // the server counts code points
  let done = 0;
  for (const [start, end] of doubtful_words.filter(([start], at, all) => !at || start >= all[at - 1][1])) {
    parts.push(characters.slice(done, start).join(""));
    parts.push(element("mark", { textContent: characters.slice(start, end).join("") }));
    done = end;
  }
  byId("translation").replaceChildren(...parts, characters.slice(done).join(""));
  byId("translation").ariaBusy = "false";
  const notes = flags.map((flag) => NOTES[flag]);
  if (doubtful_words.length) notes.unshift("The model is unsure of the marked words.");
  byId("notes").textContent = notes.join(" ");
  byId("alternatives").replaceChildren(...alternatives.map((text) => element("li", { textContent: text, dir: "auto" })));
  byId("others").hidden = !alternatives.length;
  byId("error").textContent = error;
}

function translateSoon() {
  const q = byId("text").value;
  clearTimeout(timer);
  typing?.abort(); // the server then drops its work
  byId("inspect").disabled = !q.trim();
  if (!q.trim()) return show({});
  byId("translation").ariaBusy = "true";
  const { signal } = (typing = new AbortController());
  timer = setTimeout(async () => {
    const body = JSON.stringify({ q, alternatives: 3, ...fields() });
    try {
      const response = await call("review", { method: "POST", headers: { "Content-Type": "application/json" }, body, signal });
      show(await response.json());
    } catch (error) {
      if (!signal.aborted) show({}, error.message);
    }
  }, pause);
}

async function translateFile(file) {
  const status = byId("file-status"), body = new FormData();
  uploading?.abort();
  const { signal } = (uploading = new AbortController());
  for (const [name, value] of Object.entries({ ...fields(), file })) body.append(name, value);
  status.textContent = `Translating ${file.name} …`;
  try {
    const { translatedFileUrl } = await (await call("translate_file", { method: "POST", body, signal })).json();
    // Behind a proxy, the server may not know its own address.
    const response = await call(`download_file/${translatedFileUrl.split("/").pop()}`, { signal });
    const name = decodeURIComponent(response.headers.get("Content-Disposition").split("UTF-8''")[1]);
    const link = element("a", { href: URL.createObjectURL(await response.blob()), download: name, textContent: name });
    status.replaceChildren("Done: ", link);
    link.click();
  } catch (error) {
    if (!signal.aborted) status.textContent = error.message;
  }
}

function choosePair() {
  const [source, target] = pairs[byId("pair").selectedIndex];
  byId("source").value = byId("text").lang = source;
  byId("target").value = byId("translation").lang = byId("alternatives").lang = target;
  translateSoon();
}

function acceptDroppedFiles() {
  const hasFiles = (event) => event.dataTransfer.types.includes("Files");
  addEventListener("dragover", (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    document.body.classList.add("dragging");
  });
  addEventListener("dragleave", () => document.body.classList.remove("dragging"));
  addEventListener("drop", (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    document.body.classList.remove("dragging");
    if (event.dataTransfer.files.length === 1) translateFile(event.dataTransfer.files[0]);
    else byId("file-status").textContent = "Drop one document at a time.";
  });
}

async function start() {
  const [languages, settings] = await Promise.all(
    ["languages", "frontend/settings"].map(async (address) => (await call(address)).json()),
  );
  const names = new Map(languages.map(({ code, name }) => [code, name]));
  for (const { code, name, targets } of languages) {
    for (const target of targets) {
      pairs.push([code, target]);
      byId("pair").append(element("option", { textContent: `${name} → ${names.get(target)}` }));
    }
  }
  pause = settings.frontendTimeout;
  byId("key-field").hidden = !settings.keyRequired;
  byId("file").accept = settings.supportedFilesFormat.join(",");
  byId("endings").textContent = settings.supportedFilesFormat.join(" ");
  byId("pair").addEventListener("change", choosePair);
  byId("text").addEventListener("input", translateSoon);
  byId("key").addEventListener("input", translateSoon);
  byId("key").addEventListener("keydown", (event) => event.key === "Enter" && event.preventDefault());
  byId("file").addEventListener("change", ({ target }) => {
    if (target.files.length) translateFile(target.files[0]);
    target.value = ""; // so that the same file can be chosen again
  });
  acceptDroppedFiles();
  choosePair();
}

start().catch((error) => show({}, error.message));
