"""Optimizers from YAML, TOML and JSON files.

```python
import optaxext as ox

ox.config.dump({"optimizer": "adamw", "learning_rate": 1e-3, "accumulate": 4}, "run.yaml")
tx = ox.config.build(ox.config.load("run.yaml", overrides=["learning_rate=3e-4"]))
```
"""

from optaxext.config._build import build
from optaxext.config._files import dump, load
from optaxext.config._registry import register

__all__ = ["build", "dump", "load", "register"]
