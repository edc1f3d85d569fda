"""Choosing a family, adding one, and what the built-in ones say about real checkpoints' configs."""

import json
import subprocess
import sys

import pytest
from PIL import Image

from harness import families
from harness.checkpoints.checkpoint import Checkpoint
from harness.core.case import Turn
from harness.core.errors import InputError
from harness.families import Family, family_for, register_family
from harness.tiny import write_tiny


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(families, "_registered", [])
    families._installed.cache_clear()
    yield
    families._installed.cache_clear()


@pytest.fixture
def family_of(tmp_path):
    def make(model_type, config=None, **files):
        for name, data in {"config": {"model_type": model_type, **(config or {})}, **files}.items():
            (tmp_path / f"{name}.json").write_text(json.dumps(data))
        return family_for(Checkpoint("model", tmp_path))

    return make


def define(**members):
    return type("Mine", (Family,), {"name": "mine", "model_types": ("llama",), **members})


def install(folder, monkeypatch, module, source, target):
    (folder / f"{module}.py").write_text(source)
    info = folder / f"{module}-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {module}\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[vllm_parity.families]\ntheirs = {module}{target}\n")
    monkeypatch.syspath_prepend(folder)


def test_the_model_type_selects_the_family(family_of):
    assert family_of("llava_next").name == "llava-next"
    assert type(family_of("unheard_of")) is Family


def test_an_unknown_name_lists_the_known_ones(tmp_path):
    with pytest.raises(InputError, match=r"'lava'.*llava-next"):
        write_tiny("lava", tmp_path)


def test_finding_the_families_imports_no_engine():
    code = (
        "import sys; from harness.families import _built_in; assert _built_in(); "
        "print(sorted({'torch', 'transformers', 'vllm'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_a_users_family_wins_and_the_latest_wins_most(family_of):
    first, second = define(), define()
    assert register_family(first) is first
    assert type(family_of("llama")) is first
    register_family(second)
    assert type(family_of("llama")) is second


@pytest.mark.parametrize(
    "members",
    [
        {"name": "generic"},
        {"model_types": "llama"},
        {"model_types": ()},
        {"max_images": -1},
        {"engine_args": ["a"]},
        {"default_prompt": None},
        {"prompt": "USER: {}"},
    ],
)
def test_registration_names_the_family_and_its_fault(members):
    with pytest.raises(InputError, match=f"Mine needs .*`{next(iter(members))}`"):
        register_family(define(**members))


def test_only_a_subclass_can_be_registered():
    with pytest.raises(InputError, match=r"dict.* not a subclass"):
        register_family(dict)


@pytest.mark.parametrize(("module", "target"), [("by_class", ":Theirs"), ("by_module", "")])
def test_an_entry_point_adds_a_family(tmp_path, monkeypatch, family_of, module, target):
    source = "from harness.families import Family\nclass Theirs(Family): name, model_types = 'x', ('llama',)"
    install(tmp_path, monkeypatch, module, source, target)
    assert family_of("llama").name == "x"


def test_a_broken_entry_point_is_named(tmp_path, monkeypatch, family_of):
    install(tmp_path, monkeypatch, "broken_family", "1 / 0", ":Theirs")
    with pytest.raises(InputError, match=r"theirs = broken_family:Theirs.*ZeroDivisionError"):
        family_of("llama")


def writes(cls, folder, seed):
    (folder / "config.json").write_text(str(seed))
    if seed == 13:
        raise RuntimeError("interrupted")


def test_a_tiny_checkpoint_appears_whole_or_not_at_all(tmp_path):
    register_family(define(write_tiny=classmethod(writes)))
    with pytest.raises(RuntimeError, match="interrupted"):
        write_tiny("mine", tmp_path / "out", seed=13)
    assert not list(tmp_path.iterdir())
    write_tiny("mine", tmp_path / "new" / "out", seed=2)
    assert (tmp_path / "new" / "out" / "config.json").read_text() == "2"


def test_a_tiny_checkpoint_can_fill_the_working_directory(tmp_path, monkeypatch):
    register_family(define(write_tiny=classmethod(writes)))
    monkeypatch.chdir(tmp_path)
    write_tiny("mine", ".")
    with open("config.json") as file:
        assert file.read() == "0"


@pytest.mark.parametrize(
    ("name", "target", "message"),
    [
        ("llama", ".", "not an empty folder"),
        ("llama", "notes", "not an empty folder"),
        ("llama", "notes/below", "cannot be written"),
        ("whisper", "new", "no tiny checkpoint for 'whisper'.*llava"),
        ("lama", "new", "no tiny checkpoint for 'lama'"),
    ],
)
def test_write_tiny_refuses_and_leaves_the_folder_as_it_was(tmp_path, name, target, message):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(InputError, match=message):
        write_tiny(name, tmp_path / target)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("model_type", "config", "expected"),
    [
        ("llava", {}, "USER: <image>\nA? ASSISTANT: B.</s>USER: C? ASSISTANT:"),
        (
            "llava_next",
            {"text_config": {"model_type": "mistral"}},
            "[INST] <image>\nA? [/INST] B.</s>[INST] C? [/INST]",
        ),
        (
            "qwen2_vl",
            {},
            "<|im_start|>user\n<|vision_start|><|image_pad|><|vision_end|>A?<|im_end|>\n"
            "<|im_start|>assistant\nB.<|im_end|>\n<|im_start|>user\nC?<|im_end|>\n<|im_start|>assistant\n",
        ),
        (
            "idefics3",
            {},
            "User:<image>A?<end_of_utterance>\nAssistant: B.<end_of_utterance>\n"
            "User: C?<end_of_utterance>\nAssistant:",
        ),
    ],
)
def test_a_prompt_form_is_used_only_without_a_chat_template(family_of, model_type, config, expected):
    turns = [Turn("user", "<image>A?"), Turn("assistant", "B."), Turn("user", "C?")]
    assert family_of(model_type, config).prompt(turns) == expected
    assert family_of(model_type, config, tokenizer_config={"chat_template": "x"}).prompt(turns) is None


def test_whisper_is_told_a_language_only_if_it_knows_several(family_of):
    tables = {"lang_to_id": {"<|en|>": 50259}, "task_to_id": {"transcribe": 50359}}
    several = {"decoder_start_token_id": 50258, "no_timestamps_token_id": 50363, "is_multilingual": True}
    family = family_of("whisper", generation_config={**several, **tables})
    assert family.decoder_prompt() == [50258, 50259, 50359, 50363]
    english = {"decoder_start_token_id": 50257, "no_timestamps_token_id": 50362, "is_multilingual": False}
    assert family_of("whisper", generation_config=english).decoder_prompt() == [50257, 50362]


def test_whisper_falls_back_on_its_tokenizer(family_of):
    config = {"decoder_start_token_id": 50257, "vocab_size": 51864}
    with pytest.raises(InputError, match=r"notimestamps.*generation_config"):
        family_of("whisper", config).decoder_prompt()
    assert family_of("whisper", config, added_tokens={"<|notimestamps|>": 7}).decoder_prompt() == [50257, 7]


def test_smolvlm_is_quick_with_one_tile_and_has_edges_at_each_row_of_tiles(family_of):
    processor = {"size": {"longest_edge": 1536}, "max_image_size": {"longest_edge": 384}}
    family = family_of("smolvlm", preprocessor_config=processor)
    assert family.quick_processor_args() == {"size": {"longest_edge": 384}}
    assert {(384, 96), (384, 97), (384, 192), (384, 193)} <= set(family.edge_sizes({}))
    assert len(family.edge_sizes({})) <= 16


def test_llava_pads_only_if_its_checkpoint_asks_and_knows_nothing_of_other_towers(family_of):
    image = Image.new("RGB", (40, 20), "white")
    processor = {"image_processor_type": "LlavaImageProcessor", "size": 336, "crop_size": 336}
    cropped = family_of("llava", preprocessor_config=processor).recipe(image, {})
    padded = family_of("llava", preprocessor_config={**processor, "do_pad": True}).recipe(image, {})
    assert cropped.placeholders == padded.placeholders == 576
    assert cropped.pixels[0, 0, 0] > 1.9
    assert abs(padded.pixels[0, 0, 0]) < 0.02
    pixtral = family_of("llava", {"vision_config": {"model_type": "pixtral"}}, preprocessor_config=processor)
    assert pixtral.recipe(image, {}) is None
