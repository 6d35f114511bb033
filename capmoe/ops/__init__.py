"""The functional API, as torch.library ops over two backends."""
