"""The sizes of the language-model sweep."""

from dataclasses import dataclass

from capmoe.sweep.tasks.language.model import ModelConfig


@dataclass(frozen=True, kw_only=True)
class Preset:
    model: ModelConfig
    batch_size: int
    steps: int
    learning_rate: float
    held_out_batches: int
    bf16_on_cpu: bool = False
    accumulate: int = 1  # batches in a step


PRESETS = {
    # Small enough for emulated kernels, and it takes the paths of a real run on a GPU: it computes
    # in bf16, and its 96 tokens a batch are too many for a decoding step.
    "tiny": Preset(
        model=ModelConfig(
            context=24, num_layers=1, num_heads=2, d_model=64, d_hidden=64, num_experts=4, top_k=2
        ),
        batch_size=4,
        steps=3,
        learning_rate=1e-2,
        held_out_batches=1,
        bf16_on_cpu=True,
    ),
    # 2,048 tokens a batch: minutes on one CPU core.
    "small": Preset(
        model=ModelConfig(
            context=64, num_layers=2, num_heads=2, d_model=64, d_hidden=64, num_experts=8, top_k=2
        ),
        batch_size=32,
        steps=200,
        learning_rate=1e-2,
        held_out_batches=32,
    ),
    # 32,768 tokens a batch. A run reads about as many bytes as the default text has, so it has
    # no chance to learn that text by heart.
    "large": Preset(
        model=ModelConfig(
            context=512,
            num_layers=8,
            num_heads=12,
            d_model=768,
            d_hidden=1536,
            num_experts=16,
            top_k=2,
        ),
        batch_size=64,
        steps=300,
        learning_rate=1e-3,
        held_out_batches=100,
    ),
}
