"""Runs every CPU benchmark and its peers: python benches/peers/everything.py [PART...]

Prints the tables of docs/performance.md. It takes hours on two cores, mostly in the peers.
"""

import subprocess
import sys
from pathlib import Path

PARTS = {
    "jobs": "jobs.py",
    "windows": "windows.py speed",
    "avx2": "windows.py avx2 nnunet-3d nnunet-2d unet basicunet dynunet vnet segformer",
    "accuracy": "windows.py accuracy",
    "formats": "formats.py",
    "torch": "torch_model.py",
    "runs": "runs.py",
    "large": "large.py",
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        print(f"\n## {part}\n", flush=True)
        script, *arguments = PARTS[part].split()
        subprocess.run([sys.executable, Path(__file__).with_name(script), *arguments], check=True)
