"""The config files that a launch names: accelerate's, DeepSpeed's and the script's own."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from loadmaster.config.files import LimitError, parse_yaml
from loadmaster.diagnose.commands.words import shown
from loadmaster.diagnose.files import Unreadable, read_text

_JSON_COMMENT = r'("(?:[^"\\\n]|\\.)*+")|(?://|#)[^\n]*|/\*.*?(?:\*/|\Z)'


def read_config(name: str, folder: Path, unchecked: list[str]) -> dict[str, Any] | None:
    """Read a config, or note in `unchecked` why not. `name` may be JSON itself, as Trainer allows."""
    import yaml

    try:
        text = name if name.lstrip().startswith("{") else read_text(folder / name)
        text = text.expandtabs(2)
        if name.endswith(".json") or text.lstrip().startswith("{"):
            # DeepSpeed takes comments and trailing commas. Without the comments, that is YAML.
            text = re.sub(_JSON_COMMENT, lambda part: part[1] or "", text, flags=re.DOTALL)
        # Values stay text, so that `gpu_ids: 0,1` and `mixed_precision: no` are as they were written.
        document, _ = parse_yaml(text)
        if not isinstance(document, dict):
            raise Unreadable("holds no settings")
        return document
    except (Unreadable, LimitError) as reason:
        unchecked.append(f"The config {shown(name)} {reason}.")
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        at_line = f" at line {mark.line + 1}" if mark else ""
        unchecked.append(f"The config {shown(name)} is not valid YAML or JSON{at_line}.")
    return None


def text_at(config: object, *path: str) -> str | None:
    for name in path:
        config = config.get(name) if isinstance(config, dict) else None
    if isinstance(config, list) and all(isinstance(each, str) for each in config):
        return ",".join(config)
    if isinstance(config, bool | int):
        return json.dumps(config)
    return config if isinstance(config, str) and config not in {"", "null", "~"} else None


def default_accelerate_config(environment: Mapping[str, str]) -> Path | None:
    home = environment.get("HOME") or str(Path.home())
    cache = environment.get("HF_HOME") or f"{environment.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    path = Path(home + cache[1:] if cache.startswith("~/") else cache, "accelerate", "default_config.yaml")
    return path if path.is_file() else None
