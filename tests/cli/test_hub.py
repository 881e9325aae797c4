"""``hf:`` sources that must not load, in folders made here."""

import json

import pytest
import safetensors.torch
import torch
import transformers
from commands import tilewright
from generation.models import small, word_tokenizer

COMMANDS = ["run hf:{}", "generate hf:{} w1 --max-new-tokens 1"]
UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture
def folder(tmp_path):
    for each in small("llama", num_hidden_layers=1), word_tokenizer():
        each.save_pretrained(tmp_path)
    return tmp_path


def change_weights(folder, changes):
    file = folder / "model.safetensors"
    weights = {name: x.clone() for name, x in safetensors.torch.load_file(file).items()} | changes
    safetensors.torch.save_file({name: x for name, x in weights.items() if x is not None}, file, {"format": "pt"})


def change_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("command", COMMANDS)
def test_a_missing_weight_is_named(folder, command):
    change_weights(folder, {UP: None})
    status, out, err = tilewright(command.format(folder))
    assert (status, out) == (1, "") and "lacks weights" in err and UP in err


def test_a_weight_that_only_training_reads_may_be_missing(tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    sizes |= {"conv_dim": [8], "conv_stride": [5], "conv_kernel": [10], "num_conv_pos_embeddings": 4}
    transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**sizes)).save_pretrained(tmp_path)
    assert "masked_spec_embed" in safetensors.torch.load_file(tmp_path / "model.safetensors")
    change_weights(tmp_path, {"masked_spec_embed": None})
    assert tilewright(f"compile hf:{tmp_path} --shape 1x100 --emit ttir").status == 0


@pytest.mark.parametrize("command", COMMANDS)
def test_a_weight_of_another_shape_is_named(folder, command):
    change_weights(folder, {UP: torch.zeros(3, 5)})
    status, _, err = tilewright(command.format(folder))
    assert status == 1 and UP in err and "[3, 5]" in err and "\x1b" not in err


def test_a_cause_of_several_lines_is_shown_whole(folder):
    change_json(folder / "config.json", hidden_size="wide")
    status, _, err = tilewright(f"run hf:{folder}")
    assert status == 1 and "hidden_size" in err and "wide" in err


def test_a_damaged_generation_config_is_not_ignored(folder):
    (folder / "generation_config.json").write_text('{"max_length": 5,')
    status, _, err = tilewright(COMMANDS[1].format(folder))
    assert status == 1 and "generation_config.json" in err


@pytest.mark.parametrize(
    ("command", "part"), [*((each, "model") for each in [*COMMANDS, "report hf:{}"]), (COMMANDS[1], "tokenizer")]
)
def test_a_repositorys_code_is_never_run(folder, command, part):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w').close()\n")
    if part == "model":
        classes = dict.fromkeys(("AutoConfig", "AutoModel", "AutoModelForCausalLM"), "own.Own")
        change_json(folder / "config.json", model_type="own", auto_map=classes)
    else:
        (folder / "alone").mkdir()
        word_tokenizer().save_pretrained(folder / "alone")
        (folder / "own.py").rename(folder / "alone/own.py")
        classes = {"AutoTokenizer": ["own.Own", None]}
        change_json(folder / "alone/tokenizer_config.json", tokenizer_class="Own", auto_map=classes)
        command += " --tokenizer {0}/alone"
    status, out, err = tilewright(command.replace("{}", "{0}").format(folder), stdin="y\n" * 3)
    assert (status, out) == (1, "") and "never runs a repository's code" in err and not (folder / "ran").exists()
