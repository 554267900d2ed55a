"""Stands for the real package, in a Python that has only the folder above on its path.

The entry point beside it makes `import torch` load the hook.
"""

from pathlib import Path

__path__ = [str(Path(__file__).parents[2])]
