// Draws a photo with its before/after divider, zooms and pans it, and fetches the previews that the view needs.

import { fetchPreview } from "./client.js";
import { Layer } from "./layer.js";

/** A preview is requested once the view has been unchanged for this long. */
const DEBOUNCE_MS = 200;
/** At 100%, the pixels that are fetched beyond each edge of the view. */
const DETAIL_MARGIN = 256;
const DIVIDER_STEP = 0.02;
const PAN_STEP = 100;
const ARROW_DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

const clamp = (value, min, max) => Math.min(Math.max(value, min), max);

export class Viewer {
  isZoomed = false;
  #element;
  #canvas;
  #divider;
  #callbacks;
  #photo = null;
  /** The layers of the whole photo, and of the surroundings of the view at 100%. */
  #overview = null;
  #detail = null;
  /** The point of the photo at the centre of the view, at 100%. */
  #centre = [0, 0];
  #dividerFraction = 0.5;
  #pendingRequest = null;
  #isDrawScheduled = false;

  /** `callbacks` has `onZoom()`, `onPreview(photo, layer)` and `onError(photo, error)`. */
  constructor(element, callbacks) {
    this.#element = element;
    this.#canvas = element.querySelector("canvas");
    this.#divider = element.querySelector(".divider");
    this.#callbacks = callbacks;
    new ResizeObserver(() => this.update()).observe(element);
    this.#addInputListeners();
  }

  showPhoto(photo) {
    if (photo !== this.#photo) {
      this.#photo = photo;
      this.#overview = this.#detail = null;
      this.#cancelRequest();
      this.setZoom(false);
    }
    this.update();
  }

  /** `point`, in the canvas's pixels, stays fixed. By default the photo is centred. */
  setZoom(isZoomed, point = null) {
    const view = this.#computeView();
    if (view && !this.isZoomed) {
      this.#centre = view.canvasSize.map((length, axis) => {
        if (!point) return this.#photo.size[axis] / 2;
        return (point[axis] - view.origin[axis]) / view.scale + length / 2 - point[axis];
      });
    }
    this.isZoomed = isZoomed && view !== null;
    this.#element.classList.toggle("zoomed", this.isZoomed);
    this.#callbacks.onZoom();
    this.update();
  }

  /** Call after any change to the photo's settings. */
  update() {
    this.#scheduleRequest();
    if (this.#isDrawScheduled) return;
    this.#isDrawScheduled = true;
    requestAnimationFrame(() => {
      this.#isDrawScheduled = false;
      this.#draw();
    });
  }

  #getCanvasSize() {
    const { clientWidth, clientHeight } = this.#element;
    return [clientWidth, clientHeight].map((length) => Math.max(1, Math.round(length * devicePixelRatio)));
  }

  /** Returns the placement of the photo in the canvas, or null if its size is not yet known. */
  #computeView() {
    const [photoSize, canvasSize] = [this.#photo?.size, this.#getCanvasSize()];
    if (!photoSize) return null;
    const fitScale = Math.min(devicePixelRatio, ...canvasSize.map((length, axis) => length / photoSize[axis]));
    const scale = this.isZoomed ? 1 : fitScale;
    const scaledSize = photoSize.map((length) => Math.max(1, Math.round(length * scale)));
    const origin = canvasSize.map((length, axis) => {
      const slack = length - scaledSize[axis];
      return Math.round(slack >= 0 ? slack / 2 : clamp(length / 2 - this.#centre[axis], slack, 0));
    });
    // Both are [left, top, width, height]: `bounds` in the canvas's pixels, and `region` in the photo's.
    const visibleSize = canvasSize.map((length, axis) => Math.min(length, scaledSize[axis]));
    const bounds = [...origin.map((offset) => Math.max(offset, 0)), ...visibleSize];
    const region = this.isZoomed
      ? [...origin.map((offset) => Math.max(-offset, 0)), ...visibleSize]
      : [0, 0, ...photoSize];
    return { canvasSize, scale, origin, bounds, region };
  }

  #findSharpLayer(view) {
    return [this.#overview, this.#detail].find((layer) => layer?.covers(view.region, view.scale));
  }

  /** Returns the preview that the view lacks, if any, and the `layer` that it refines. */
  #findMissingPreview() {
    if (!this.#photo || this.#photo.previewError) return {};
    const [view, { strength, keepBrightness, size }] = [this.#computeView(), this.#photo];
    const layer = view && this.#findSharpLayer(view);
    if (layer?.request.keepBrightness === keepBrightness) {
      return layer.isExactAt(strength) ? {} : { layer, request: { ...layer.request, strength } };
    }
    if (layer) return { request: { ...layer.request, keepBrightness } };
    if (!this.isZoomed) return { request: { maxSize: this.#getCanvasSize(), strength: 1, keepBrightness } };
    const start = size.map((_, axis) => Math.max(view.region[axis] - DETAIL_MARGIN, 0));
    const end = size.map((length, axis) => Math.min(view.region[axis] + view.region[axis + 2] + DETAIL_MARGIN, length));
    return { request: { region: [...start, end[0] - start[0], end[1] - start[1]], strength: 1, keepBrightness } };
  }

  #cancelRequest() {
    clearTimeout(this.#pendingRequest?.timer);
    this.#pendingRequest?.controller.abort();
    this.#pendingRequest = null;
  }

  #scheduleRequest() {
    const { request, layer } = this.#findMissingPreview();
    const key = JSON.stringify(request);
    if (key !== this.#pendingRequest?.key) {
      this.#cancelRequest();
      if (request) {
        const [controller, delay] = [new AbortController(), this.#overview ? DEBOUNCE_MS : 0];
        const timer = setTimeout(() => this.#loadPreview(request, layer, controller.signal), delay);
        this.#pendingRequest = { key, controller, timer };
      }
    }
    this.#element.ariaBusy = String(request !== undefined);
  }

  async #loadPreview(request, refinedLayer, signal) {
    const photo = this.#photo;
    const { preview, error } = await fetchPreview(photo.file, request, signal).then(
      (preview) => ({ preview }),
      (error) => ({ error }),
    );
    if (signal.aborted) return;
    this.#pendingRequest = null;
    if (error) this.#callbacks.onError(photo, error);
    else if (refinedLayer) refinedLayer.setExactResult(request.strength, preview.after);
    else if (request.region) this.#detail = new Layer(request, preview);
    else this.#callbacks.onPreview(photo, (this.#overview = new Layer(request, preview)));
    this.update();
  }

  #draw() {
    const [view, context] = [this.#computeView(), this.#canvas.getContext("2d")];
    const [width, height] = this.#getCanvasSize();
    if (this.#canvas.width !== width || this.#canvas.height !== height) Object.assign(this.#canvas, { width, height });
    context.clearRect(0, 0, width, height);
    this.#divider.hidden = !view;
    if (!view) return;
    const [left, top, visibleWidth, visibleHeight] = view.bounds;
    const dividerX = Math.round(left + this.#dividerFraction * visibleWidth);
    const sharpLayer = this.#findSharpLayer(view);
    const layers = sharpLayer ? [sharpLayer] : [this.#overview ?? this.#photo.thumbnail, this.isZoomed && this.#detail];
    for (const layer of layers.filter(Boolean)) {
      const position = view.origin.map((offset, axis) => offset + layer.region[axis] * view.scale);
      const size = layer.region.slice(2).map((length) => Math.max(1, Math.round(length * view.scale)));
      const drawColumns = (image, start, end) => {
        context.save();
        context.beginPath();
        context.rect(start, 0, end - start, height);
        context.clip();
        context.drawImage(image, ...position, ...size);
        context.restore();
      };
      drawColumns(layer.getBeforeCanvas(), 0, dividerX);
      // The margin covers the resampling filter's support.
      const resultBounds = [dividerX, 0, width, height].map((edge, index) => {
        const [axis, margin] = [index % 2, index < 2 ? -2 : 2];
        return clamp(
          Math.round(((edge - position[axis]) / size[axis]) * layer.size[axis]) + margin,
          0,
          layer.size[axis],
        );
      });
      drawColumns(layer.renderResult(this.#photo.strength, resultBounds), dividerX, width);
    }
    const toCss = (length) => `${length / devicePixelRatio}px`;
    Object.assign(this.#divider.style, { left: toCss(dividerX), top: toCss(top), height: toCss(visibleHeight) });
    this.#divider.ariaValueNow = Math.round(100 * this.#dividerFraction);
  }

  #moveDivider(fraction) {
    this.#dividerFraction = clamp(fraction, 0, 1);
    this.update();
  }

  #panView(offset) {
    const { canvasSize, origin } = this.#computeView();
    this.#centre = canvasSize.map((length, axis) => length / 2 - origin[axis] + offset[axis]);
    this.update();
  }

  #getCanvasPoint({ clientX, clientY }) {
    const { left, top } = this.#element.getBoundingClientRect();
    return [clientX - left, clientY - top].map((length) => length * devicePixelRatio);
  }

  #addInputListeners() {
    let previousPoint = null;
    for (const target of [this.#canvas, this.#divider]) {
      target.addEventListener("pointerdown", (event) => {
        if (event.button === 0) target.setPointerCapture(event.pointerId);
        previousPoint = this.#getCanvasPoint(event);
      });
      target.addEventListener("pointermove", (event) => {
        const view = this.#computeView();
        if (!view || !event.isPrimary || !target.hasPointerCapture(event.pointerId)) return;
        const point = this.#getCanvasPoint(event);
        const offset = [0, 1].map((axis) => previousPoint[axis] - point[axis]);
        if (this.isZoomed && target === this.#canvas) this.#panView(offset);
        else this.#moveDivider((point[0] - view.bounds[0]) / view.bounds[2]);
        previousPoint = point;
      });
      target.addEventListener("dblclick", (event) => this.setZoom(!this.isZoomed, this.#getCanvasPoint(event)));
    }
    const handleWheel = (event) => {
      if (!this.isZoomed || event.ctrlKey) return;
      event.preventDefault();
      this.#panView([event.deltaX, event.deltaY].map((delta) => delta * devicePixelRatio));
    };
    this.#element.addEventListener("wheel", handleWheel, { passive: false });
    this.#element.addEventListener("keydown", (event) => {
      const [x, y] = ARROW_DIRECTIONS[event.key] ?? [0, 0];
      if (event.altKey || event.ctrlKey || event.metaKey) return;
      if (event.key === "Home" || event.key === "End") this.#moveDivider(Number(event.key === "End"));
      else if (!x && !y) return;
      else if (this.isZoomed && event.target === this.#canvas) this.#panView([x * PAN_STEP, y * PAN_STEP]);
      else this.#moveDivider(this.#dividerFraction + (x - y) * DIVIDER_STEP);
      event.preventDefault();
    });
  }
}
