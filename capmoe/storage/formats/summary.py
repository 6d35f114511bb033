"""What `capmoe inspect` shows."""

from pathlib import Path

from capmoe.storage.formats.catalog import Catalog, size_of
from capmoe.storage.formats.tensors import Stored


def _line(title: str, matrices: list[dict[str, Stored]]) -> str:
    size, weights = size_of(matrices)
    return f"{title}: {size:,} bytes, {8 * size / weights:.3f} bits a weight"


def _by_type(title: str, experts: list[dict[str, Stored]]) -> list[str]:
    groups: dict[str, list[dict[str, Stored]]] = {}
    for expert in experts:
        for kind, matrix in expert.items():
            groups.setdefault(matrix.type_name, []).append({kind: matrix})
    return [_line(f"  {title}, {name}", matrices) for name, matrices in sorted(groups.items())]


def summarize(path: Path, catalog: Catalog) -> str:
    layers = list(catalog.layers.values())
    routed = [expert for layer in layers for expert in layer.routed]
    shared = [layer.shared for layer in layers if layer.shared]
    total, shared_bytes = size_of(routed + shared)[0], size_of(shared)[0]
    shapes = dict.fromkeys("d={} h={} E={}".format(*layer.sizes) for layer in layers)
    lines = [
        f"{path}: {sum(file.size for file in catalog.files):,} bytes",
        f"MoE layers: {len(layers)}, with {'; '.join(shapes)}",
        _line("experts", routed + shared),
        *_by_type("routed", routed),
        *_by_type("shared", shared),
        f"shared experts' share of the bytes: {shared_bytes / total:.2%}",
    ]
    if all("top_k" in layer.options for layer in layers):
        read = shared_bytes + sum(
            layer.options["top_k"] * size_of(layer.routed)[0] // len(layer.routed)
            for layer in layers
        )
        lines.append(
            f"read for each token: {read:,} bytes, {shared_bytes / read:.2%} of them shared"
        )
    else:
        lines.append("read for each token: unknown, as the file does not give top_k")
    resident = [
        each.span.resident_bytes() for expert in routed + shared for each in expert.values()
    ]
    if None in resident:
        lines.append("resident now: not available, as only the file's owner may ask")
    else:
        size = sum(filter(None, resident))
        lines.append(f"resident now: {size:,} bytes, {size / total:.1%} of the experts")
    return "\n".join(lines)
