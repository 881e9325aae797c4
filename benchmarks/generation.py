"""SmolLM2's decoding with each type of weights, against eager, llama.cpp and the speed of memory; and its perplexity.

llama.cpp is raced if ``llama-bench`` is on the PATH.
"""

import json
import math
import shutil
import statistics
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
from printing import header, row
from six import MODELS

import tilewright as tw
from tilewright.api.hub import load_causal, load_tokenizer
from tilewright.targets.cpu.machine import host
from tilewright.targets.cpu.roofline import memory_speed

THREADS, TOKENS, TURNS, PASSAGES, PASSAGE = 2, 64, 7, 8, 512
#: The bytes of a weight, and the type of llama.cpp that it is raced against. Its F16 is faster than its BF16.
TYPES = {"f32": (4, "F32"), "bf16": (2, "F16"), "int8": (1, "Q8_0")}
PROMPTS = ("The capital of France is", "def fibonacci(n):", "Once upon a time, in a land far away, " * 6, "1, 2, 3,")


class Clock(list):
    """A streamer that notes when each token comes."""

    def put(self, _):
        self.append(time.perf_counter())

    def end(self):
        pass


def tokens_a_second(generate, prompt):
    generate(prompt, max_new_tokens=TOKENS + 1, do_sample=False, eos_token_id=None, streamer=(clock := Clock()))
    return (len(clock) - 2) / (clock[-1] - clock[1])


def write_gguf(model, kind, path):
    """Only for timing: it has no tokenizer, and its queries and keys are not in llama.cpp's order."""
    import gguf

    config, writer, kind = model.config, gguf.GGUFWriter(path, "llama"), gguf.GGMLQuantizationType[kind]
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        own = kind if weight.ndim > 1 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(names.get_name(name, (".weight",)), gguf.quantize(weight.numpy(), own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp(path):
    command = ["llama-bench", "-m", path, "-p", "0", "-n", str(TOKENS), "-t", str(THREADS), "-r", "1", "-o", "json"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)[0]["avg_ts"]


def perplexity(model, passages, weight_dtype):
    program = tw.compile(model, (passages[:1],), {"use_cache": False}, weight_dtype=weight_dtype)
    logits = (program(each[None], use_cache=False).logits[0, :-1] for each in passages)
    return math.exp(statistics.mean(map(float, map(torch.nn.functional.cross_entropy, logits, passages[:, 1:]))))


def agreement(name):
    model, tokenizer = load_causal(MODELS[name]), load_tokenizer(MODELS[name])
    greedy = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS, "do_sample": False}
    prompts = [tokenizer(text, return_tensors="pt") for text in PROMPTS]
    same = sum(torch.equal(tw.generate(model, **each, **greedy), model.generate(**each, **greedy)) for each in prompts)
    print(f"{name}: {TOKENS} greedy tokens equal eager's for {same} of {len(PROMPTS)} prompts.")


@torch.no_grad()
def main():
    torch.set_num_threads(THREADS)
    model, tokenizer = load_causal(MODELS["SmolLM2-135M"]), load_tokenizer(MODELS["SmolLM2-135M"])
    prompt = tokenizer(PROMPTS[0], return_tensors="pt").input_ids
    text = tokenizer("\n".join(topics[name] for name in sorted(topics))[:100_000], return_tensors="pt").input_ids
    passages = text[0, : PASSAGES * PASSAGE].reshape(PASSAGES, PASSAGE)
    racers = {
        "memory": lambda: memory_speed(host(), THREADS),
        "eager": partial(tokens_a_second, model.generate, prompt),
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, (_, kind) in TYPES.items():
            racers[name] = partial(
                tokens_a_second, tw.compile_generator(model, weight_dtype=name, threads=THREADS), prompt
            )
            if shutil.which("llama-bench"):
                write_gguf(model, kind, path := str(Path(folder) / f"{name}.gguf"))
                racers[kind] = partial(llama_cpp, path)
        turns = [{name: race() for name, race in racers.items()} for _ in range(TURNS + 1)][1:]

    def median(name, against=None):
        return statistics.median(turn[name] / turn.get(against, 1) for turn in turns)

    weights = sum(x.numel() for x in model.parameters() if x.ndim > 1)
    print(f"Memory gives {median('memory') / 1e9:.1f} GB/s, and eager {median('eager'):.1f} tokens a second.\n")
    header(
        "Weights",
        "Tokens a second",
        "Eager",
        "f32",
        "Of memory's speed",
        "llama.cpp",
        "Against it",
        "Perplexity",
        "Change",
    )
    scores = {name: perplexity(model, passages, name) for name in TYPES}
    for name, (size, kind) in TYPES.items():
        peer = (f"{median(kind):.1f} ({kind})", f"{median(name, kind):.2f}×") if kind in racers else ("", "")
        ratios = (f"{median(name, other):.2f}×" for other in ("eager", "f32"))
        share, change = median(name, "memory") * weights * size, scores[name] / scores["f32"] - 1
        row(name, f"{median(name):.1f}", *ratios, f"{share:.0%}", *peer, f"{scores[name]:.3f}", f"{change:+.2%}")
    print()
    for name in ("GPT-2", "SmolLM2-135M"):
        agreement(name)


if __name__ == "__main__":
    main()
