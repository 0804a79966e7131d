from pathlib import Path

import pytest
from fakes import blurry, make_scene_image

import veridical
from veridical.core.errors import describe_error
from veridical.core.model_types import TextOutput
from veridical.core.redaction import redact_options, redact_secrets, sanitize_message
from veridical.engine.model_kinds import get_handler

SECRET = "q7Zp0w9Xv3Lm5Tr8Yb2Nc6"


@pytest.mark.parametrize(
    "template",
    [
        "GET /v1/depth?size=2&key={}",
        "https://example.org/a?X-Amz-Signature={}&b=1",
        "https://user:{}@example.org/v1",
        "Authorization: Basic {}",
        "{{'Authorization': 'Bearer {}'}}",
        '{{"x-api-key": "{}"}}',
        "Client(api_key='{}')",
        "Incorrect key sk-proj-{}.",
        "hf_{} is invalid",
    ],
)
def test_credentials_are_recognized_by_syntax(template):
    redacted = redact_secrets(template.format(SECRET))
    assert SECRET[:6] not in redacted
    assert redact_secrets(redacted) == redacted


@pytest.mark.parametrize("name", ["OPENAI_API_KEY", "HF_TOKEN", "PGPASSWORD", "VENDOR_SECRET_2"])
def test_environment_secret_is_redacted_before_truncation(monkeypatch, name):
    monkeypatch.setenv(name, SECRET)
    assert SECRET[:4] not in describe_error(OSError("x" * 290 + SECRET))
    output = TextOutput(f"2 m {SECRET}")
    assert get_handler(output).validate(output, None).text == "2 m [redacted]"


@pytest.mark.parametrize(
    "text",
    [
        "The key: 2.5 metres, or 1/2 of the desk-mounted-monitor-stand.",
        "tokenizer not-a-secret, max_tokens=123456789",
        "500 from https://example.org/usr/v1?size=2 and /v1/chat/completions",
    ],
)
def test_ordinary_text_is_unchanged(monkeypatch, text):
    monkeypatch.setenv("TOKENIZERS_MODE", "not-a-secret")
    monkeypatch.setenv("OPENAI_API_KEY", "2.5")
    assert sanitize_message(text) == text


def test_secret_option_is_redacted_where_a_server_echoes_it():
    options = {"extra": {"auth": {"value": "Token u8Hs0Kd2Pq"}, "top_k": 3, "user": "lab"}}
    expected = {"extra": {"auth": {"value": "[redacted]"}, "top_k": 3, "user": "lab"}}
    assert redact_options(options) == expected
    assert redact_secrets("unknown field u8Hs0Kd2Pq") == "unknown field [redacted]"


def test_absolute_paths_are_shortened(tmp_path):
    outside = tmp_path.parent
    message = f"{tmp_path}/a/b.png: no '{outside}/my models/w.pt', path:{outside}/c.bin"
    assert sanitize_message(message) == "a/b.png: no '.../w.pt', path:.../c.bin"


def test_failure_leaks_no_secret_or_path(few_photos, monkeypatch, tmp_path):
    monkeypatch.setenv("VENDOR_TOKEN", SECRET)
    weights_path = tmp_path.parent / "weights.pt"

    @veridical.depth_model(output="disparity")
    def predict(image):
        if (image == make_scene_image(1)).all():
            raise OSError(f"{SECRET} cannot read {weights_path}")
        return blurry(image)

    run = veridical.audit(predict, few_photos, out="run")
    (failure,) = run.rows("collapse")["failure"].dropna()
    assert failure == "raised OSError: [redacted] cannot read .../weights.pt"
    for path in filter(Path.is_file, run.path.rglob("*")):
        assert SECRET.encode() not in path.read_bytes()
        assert str(weights_path).encode() not in path.read_bytes()
