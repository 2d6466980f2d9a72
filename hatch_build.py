"""Bundle the notebooks and records in the wheel, for `uqnb init`, so that the repository has only one copy."""

import sys
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CollectionBuildHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict) -> None:
        if version == "editable":
            return
        sys.path.insert(0, self.root)
        from uqnb.execution.scaffold import BUNDLE_NAME, find_ignored_paths, list_collection_files

        sources = list_collection_files(Path(self.root))
        for path in sorted(sources.keys() - find_ignored_paths(Path(self.root), sources)):
            is_bundled = self.target_name == "wheel" and path.parts[0] != "uqnb"
            destination = Path("uqnb", BUNDLE_NAME, path) if is_bundled else path
            build_data["force_include"][str(sources[path])] = str(destination)
