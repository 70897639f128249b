"""Check, build, run and package speculative decoding from a Truss config."""
