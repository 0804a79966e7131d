"""The HTTP server of the measuring page. It listens on the loopback interface only."""

import io
import secrets
import socket
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import flask
from pydantic import Field
from werkzeug.exceptions import HTTPException
from werkzeug.serving import WSGIRequestHandler, make_server

from veridical.core.errors import InputError, Skip
from veridical.core.model_types import DEFAULT_DEPTH_RANGE, Precision
from veridical.core.options import Options
from veridical.core.progress import Progress
from veridical.data.io.annotations import decode_mask
from veridical.data.options import DataOptions
from veridical.stimuli.ordinal import Point
from veridical.workflows.inference import writers
from veridical.workflows.inference.session import InferenceResult, InferenceSession, open_session
from veridical.workflows.measure.calibration import ErrorCalibration, load_calibration
from veridical.workflows.measure.measurement import (
    PRESET_METRES,
    REQUIRED_REFERENCE_COUNTS,
    ImageMeasurer,
    parse_measure_options,
)

LOOPBACK = "127.0.0.1"
MAX_UPLOAD_MEGABYTES, MAX_CACHED_IMAGES, MAX_CLOUD_POINTS = 100, 4, 150_000
MASK_TINT = (0, 79, 58)
SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


@dataclass(frozen=True)
class _MemoryFile:
    content: bytes

    def open(self, mode: Literal["rb"], /) -> io.BytesIO:
        return io.BytesIO(self.content)


class _QuietHandler(WSGIRequestHandler):
    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        """Omit the access log."""


class _MeasurementRequest(Options):
    points: tuple[Point, Point] | None = None
    references: list[tuple[Point, Point, float]] = Field(default_factory=list)


class _CloudRequest(Options):
    depth_range: float = Field(DEFAULT_DEPTH_RANGE, gt=1, le=1e5)


def make_app(
    session: InferenceSession,
    default_camera_options: DataOptions,
    calibration: ErrorCalibration | None,
) -> flask.Flask:
    """Create the application that serves the page and its endpoints."""
    app = flask.Flask(__name__, static_folder=Path(__file__).with_name("page"), static_url_path="")
    # Checking the Host header prevents DNS rebinding.
    app.config.update(
        TRUSTED_HOSTS=[LOOPBACK, "localhost"], MAX_CONTENT_LENGTH=MAX_UPLOAD_MEGABYTES * 10**6
    )
    measurers, upload_lock = dict[str, ImageMeasurer](), threading.Lock()
    unmasked_results: dict[str, InferenceResult] = {}

    def get_measurer(image_id: str) -> ImageMeasurer:
        return measurers.get(image_id) or flask.abort(404, "This image has expired: open it again.")

    @app.get("/")
    def get_page() -> flask.Response:
        return app.send_static_file("index.html")

    @app.get("/model")
    def get_model() -> dict[str, Any]:
        return {
            "name": session.model.adapter.name,
            "required_reference_count": REQUIRED_REFERENCE_COUNTS[session.model.info.output],
            "presets": list(PRESET_METRES.items()),
            "default_depth_range": DEFAULT_DEPTH_RANGE,
            "max_upload_megabytes": MAX_UPLOAD_MEGABYTES,
        }

    @app.post("/images")
    def upload_image() -> dict[str, Any]:
        # Prevents CSRF: a form cannot send this type, and a script needs CORS permission.
        if flask.request.mimetype != "application/octet-stream":
            flask.abort(415)
        query = flask.request.args.to_dict()
        camera_options = DataOptions.parse(query, prefix="") if query else default_camera_options
        with upload_lock:
            file, image_id = _MemoryFile(flask.request.get_data()), secrets.token_hex(8)
            measurer = ImageMeasurer.from_file(session, file, camera_options, calibration)
            measurers[image_id], unmasked_results[image_id] = measurer, measurer.result
            for expired_id in list(measurers)[:-MAX_CACHED_IMAGES]:
                del measurers[expired_id], unmasked_results[expired_id]
        (height, width), camera = measurer.size, measurer.describe_camera()
        return {"id": image_id, "width": width, "height": height, "camera": camera}

    @app.put("/images/<image_id>/mask")
    def set_mask(image_id: str) -> dict[str, Any]:
        """Apply the mirror and glass mask in the request body. An empty body clears the mask."""
        with upload_lock:
            measurer, result = get_measurer(image_id), unmasked_results[image_id]
            if content := flask.request.get_data():
                try:
                    mask = decode_mask(io.BytesIO(content))
                except (Skip, OSError) as reason:
                    raise InputError(f"the mask cannot be used: {reason}") from None
                result = result.apply_mask(mask, "the mask")
            measurers[image_id] = replace(measurer, result=result)
        return {"warning": result.mask_warning}

    @app.get("/images/<image_id>/preview")
    def get_preview(image_id: str) -> flask.Response:
        result = get_measurer(image_id).result
        image = result.sample.image.copy()
        if result.corrected_mask is not None:
            image[result.corrected_mask] = image[result.corrected_mask] // 2 + MASK_TINT
        return flask.Response(writers.encode_jpeg(image, quality=90), mimetype="image/jpeg")

    @app.get("/images/<image_id>/cloud")
    def get_cloud(image_id: str) -> flask.Response:
        """Return float32 points, (N, 3), followed by uint8 colours, (N, 3)."""
        result = get_measurer(image_id).result
        request = _CloudRequest.parse(flask.request.args.to_dict(), prefix="")
        depth = result.prediction.to_relative_depth(request.depth_range)
        rgbd = writers.downsample_rgbd(result.sample.image, depth, result.camera, MAX_CLOUD_POINTS)
        points, colors = writers.make_point_cloud(*rgbd)
        content = points.tobytes() + colors.tobytes()
        return flask.Response(content, mimetype="application/octet-stream")

    @app.post("/images/<image_id>/measurement")
    def measure_distance(image_id: str) -> dict[str, Any]:
        body, measurer = flask.request.get_json(), get_measurer(image_id)
        if not isinstance(body, dict):
            flask.abort(400)
        request = _MeasurementRequest.parse(body, prefix="")
        measurement = measurer.measure(request.points, request.references)
        segments = measurer.make_segments([request.points] if request.points else [])
        endpoints = segments.compute_endpoints(measurement.depth_range or DEFAULT_DEPTH_RANGE)
        return asdict(measurement) | {"endpoints": endpoints.tolist()}

    @app.errorhandler(InputError)
    @app.errorhandler(HTTPException)
    def handle_error(error: Exception) -> tuple[dict[str, Any], int]:
        if not isinstance(error, HTTPException):
            return {"error": str(error)}, 400
        if error.code == 413:
            return {"error": f"The image exceeds {MAX_UPLOAD_MEGABYTES} MB."}, 413
        return {"error": error.description}, error.code or 500

    @app.after_request
    def add_security_headers(response: flask.Response) -> flask.Response:
        response.headers.update(SECURITY_HEADERS)
        return response

    return app


@contextmanager
def serve_page(
    model: object,
    *,
    port: int = 0,
    run: str | PathLike[str] | None = None,
    options: Mapping[str, Any] | None = None,
    precision: Precision = "auto",
    device: str = "auto",
) -> Iterator[str]:
    """Load `model`, serve the page on a thread, and yield its URL. `port` 0 is any free port."""
    settings, camera_options = parse_measure_options(options)
    try:
        listener = socket.create_server((LOOPBACK, port))
    except OSError as error:
        raise InputError(f"port {port} cannot be used ({error.strerror}): choose another") from None
    with (
        listener,
        open_session(model, settings, precision, device, Progress(enabled=True)) as session,
    ):
        app = make_app(session, camera_options, load_calibration(session.model, run))
        session.predictor.load()
        server = make_server(
            LOOPBACK, port, app, threaded=True, request_handler=_QuietHandler, fd=listener.fileno()
        )
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://{LOOPBACK}:{listener.getsockname()[1]}/"
        finally:
            server.shutdown()
