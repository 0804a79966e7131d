const MAX_SIDE_PIXELS = 1600;

/** Rasterise `polygons`, in image pixels, to a PNG mask with the image's aspect ratio. */
export function rasterizePolygons(polygons, { width, height }) {
  const scale = Math.min(1, MAX_SIDE_PIXELS / Math.max(width, height));
  const canvas = new OffscreenCanvas(Math.round(scale * width), Math.round(scale * height));
  const context = canvas.getContext("2d");
  context.scale(scale, scale);
  context.fillStyle = "white";
  for (const vertices of polygons) {
    context.beginPath();
    for (const [x, y] of vertices) context.lineTo(x + 0.5, y + 0.5);
    context.fill();
  }
  return canvas.convertToBlob();
}
