// One region of a photo at one resolution, which can be rendered at any strength without the server.

const BAND_HEIGHT = 64;

export class Layer {
  #before;
  #after;
  #beforeCanvas;
  #resultCanvas;
  #rendered = null;
  /** The server's result at one other strength. The blend differs from it where the result is clipped. */
  #exact = null;

  /** `preview` is the reply to `request`, whose strength is 1. */
  constructor(request, preview) {
    this.request = request;
    this.size = preview.size;
    this.photoSize = preview.photoSize;
    /** The left, top, width and height, in the photo's pixels. */
    this.region = request.region ?? [0, 0, ...preview.photoSize];
    this.#before = preview.before;
    this.#after = preview.after;
    this.#beforeCanvas = this.#createCanvas();
    this.#resultCanvas = this.#createCanvas();
    this.#drawBlend(this.#beforeCanvas, this.#before, 0, [0, 0, ...this.size]);
  }

  /** Whether this contains `region`, with enough pixels to display it at `scale`. */
  covers(region, scale) {
    return [0, 1].every(
      (axis) =>
        this.region[axis] <= region[axis] &&
        this.region[axis] + this.region[axis + 2] >= region[axis] + region[axis + 2] &&
        this.size[axis] >= Math.round(this.region[axis + 2] * Math.min(scale, 1)),
    );
  }

  isExactAt(strength) {
    return [0, 1, this.#exact?.strength].includes(strength);
  }

  setExactResult(strength, pixels) {
    this.#exact = { strength, pixels };
    this.#rendered = null;
  }

  getBeforeCanvas() {
    return this.#beforeCanvas;
  }

  /**
   * Returns a canvas that has the result within `bounds`: the left, top, right and bottom, in this layer's pixels.
   * A change of strength renders only those bounds, and a later change of bounds renders the whole layer.
   */
  renderResult(strength, bounds = [0, 0, ...this.size]) {
    const isSameStrength = strength === this.#rendered?.strength;
    const isRendered = (edge, index) => (index < 2 ? edge <= bounds[index] : edge >= bounds[index]);
    if (!isSameStrength || !this.#rendered.bounds.every(isRendered)) {
      const [after, weight] = strength === this.#exact?.strength ? [this.#exact.pixels, 1] : [this.#after, strength];
      this.#rendered = { strength, bounds: isSameStrength ? [0, 0, ...this.size] : bounds };
      this.#drawBlend(this.#resultCanvas, after, weight, this.#rendered.bounds);
    }
    return this.#resultCanvas;
  }

  #createCanvas() {
    return Object.assign(document.createElement("canvas"), { width: this.size[0], height: this.size[1] });
  }

  /** Draws `before + weight * (after - before)` within `bounds`. */
  #drawBlend(canvas, after, weight, [left, top, right, bottom]) {
    if (right <= left || bottom <= top) return;
    const table = new Uint8ClampedArray(1 << 16);
    for (let index = 0; index < table.length; index++) {
      table[index] = (index >> 8) + weight * ((index & 255) - (index >> 8));
    }
    const [context, width] = [canvas.getContext("2d", { alpha: false }), right - left];
    // A band of rows stays in the cache, and avoids a large allocation for each frame.
    const band = new ImageData(width, BAND_HEIGHT);
    const pixels = new Int32Array(band.data.buffer);
    for (let y = top; y < bottom; y += BAND_HEIGHT) {
      const height = Math.min(BAND_HEIGHT, bottom - y);
      for (let row = 0; row < height; row++) {
        const source = 3 * ((y + row) * this.size[0] + left);
        blendRow(pixels.subarray(row * width, (row + 1) * width), this.#before, after, source, table);
      }
      context.putImageData(band, left, y, 0, 0, width, height);
    }
  }
}

/** Fills the RGBA `pixels` from the interleaved RGB at index `source`. `table` is indexed by a pair of samples. */
function blendRow(pixels, before, after, source, table) {
  for (let index = 0; index < pixels.length; index++, source += 3) {
    const red = table[(before[source] << 8) | after[source]];
    const green = table[(before[source + 1] << 8) | after[source + 1]];
    const blue = table[(before[source + 2] << 8) | after[source + 2]];
    // Typed arrays are little-endian in every browser, so red is the low byte.
    pixels[index] = red | (green << 8) | (blue << 16) | (255 << 24);
  }
}
