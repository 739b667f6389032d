"""Every setting, as frozen dataclasses. Imports no torch, so that `--help` is quick."""
