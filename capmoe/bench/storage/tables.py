"""The storage benchmarks' results, as tables."""

from typing import Any

from rich.console import Group, RenderableType

from capmoe.bench.layer.tables import cell, new_table, shape_title


def table_of(case: dict[str, Any]) -> RenderableType:
    rows = case["results"].items()
    if case["what"] == "simulation":
        title = f"Simulation: hit rates over {case['experts']} experts, on prose and then on code"
        table = new_table("", "prose", "code")
        for name, row in rows:
            table.add_row(name, f"{row['prose']:.1%}", f"{row['code']:.1%}")
    elif case["what"] == "replay":
        title = (
            f"Replay: a pool of {case['pool_bytes'] / 1e9:.1f} GB, "
            f"{case['memory_bytes'] / 1e9:.1f} GB of memory, "
            f"and {case['needed_bytes'] / 1e9:.1f} GB needed in each row"
        )
        table = new_table("", "hit rate", "device GB", "seconds", "reclaim ratio")
        for name, row in rows:
            table.add_row(
                name,
                f"{row['hit_rate']:.1%}",
                cell(row["device_bytes"], 1e9, ".1f"),
                f"{row['seconds']:.1f}",
                cell(row["reclaim_ratio"], style=".2f"),
            )
    elif case["what"] == "speed":
        title = f"{shape_title(case['shape'])}, and a shared expert"
        table = new_table("", "ms", "spread", "over ggml's", "error")
        for name, row in rows:
            spread = f"{(row['max_ms'] - row['min_ms']) / row['median_ms']:.0%}"
            ratio = cell(row["over_ggml"], style=".2f")
            table.add_row(name, f"{row['median_ms']:.2f}", spread, ratio, f"{row['error']:.1e}")
        if "ggml" not in case["results"]:
            title += "; install llama-cpp-python from source to compare with ggml"
    elif case["what"] == "warm model":
        title = f"{case['file']}, in the page cache: tokens a second, and logits against capmoe's"
        table = new_table("", "prompt", "decoding", "same top token", "KL divergence")
        for name, row in rows:
            table.add_row(name, *map(format, row.values(), (".1f", ".1f", ".1%", ".4f")))
    elif case["what"] == "cold model":
        title = f"{case['file']}, from the disk"
        table = new_table("", "tokens a second", "device MB")
        for name, row in rows:
            table.add_row(name, f"{row['tokens_a_second']:.1f}", f"{row['device_bytes'] / 1e6:.0f}")
    else:
        title = f"{shape_title(case['shape'])}, and a shared expert"
        table = new_table("", "ms", "spread", "speed-up", "MB", "MB a token", "error")
        for name, row in rows:
            table.add_row(
                name,
                f"{row['median_ms']:.2f}",
                f"{(row['max_ms'] - row['min_ms']) / row['median_ms']:.0%}",
                f"{row['speed_up']:.2f}",
                cell(row["bytes"], 1e6, ".1f"),
                cell(row["bytes_a_token"], 1e6, ".2f"),
                f"{row['error']:.4f}",
            )
    return Group(f"\n{title}", table)
