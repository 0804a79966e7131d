// A point cloud viewer with orbit controls. It renders in software, so it does not need WebGL.

const BACKGROUND_COLOR = 0xff1b1410;
const KEY_DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

export class PointCloudViewer {
  points = new Float32Array();
  segment = null;
  yaw = 0.45;
  pitch = 0.2;

  constructor(canvas) {
    this.canvas = canvas;
    canvas.onpointerdown = (event) => {
      canvas.setPointerCapture(event.pointerId);
      this.lastPointer = event;
    };
    canvas.onpointermove = (event) => {
      if (!canvas.hasPointerCapture(event.pointerId)) return;
      this.rotate((this.lastPointer.x - event.x) / 150, (event.y - this.lastPointer.y) / 150);
      this.lastPointer = event;
    };
    canvas.onkeydown = (event) => {
      if (!KEY_DIRECTIONS[event.key]) return;
      event.preventDefault();
      this.rotate(...KEY_DIRECTIONS[event.key].map((sign) => sign / 10));
    };
  }

  // `buffer` contains float32 points, (N, 3), followed by uint8 colours, (N, 3).
  load(buffer) {
    const pointCount = buffer.byteLength / 15;
    this.points = new Float32Array(buffer, 0, 3 * pointCount);
    this.colors = new Uint8Array(buffer, 12 * pointCount);
    const depths = [];
    let [maxTanX, maxTanY] = [1e-6, 1e-6];
    for (let offset = 0; offset < 3 * pointCount; offset += 3 * 37) {
      const [x, y, z] = this.points.subarray(offset, offset + 3);
      depths.push(z);
      [maxTanX, maxTanY] = [Math.max(maxTanX, Math.abs(x / z)), Math.max(maxTanY, Math.abs(y / z))];
    }
    this.pivotDepth = depths.sort((a, b) => a - b)[depths.length >> 1];
    this.focalPixels = Math.min(this.canvas.width / maxTanX, this.canvas.height / maxTanY) / 2;
    this.draw();
  }

  rotate(yaw, pitch) {
    this.yaw += yaw;
    this.pitch = Math.max(-1.5, Math.min(1.5, this.pitch + pitch));
    this.pendingFrame ||= requestAnimationFrame(() => this.draw());
  }

  draw() {
    this.pendingFrame = null;
    const { width, height } = this.canvas;
    const { points, colors, pivotDepth, focalPixels } = this;
    const [cosYaw, sinYaw] = [Math.cos(this.yaw), Math.sin(this.yaw)];
    const [cosPitch, sinPitch] = [Math.cos(this.pitch), Math.sin(this.pitch)];
    const projectPoint = (x, y, z) => {
      const rotatedZ = (z - pivotDepth) * cosYaw - x * sinYaw;
      const depth = rotatedZ * cosPitch + y * sinPitch + 1.25 * pivotDepth;
      const u = (x * cosYaw + (z - pivotDepth) * sinYaw) / depth;
      const v = (y * cosPitch - rotatedZ * sinPitch) / depth;
      return [width / 2 + focalPixels * u, height / 2 + focalPixels * v, depth];
    };

    const image = new ImageData(width, height);
    const pixels = new Uint32Array(image.data.buffer).fill(BACKGROUND_COLOR);
    const depthBuffer = new Float32Array(width * height).fill(Infinity);
    const splatOffsets = [0, 1, width, width + 1];
    for (let offset = 0; offset < points.length; offset += 3) {
      const [x, y, depth] = projectPoint(points[offset], points[offset + 1], points[offset + 2]);
      if (!(depth > 0 && x >= 0 && y >= 0 && x < width - 1 && y < height - 1)) continue;
      for (const splatOffset of splatOffsets) {
        const index = (y | 0) * width + (x | 0) + splatOffset;
        if (depth >= depthBuffer[index]) continue;
        depthBuffer[index] = depth;
        pixels[index] = 0xff000000 | (colors[offset + 2] << 16) | (colors[offset + 1] << 8) | colors[offset];
      }
    }
    const context = this.canvas.getContext("2d");
    context.putImageData(image, 0, 0);

    const endpoints = (this.segment ?? []).map((point) => projectPoint(...point));
    if (endpoints.every(([, , depth]) => depth > 0)) {
      context.beginPath();
      for (const [x, y] of endpoints) context.lineTo(x, y);
      Object.assign(context, { strokeStyle: "#ff7a1a", lineWidth: 3, lineCap: "round" }).stroke();
    }
  }
}
