"""Each kernel, written once against the builder."""
