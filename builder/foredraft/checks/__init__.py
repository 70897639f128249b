"""Everything that can be known about a config before it is built."""

from foredraft.checks.checking import check_config, diagnose, require_valid

__all__ = ["check_config", "diagnose", "require_valid"]
