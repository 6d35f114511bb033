"""Pretrain a small MoE language model with current methods, on the bytes of Python's help texts.

torchrun --nproc-per-node 2 examples/pretrain.py --out DIR [--steps N] [--every N]

It has FSDP2 in bf16, expert parallelism with a pool and two replicas on each rank, accumulation,
the global-batch balance loss and recomputation. Now and then it saves a distributed checkpoint,
from which the same command resumes to the same bits.
"""

import argparse
import hashlib
import os
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import capmoe
from capmoe.parallel import clip_grad_norm_, expert_parallel, expert_parameters, sum_stats

WIDTH, HEADS, LAYERS, EXPERTS_PER_RANK, TOP_K = 64, 2, 2, 8, 4
BATCH, CONTEXT, ACCUMULATE = 2, 64, 2
TEXT = torch.tensor(list("".join(topics.values()).encode()))


class Block(nn.Module):
    def __init__(self, ranks: int) -> None:
        super().__init__()
        self.attention_norm, self.moe_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.moe = capmoe.MoE(
            WIDTH, WIDTH // 2, EXPERTS_PER_RANK * ranks, TOP_K, capacity_factor=1.0,
            pools=ranks, replicas=2, balance="global", recompute=True,
        )  # fmt: skip

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (
            self.qkv(self.attention_norm(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        )
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.moe(self.moe_norm(x))


class Model(nn.Module):
    def __init__(self, ranks: int) -> None:
        super().__init__()
        self.embed, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block(ranks) for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, windows: Tensor) -> Tensor:
        """Return the loss of predicting each byte from the bytes before it."""
        logits = self.head(self.blocks(self.embed(windows[:, :-1]) + self.positions.weight))
        return F.cross_entropy(logits.flatten(0, 1).float(), windows[:, 1:].flatten())


def sharded_model(mesh: DeviceMesh) -> Model:
    torch.manual_seed(
        0
    )  # FSDP does not broadcast the weights, so all ranks must draw the same ones
    model = Model(mesh.size()).to(mesh.device_type)
    expert_parallel(model, mesh, max_tokens=BATCH * CONTEXT)
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    for part in (*model.blocks, model):
        fully_shard(part, mesh=mesh, mp_policy=policy, ignored_params=set(expert_parameters(model)))
    return model


def batches(mesh: DeviceMesh, step: int, count: int) -> Tensor:
    """The batches depend only on the step and the rank, so resuming needs no loader state."""
    generator = torch.Generator().manual_seed(step * mesh.size() + mesh.get_rank())
    starts = torch.randint(len(TEXT) - CONTEXT, (count, BATCH, 1), generator=generator)
    return TEXT[starts + torch.arange(CONTEXT + 1)].to(mesh.device_type)


def save(model: nn.Module, optimizer: torch.optim.Optimizer, folder: Path) -> None:
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=folder)


def resume(model: nn.Module, optimizer: torch.optim.Optimizer, out: Path) -> int:
    """Return how many steps have been taken. A checkpoint's metadata is written last."""
    done = max((int(path.parent.name) for path in out.glob("*/.metadata")), default=0)
    if done:
        weights, moments = get_state_dict(model, optimizer)
        dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=out / str(done))
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    return done


def print_on_rank_0(text: object) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/pretrain"))
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--every", type=int, default=10, help="steps between checkpoints")
    args = parser.parse_args()

    # On CUDA, attention and cuBLAS are deterministic only with these settings.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))
    model = sharded_model(mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    for step in range(resume(model, optimizer, args.out) + 1, args.steps + 1):
        with capmoe.global_batch(model):
            for windows in batches(mesh, step, ACCUMULATE):
                loss = model(windows)
                ((loss + capmoe.aux_loss(model)) / ACCUMULATE).backward()
        clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        stats = sum_stats(capmoe.stats(model))
        rates = f"{stats.drop_rate:.2%} dropped, {stats.move_rate:.2%} moved to replicas"
        print_on_rank_0(f"step {step}: loss {loss:.3f}, {rates}")
        if step % args.every == 0:
            save(model, optimizer, args.out / str(step))

    digest = hashlib.sha256()
    for weight in get_state_dict(model, optimizer)[0].values():
        digest.update(weight.full_tensor().cpu().numpy().tobytes())  # type: ignore[union-attr]
    print_on_rank_0(f"weights: {digest.hexdigest()}")
    dist.destroy_process_group()
    time.sleep(0.1)  # gloo aborts if Python exits while its threads still release the last tensors


if __name__ == "__main__":
    main()
