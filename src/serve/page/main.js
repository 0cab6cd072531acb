// The list of photos, their settings, and saving. File names and messages are only ever assigned as text.

import { downloadResult, fetchPreview } from "./client.js";
import { Layer } from "./layer.js";
import { Viewer } from "./viewer.js";

const THUMBNAIL_SIZE = [160, 160];

const getElement = (id) => document.getElementById(id);
const capitalise = (text) => text.charAt(0).toUpperCase() + text.slice(1);
const [strengthSlider, strengthNumber] = [getElement("strength-slider"), getElement("strength-number")];

const photos = [];
let selectedPhoto = null;
let isSaving = false;
let thumbnailQueue = Promise.resolve();

const viewer = new Viewer(getElement("viewer"), {
  onZoom: renderControls,
  onPreview: (photo, layer) => updatePhoto(photo, { size: layer.photoSize }),
  onError: (photo, error) => updatePhoto(photo, { previewError: error.message }),
});

function getSettings({ strength = 1, keepBrightness = false }) {
  return { strength, keepBrightness };
}

function addFiles(files) {
  const added = Array.from(files, (file) => {
    const element = getElement("photo-template").content.firstElementChild.cloneNode(true);
    const photo = { file, element, size: null, thumbnail: null, previewError: null, saveStatus: null };
    element.querySelector(".name").textContent = file.name;
    element.querySelector(".select").addEventListener("click", () => selectPhoto(photo));
    element.querySelector(".remove").addEventListener("click", () => removePhoto(photo));
    element.querySelector(".remove").ariaLabel = `Remove ${file.name}`;
    getElement("photo-list").append(element);
    photos.push(photo);
    updatePhoto(photo, getSettings(selectedPhoto ?? {}));
    return photo;
  });
  if (added.length === 0) return;
  selectPhoto(added[0]);
  added[0].element.querySelector(".select").focus({ preventScroll: true });
  added.forEach(enqueueThumbnail);
}

/** Thumbnails load one at a time, which leaves workers free for the viewer. */
function enqueueThumbnail(photo) {
  thumbnailQueue = thumbnailQueue.then(async () => {
    if (!photos.includes(photo) || photo.thumbnail || photo.previewError) return;
    const request = { maxSize: THUMBNAIL_SIZE, strength: 1, keepBrightness: photo.keepBrightness };
    try {
      const thumbnail = new Layer(request, await fetchPreview(photo.file, request));
      updatePhoto(photo, { thumbnail, size: thumbnail.photoSize });
    } catch (error) {
      updatePhoto(photo, { previewError: error.message });
    }
  });
}

function selectPhoto(photo) {
  selectedPhoto?.element.querySelector(".select").removeAttribute("aria-current");
  selectedPhoto = photo;
  document.body.classList.toggle("empty", !photo);
  viewer.showPhoto(photo);
  if (!photo) return;
  photo.element.querySelector(".select").ariaCurrent = "true";
  // Selecting a photo retries it, since its error may have been transient.
  if (photo.previewError) enqueueThumbnail(photo);
  updatePhoto(photo, { previewError: null });
}

function removePhoto(photo) {
  const index = photos.indexOf(photo);
  photos.splice(index, 1);
  photo.element.remove();
  const neighbour = photos[index] ?? photos.at(-1) ?? null;
  if (photo === selectedPhoto) selectPhoto(neighbour);
  (neighbour?.element.querySelector(".select") ?? getElement("choose-photos")).focus();
  renderControls();
}

function updatePhoto(photo, changes) {
  Object.assign(photo, changes);
  const { element, size, strength, thumbnail, previewError, saveStatus } = photo;
  const status = previewError ? { text: previewError, isError: true } : saveStatus;
  element.querySelector(".details").textContent = size ? `${size.join(" × ")} · ${strength.toFixed(2)}` : "";
  element.querySelector(".status").textContent = capitalise(status?.text ?? (size ? "" : "Loading…"));
  element.querySelector(".status").classList.toggle("error", Boolean(status?.isError));
  if (thumbnail) {
    const canvas = element.querySelector("canvas");
    [canvas.width, canvas.height] = thumbnail.size;
    canvas.getContext("2d").drawImage(thumbnail.renderResult(strength), 0, 0);
  }
  if (photo === selectedPhoto) {
    viewer.update();
    renderControls();
  }
}

function applySettings(photo, settings) {
  // A result that was saved with other settings no longer describes the photo.
  const isChanged = Object.entries(settings).some(([key, value]) => photo[key] !== value);
  if (isChanged) updatePhoto(photo, { ...settings, saveStatus: null });
}

function renderControls() {
  if (!selectedPhoto) return;
  const { strength, keepBrightness, size, previewError } = selectedPhoto;
  strengthSlider.value = strength;
  if (document.activeElement !== strengthNumber) strengthNumber.value = strength.toFixed(2);
  getElement("keep-brightness").checked = keepBrightness;
  getElement("zoom-fit").ariaPressed = String(!viewer.isZoomed);
  getElement("zoom-actual").ariaPressed = String(viewer.isZoomed);
  getElement("apply-to-all").disabled = photos.length < 2;
  // Unlike `disabled`, this keeps the keyboard focus on the button.
  getElement("save").ariaDisabled = getElement("save-all").ariaDisabled = String(isSaving);
  getElement("viewer-message").textContent = capitalise(previewError ?? (size ? "" : "Loading…"));
  getElement("viewer-message").classList.toggle("error", Boolean(previewError));
}

async function savePhotos(photosToSave) {
  if (isSaving) return;
  isSaving = true;
  const format = getElement("format").value || undefined;
  photosToSave.forEach((photo) => updatePhoto(photo, { saveStatus: { text: "Waiting to save…" } }));
  for (const photo of photosToSave) {
    if (!photos.includes(photo)) continue;
    const pendingStatus = { text: "Saving…" };
    updatePhoto(photo, { saveStatus: pendingStatus });
    try {
      const { name, warnings } = await downloadResult(photo.file, { ...getSettings(photo), format });
      const text = [`Downloaded ${name}`, ...warnings.map((warning) => `Note: ${warning}`)].join("\n");
      if (photo.saveStatus === pendingStatus) updatePhoto(photo, { saveStatus: { text }, previewError: null });
    } catch (error) {
      updatePhoto(photo, { saveStatus: { text: `Not saved: ${error.message}`, isError: true } });
    }
  }
  isSaving = false;
  renderControls();
}

const listeners = [
  ["add-photos", "click", () => getElement("file-input").click()],
  ["choose-photos", "click", () => getElement("file-input").click()],
  [
    "file-input",
    "change",
    ({ target }) => {
      addFiles(target.files);
      target.value = "";
    },
  ],
  ["strength-slider", "input", () => applySettings(selectedPhoto, { strength: strengthSlider.valueAsNumber })],
  ["strength-slider", "dblclick", () => applySettings(selectedPhoto, { strength: 1 })],
  [
    "strength-number",
    "input",
    ({ target }) => {
      if (target.value && target.validity.valid) applySettings(selectedPhoto, { strength: target.valueAsNumber });
    },
  ],
  ["strength-number", "blur", renderControls],
  ["keep-brightness", "change", ({ target }) => applySettings(selectedPhoto, { keepBrightness: target.checked })],
  ["apply-to-all", "click", () => photos.forEach((photo) => applySettings(photo, getSettings(selectedPhoto)))],
  ["zoom-fit", "click", () => viewer.setZoom(false)],
  ["zoom-actual", "click", () => viewer.setZoom(true)],
  ["save", "click", () => savePhotos([selectedPhoto])],
  ["save-all", "click", () => savePhotos([...photos])],
];
for (const [id, type, listener] of listeners) getElement(id).addEventListener(type, listener);

getElement("photo-list").addEventListener("keydown", (event) => {
  const step = { ArrowUp: -1, ArrowDown: 1 }[event.key];
  const photo = step && photos[photos.findIndex(({ element }) => element.contains(event.target)) + step];
  if (!photo) return;
  event.preventDefault();
  selectPhoto(photo);
  photo.element.querySelector(".select").focus();
});
addEventListener("keydown", (event) => {
  const hasModifier = event.altKey || event.ctrlKey || event.metaKey;
  if (event.key?.toLowerCase() === "z" && !hasModifier && !event.target.closest("dialog"))
    viewer.setZoom(!viewer.isZoomed);
});
addEventListener("dragover", (event) => {
  event.preventDefault();
  document.body.classList.toggle("dragging", event.dataTransfer.types.includes("Files"));
});
addEventListener("dragleave", () => document.body.classList.remove("dragging"));
addEventListener("drop", (event) => {
  event.preventDefault();
  document.body.classList.remove("dragging");
  addFiles(event.dataTransfer.files);
});
