"""Trains small forms of real architectures in checked mode, with a validation between. None may raise an alarm.
Then it breaks two of them, which must.

The models of torchvision are left out where that is not installed.
"""

import argparse
import importlib.util
import sys
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

import analysis
import tracer

BATCH, LENGTH, WORDS = 4, 16, 60
SIZES = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
TEXT = dict(SIZES, vocab_size=WORDS, max_position_embeddings=64)
IMAGE = dict(SIZES, image_size=16, patch_size=4)
Program = tuple[nn.Module, Callable[[], torch.Tensor]]


def tokens(length: int = LENGTH) -> torch.Tensor:
    return torch.randint(3, WORDS, (BATCH, length))


def padding_mask() -> torch.Tensor:
    return (torch.arange(LENGTH) < torch.tensor([[16], [13], [9], [16]])).long()


def images(size: int = 16) -> torch.Tensor:
    return torch.randn(BATCH, 3, size, size)


def classes() -> torch.Tensor:
    return torch.randint(3, (BATCH,))


def with_loss(model: nn.Module, inputs: Callable[[], dict[str, Any]]) -> Program:
    return model, lambda: model(**inputs()).loss


def causal(config: Any) -> Program:
    def inputs() -> dict[str, Any]:
        ids, mask = tokens(), padding_mask()
        return dict(input_ids=ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100))

    return with_loss(hf.AutoModelForCausalLM.from_config(config), inputs)


def masked(config: Any) -> Program:
    def inputs() -> dict[str, Any]:
        ids, is_hidden = tokens(), torch.rand(BATCH, LENGTH) < 0.3
        return dict(input_ids=ids.masked_fill(is_hidden, 2), labels=ids.masked_fill(~is_hidden, -100))

    return with_loss(hf.AutoModelForMaskedLM.from_config(config), inputs)


def translating(config: Any) -> Program:
    model = hf.AutoModelForSeq2SeqLM.from_config(config)
    return with_loss(model, lambda: dict(input_ids=tokens(), attention_mask=padding_mask(), labels=tokens(12)))


def seeing(config: Any) -> Program:
    model = hf.AutoModelForImageClassification.from_config(config)
    return with_loss(model, lambda: dict(pixel_values=images(), labels=classes()))


def contrastive() -> Program:
    model = hf.CLIPModel(hf.CLIPConfig(text_config=dict(TEXT, bos_token_id=0, eos_token_id=2), vision_config=IMAGE))
    return with_loss(model, lambda: dict(input_ids=tokens(), pixel_values=images(), return_loss=True))


def from_torchvision(name: str) -> Program:
    import torchvision

    model = torchvision.models.get_model(name, num_classes=3)
    return model, lambda: F.cross_entropy(model(images(64)), classes())


def gpt2() -> Program:
    return causal(hf.GPT2Config(n_embd=32, n_layer=2, n_head=2, vocab_size=WORDS, bos_token_id=0, eos_token_id=0))


def vit() -> Program:
    return seeing(hf.ViTConfig(**IMAGE, num_labels=3, hidden_dropout_prob=0.1))


def gpt2_without_a_mask() -> Program:
    model, loss = gpt2()
    attention = model.transformer.h[1].attn
    forward, no_mask = attention.forward, torch.zeros(BATCH, 1, LENGTH, LENGTH)
    attention.forward = lambda *args, **options: forward(*args, **options | dict(attention_mask=no_mask))
    return model, loss


def vit_with_swapped_axes() -> Program:
    model, loss = vit()
    block = [module for module in model.modules() if type(module).__name__ == "ViTLayer"][1]
    forward = block.forward
    block.forward = lambda x, *args, **options: forward(x.transpose(0, 1), *args, **options).transpose(0, 1)
    return model, loss


class Case(NamedTuple):
    make: Callable[[], Program]
    checked: tuple[str, ...] = ("sample_leak",)
    """The probes that must have had something to test."""
    alarm: tuple[str, str] | None = None
    """Its kind, and a part of its module's path."""


BOTH = "sample_leak", "future_leak"
_T5 = dict(vocab_size=WORDS, d_model=32, d_ff=64, d_kv=16, num_layers=2, num_heads=2, decoder_start_token_id=0)
_BART = dict(vocab_size=WORDS, d_model=32, encoder_layers=1, decoder_layers=2, encoder_ffn_dim=64, decoder_ffn_dim=64)
_STAGES = dict(num_labels=3, depths=[1, 1])
CASES = {
    "GPT-2": Case(gpt2, BOTH),
    "Llama": Case(lambda: causal(hf.LlamaConfig(**TEXT, num_key_value_heads=1)), BOTH),
    "Mixtral": Case(lambda: causal(hf.MixtralConfig(**TEXT, num_key_value_heads=1, output_router_logits=True)), BOTH),
    "Mamba": Case(lambda: causal(hf.MambaConfig(vocab_size=WORDS, hidden_size=16, num_hidden_layers=2)), BOTH),
    "BERT": Case(lambda: masked(hf.BertConfig(**TEXT))),
    "T5": Case(lambda: translating(hf.T5Config(**_T5)), BOTH),
    "BART": Case(lambda: translating(hf.BartConfig(**_BART)), BOTH),
    "ViT": Case(vit),
    "Swin": Case(
        lambda: seeing(
            hf.SwinConfig(**_STAGES, image_size=16, patch_size=2, embed_dim=12, window_size=2, num_heads=[2, 2])
        )
    ),
    "ConvNeXt": Case(
        lambda: seeing(hf.ConvNextConfig(**_STAGES, num_stages=2, hidden_sizes=[8, 16], drop_path_rate=0.1))
    ),
    "CLIP": Case(contrastive),
    "GPT-2 without a causal mask": Case(gpt2_without_a_mask, BOTH, ("future_leak", "transformer.h.1.attn")),
    "ViT with two axes swapped": Case(vit_with_swapped_axes, alarm=("sample_leak", ".1")),
}
if importlib.util.find_spec("torchvision"):
    for _name in ("resnet18", "mobilenet_v3_small", "shufflenet_v2_x0_5"):
        CASES[f"torchvision's {_name}"] = Case(lambda name=_name: from_torchvision(name))


def train(case: Case, steps: int) -> None:
    torch.manual_seed(0)
    tracer.set_checked_mode(True)
    tracer.api.choose(dict(stop_after=1 << 30))  # which lists the checks that have run
    model, loss = case.make()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for step in range(steps):
        model.train()
        loss().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % 4 == 1:
            model.eval()
            with torch.no_grad():
                loss()


def faults_of(case: Case, run: analysis.Run) -> list[str]:
    alarms, topics = run.alarms().drop_duplicates("alarm_id"), set(run.notes().topic)
    faults = [f"{kind} had nothing to test" for kind in case.checked if f"checked: {kind}" not in topics]
    kind, module = case.alarm or (None, "")
    is_wanted = (alarms.kind == kind) & alarms.module.fillna("").str.contains(module, regex=False)
    return faults + list(alarms.message[~is_wanted]) + [f"no {kind} alarm"] * (bool(kind) and not is_wanted.any())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--steps", type=int, default=24)
    args, failed = parser.parse_args(), 0
    with tempfile.TemporaryDirectory() as store:
        for name in args.only:
            tracer.configure(dir=store, run=name)
            train(CASES[name], args.steps)
            tracer.finish()
            faults = faults_of(CASES[name], analysis.open_run(store, name))
            print(f"{name}: {'; '.join(faults) or 'as expected'}", flush=True)
            failed += bool(faults)
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
