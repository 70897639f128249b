"""Runs a Foredraft engine directory. The public names are re-exported by `foredraft`."""
