"""The HTML report."""

import base64
import re
import shutil
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from fakes import Spy, blurry, get_finding, local, write_depth_set, write_photos

import veridical
from veridical.report import formatting
from veridical.report.paths import shorten_paths
from veridical.results.findings import format_value

MARKUP = "<script>alert(1)<&\"'[bold red]$x^$"


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.urls, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.urls += [value for name, value in attributes if name in {"src", "href"}]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def two_model_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VERIDICAL_CACHE", str(directory / "cache"))
        images = write_photos(directory / "images", 8)
        return veridical.audit([blurry, local], images, out=directory / "run")


@pytest.fixture
def small_images(tmp_path):
    return write_depth_set(tmp_path / "data", 3) / "rgb"


def test_report_is_self_contained_and_shows_every_finding(two_model_run):
    page = ParsedPage(two_model_run.report)
    assert all(url.startswith(("data:", "#")) for url in page.urls)
    assert sum("image/svg" in url for url in page.urls) == 3
    assert sum("image/jpeg" in url for url in page.urls) == 2 * 4 * 9
    for result in two_model_run.finding_list:
        assert formatting.format_interval(result) in page.text
        assert result.versus or result.sentence in page.text
    assert get_finding(two_model_run, "collapse_ratio", "blurry").verdict.text in page.text


def test_worst_examples_are_the_rows_with_the_largest_error(two_model_run):
    examples = two_model_run.read_visualizations("collapse").strips
    units = [grid.unit for grid in examples if (grid.model, grid.role) == ("blurry", "worst")]
    rows = two_model_run.rows("collapse").query("model == 'blurry'")
    assert units == rows.nlargest(2, "rmse_scrambled").unit.tolist()


def test_regenerated_report_is_identical_without_model_data_or_cache(
    tmp_path, small_images, command
):
    run = veridical.audit(Spy(revision="1").model, small_images, out="run")
    expected = run.report.read_bytes()
    run.report.unlink()
    shutil.rmtree(small_images)
    shutil.rmtree(tmp_path / "cache")
    run.path.rename("moved")
    assert command("report", "moved")[0] == 0
    assert (tmp_path / "moved/report.html").read_bytes() == expected


def test_markup_in_names_and_error_messages_is_escaped(small_images, command):
    (small_images / "00.png").rename(small_images / f"{MARKUP}.png")
    (small_images / f"{MARKUP}\x1b[2J.jpg").touch()

    def raise_markup(image):
        raise ValueError(MARKUP)

    run = veridical.audit({MARKUP: blurry, "other": Spy(raise_markup).model}, small_images)
    page = ParsedPage(run.report)
    assert "script" not in page.tags
    assert f"raised ValueError: {MARKUP}" in page.text
    chart_urls = [url for url in page.urls if "image/svg" in url]
    assert chart_urls
    for url in chart_urls:
        chart = ElementTree.fromstring(base64.b64decode(url.partition(",")[2]))
        assert not [node for node in chart.iter() if node.tag.endswith("script")]
    _, output, _ = command("report", run.path)
    assert f"collapse: {MARKUP}" in output
    assert "\x1b" not in output


def test_image_path_outside_the_run_is_rejected(two_model_run, tmp_path, command):
    directory = shutil.copytree(two_model_run.path, tmp_path / "run")
    path = directory / "exhibits/collapse.json"
    path.write_text(re.sub(r"\w+\.jpg", "../../secret.jpg", path.read_text()))
    exit_code, _, error = command("report", directory)
    assert exit_code == 2
    assert "collapse.json" in error


@pytest.mark.parametrize("limit", [1, 3])
def test_report_states_that_there_are_too_few_units(small_images, limit):
    text = ParsedPage(veridical.audit(blurry, small_images, limit=limit).report).text
    assert f"No verdict: too few independent units for an interval: {limit} of 8" in text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/home/ada/data/nyu/", ".../nyu"),
        (
            "saved:/Users/Ada King/depth and /srv/b.py:predict",
            "saved:.../depth and .../b.py:predict",
        ),
        (r"weights=C:\Users\Ada King\w.pt, root=C:\Users\ada", "weights=.../w.pt, root=~"),
        ("{'file': '/mnt/ada/x.npy'} file:///home/ada/y", "{'file': '.../x.npy'} .../y"),
        (r"\\server\ada\z.png ../../home/ada/z.png", ".../z.png .../z.png"),
        ("Intel/dpt-large rgb/*/0.png a / b https://example.org/v1/x </b> .../x", None),
    ],
)
def test_absolute_paths_are_shortened(text, expected):
    assert shorten_paths(text) == (expected or text)


def test_report_and_exports_contain_no_absolute_paths(tmp_path, command):
    directory = write_photos(tmp_path / "ada/images", 2)
    (directory / "broken.png").write_text("corrupt")
    (source := tmp_path / "ada/model.py").write_text(
        "import veridical\n"
        "@veridical.depth_model(output='depth')\n"
        "def predict(image):\n    raise OSError('PLACEHOLDER')\n"
    )
    run = veridical.audit(f"{source}:predict", directory, out="run")
    # Released versions stored a failure's paths in full.
    findings = run.path / "findings.json"
    findings.write_text(findings.read_text().replace("PLACEHOLDER", "/home/ada/weights.pt"))
    command("report", "run")
    exports = [veridical.export("run", name) for name in ("markdown", "latex", "csv")]
    text = "".join([ParsedPage(run.report).text, *exports])
    assert not re.search(r"\bada\b", text)
    assert all(name in text for name in (".../images", ".../model.py:predict", ".../weights.pt"))


@pytest.mark.parametrize("style", ["number", "ratio", "share", "change", "points"])
@pytest.mark.parametrize("number", [2e29, -3e7, 999_999])
def test_large_numbers_are_compact(style, number):
    assert len(format_value(number, style)) <= 12
    assert len(format_value(number, style, difference=True)) <= 12
