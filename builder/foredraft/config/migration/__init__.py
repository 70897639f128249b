"""Updates old Truss configs, and converts eole's."""

from foredraft.config.migration.migration import Migration, migrate

__all__ = ["Migration", "migrate"]
