"""Imports the peers that need more than an import statement."""

import importlib.util
from types import ModuleType


def import_tokamax() -> ModuleType | None:
    """Returns None if tokamax is not installed."""
    if not importlib.util.find_spec("tokamax"):
        return None
    import tokamax
    from absl import flags

    flags.FLAGS.mark_as_parsed()  # It reads its options from absl's flags.
    return tokamax
