"""The one observer of PyTorch, and the searches that its listeners share."""
