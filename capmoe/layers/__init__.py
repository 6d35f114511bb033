"""The nn.Modules: parameters and options, and no index arithmetic."""
