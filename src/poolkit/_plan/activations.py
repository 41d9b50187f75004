"""The passes of activations."""
