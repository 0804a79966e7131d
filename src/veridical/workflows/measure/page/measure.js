import { PointCloudViewer } from "./cloud.js";
import { rasterizePolygons } from "./outlines.js";

const $ = (id) => document.getElementById(id);
const viewer = new PointCloudViewer($("cloud"));
const model = await (await sendRequest("model")).json();

let imageFile = null;
let image = null;
let points = [];
let references = [];
let draftReference = null; // The reference whose endpoints are being clicked.
let draftPolygon = null; // The mask polygon whose vertices are being clicked.
let polygons = [];
let mask = null;
let loadedDepthRange = null;
let [lastMeasurementId, lastUploadId] = [0, 0]; // Responses to older requests are discarded.

async function sendRequest(url, options) {
  const response = await fetch(url, options).catch(() => {
    throw new Error("The server has stopped. Start veridical measure again.");
  });
  if (!response.ok) throw new Error((await response.json()).error);
  return response;
}

function setStatus(text, isError = false) {
  $("status").textContent = text.charAt(0).toUpperCase() + text.slice(1);
  $("status").className = isError ? "error" : "";
}

function withErrorStatus(handler) {
  return async (event) => {
    event.preventDefault();
    try {
      setStatus("");
      await handler(event);
    } catch (error) {
      setStatus(error.message, true);
    }
  };
}

function parsePositiveNumber(input) {
  const number = Number(input.value.replace(",", "."));
  if (!(number > 0)) throw new Error(`“${input.value}” is not a positive number.`);
  return number;
}

const formatLength = (metres) =>
  metres < 0.995 ? `${(100 * metres).toFixed(metres < 0.1 ? 1 : 0)} cm` : `${metres.toFixed(metres < 10 ? 2 : 1)} m`;

async function uploadImage(file) {
  if (file.size > model.max_upload_megabytes * 1e6) {
    throw new Error(`The image exceeds ${model.max_upload_megabytes} MB.`);
  }
  const isNew = file !== imageFile;
  if (isNew) $("focal-value").value = ""; // The value applied to the previous image.
  const camera = $("focal-value").value.trim() ? { [$("focal-unit").value]: parsePositiveNumber($("focal-value")) } : {};
  const requestId = ++lastUploadId;
  setStatus("Predicting…");
  const response = await sendRequest(`images?${new URLSearchParams(camera)}`, {
    method: "POST",
    headers: { "Content-Type": "application/octet-stream" },
    body: file,
  });
  const uploadedImage = await response.json();
  if (requestId !== lastUploadId) return;
  [imageFile, image, loadedDepthRange] = [file, uploadedImage, null];
  if (isNew) [points, references, draftReference, draftPolygon, polygons, mask] = [[], [], null, null, [], null];
  $("stage").style.setProperty("--aspect", image.width / image.height);
  $("file-name").textContent = `${file.name} · ${image.width}×${image.height}`;
  $("camera").textContent = image.camera;
  await applyMask(mask);
  document.querySelector("main").hidden = false;
  setStatus("");
}

async function applyMask(newMask) {
  const { warning } = await (await sendRequest(`images/${image.id}/mask`, { method: "PUT", body: newMask })).json();
  [mask, loadedDepthRange] = [newMask, null];
  const hint = mask ? "Green regions lie on the planes of their frames" : "Models mispredict their depth. Mask them to use the planes of their frames";
  $("mask-status").textContent = `${warning ?? hint}.`;
  $("clear-mask").hidden = !mask;
  $("image").src = `images/${image.id}/preview?${Date.now()}`;
  await $("image").decode();
  await updateMeasurement();
}

async function updateMeasurement() {
  renderAnnotations();
  const requestId = ++lastMeasurementId;
  for (const id of ["distance", "interval", "note"]) $(id).textContent = "";
  const response = await sendRequest(`images/${image.id}/measurement`, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({
      points: points.length === 2 ? points : null,
      references: references.map(({ endpoints, metres }) => [...endpoints, metres]),
    }),
  });
  const result = await response.json();
  if (requestId !== lastMeasurementId) return;
  $("distance").textContent = result.metres === null ? "–" : formatLength(result.metres);
  $("interval").textContent = result.low === null ? "" : `90% interval: ${formatLength(result.low)} to ${formatLength(result.high)}`;
  $("note").textContent = result.note;

  viewer.segment = result.endpoints[0];
  const depthRange = result.depth_range ?? model.default_depth_range;
  const source = result.depth_range ? "fitted to your references" : "assumed";
  const rangeNote = ` The ratio of maximum to minimum depth is ${Number(depthRange.toPrecision(2))} (${source}).`;
  $("cloud-caption").textContent = "Drag to rotate." + (model.required_reference_count === 2 ? rangeNote : "");
  if (depthRange === loadedDepthRange) return viewer.rotate(0, 0);
  const cloud = await (await sendRequest(`images/${image.id}/cloud?depth_range=${depthRange}`)).arrayBuffer();
  if (requestId !== lastMeasurementId) return;
  loadedDepthRange = depthRange;
  viewer.load(cloud);
}

function renderAnnotations() {
  const shapes = [];
  const addShape = (tag, className, attributes) => {
    const shape = document.createElementNS($("annotations").namespaceURI, tag);
    for (const entry of Object.entries({ class: className, ...attributes })) shape.setAttribute(...entry);
    shapes.push(shape);
  };
  const referenceLines = [...references, ...(draftReference ? [draftReference] : [])].map(({ endpoints }) => ["reference", endpoints]);
  for (const [className, vertices] of [...referenceLines, ["query", points], ["polygon", draftPolygon ?? []]]) {
    const positions = vertices.map(([x, y]) => [`${(100 * (x + 0.5)) / image.width}%`, `${(100 * (y + 0.5)) / image.height}%`]);
    for (const [cx, cy] of positions) addShape("circle", className, { cx, cy, r: 6 });
    positions.slice(1).forEach(([x2, y2], index) => addShape("line", className, { x1: positions[index][0], y1: positions[index][1], x2, y2 }));
  }
  $("annotations").replaceChildren(...shapes);

  $("references").replaceChildren(
    ...references.map((reference) => {
      const removeButton = Object.assign(document.createElement("button"), { textContent: "Remove" });
      removeButton.onclick = withErrorStatus(() => {
        references = references.filter((other) => other !== reference);
        return updateMeasurement();
      });
      const item = document.createElement("li");
      item.append(`${reference.name}: ${reference.metres} m`, removeButton);
      return item;
    }),
  );
  $("add-reference").ariaPressed = Boolean(draftReference);
  $("add-reference").textContent = draftReference ? "Cancel" : "Mark it";
  $("add-polygon").ariaPressed = Boolean(draftPolygon);
  $("add-polygon").textContent = draftPolygon ? (draftPolygon.length < 3 ? "Cancel" : "Done") : "Outline one";
  if (draftPolygon) $("hint").textContent = "Click its corners in order, then press Done.";
  else if (draftReference) $("hint").textContent = `Click ${draftReference.endpoints.length ? "the other" : "one"} end of the reference length.`;
  else $("hint").textContent = points.length === 1 ? "Click the second point." : "Click two points to measure between them.";
}

$("stage").onclick = withErrorStatus(async (event) => {
  const box = $("image").getBoundingClientRect();
  const toImagePixel = (offset, displaySize, imageSize) => Math.max(0, Math.min(imageSize - 1, (offset / displaySize) * imageSize - 0.5));
  const point = [toImagePixel(event.x - box.x, box.width, image.width), toImagePixel(event.y - box.y, box.height, image.height)];
  if (draftPolygon) {
    draftPolygon.push(point);
    return renderAnnotations();
  } else if (!draftReference) {
    points = points.length === 1 ? [...points, point] : [point];
  } else if (draftReference.endpoints.push(point) === 2) {
    references.push(draftReference);
    draftReference = null;
  }
  await updateMeasurement();
});

$("reference-form").onsubmit = withErrorStatus(() => {
  const name = $("preset").value ? $("preset").selectedOptions[0].text : "Custom";
  draftReference = draftReference ? null : { name, metres: parsePositiveNumber($("length")), endpoints: [] };
  draftPolygon = null;
  renderAnnotations();
  $("hint").scrollIntoView({ block: "nearest" });
});
$("mask-form").onsubmit = withErrorStatus(async () => {
  const vertices = draftPolygon;
  [draftPolygon, draftReference] = [vertices ? null : [], null];
  renderAnnotations();
  $("hint").scrollIntoView({ block: "nearest" });
  if (vertices?.length >= 3) {
    polygons.push(vertices);
    await applyMask(await rasterizePolygons(polygons, image));
  }
});
$("mask-file").onchange = withErrorStatus(async () => {
  const [file] = $("mask-file").files;
  $("mask-file").value = ""; // Selecting the same file again must fire another change event.
  await applyMask(file);
  polygons = [];
});
$("clear-mask").onclick = withErrorStatus(() => {
  polygons = [];
  return applyMask(null);
});
$("preset").onchange = () => ($("length").value = $("preset").value);
$("length").oninput = () => ($("preset").value = "");
$("focal-form").onsubmit = withErrorStatus(() => uploadImage(imageFile));
$("image-file").onchange = withErrorStatus(({ target }) => target.files[0] && uploadImage(target.files[0]));
document.ondragover = (event) => event.preventDefault();
document.ondrop = withErrorStatus(({ dataTransfer }) => dataTransfer.files[0] && uploadImage(dataTransfer.files[0]));

$("model").textContent = model.name;
$("preset").append(...[...model.presets, ["Other", ""]].map((preset) => new Option(...preset)));
$("preset").onchange();
if ($("image-file").files[0]) $("image-file").dispatchEvent(new Event("change")); // Selected before this module ran.
