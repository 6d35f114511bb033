"""Layers that were pickled by 0.1.0 name this class. `MoE` discards it as it loads them."""


class MaskSupply:
    pass
