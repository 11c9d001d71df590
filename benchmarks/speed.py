"""The speed tables for fitting, one after another, each in a fresh process."""

import subprocess
import sys
from pathlib import Path

for name in ("single", "batches", "large", "scaling"):
    subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py")], check=True)
