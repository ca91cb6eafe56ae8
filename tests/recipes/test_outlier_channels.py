"""`recipes/outlier_channels.py`, launched as a user launches it, on a tiny model in a folder."""

import re
from pydoc_data.topics import topics

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from tests.support.processes import REPO, run_recipe

WORDS = ["?", "the", "a", "of", "is", "to", "in", "and", "object", "class"]
CONTEXT, SAMPLES, PLANTED = 16, 6, 11


def save_model(folder):
    """Its second block adds 50 to one channel."""
    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": CONTEXT, "vocab_size": len(WORDS)}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval()
    model.transformer.h[1].mlp.c_proj.bias.data[PLANTED] = 50
    model.save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return model


def activations(model):
    """Each module's input and output for the recipe's samples in one batch, as (tokens, channels) in float64."""
    tokens = [WORDS.index(word) if word in WORDS else 0 for word in "\n".join(topics.values()).split()]
    stride = len(tokens) // CONTEXT // SAMPLES * CONTEXT
    inputs, outputs = {}, {}
    for name, module in model.named_modules(prefix="model"):
        if re.search(r"(h\.\d|c_attn|c_proj|c_fc|lm_head)$", name):

            def keep(module, args, output, name=name):
                output = output[0] if isinstance(output, tuple) else output
                inputs[name], outputs[name] = (x.detach().flatten(0, 1).double() for x in (args[0], output))

            module.register_forward_hook(keep)
    model(torch.tensor([tokens[i * stride :][:CONTEXT] for i in range(SAMPLES)]))
    return inputs, outputs


def test_it_finds_a_planted_channel_saves_true_ranges_and_refuses_too_long_a_context(tmp_path):
    inputs, outputs = activations(save_model(tmp_path / "tiny"))
    # Jobs run in order, so one launch covers both.
    sweep = ["--multirun", "hydra.sweep.dir=sweep", f"data.context={CONTEXT},{CONTEXT + 1}"]
    output = run_recipe(
        REPO / "recipes" / "outlier_channels.py",
        *sweep,
        "model.name=tiny",
        f"data.samples={SAMPLES}",
        "trainer.accelerator=cpu",
        env={"HF_HUB_OFFLINE": "1", "COLUMNS": "120"},
        exit_code=1,
    )
    assert f"has only {CONTEXT} positions" in output
    assert "Traceback" not in output

    blocks = [f"model.transformer.h.{i}" for i in range(2)]
    rows = dict(re.findall(r"^(model\S+) +(.*)", output, re.MULTILINE))
    assert list(rows) == blocks
    for block, row in rows.items():
        values, channels = outputs[block].abs().amax(0).topk(3)
        shown = re.findall(r"(\d+): (\S+)", row)
        assert [int(channel) for channel, _ in shown] == channels.tolist()
        assert [float(value) for _, value in shown] == pytest.approx(values.tolist(), rel=1e-3)
    assert re.search(r"(\d+):", rows[blocks[1]])[1] == str(PLANTED)

    ranges = {"absmax": lambda x: x.abs().amax(0), "min": lambda x: x.amin(0), "max": lambda x: x.amax(0)}
    norms = {"l2": lambda x: x.norm(dim=0), "sumsq": lambda x: x.square().sum(0)}
    linear = [name for name in outputs if name not in blocks]
    for label, tensors, stats in [
        ("channel_range.validate", outputs, ranges),
        ("input_channel_range.0.validate", inputs, ranges),
        ("channel_norms.validate", inputs, norms),
    ]:
        (path,) = tmp_path.glob(f"sweep/0/monitorkit/*/channels/{label}.safetensors")
        assert str(path.relative_to(tmp_path)) in output
        expected = {f"{name}/{stat}": formula(tensors[name]) for name in linear for stat, formula in stats.items()}
        torch.testing.assert_close(load_file(path), expected, rtol=1e-4, atol=1e-6)
