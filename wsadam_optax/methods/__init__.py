"""Named methods, each a composition of the layers below."""
