"""Generators for both boards: ttnn's verdict on the emitted loop, and the simulator's logits over a fixed text."""

import torch
from printing import header, row
from six import MODELS

import tilewright as tw
from tilewright.api.hub import load_causal, load_tokenizer
from tilewright.targets.tenstorrent.mock.judge import Judge

MAX_LENGTH, PROMPT = 256, 8
TEXT = (
    "A compiler reads a program that people wrote, and writes one that a machine can run. It does so in small "
    "steps, each of which is easy to check. The first steps find out what the program means, and the last ones "
    "choose where each number is kept, so that the machine seldom has to wait for its memory."
)


def correlations(generator, model, tokens):
    """At each step, with the text's own token fed to the next."""

    def forced(before, scores):
        return torch.nn.functional.one_hot(tokens[:, before.shape[1]], scores.shape[1]).float()

    steps = {"max_new_tokens": tokens.shape[1] - PROMPT, "logits_processor": [forced], "do_sample": False}
    ours = generator(tokens[:, :PROMPT], **steps, output_logits=True, return_dict_in_generate=True).logits
    theirs = model(tokens).logits[0, PROMPT - 1 : -1]
    return [float(torch.corrcoef(torch.stack(pair))[0, 1]) for pair in zip(torch.cat(ours), theirs, strict=True)]


@torch.no_grad()
def main():
    header("Model", "Board", "ttnn", "Steps", "Lowest PCC")
    for name in ("GPT-2", "SmolLM2-135M"):
        model, tokens = load_causal(MODELS[name]), load_tokenizer(MODELS[name])(TEXT, return_tensors="pt").input_ids
        for board in ("n150", "p150"):
            generator = tw.compile_generator(model, MAX_LENGTH, target=board, device="sim")
            with Judge(generator._steps.variants.options.chip.architecture) as judge:
                verdict = str(generator._compiled.loop.check(judge) or "accepted")
            found = correlations(generator, model, tokens)
            row(name, board, verdict, str(len(found)), f"{min(found):.4f}")


if __name__ == "__main__":
    main()
