import base64
import io
import json
import sys
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from fakes import get_finding, make_scene_image
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

import veridical
from veridical.core.model_types import VlmRequest
from veridical.models.adapters.external import wrap_external_model
from veridical.models.registry import open_model
from veridical.models.runtime.attention import compute_attention_by_head
from veridical.stimuli.visual_prompts import draw_boxes

pytestmark = pytest.mark.usefixtures("skip_report")

KEY = "sk-test-0123456789abcdef"
FAST_OPTIONS = {"model.backoff_seconds": 0.001, "model.retries": 3, "views.changed_views": 0}


@pytest.fixture
def server(monkeypatch):
    """An OpenAI-compatible server on loopback. `statuses` holds the status of image attempt."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            with lock:
                attempt = state.request_counts[body]
                state.request_counts[body] += 1
                state.concurrency += 1
                state.max_concurrency = max(state.max_concurrency, state.concurrency)
                lock.notify_all()
                lock.wait_for(lambda: state.max_concurrency >= state.min_concurrency, timeout=60)
            time.sleep(0.03)
            state.last_request = self.path, self.headers["Authorization"], json.loads(body)
            status = [*state.statuses[attempt:], 200][0]
            choice = {"message": {"content": f"2 m, {KEY}"}, "finish_reason": state.finish_reason}
            response = {"choices": [choice]} if status == 200 else {"error": f"No, {KEY}"}
            with lock:
                state.concurrency -= 1
            self.send_response(status)
            self.send_header("Retry-After", "0")
            self.end_headers()
            self.wfile.write(json.dumps(response).encode())

        def log_message(self, *arguments):
            pass

    lock, state = threading.Condition(), ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    vars(state).update(
        request_counts=Counter(),
        statuses=[],
        concurrency=0,
        max_concurrency=0,
        finish_reason="stop",
    )
    state.min_concurrency = 1  # No response is sent until this many requests have overlapped.
    threading.Thread(target=state.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{state.server_port}/v1/")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield state
    state.shutdown()
    state.server_close()


def audit_server(boards, **options):
    options = FAST_OPTIONS | {f"model.{name}": value for name, value in options.items()}
    return veridical.audit("openai:org/tiny", boards, probes="views", limit=2, options=options)


def test_transient_statuses_are_retried_and_the_key_is_never_stored(boards, server, tmp_path):
    server.statuses, server.min_concurrency = [429, 500, 503], 3
    run = audit_server(
        boards, revision="1", concurrency=3, extra='{"seed": 1, "temperature": null}'
    )
    assert (get_finding(run, "parse_rate").value, get_finding(run, "parse_rate").n) == (1, 8)
    assert (list(server.request_counts.values()), server.max_concurrency) == ([4] * 8, 3)

    path, authorization, body = server.last_request
    image_part, text_part = body.pop("messages")[0]["content"]
    assert (path, authorization) == ("/v1/chat/completions", f"Bearer {KEY}")
    assert body == {"model": "org/tiny", "max_tokens": 256, "seed": 1}
    assert "between Region[0] and Region[1] in meters." in text_part["text"]
    png = base64.b64decode(image_part["image_url"]["url"].removeprefix("data:image/png;base64,"))
    assert Image.open(io.BytesIO(png)).size == (320, 240)
    assert set(run.rows("views")["reply"]) == {"2 m, [redacted]"}
    assert not any(KEY.encode() in p.read_bytes() for p in tmp_path.rglob("*") if p.is_file())

    options = FAST_OPTIONS | {
        "model.revision": "1",
        "model.extra": {"seed": 1, "temperature": None},
    }
    repeated = veridical.audit(
        "openai:org/tiny", boards, probes="views", limit=2, options=options, out="b"
    )
    assert (repeated.record.models[0].passes.made, server.request_counts.total()) == (
        0,
        32 + 1,
    )  # Verified.


def test_persistent_500_is_a_failure_and_a_truncated_response_is_unparsed(boards, server):
    server.statuses = [500] * 9
    rows = audit_server(boards).rows("views")
    assert set(rows["failure"]) == {'failed with HTTP 500: {"error": "No, [redacted]"}'}
    server.statuses, server.finish_reason = [], "length"
    assert set(audit_server(boards).rows("views")["unparsed"]) == {"truncated"}


@pytest.mark.parametrize(
    ("status", "cause"), [(401, "check OPENAI_API_KEY"), (429, "returned HTTP 429")]
)
def test_fatal_status_stops_the_run(boards, server, status, cause):
    server.statuses = [status] * 9
    with pytest.raises(veridical.InputError, match=cause) as error:
        audit_server(boards)
    assert KEY not in str(error.value)


def test_missing_base_url_is_rejected(boards, monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    with pytest.raises(veridical.InputError, match="set OPENAI_BASE_URL"):
        audit_server(boards)


SIZES = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
}


def make_tiny_tokenizer(**special):
    """The special tokens are numbered from 2, in the order given."""
    words = ["<unk>", "</s>", *special.values(), *"0123456789", "m"]
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="</s>", pad_token="</s>", extra_special_tokens=special
    )


def save_tiny_llava(directory, tiled):
    tokenizer, sizes = make_tiny_tokenizer(image_token="<image>"), SIZES
    grids = {"image_grid_pinpoints": [[32, 64], [64, 64]]} if tiled else {}
    name = "LlavaNext" if tiled else "Llava"
    config = getattr(hf, f"{name}Config")(
        vision_config=hf.CLIPVisionConfig(**sizes, image_size=32, patch_size=8),
        text_config=hf.LlamaConfig(**sizes, vocab_size=len(tokenizer), eos_token_id=1),
        image_token_index=2,
        **grids,
    )
    torch.manual_seed(0)
    network = hf.AutoModelForImageTextToText.from_config(config)
    network.generation_config.do_sample = True
    network.save_pretrained(directory)
    images = hf.LlavaNextImageProcessorPil if tiled else hf.CLIPImageProcessorPil
    getattr(hf, f"{name}Processor")(
        images(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32}, **grids),
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template="<image> {{ messages[0].content[1].text }}",
    ).save_pretrained(directory)
    return directory


def run_request(model, request, precision="fp32"):
    runner = model.load(model.list_backends("cpu", precision)[0])
    try:
        return runner.forward([runner.preprocess(request)])[0]
    finally:
        runner.close()


@pytest.mark.parametrize("tiled", [False, True])
def test_llava_is_greedy_and_does_not_crop_a_wide_image(tmp_path, tiled):
    model = open_model(save_tiny_llava(tmp_path / "llava", tiled)).with_options({"max_tokens": 5})
    plain = np.zeros((100, 400, 3), np.uint8)
    marked = draw_boxes(plain, [(0, 30, 30, 70), (370, 30, 400, 70)])
    first, repeated, other = (
        run_request(model, VlmRequest.from_image(image, prompt="1 m"))
        for image in (plain, plain, marked)
    )
    assert (first.text, first.hidden_state.shape) == (repeated.text, (16,))
    assert np.abs(first.hidden_state - other.hidden_state).max() > 1e-4
    if tiled:
        network = hf.AutoModelForImageTextToText.from_pretrained(model.directory)
        processor = hf.AutoProcessor.from_pretrained(model.directory)
        inputs = processor(text="<image> 1 m", images=Image.fromarray(plain), return_tensors="pt")
        states = network(**inputs, output_hidden_states=True).hidden_states[-1]
        assert first.hidden_state == pytest.approx(states[0].mean(0).detach().numpy(), abs=1e-5)
        tokens = network.generate(**inputs, do_sample=False, max_new_tokens=5)[0, states.shape[1] :]
        assert first.text == processor.decode(tokens, skip_special_tokens=True).strip()
        assert first.truncated == (tokens[-1] != 1)


def make_tiny_qwen():
    names = {"image": "<|image_pad|>", "video": "<|video_pad|>", "start": "<s>"}
    tokenizer = make_tiny_tokenizer(**{f"{kind}_token": text for kind, text in names.items()})
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 1e4}
    text = SIZES | {"num_key_value_heads": 2, "vocab_size": len(tokenizer), "rope_parameters": rope}
    vision = {"depth": 2, "embed_dim": 16, "hidden_size": 16, "num_heads": 2}
    ids = {"image_token_id": 2, "video_token_id": 3, "vision_start_token_id": 4}
    parts = hf.Qwen2VLImageProcessor(), tokenizer, hf.Qwen2VLVideoProcessor()
    template = "<s> <|image_pad|> {{ messages[0].content[1].text }}"
    config = hf.Qwen2VLConfig(text_config=text, vision_config=vision, **ids)
    return config, hf.Qwen2VLProcessor(*parts, chat_template=template)


def make_tiny_internvl():
    names = {"context_image": "<c>", "start_image": "<i>", "end_image": "</i>", "video": "<v>"}
    tokenizer = make_tiny_tokenizer(**{f"{kind}_token": text for kind, text in names.items()})
    text = SIZES | {"model_type": "qwen2", "num_key_value_heads": 2, "vocab_size": len(tokenizer)}
    config = hf.InternVLConfig(vision_config=dict(SIZES), text_config=text, image_token_id=2)
    images = hf.GotOcr2ImageProcessor(size={"height": 448, "width": 448})
    template = "<c> {{ messages[0].content[1].text }}"
    parts = images, tokenizer, hf.InternVLVideoProcessor()
    return config, hf.InternVLProcessor(*parts, chat_template=template)


@pytest.mark.parametrize("make_model", [make_tiny_qwen, make_tiny_internvl])
def test_other_families_match_generate(tmp_path, make_model):
    pytest.importorskip("torchvision")
    torch.manual_seed(0)
    config, processor = make_model()
    network = hf.AutoModelForImageTextToText.from_config(config).eval()
    network.save_pretrained(tmp_path / "m"), processor.save_pretrained(tmp_path / "m")
    model, image = (
        open_model(tmp_path / "m").with_options({"max_tokens": 5}),
        make_scene_image(0, (280, 560)),
    )
    content = [{"type": "image", "image": Image.fromarray(image)}, {"type": "text", "text": "1 m"}]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}], tokenize=True, return_dict=True, return_tensors="pt"
    )
    states = network(**inputs, output_hidden_states=True).hidden_states[-1][0].detach()
    tokens = network.generate(**inputs, do_sample=False, max_new_tokens=5)[0, len(states) :]

    request = VlmRequest.from_image(image, prompt="1 m")
    exact, half = run_request(model, request), run_request(model, request, "bf16")
    assert exact.text == processor.decode(tokens, skip_special_tokens=True).strip()
    assert exact.hidden_state == pytest.approx(states.mean(0).numpy(), abs=1e-5)
    assert half.hidden_state == pytest.approx(exact.hidden_state, abs=0.05)
    if make_model is make_tiny_internvl:
        untiled = run_request(model.with_options({"tiling": False}), request)
        assert untiled.hidden_state != pytest.approx(exact.hidden_state, abs=1e-5)


@pytest.mark.parametrize("tokens", [20, 1100])
def test_attention_by_head_matches_sdpa(tokens):
    query, key, value = torch.randn(3, 2, tokens, 3, 8, generator=torch.manual_seed(0)).transpose(
        2, 3
    )
    actual, _ = compute_attention_by_head(
        torch.nn.Module(), query, key, value, None, is_causal=False, scaling=0.2
    )
    expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, scale=0.2)
    assert torch.allclose(actual, expected.transpose(1, 2), atol=1e-5)


def test_external_vlm_function_has_equal_findings(boards):
    Path("model.py").write_text(
        "import veridical\n"
        "@veridical.vision_language_model\n"
        "def predict(image, prompt, regions):\n"
        "    return f'{regions[0][2] - regions[0][0]} cm', image[::50, ::50, 0]\n"
    )
    in_process, external = (
        veridical.audit("model.py:predict", boards, probes="views", limit=1, options=options)
        for options in ({}, {"model.python": sys.executable})
    )
    assert in_process.finding_list == external.finding_list
    assert get_finding(external, "hidden_l2").value > 0


STUB_SOURCE = """
import types, numpy as np, torch

class Decoder(torch.nn.Module):
    def forward(self):
        return (torch.arange(6.0).view(1, 3, 2),)

class Model(torch.nn.Module):
    config, device = types.SimpleNamespace(image_aspect_ratio="pad"), "cpu"
    default_generation_config, decoder = {"do_sample": True}, Decoder()
    llm = types.SimpleNamespace(get_decoder=lambda: Model.decoder)

    def respond(self, text, greedy):
        assert greedy
        self.decoder(), self.decoder()
        return text

    def chat(self, image, msgs, tokenizer, sampling, num_beams, **_):
        return self.respond(msgs[0]["content"][1], not sampling and num_beams == 1)

    def generate_content(self, prompt, generation_config):
        return self.respond(prompt[1], not generation_config["do_sample"])

    def generate(self, tokens, images, depths, masks, do_sample, **_):
        areas = masks[0].sum((1, 2)).int().tolist()
        text = f"{Conversation.turns[-2]} {areas} {[*masks[0].shape]}<end>"
        return [self.respond(text, not do_sample)]

class Conversation:
    roles, sep, turns = "ua", "<end>", []
    copy = lambda self: self
    append_message = lambda self, role, text: self.turns.append(text)
    get_prompt = lambda self: ""

class Processor:
    def preprocess(self, mask, return_tensors):
        assert self.rescale_factor == 1 and not self.do_normalize
        return {"pixel_values": torch.tensor(mask[None])}

load = lambda path, **_: Model()
AutoModel = AutoTokenizer = types.SimpleNamespace(from_pretrained=load)
tokenizer = types.SimpleNamespace(decode=lambda text, **_: text)
eval_spatial = types.SimpleNamespace(
    get_depth_predictor=lambda: (1, 2),
    get_depth_map=lambda image, model, transform: image,
    load_pretrained_model=lambda *_: (tokenizer, Model(), Processor(), 0),
    pad_to_square=lambda mask: np.pad(mask, [(10, 10), (0, 0)]),
    conv_templates={"llama_3": Conversation()},
    tokenizer_image_token=lambda *_, **__: torch.zeros(1),
    IMAGE_TOKEN_INDEX=-200,
    process_images=lambda *_: torch.zeros(1),
)
"""


@pytest.mark.parametrize(
    ("alias", "text"),
    [
        ("minicpm-v-2.6", "Region[1] to Region[0]?"),
        ("vila-1.5-3b", "Region[1] to Region[0]?"),
        ("spatial-rgpt", "<image>\n<mask> <depth> to <mask> <depth>? [6, 4] [2, 40, 40]"),
    ],
)
def test_research_vlms_follow_their_authors_calling_conventions(monkeypatch, alias, text):
    for file in ("llava/__init__.py", "llava/eval.py", "transformers.py"):
        Path("site", file).parent.mkdir(parents=True, exist_ok=True)
        Path("site", file).write_text(STUB_SOURCE)
    monkeypatch.setenv("PYTHONPATH", str(Path("site").resolve()))
    options = {"weights": "site", "python": sys.executable, "allow_remote_code": True}
    model = wrap_external_model(open_model(alias).with_options(options | {"max_tokens": 2}))
    assert model.get_info().marks == ("regions" if alias == "spatial-rgpt" else "drawn")
    image, regions = np.zeros((20, 40, 3), np.uint8), ((0, 0, 2, 2), (5, 5, 8, 7))
    output = run_request(
        model, VlmRequest.from_image(image, prompt="Region[1] to Region[0]?", regions=regions)
    )
    assert (output.text, output.truncated, output.hidden_state.tolist()) == (text, True, [2, 3])


@pytest.mark.weights
def test_smolvlm_returns_text_and_hidden_state():
    options = {"model.tiling": False, "views.changed_views": 1}
    run = veridical.audit("smolvlm-256m", probes="views", limit=1, options=options)
    rows = run.rows("views")
    assert get_finding(run, "parse_rate").value > 0.5
    assert (rows.loc[rows["change"] == "other scene", "l2"] > 0).all()
