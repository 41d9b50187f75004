"""The passes of unpooling."""
