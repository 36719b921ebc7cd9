"""The host's time for the two passes of a fine-tuning step of ModernBERT-base, with the launches stubbed.

It is taken twice. On the meta device torch works out most shapes in Python, which a card's run does not pay for, and
there is no autocast. On the CPU, a model of the same depth is so narrow that its arithmetic takes next to no time.
It uses nothing that af38490 lacks, so that it can time that too.
"""

import time

import torch
import triton
from transformers import ModernBertConfig

from flexbert import FlexBertForSequenceClassification
from flexbert.convert.huggingface import config_from
from flexbert.kernels.packing import Packing
from flexbert.kernels.select import choose_kernels


def stub_launches():
    def forward(q, *unused, **options):
        return torch.empty_like(q), q.new_empty(0), q.new_empty(0), q.new_empty(0), q.new_empty(0)

    triton.runtime.JITFunction.run = lambda *arguments, **options: None
    torch.backends.mkldnn.enabled = False  # it takes longer to set a small product up than a card to launch one
    torch.library.impl("aten::_flash_attention_forward", "cpu", forward)
    torch.library.impl(
        "aten::_flash_attention_backward",
        "cpu",
        lambda grad, *unused, **options: [torch.empty_like(grad) for _ in "qkv"],
    )


def step_of(device, sizes, lengths):
    config = config_from(ModernBertConfig(**sizes).to_dict(), "base").model_copy(update={"pooling_type": "mean"})
    kernels = choose_kernels(config, torch.device("meta"), torch.bfloat16)
    with torch.device(device):
        model = FlexBertForSequenceClassification(config).to(torch.bfloat16 if device == "meta" else torch.float32)
        counts = {"input_ids": sum(lengths), "target_indices": len(lengths), "labels": len(lengths)}
        inputs = {name: torch.zeros(count, dtype=torch.int32) for name, count in counts.items()}
    model.bert.kernels, packing = lambda: kernels, Packing.of_lengths(lengths).to(device)

    def step():
        started = time.process_time()
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(**inputs, packing=packing).loss
        loss.backward()
        model.zero_grad()
        return time.process_time() - started

    return step


def main():
    stub_launches()
    narrow = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "vocab_size": 8}
    narrow |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0)
    for device, sizes, lengths in (("meta", {}, [25] * 32), ("cpu", narrow, [2])):
        step = step_of(device, sizes, lengths)
        print(f"{device}: {1e3 * min(step() for _ in range(60)):.1f} ms")


if __name__ == "__main__":
    main()
