"""``python -m benchmarks AREA [options]``"""

import importlib
import pkgutil
import sys
from pathlib import Path

AREAS = [area.name for area in pkgutil.iter_modules([str(Path(__file__).parent)]) if not area.name.startswith("_")]

if len(sys.argv) < 2 or sys.argv[1] not in AREAS:
    sys.exit(f"usage: python -m benchmarks AREA, where AREA is one of: {', '.join(AREAS)}")
importlib.import_module(f"benchmarks.{sys.argv[1]}").main(sys.argv[2:])
