import io
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest

import veridical
from veridical import InputError
from veridical.core import plugins
from veridical.data.downloads import list_download_sources

CONTENT = np.random.default_rng(0).bytes(300_000)


@pytest.fixture
def server(monkeypatch):
    """Serve `files` on loopback, with ranges. `byte_limits` truncates responses in order."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if (body := http_server.files.get(self.path[1:])) is None:
                return self.send_error(404)
            etag, byte_range = f'"{hash(body)}"', self.headers["Range"]
            offset = int(byte_range[6:-1]) if byte_range and self.headers["If-Range"] == etag else 0
            http_server.offsets.append(offset)
            self.send_response(206 if offset else 200)
            self.send_header("ETag", etag)
            self.send_header("Content-Length", len(body) - offset)
            self.end_headers()
            byte_limit = http_server.byte_limits.pop(0) if http_server.byte_limits else None
            return self.wfile.write(body[offset:][:byte_limit])

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as http_server:
        http_server.files, http_server.byte_limits, http_server.offsets = {}, [], []
        http_server.url = f"http://127.0.0.1:{http_server.server_port}"
        threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
        yield http_server
        http_server.shutdown()


def make_tar_gz(name, content):
    buffer, entry = io.BytesIO(), tarfile.TarInfo(name)
    entry.size = len(content)
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def test_fetch_prints_licence_resumes_and_extracts_once(server, command):
    server.files["val.tar.gz"] = make_tar_gz("val/a.bin", CONTENT)
    server.byte_limits = [100_000, 50_000]
    for _ in range(2):
        exit_code, stdout, _ = command("fetch", "diode", "--mirror", server.url)
    assert (exit_code, server.offsets) == (0, [0, 100_000, 150_000])
    assert "Licence: MIT" in stdout
    assert "--data diode:datasets/diode" in stdout
    assert Path("datasets/diode/val/a.bin").read_bytes() == CONTENT


@pytest.mark.parametrize(
    ("new_content", "offset"), [(CONTENT, 40), (CONTENT[::-1], 0)], ids=["same", "changed"]
)
def test_second_fetch_resumes_only_if_remote_file_is_unchanged(server, new_content, offset):
    server.files["eth3d.tar"], server.byte_limits = CONTENT, [10] * 4
    with pytest.raises(InputError, match="failed to download"):
        veridical.fetch("marigold-eth3d", "out", mirror=server.url)
    assert not Path("out/eth3d.tar").exists()
    server.files["eth3d.tar"] = new_content
    data = veridical.fetch("marigold-eth3d", "out", mirror=server.url)
    assert data == "marigold:out/eth3d.tar"
    assert (server.offsets[-1], Path("out/eth3d.tar").read_bytes()) == (offset, new_content)


def test_extraction_never_overwrites_or_leaves_output_directory(server):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("existing.txt", "downloaded")
        archive.writestr("../outside.txt", "x")
    server.files = dict.fromkeys(["MiddEval3-data-Q.zip", "MiddEval3-GT0-Q.zip"], buffer.getvalue())
    server.files["val.tar.gz"] = make_tar_gz("../../../outside.txt", b"x")
    Path("out").mkdir()
    Path("out/existing.txt").write_text("original")
    veridical.fetch("middlebury", "out", mirror=server.url)
    with pytest.raises(InputError, match="corrupt or unsafe"):
        veridical.fetch("diode", "out", mirror=server.url)
    assert Path("out/existing.txt").read_text() == "original"
    assert not Path("outside.txt").exists()


def test_http_404_returns_exit_code_2_with_one_line(server, command):
    exit_code, _, stderr = command("fetch", "nyu", "--mirror", server.url)
    assert (exit_code, stderr.count("\n")) == (2, 1)
    assert "404" in stderr


def test_dataset_without_public_url_prints_instructions(command):
    exit_code, stdout, _ = command("fetch", "scannet")
    assert (exit_code, Path("datasets").exists()) == (0, False)
    assert "Ask for access" in stdout


def test_every_registered_dataset_has_a_download_source():
    assert plugins.list_entry_points("datasets").keys() - list_download_sources().keys() == {
        "sample",
        "marigold",
    }
